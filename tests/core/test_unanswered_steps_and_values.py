"""What ``step`` and ``once`` make of a write whose answer never came."""

import pytest

from result_backends import BackendStoreError
from result_backends.testing.faults import InjectedFault, inject_failures


@pytest.fixture
def backend(opened):
    return opened("memory://")


def test_a_step_that_was_stored_without_an_answer_is_not_called_again(backend):
    with backend.claim("t") as task:
        failures = inject_failures(backend, None, on="write", lose_reply=True)
        with failures, pytest.raises(BackendStoreError):
            task.step("pay", lambda: "paid")
        assert task.step("pay", lambda: pytest.fail("it was called again")) == "paid"


def test_a_value_that_a_forget_has_refused_does_not_pass_for_stored(backend, monkeypatch):
    engine = backend.rb_engine

    def stall(changes):
        """Let the forget end and another run succeed, while the value is on its way."""
        monkeypatch.undo()
        engine.delete_stored(["job:a"], "forget")
        backend.mark_as_done("job:a", "new")
        raise InjectedFault

    @backend.once(key=str, name="job")
    def job(key):
        engine.drop_waiting_writes(["job:a"])  # with which a forget begins
        monkeypatch.setattr(backend, "_write", stall)
        return "late"

    with inject_failures(backend, 0):  # which makes that error transient
        assert job("a") == "new"

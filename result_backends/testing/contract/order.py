"""The order of writes: what becomes of a write that arrives late."""

from __future__ import annotations

from unittest.mock import patch

import pytest

from result_backends._model import FAILURE, RETRY, STARTED, SUCCESS, Change
from result_backends._runs.order import Place
from result_backends._runs.run import Role, Run
from result_backends.backend import Backend
from result_backends.errors import TaskStuck
from result_backends.testing.contract.helpers import ago, configured, eventually, needs
from result_backends.testing.faults import inject_failures


def _writes(backend: Backend, place: Place, *states: str) -> list[Change]:
    """Return the writes that one run makes, in their order, without sending them."""
    needs(backend, "leases")
    run = Run(backend.rb_engine, "t", Role.WORKER, place=place)
    return [run.prepare(state, None)() for state in states]


def _send(backend: Backend, *writes: Change) -> list[bool]:
    return [bool(backend.rb_engine.write(change, "store_result")) for change in writes]


class OrderContract:
    def test_no_write_of_a_run_replaces_a_later_one(self, backend: Backend) -> None:
        with configured(backend, final_states=[]):
            started, progress, failed = _writes(backend, Place.first(), STARTED, "HALF", FAILURE)
        accepted = _send(backend, progress, started, failed, progress, started)
        assert accepted == [True, False, True, False, False]
        assert backend.get_task_meta("t").status == FAILURE

    def test_an_earlier_attempt_gives_way_but_a_new_sending_starts_afresh(
        self, backend: Backend
    ) -> None:
        first = Place.first()
        with configured(backend, final_states=SUCCESS):
            (retry,) = _writes(backend, first, RETRY)
            (failed,) = _writes(backend, first.next(), FAILURE)
            (sent_anew,) = _writes(backend, Place.first(), STARTED)
        assert _send(backend, failed, retry, sent_anew) == [True, False, True]

    @pytest.mark.parametrize("outcome", [SUCCESS, FAILURE])
    def test_a_tasks_own_outcome_replaces_a_sweeps_failure(
        self, backend: Backend, outcome: str
    ) -> None:
        needs(backend, "leases")
        needs(backend, "listing")
        with ago(3600):
            backend.mark_as_started("t")
        assert backend.fail_stuck(60) == ["t"]
        assert not backend.mark_as_started("t")
        assert backend.store_result("t", "its own", outcome)
        assert not backend.mark_as_done("t", "a second")
        assert backend.get_task_meta("t").status == outcome

    def test_nothing_replaces_the_failure_of_a_swept_claim(self, backend: Backend) -> None:
        needs(backend, "leases")
        needs(backend, "listing")
        run = backend.claim("t", lease=0.2)
        assert run is not None
        assert eventually(backend.fail_stuck) == ["t"]
        assert [run.done(1), backend.mark_as_done("t", 1)] == [False, False]
        with pytest.raises(TaskStuck):
            backend.get_task_meta("t").unwrap()

    @pytest.mark.parametrize("lose_reply", [False, True])
    def test_forget_drops_a_write_that_is_being_retried(
        self, backend: Backend, lose_reply: bool
    ) -> None:
        def forget_during_the_backoff(seconds: float) -> None:
            backend.forget("t")

        with (
            inject_failures(backend, on="write", lose_reply=lose_reply),
            patch.object(backend.rb_engine.hooks, "own_sleep", lambda: forget_during_the_backoff),
        ):
            assert not backend.mark_as_done("t", "forgotten")
        assert not backend.get_task_meta("t").exists
        assert backend.mark_as_done("t", "new")

import logging
import pickle
from datetime import timedelta

import pytest

from result_backends import (
    Backend,
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    Exponential,
    Schedule,
    Write,
)
from result_backends.stores.memory import MemoryBackend
from result_backends.testing import inject_failures


class Busy(Exception):
    """Transient, though the connection is fine."""


class Picky(MemoryBackend):
    connection_errors = (ConnectionResetError,)
    dropped = 0

    def exception_safe_to_retry(self, exc):
        return isinstance(exc, Busy | ConnectionResetError)

    def retry_after(self, exc):
        return exc.args[0] if isinstance(exc, Busy) and exc.args else None

    def on_connection_error(self, exc):
        self.dropped += 1


def give_up(backend, **how):
    with inject_failures(backend, None, **how) as seen, pytest.raises(BackendStoreError) as raised:
        backend.mark_as_done("t")
    return raised.value, seen


def test_the_default_backoff_is_full_jitter_under_a_doubling_cap():
    _, seen = give_up(Picky(max_retries=2000, call_timeout=None))
    caps = [min(10, 0.01 * 2 ** min(n, 20)) for n in range(2000)]
    shares = [sleep / cap for sleep, cap in zip(seen.sleeps, caps, strict=True)]
    assert 0 <= min(shares) < 0.1
    assert 0.9 < max(shares) <= 1


def test_the_sleep_settings_shape_the_curve():
    backend = Picky(base_sleep_between_retries_ms=100, max_sleep_between_retries_ms=300)
    assert backend.settings.schedule()[0] == Exponential(0.1, 0.3)


@pytest.mark.parametrize("retries", [0, 1, 5])
def test_n_retries_are_n_plus_one_attempts(retries):
    error, seen = give_up(Picky(max_retries=retries))
    assert error.attempts == seen.attempts == retries + 1


def test_the_last_sleep_is_cut_to_fit_and_one_more_attempt_follows():
    error, seen = give_up(Picky(backoff=Schedule([20])))
    assert (seen.sleeps[0], error.attempts) == (20, 3)
    assert 0 < seen.sleeps[1] <= 10


def test_without_always_retry_only_connection_errors_follow_retry_policy():
    backend = Picky(always_retry=False)
    assert give_up(backend, error=Busy())[0].attempts == 1
    assert give_up(backend, error=ConnectionResetError())[1].sleeps == [0, *[1] * 19]
    assert backend.dropped == 21
    capped = Picky(always_retry=False, max_retries=3, retry_policy={"interval_step": 0.4})
    assert give_up(capped, error=ConnectionResetError())[1].sleeps == [0, 0.4, 0.8]


def test_the_servers_hint_wins_over_a_shorter_backoff():
    backend = Picky(backoff=lambda retry: timedelta(seconds=retry), max_retries=3)
    assert give_up(backend, error=Busy(1.5))[1].sleeps == [1.5, 2, 3]
    assert backend.dropped == 0


def test_the_base_class_retries_nothing():
    error, _ = give_up(MemoryBackend(), error=ConnectionResetError())
    assert (error.attempts, error.transient) == (1, False)


def test_errors_say_what_happened_and_pickle():
    cause = Busy()
    error, _ = give_up(Picky(max_retries=1), error=cause)
    assert error.__cause__ is cause
    assert str(error) == "could not store 'SUCCESS' for 't': Busy (memory://, 2 attempts)"
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))
    assert (again.task_id, again.state, again.transient, again.outcome_unknown) == (
        "t",
        "SUCCESS",
        True,
        True,
    )
    assert not give_up(Picky(), error=ConnectionRefusedError())[0].outcome_unknown


def test_other_operations_raise_the_base_error():
    backend = Picky(max_retries=0)
    with inject_failures(backend), pytest.raises(BackendError, match="forget failed") as raised:
        backend.forget("t")
    assert type(raised.value) is BackendError


def test_a_bulk_error_carries_the_outcomes_so_far():
    backend = Picky(max_retries=0)
    backend._write_batch = backend._read_batch = 2
    backend.mark_as_done("b")
    with inject_failures(backend, after=1), pytest.raises(BackendStoreError) as write:
        backend.store_many(Write(task_id, 1, "SUCCESS") for task_id in "abcde")
    assert (write.value.task_id, write.value.outcomes) == ("c", [True, False, None, None, None])
    with inject_failures(backend, after=1), pytest.raises(BackendGetMetaError) as read:
        backend.get_many(list("acde"))
    assert {i: meta.exists for i, meta in read.value.outcomes.items()} == {"a": True, "c": False}


@pytest.mark.parametrize("error", [Busy(), KeyboardInterrupt()])
def test_named_exceptions_and_interrupts_pass_through(error):
    backend = Picky(pass_through=Busy)
    with inject_failures(backend, error=error) as seen, pytest.raises(type(error)):
        backend.mark_as_done("t")
    assert seen.attempts == 1


def test_ensure_retries_any_function_under_its_own_policy():
    backend, errors = Picky(), [Busy(), Busy()]

    def double(n):
        if errors:
            raise errors.pop()
        return 2 * n

    with inject_failures(backend, 0):
        with pytest.raises(Busy):
            backend.ensure(double, [4], max_retries=0)
        assert backend.ensure(double, [4]) == 8
    with pytest.raises(ConfigurationError, match="Did you mean 'max_retries'"):
        backend.ensure(double, [4], max_retry=1)


def test_each_retry_is_logged_once_with_attempt_delay_and_cause(caplog):
    backend = Backend.from_url("memory://:hunter2@name", backoff=Schedule([0.25]))
    with inject_failures(backend, 0), caplog.at_level(logging.DEBUG):
        backend.exception_safe_to_retry = lambda exc: True
        with inject_failures(backend, 2, error=OSError("no\n\x1b[2J hunter2")):
            backend.mark_as_done("t")
    assert caplog.messages[:2] == [
        f"store_result on memory: attempt {n} failed, retrying in 0.250 s: OSError: no \\x1b[2J ***"
        for n in (1, 2)
    ]


def test_observers_hear_of_everything_and_cannot_fail_a_call(caplog):
    events = []
    backend = Picky(max_retries=1, on_event=[lambda event: 1 / 0, events.append])
    give_up(backend)
    backend.store_many([Write("t", 1, "SUCCESS"), Write("t", 2, "SUCCESS")])
    backend.get_many(["t", "unknown"])
    assert [
        (e.kind, e.operation, e.attempt, bool(e.cause), e.refused, e.sources) for e in events
    ] == [
        ("retry", "store_result", 1, True, 0, {}),
        ("give_up", "store_result", 2, True, 0, {}),
        ("call", "store_result", 2, True, 0, {}),
        ("call", "store_many", 1, False, 1, {}),
        ("call", "get_many", 1, False, 0, {"memory": 1}),
    ]
    assert "ZeroDivisionError" in caplog.text

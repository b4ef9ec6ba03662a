"""The order of writes: what becomes of a write that arrives late."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from result_backends._engine import changes
from result_backends._model import FAILURE, PENDING, RETRY, STARTED, SUCCESS, Change
from result_backends._model.order import Place
from result_backends._runs.run import Role, Run
from result_backends.backend import Backend
from result_backends.errors import TaskStuck
from result_backends.testing.contract.helpers import ago, configured, eventually, needs
from result_backends.testing.faults import InjectedFault, inject_failures


def _writes(backend: Backend, place: Place, *states: str) -> list[Change]:
    """Return the writes that one run makes, in their order, without sending them."""
    needs(backend, "leases")
    run = Run(backend.rb_engine, "t", Role.WORKER, place=place)
    return [run.prepare(state, None)() for state in states]


def _send(backend: Backend, *writes: Change) -> list[bool]:
    return [bool(backend.rb_engine.write(change, "store_result")) for change in writes]


@contextmanager
def _held_back(backend: Backend) -> Iterator[list[Change]]:
    """Fail the block's first write as a timeout does, and give it to the test to deliver later."""
    held: list[Change] = []
    real = backend.rb_engine.store.write

    def write(batch: Sequence[Change]) -> Sequence[bool]:
        if held:
            return real(batch)
        held.extend(batch)
        raise InjectedFault("no reply came")

    with inject_failures(backend, times=0), patch.object(backend.rb_engine.store, "write", write):
        yield held


def _needs_tombstones(backend: Backend) -> None:
    if not backend.rb_engine.store.traits.tombstones:
        pytest.skip(f"the {backend.store_name} store keeps no tombstones")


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

    def test_a_late_write_is_refused_after_five_other_runs(self, backend: Backend) -> None:
        first = Place.first()
        with configured(backend, final_states=SUCCESS):
            (retry,) = _writes(backend, first, RETRY)
            started, failed, succeeded = _writes(backend, first.next(), STARTED, FAILURE, SUCCESS)
            others = [_writes(backend, Place.first(), FAILURE)[0] for _ in range(5)]
        assert all(_send(backend, failed, *others))
        assert _send(backend, retry, started, failed, succeeded) == [False, False, False, True]

    @pytest.mark.parametrize("has_run", [False, True])
    def test_a_failure_that_was_retried_does_not_come_back(
        self, backend: Backend, has_run: bool
    ) -> None:
        needs(backend, "leases")
        with configured(backend, final_states=SUCCESS):
            plain = changes.state(backend.rb_engine, "t", None, FAILURE)
            (failed,) = _writes(backend, Place.first(), FAILURE) if has_run else [plain]
            assert _send(backend, failed) == [True]
            assert backend.store_result("t", None, PENDING)
            assert _send(backend, *_writes(backend, Place.first(), STARTED), failed) == [
                True,
                False,
            ]
        assert backend.get_task_meta("t").status == STARTED

    def test_no_copy_of_a_plain_write_lands_once_its_call_has_returned(
        self, backend: Backend
    ) -> None:
        needs(backend, "leases")
        backend.store_result("t", None, PENDING)
        with _held_back(backend) as held:
            assert backend.mark_as_started("t")
        assert backend.mark_as_retry("t", KeyError())
        assert _send(backend, *held) == [False]
        assert backend.get_task_meta("t").status == RETRY

    @pytest.mark.parametrize("used_again", [False, True])
    @pytest.mark.parametrize("has_run", [False, True])
    def test_no_late_write_brings_back_a_forgotten_task(
        self, backend: Backend, has_run: bool, used_again: bool
    ) -> None:
        _needs_tombstones(backend)
        plain = [changes.state(backend.rb_engine, "t", None, each) for each in (STARTED, SUCCESS)]
        writes = _writes(backend, Place.first(), STARTED, SUCCESS) if has_run else plain
        assert all(_send(backend, *writes))
        backend.forget("t")
        backend.forget("t")
        if used_again:
            assert backend.store_result("t", None, PENDING, if_absent=True)
        assert _send(backend, *writes) == [False, False]
        assert backend.get_task_meta("t").exists == used_again
        assert backend.mark_as_done("t", "new")

    @pytest.mark.parametrize("existed", [False, True])
    @pytest.mark.parametrize("has_failed", [False, True])
    def test_no_unanswered_write_outlives_its_own_backends_forget(
        self, backend: Backend, existed: bool, has_failed: bool
    ) -> None:
        _needs_tombstones(backend)
        if existed:
            backend.store_result("t", None, PENDING)
        held = list[Change]()

        def hold_back(batch: Sequence[Change]) -> Sequence[bool]:
            holding.stop()
            held.extend(batch)
            if not has_failed:
                backend.forget("t")
            raise InterruptedError("a time limit")  # after which the write may still land

        holding = patch.object(getattr(backend, "durable", backend), "_write", hold_back)
        holding.start()
        with configured(backend, pass_through=(InterruptedError,)), pytest.raises(InterruptedError):
            backend.mark_as_done("t", "forgotten")
        if has_failed:
            backend.forget("t")
        assert _send(backend, *held) == [False]
        assert not backend.get_task_meta("t").exists

    @pytest.mark.parametrize("existed", [False, True])
    def test_a_late_forget_leaves_a_newer_record(self, backend: Backend, existed: bool) -> None:
        _needs_tombstones(backend)
        if existed:
            backend.mark_as_done("t", "old")
        late = changes.deleting("t", backend.rb_engine.read_head("t", "forget"), lasts=True)
        backend.forget("t")
        assert backend.mark_as_done("t", "new")
        assert _send(backend, late) == [False]
        assert backend.get_task_meta("t").result == "new"

    def test_the_retry_of_a_forget_leaves_a_newer_record(self, backend: Backend) -> None:
        def use_the_id_again(seconds: float) -> None:
            assert backend.mark_as_done("t", "new")

        _needs_tombstones(backend)
        backend.mark_as_done("t", "old")
        with (
            inject_failures(backend, on="delete", lose_reply=True),
            patch.object(backend.rb_engine.hooks, "own_sleep", lambda: use_the_id_again),
        ):
            backend.forget("t")
        assert backend.get_task_meta("t").result == "new"

    def test_a_forgotten_task_may_be_delivered_again(self, backend: Backend) -> None:
        place = Place.first()
        with configured(backend, final_states=SUCCESS):
            assert all(_send(backend, *_writes(backend, place, SUCCESS)))
            backend.forget("t")
            assert _send(backend, *_writes(backend, place, STARTED, FAILURE)) == [True, True]

    def test_a_tombstone_lasts_whatever_its_writers_clock(self, backend: Backend) -> None:
        _needs_tombstones(backend)
        outcome = changes.state(backend.rb_engine, "t", None, SUCCESS)
        assert _send(backend, outcome) == [True]
        with ago(3600):
            backend.forget("t")
        assert _send(backend, outcome) == [False]

    def test_a_tombstone_counts_as_no_record(self, backend: Backend) -> None:
        _needs_tombstones(backend)
        backend.mark_as_started("t", name="job", tags=["a"])
        backend.forget("t")
        assert not backend.get_many(["t"], payload=False)["t"].exists
        assert not backend.mark_as_done("t", if_state=STARTED)
        if "listing" in backend.capabilities:
            assert (backend.list_tasks().items, backend.count_by_state()) == ([], {})
            assert (backend.count_tasks(tag="a"), backend.stats()) == (0, [])
        if "journal" in backend.capabilities:
            assert (backend.emit("t", 1), backend.history("t")) == (False, [])
        assert backend.mark_as_done("t", if_absent=True)
        meta = backend.get_task_meta("t")
        assert (meta.name, meta.tags, meta.started_at) == (None, [], None)
        assert meta.created_at == meta.updated_at

    @pytest.mark.parametrize("behind", [0, 3600, -3600])
    def test_the_stores_clock_shows_our_skew(self, backend: Backend, behind: int) -> None:
        with ago(behind):
            if (skew := backend.rb_engine.store.skew("t")) is None:
                pytest.skip(f"the {backend.store_name} store does not tell its time")
        assert abs(skew.behind / 1e6 - behind) < 60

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

    def test_forget_drops_a_claim_that_is_being_retried(self, backend: Backend) -> None:
        def forget_during_the_backoff(seconds: float) -> None:
            backend.forget("t")

        needs(backend, "leases")
        with (
            inject_failures(backend, on="write"),
            patch.object(backend.rb_engine.hooks, "own_sleep", lambda: forget_during_the_backoff),
        ):
            assert backend.claim("t") is None
        assert not backend.get_task_meta("t").exists

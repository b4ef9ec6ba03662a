"""Claims, fencing, renewal and sweeping by lease."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

import pytest

from result_backends._runs.task import RunningTask
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.errors import TaskStuck, UnsupportedOperation
from result_backends.meta import Write
from result_backends.testing.contract.helpers import (
    configured,
    eventually,
    expired,
    needs,
    together,
)
from result_backends.testing.faults import inject_failures

#: A lease that a test lets lapse, and one that must outlast a busy machine's pauses.
_BRIEF, _RENEWED = 0.2, 1.5


def _claim(backend: Backend, task_id: str = "t", lease: float = 30) -> RunningTask:
    needs(backend, "leases")
    run = backend.claim(task_id, lease=lease)
    assert run is not None
    return run


class LeaseContract:
    def test_claiming_works_or_says_that_it_cannot(self, backend: Backend) -> None:
        if "leases" not in backend.capabilities:
            for call in partial(backend.claim, "t"), backend.fail_stuck:
                with pytest.raises(UnsupportedOperation):
                    call()
            return
        backend.store_result("t", None, "PENDING", extra={"user": 7})
        queued = backend.get_task_meta("t")
        run = backend.claim("t", name="render")
        assert run is not None
        with run:
            assert backend.get_task_meta("t").status == "STARTED"
            assert backend.claim("t") is None
            assert run.progress(1)
            assert run.done("out")
        meta = backend.get_task_meta("t")
        assert (meta.result, meta.name, meta.extra) == ("out", "render", {"user": 7, "attempt": 1})
        assert meta.created_at == queued.created_at
        assert (backend.claim("t"), run.cancelled) == (None, False)

    def test_of_many_claims_one_wins(self, backend: Backend) -> None:
        needs(backend, "leases")
        backend.store_result("queued", None, "PENDING")
        backend.mark_as_started("abandoned")
        for task_id in "new", "queued", "abandoned":
            claim = partial(backend.claim, task_id)
            assert sum(together(8, lambda _, claim=claim: claim() is not None)) == 1  # type: ignore[misc]

    def test_a_run_that_was_taken_over_changes_nothing(self, backend: Backend) -> None:
        first = _claim(backend, lease=_BRIEF)
        began = backend.get_task_meta("t").started_at
        second = eventually(lambda: backend.claim("t"))
        assert second is not None
        assert [first.progress("stale"), first.done("stale"), first.cancelled] == [
            False,
            False,
            True,
        ]
        meta = backend.get_task_meta("t")
        assert (meta.status, meta.result, second.attempt) == ("STARTED", None, 2)
        assert began
        assert meta.started_at == began
        assert meta.run_started_at != began
        assert second.done("fresh")

    @pytest.mark.parametrize("foreign", ["revoke", "forget", "write", "forget and queue"])
    def test_any_foreign_write_ends_a_claim(self, backend: Backend, foreign: str) -> None:
        steps: dict[str, Callable[[], object]] = {
            "revoke": partial(backend.mark_as_revoked, "t"),
            "forget": partial(backend.forget, "t"),
            "write": partial(backend.mark_as_started, "t", "theirs"),
            "queue": partial(backend.store_result, "t", None, "PENDING"),
        }
        with _claim(backend) as run:
            for step in foreign.split(" and "):
                steps[step]()
            after = backend.get_task_meta("t")
            eventually(lambda: run.cancelled)
            assert [run.progress(1), run.fail(KeyError()), run.done(1)] == [False] * 3
        assert backend.get_task_meta("t") == after

    def test_an_error_that_leaves_the_block_is_recorded_and_raised(self, backend: Backend) -> None:
        with pytest.raises(KeyError), _claim(backend):
            raise KeyError("page")
        with pytest.raises(KeyError, match="page"):
            backend.get_task_meta("t").unwrap()

    def test_a_block_with_no_outcome_gives_the_lease_up(self, backend: Backend) -> None:
        with _claim(backend):
            pass
        assert _claim(backend).attempt == 2

    def test_renewal_keeps_the_lease_and_the_record_and_is_no_change(
        self, backend: Backend
    ) -> None:
        with configured(backend, expires=0.1), _claim(backend, lease=_RENEWED) as run:
            first = backend.get_task_meta("t")
            eventually(lambda: backend.get_task_meta("t").expires_at != first.expires_at)
            assert backend.claim("t") is None
            assert backend.get_task_meta("t").updated_at == first.updated_at
            if "listing" in backend.capabilities:
                assert backend.fail_stuck() == backend.fail_stuck(0) == []
                assert backend.count_by_state() == {"STARTED": 1}
            assert run.done(1)

    def test_a_sweep_fails_the_lapsed_leases_alone(self, backend: Backend) -> None:
        needs(backend, "listing")
        dead, _ = _claim(backend, "dead", _BRIEF), _claim(backend, "alive")
        backend.mark_as_started("never claimed")
        assert eventually(backend.fail_stuck) == ["dead"]
        with pytest.raises(TaskStuck, match="lease"):
            backend.get_task_meta("dead").unwrap()
        assert not dead.done(1)
        assert backend.fail_stuck(0) == ["never claimed"]

    def test_a_claim_outlives_lost_replies(self, backend: Backend) -> None:
        needs(backend, "leases")
        for lost in range(4):
            with inject_failures(backend, after=lost, on="write", lose_reply=True):
                run = _claim(backend, f"t{lost}")
                assert run.progress(1)
                assert run.done(2)

    def test_a_claim_takes_an_expired_id(self, backend: Backend) -> None:
        backend.mark_as_done("t", expires=0.1)
        expired(backend, "t")
        assert _claim(backend).done(1)

    def test_a_rerun_counts_from_its_own_start(self, backend: Backend) -> None:
        needs(backend, "leases")
        with configured(backend, final_states="SUCCESS"):
            for task_id in "a", "b", "c", "d":
                backend.mark_as_started(task_id)
                backend.mark_as_failure(task_id, KeyError())
            failed = backend.get_task_meta("d")
            backend.mark_as_started("a")
            backend.mark_as_started("b", if_state="FAILURE")
            backend.store_many([Write("c", None, "STARTED"), Write("d", None, "PENDING")])
        *again, queued = backend.get_many(list("abcd")).values()
        assert failed.date_done
        assert all(m.run_started_at and m.run_started_at > failed.date_done for m in again)
        assert (queued.started_at, queued.created_at) == (failed.started_at, failed.created_at)

    def test_an_awaited_claim(self, backend: Backend) -> None:
        needs(backend, "leases")

        async def main() -> list[bool]:
            run = await AsyncBackend(backend).claim("t")
            assert run is not None
            async with run:
                stored = await run.progress_async(1)
                backend.forget("t")
                return [stored, await run.done_async(2)]

        assert asyncio.run(main()) == [True, False]
        assert not backend.get_task_meta("t").exists

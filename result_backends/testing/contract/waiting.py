"""Waiting, blocked and awaited."""

from __future__ import annotations

import asyncio

import pytest

from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.errors import WaitTimeout
from result_backends.meta import Write
from result_backends.testing.contract.helpers import PATIENCE, together
from result_backends.testing.faults import inject_failures


class WaitingContract:
    def test_wait_finds_a_result_that_is_already_there(self, backend: Backend) -> None:
        backend.mark_as_done("t", 1)
        assert backend.wait("t", timeout=0).unwrap() == 1

    def test_a_timeout_names_what_is_not_ready(self, backend: Backend) -> None:
        backend.store_many([Write("done", 1, "REVOKED"), Write("running", 1, "STARTED")])
        results = backend.as_completed(["running", "done", "unknown"], timeout=0)
        assert next(results).task_id == "done"
        with pytest.raises(WaitTimeout) as raised:
            next(results)
        assert raised.value.task_ids == ("running", "unknown")

    def test_as_completed_follows_the_order_of_finishing(self, backend: Backend) -> None:
        results = backend.as_completed(["a", "b", "c", "a"], timeout=PATIENCE)
        for task_id in "cab":
            backend.mark_as_done(task_id, task_id)
            assert next(results).result == task_id
        assert list(results) == []

    def test_watch_shows_each_change_once(self, backend: Backend) -> None:
        changes = backend.watch("t", timeout=PATIENCE)
        for step in (0, "STARTED"), (50, "PROGRESS"), (90, "PROGRESS"), (100, "SUCCESS"):
            backend.store_result("t", *step)
            meta = next(changes)
            assert (meta.result, meta.status) == step
        assert list(changes) == []

    def test_failed_polls_do_not_end_a_wait(self, backend: Backend) -> None:
        backend.mark_as_done("t", 1)
        with inject_failures(backend, 3, on="read") as failures:
            assert backend.wait("t", timeout=PATIENCE).result == 1
        assert failures.failed == 3

    def test_each_waiting_thread_gets_its_own_result(self, backend: Backend) -> None:
        def relay(n: int) -> int:
            value = 0 if n == 0 else backend.wait(f"t{n - 1}", timeout=3 * PATIENCE).result + 1
            backend.mark_as_done(f"t{n}", value)
            return value

        assert together(12, relay) == list(range(12))

    def test_merged_async_calls_keep_their_own_outcomes(self, backend: Backend) -> None:
        front = AsyncBackend(backend)

        async def main() -> None:
            waits = asyncio.gather(*(front.wait(f"t{n}", PATIENCE) for n in range(10)))
            writes = (front.mark_as_done(f"t{n % 10}", n) for n in range(20))
            assert await asyncio.gather(*writes) == [True] * 10 + [False] * 10
            reads = await asyncio.gather(*(front.get_task_meta(f"t{n}") for n in range(11)))
            assert [meta.result for meta in reads] == [*range(10), None]
            assert await waits == reads[:10]

        asyncio.run(main())

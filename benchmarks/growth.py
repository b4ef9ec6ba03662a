"""What ten times the work costs, in time and in memory."""

from __future__ import annotations

import asyncio
import tracemalloc
from collections.abc import Callable
from functools import partial

from benchmarks.measure import VALUE, interleaved, new_ids
from result_backends import AsyncBackend, Backend, Write


def _many_ids(backend: Backend, count: int) -> None:
    ids = new_ids(count)
    backend.store_many(Write(task_id, VALUE, "SUCCESS") for task_id in ids)
    assert [meta.result for meta in backend.get_many(ids).values()] == [VALUE] * count
    assert len(list(backend.as_completed(ids, 120))) == count


def _many_waiters(backend: Backend, count: int) -> None:
    async def wait_for_all() -> None:
        front, ids = AsyncBackend(backend), new_ids(count)
        waits = asyncio.gather(*(front.wait(task_id, 120) for task_id in ids))
        await asyncio.sleep(0)  # they all begin
        await front.store_many(Write(task_id, 1, "SUCCESS") for task_id in ids)
        assert sum(meta.result for meta in await waits) == count

    asyncio.run(wait_for_all())


def _large_value(backend: Backend, size: int) -> None:
    (task_id,) = new_ids(1)
    backend.mark_as_done(task_id, "x" * size)
    assert len(backend.get_task_meta(task_id).result) == size


JOBS = {
    "ids": (_many_ids, 500),
    "waiters": (_many_waiters, 500),
    "value size": (_large_value, 80_000),
}


def _peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(url: str) -> dict[str, tuple[float, float]]:
    """For each kind of work, the multiples of time and of peak memory."""
    found = {}
    with Backend.from_url(url) as backend:
        for name, (job, size) in JOBS.items():
            small, large = partial(job, backend, size), partial(job, backend, 10 * size)
            seconds = interleaved({"1": lambda _, f=small: f(), "10": lambda _, f=large: f()}, 7)
            found[name] = seconds["10"] / seconds["1"], _peak_bytes(large) / _peak_bytes(small)
    return found

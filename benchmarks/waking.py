"""How soon a waiter hears of a result, and what many waits cost."""

from __future__ import annotations

import asyncio
import multiprocessing
import random
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import VALUE
from benchmarks.stores import new_ids
from result_backends import AsyncBackend, Backend, Write

_opened: dict[str, Backend] = {}


def _another_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _task(url: str, task_id: str, seconds: float) -> float:
    """Returns the moment just before it stores its result."""
    backend = _opened.get(url) or _opened.setdefault(url, Backend.from_url(url))
    time.sleep(seconds)
    moment = time.monotonic()
    backend.mark_as_done(task_id, VALUE)
    return moment


def latency(url: str, tasks: int = 60) -> float:
    """Median seconds from another process's write, 50 ms into a wait, to the waiter waking."""
    delays, jitter = [], random.Random(0)
    with Backend.from_url(url) as backend, _another_process() as worker:
        worker.submit(_task, url, *new_ids(1), 0).result()
        for task_id in new_ids(tasks):
            time.sleep(jitter.uniform(0, 0.01))  # or each wait would start in step with the polls
            stored = worker.submit(_task, url, task_id, 0.05)
            backend.wait(task_id, 30)
            delays.append(time.monotonic() - stored.result())
    return statistics.median(delays)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def _sockets() -> int:
    return sum("socket:" in str(fd.resolve()) for fd in Path("/proc/self/fd").iterdir())


async def _crowd(url: str, count: int) -> dict[str, int]:
    sockets = _sockets()  # the loop's own
    async with AsyncBackend.from_url(url) as backend:
        ids = new_ids(count)
        backend.sync.get_task_meta(ids[0])
        memory = _resident_bytes()
        waits = asyncio.gather(*(backend.wait(task_id, 120) for task_id in ids))
        await asyncio.sleep(3)
        used = {
            "bytes": _resident_bytes() - memory,
            "threads": threading.active_count() - 1,
            "connections": _sockets() - sockets,
        }
        await backend.store_many(Write(task_id, 1, "SUCCESS") for task_id in ids)
        assert sum(meta.result for meta in await waits) == count
    return used


def _run_crowd(url: str, count: int) -> dict[str, int]:
    return asyncio.run(_crowd(url, count))


def crowd(url: str, count: int = 10_000) -> dict[str, int]:
    """What that many concurrent awaits add to a fresh process, the driver's threads included."""
    with _another_process() as process:
        return process.submit(_run_crowd, url, count).result()

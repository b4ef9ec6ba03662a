"""How soon a waiter hears of a result, and what waiting costs it and the writers."""

from __future__ import annotations

import asyncio
import multiprocessing
import random
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path

from benchmarks.measure import VALUE, new_ids
from result_backends import AsyncBackend, Backend, WaitTimeout, Write

WRITERS = 16
#: How many ids the waiter beside them waits for.
AWAITED = 1, 50, 1000
#: Seconds that a wait has lasted, once it counts as long.
LONG = 5.0

_opened = cache(Backend.from_url)


def _processes(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _task(url: str, task_id: str, seconds: float) -> float:
    """Returns the moment just before it stores its result."""
    backend = _opened(url)
    time.sleep(seconds)
    moment = time.monotonic()
    backend.mark_as_done(task_id, VALUE)
    return moment


def short_waits(url: str, tasks: int = 60) -> list[float]:
    """Seconds from another process's write, 50 ms into each wait, to the waiter waking."""
    delays, jitter = [], random.Random(0)
    with Backend.from_url(url) as backend, _processes() as worker:
        worker.submit(_task, url, *new_ids(1), 0).result()
        for task_id in new_ids(tasks):
            time.sleep(jitter.uniform(0, 0.01))  # or each wait would start in step with the polls
            stored = worker.submit(_task, url, task_id, 0.05)
            backend.wait(task_id, 30)
            delays.append(time.monotonic() - stored.result())
    return delays


def long_waits(url: str, tasks: int = 40) -> list[float]:
    """The same, for waits that began together and end one by one after ``LONG`` seconds."""
    ids, jitter = new_ids(tasks), random.Random(0)
    pauses = [LONG, *(jitter.uniform(0.05, 0.25) for _ in ids[1:])]
    with Backend.from_url(url) as backend, _processes() as worker:
        worker.submit(_task, url, *new_ids(1), 0).result()
        stored = {i: worker.submit(_task, url, i, s) for i, s in zip(ids, pauses, strict=True)}
        woken = {meta.task_id: time.monotonic() for meta in backend.as_completed(ids, 60)}
        return [woken[task_id] - stored[task_id].result() for task_id in ids]


def _write_until(url: str, start: float, end: float) -> int:
    backend, count = _opened(url), 0
    time.sleep(max(0.0, start - time.monotonic()))
    while time.monotonic() < end:
        count += backend.mark_as_done(*new_ids(1), VALUE)
    return count


def _wait_in_vain(url: str, ids: int, start: float, end: float) -> float:
    """The share of a core that this process uses from ``start`` to ``end``."""
    readings: list[float] = []
    for moment in start, end:
        read = threading.Timer(
            moment - time.monotonic(), lambda: readings.append(time.process_time())
        )
        read.start()
    with _opened(url) as backend, suppress(WaitTimeout):
        # Past the end, since a wait polls more often as its own time runs out.
        list(backend.as_completed(new_ids(ids), end + 1 - time.monotonic()))
    return (readings[1] - readings[0]) / (end - start)


def beside_writers(url: str, rounds: int = 8, seconds: float = 1.0) -> dict[str, float]:
    """The writers' rate beside a waiter over their rate alone, and the waiter's share of a core."""
    rates: dict[int, list[int]] = {ids: [] for ids in (0, *AWAITED)}
    shares: dict[int, list[float]] = {ids: [] for ids in AWAITED}
    with _processes(WRITERS) as writers, _processes() as waiter:
        ready = time.monotonic() + 10  # so that every process has started, and takes one job
        wait([writers.submit(_write_until, url, ready, ready + 1) for _ in range(WRITERS)])
        waiter.submit(_task, url, *new_ids(1), 0).result()
        for turn in range(rounds):
            for ids in [*rates, *rates][turn % len(rates) :][: len(rates)]:
                start = time.monotonic() + 2.1  # by then a wait polls at its slowest
                span = start, start + seconds
                share = waiter.submit(_wait_in_vain, url, ids, *span) if ids else None
                written = [writers.submit(_write_until, url, *span) for _ in range(WRITERS)]
                rates[ids].append(sum(each.result() for each in written))
                if share:
                    shares[ids].append(share.result())
    found = {}
    for ids in shares:
        kept = [beside / alone for beside, alone in zip(rates[ids], rates[0], strict=True)]
        found |= {
            f"rate {ids}": statistics.median(kept),
            f"cpu {ids}": statistics.median(shares[ids]),
        }
    return found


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
    with _processes() as process:
        return process.submit(_run_crowd, url, count).result()

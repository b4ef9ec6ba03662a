"""Writes and reads on one store."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import redis.asyncio

from benchmarks import rivals
from benchmarks.measure import VALUE, interleaved
from result_backends import AsyncBackend, Backend, Write

ROUNDS, CALLS = 15, 100
OPERATIONS = ("write", "overwrite", "read", "read 1,000")


def new_ids(count: int) -> list[str]:
    return [str(uuid.uuid4()) for _ in range(count)]


def basics(url: str) -> dict[str, dict[str, float]]:
    """Seconds a call, by operation and rival."""
    with Backend.from_url(url) as backend:
        field = {
            "ours": rivals.ours(backend),
            "celery": rivals.celery(url),
            "bare": rivals.bare(url),
        }
        fresh = [new_ids(CALLS) for _ in range(ROUNDS + 1)]
        running = [new_ids(CALLS) for _ in range(ROUNDS + 1)]
        thousand = [task_id for ids in fresh for task_id in ids][:1000]

        def write(rival: rivals.Rival, turn: int, ids: list[list[str]], state: str) -> None:
            for task_id in ids[turn]:
                rival.write(task_id, VALUE, state)

        def read(rival: rivals.Rival, turn: int) -> None:
            assert [rival.read(task_id) for task_id in fresh[turn]] == [VALUE] * CALLS

        def read_many(rival: rivals.Rival, turn: int) -> None:
            assert rival.read_many(thousand) == [VALUE] * 1000

        def race(job: Callable[..., None], calls: int = CALLS, **fixed: Any) -> dict[str, float]:
            jobs = {name: partial(job, rival, **fixed) for name, rival in field.items()}
            return {name: seconds / calls for name, seconds in interleaved(jobs, ROUNDS).items()}

        race(write, ids=running, state="STARTED")
        measured = [
            race(write, ids=fresh, state="SUCCESS"),
            race(write, ids=running, state="SUCCESS"),
            race(read),
            race(read_many, calls=1),
        ]
    return dict(zip(OPERATIONS, measured, strict=True))


def bulk_writes(url: str) -> dict[str, float]:
    """Seconds a record, for store_many and for Celery's single writes."""
    stock = rivals.celery(url)
    ids = [new_ids(1000) for _ in range(ROUNDS + 1)]
    with Backend.from_url(url) as backend:
        jobs: dict[str, Callable[[int], object]] = {
            "ours": lambda n: backend.store_many([Write(i, VALUE, "SUCCESS") for i in ids[n]]),
            "celery": lambda n: [stock.write(i, VALUE, "SUCCESS") for i in ids[n]],
        }
        return {name: seconds / 1000 for name, seconds in interleaved(jobs, ROUNDS).items()}


def async_reads(url: str, readers: int = 64, each: int = 30) -> dict[str, float]:
    """Seconds a read with that many concurrent readers, for ours and for redis.asyncio."""
    backend, client = AsyncBackend.from_url(url), redis.asyncio.Redis.from_url(url)
    ids, bare = new_ids(readers), rivals.bare(url)
    for task_id in ids:
        backend.sync.mark_as_done(task_id, VALUE)
        bare.write(task_id, VALUE, "SUCCESS")

    async def decoded(task_id: str) -> Any:
        return (await backend.get_task_meta(task_id)).result

    async def crowd(read: Callable[[str], Awaitable[Any]]) -> None:
        async def reader(task_id: str) -> None:
            for _ in range(each):
                assert await read(task_id)

        await asyncio.gather(*map(reader, ids))

    with asyncio.Runner() as loop, backend.sync:
        jobs = {
            "ours": lambda _: loop.run(crowd(decoded)),
            "redis.asyncio": lambda _: loop.run(crowd(client.get)),
        }
        measured = interleaved(jobs, ROUNDS)
        loop.run(client.aclose())
    return {name: seconds / readers / each for name, seconds in measured.items()}


def growth(url: str) -> dict[str, float]:
    """What ten times the ids, or the payload, costs as a multiple."""
    with Backend.from_url(url) as backend:
        ids = new_ids(10_000)
        backend.store_many(Write(task_id, VALUE, "SUCCESS") for task_id in ids)

        def wait(count: int, turn: int) -> None:
            assert len([meta.result for meta in backend.as_completed(ids[:count], 60)]) == count

        def round_trip(size: int, turn: int) -> None:
            (task_id,) = new_ids(1)
            backend.mark_as_done(task_id, "x" * size)
            assert len(backend.get_task_meta(task_id).result) == size

        ratios = {}
        for name, job, small in ("ids", wait, 1000), ("payload", round_trip, 80_000):
            seconds = interleaved({"1": partial(job, small), "10": partial(job, 10 * small)}, 7)
            ratios[name] = seconds["10"] / seconds["1"]
    return ratios

"""Writes and reads on one store."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import redis.asyncio
from taskiq import AsyncResultBackend, TaskiqResult
from taskiq_redis import RedisAsyncResultBackend

from benchmarks import rivals
from benchmarks.measure import VALUE, Cost, costs, interleaved, new_ids
from result_backends import AsyncBackend, Backend, Write
from result_backends.integrations.taskiq import TaskiqBackend

ROUNDS, CALLS = 25, 200
OPERATIONS = ("write", "overwrite", "read", "read 1,000")

#: What a call costs, by operation and then by rival.
Race = dict[str, dict[str, Cost]]


def _race(
    field: Mapping[str, rivals.Rival], job: Callable[..., None], calls: int = CALLS, **fixed: Any
) -> dict[str, Cost]:
    jobs = {name: partial(job, rival, **fixed) for name, rival in field.items()}
    return costs(jobs, ROUNDS, calls)


def _write(rival: rivals.Rival, turn: int, ids: list[list[str]], state: str) -> None:
    for task_id in ids[turn]:
        rival.write(task_id, VALUE, state)


def writes_and_reads(field: Mapping[str, rivals.Rival], ids: list[list[str]]) -> Race:
    """``ids`` has new ones for each round."""
    thousand = [task_id for batch in ids for task_id in batch][:1000]

    def read(rival: rivals.Rival, turn: int) -> None:
        assert [rival.read(task_id) for task_id in ids[turn]] == [VALUE] * CALLS

    def read_many(rival: rivals.Rival, turn: int) -> None:
        assert rival.read_many(thousand) == [VALUE] * 1000

    return {
        "write": _race(field, _write, ids=ids, state="SUCCESS"),
        "read": _race(field, read),
        "read 1,000": _race(field, read_many, calls=1),
    }


def ids_for_each_round() -> list[list[str]]:
    return [new_ids(CALLS) for _ in range(ROUNDS + 1)]


def basics(url: str) -> Race:
    with Backend.from_url(url) as backend:
        field, running = {"ours": rivals.ours(backend), **rivals.peers(url)}, ids_for_each_round()
        _race(field, _write, ids=running, state="STARTED")
        measured = writes_and_reads(field, ids_for_each_round())
        return measured | {"overwrite": _race(field, _write, ids=running, state="SUCCESS")}


def taskiq(url: str, callers: int, calls: int = 256) -> Race:
    """Our Taskiq adapter and taskiq-redis, with that many concurrent callers."""
    field: dict[str, AsyncResultBackend[Any]] = {
        "ours": TaskiqBackend(url),
        "taskiq-redis": RedisAsyncResultBackend(url, result_ex_time=rivals.DAY),
    }
    result = TaskiqResult(is_err=False, return_value=VALUE, execution_time=0.1)
    ids = [new_ids(calls) for _ in range(ROUNDS + 1)]

    async def write(backend: AsyncResultBackend[Any], task_ids: list[str]) -> None:
        for task_id in task_ids:
            await backend.set_result(task_id, result)

    async def read(backend: AsyncResultBackend[Any], task_ids: list[str]) -> None:
        for task_id in task_ids:
            assert (await backend.get_result(task_id)).return_value == VALUE

    async def together(job: Any, backend: AsyncResultBackend[Any], turn: int) -> None:
        await asyncio.gather(*(job(backend, ids[turn][i::callers]) for i in range(callers)))

    with asyncio.Runner() as loop:

        def run(*arguments: Any) -> None:
            loop.run(together(*arguments))

        measured = {
            job.__name__: costs({n: partial(run, job, b) for n, b in field.items()}, ROUNDS, calls)
            for job in (write, read)
        }
        for backend in field.values():
            loop.run(backend.shutdown())
    return measured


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

"""Driving the engine's requests from an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeVar, cast

from result_backends._engine.aio import threads
from result_backends._engine.aio.lanes import ReadLane, Share, WriteLane
from result_backends._engine.calls import Call, Overdue
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEFLY
from result_backends._engine.requests import Reads, Request, WriteResult, Writes
from result_backends._model import Change, Record, TaskId, check_id
from result_backends._runtime.deadline import Queued, queued
from result_backends._runtime.threads import Workers
from result_backends.retry.loop import retry_over_time_async
from result_backends.settings import Settings

T = TypeVar("T")

_WORKERS = 16


class _Shard:
    """Holds one server's threads, so that a dead server holds up only its own ids."""

    def __init__(self, engine: Engine) -> None:
        self.reads = ReadLane(engine)
        self.writes = WriteLane(engine)
        self.workers = Workers("calls", _WORKERS)


class Dispatcher:
    """Runs awaited calls on this process's threads, of which none stays without work."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sharded = engine.store.traits.sharded
        self._shards: dict[Hashable, _Shard] = {}
        self._common = _Shard(engine)
        #: For work that never waits for the store, and so is quick while the others are all stuck.
        self._spare = Workers("overdue", 2)

    def _shard(self, task_id: TaskId) -> _Shard:
        key = self._engine.store.shard(check_id(task_id))
        return self._shards.get(key) or self._shards.setdefault(key, _Shard(self._engine))

    async def write(
        self, engine: Engine, task_id: TaskId, build: Callable[[], Change], is_outcome: bool
    ) -> WriteResult:
        """Await ``engine.write(build())``. The change is built on another thread.

        ``is_outcome`` says that it stores a ready state with no condition, and so may be spooled.
        """
        if engine.hooks.own_ensure():  # a subclass's own retry loop blocks
            return await self.whole(engine, lambda: engine.write(build(), "store_result"))
        if engine.tracing is None:
            return await self._write(engine, task_id, build, is_outcome)
        with engine.traced("store_result"):
            return await self._write(engine, task_id, build, is_outcome)

    async def _write(
        self, engine: Engine, task_id: TaskId, build: Callable[[], Change], is_outcome: bool
    ) -> WriteResult:
        asked_at, shard = monotonic(), self._shard(task_id) if self._sharded else self._common
        share = Share((copy_context(), build))
        limit, spool, cut_short = _time_limit(engine.settings), engine.spool, False
        if spool and is_outcome:
            if spool.takes_at_once(engine):
                share = await self._leave_lane(share, Overdue())
                share.tried = False
                return await self._finish_write(engine, asked_at, share, shard, cut_short)
            if cut_short := spool.asked_for:
                limit = min(limit or BRIEFLY, BRIEFLY)
        shard.writes.submit(share, limit)
        try:
            await share.future
        except Overdue as exc:
            share = await self._leave_lane(share, exc)
        if share.error is None and not engine.settings.on_event:
            result: WriteResult = share.value
            return result
        return await self._finish_write(engine, asked_at, share, shard, cut_short)

    async def _leave_lane(self, share: Share, exc: Overdue) -> Share:
        """Return a failed share with the very change that the lane has sent, if it has one."""
        failed, (_context, build) = _overdue(exc), share.item
        failed.change = share.change or await threads.run(self._spare, build, None)
        return failed

    async def _finish_write(
        self, engine: Engine, asked_at: float, share: Share, shard: _Shard, cut_short: bool
    ) -> WriteResult:
        if share.change is None:
            raise cast("BaseException", share.error)  # the arguments are bad
        request = engine.writes("store_result", [share.change])
        if cut_short and isinstance(share.error, Overdue) and type(request) is Writes:
            # It cannot be spooled after all, so it gets its time. The lane's attempt may yet land.
            share.tried, share.merged = False, True
        return (await self._finish(request, asked_at, share, [share.value], shard))[0]

    async def read(self, engine: Engine, task_id: str) -> Record | None:
        """Await ``engine.read``."""
        if engine.hooks.own_ensure():
            return await self.whole(engine, partial(engine.read, task_id, "get_task_meta"))
        if engine.tracing is None:
            return await self._read(engine, task_id)
        with engine.traced("get_task_meta"):
            return await self._read(engine, task_id)

    async def _read(self, engine: Engine, task_id: str) -> Record | None:
        asked_at, shard = monotonic(), self._shard(task_id) if self._sharded else self._common
        share = Share(task_id)
        shard.reads.submit(share, _time_limit(engine.settings))
        try:
            await share.future
        except Overdue as exc:
            share = _overdue(exc)
        record: Record | None = share.value
        if share.error is None and not engine.settings.on_event:
            return record
        request = Reads(engine, "get_task_meta", [task_id])
        found = {task_id: record} if record else {}
        return (await self._finish(request, asked_at, share, found, shard)).get(task_id)

    async def _finish(
        self,
        request: Request[T],
        asked_at: float,
        share: Share,
        answer: Any,
        shard: _Shard,
    ) -> T:
        """Finish a request whose first attempt was a share of a merged batch."""
        if not isinstance(share.error, Exception | None):
            raise share.error
        request.after(asked_at, [share.error] if share.error is not None and share.tried else [])
        if share.error is not None:
            request.in_doubt = share.merged  # a store may get part of the way through a batch
            if share.progress:  # time in which the link was at work is not time spent retrying
                request.started = max(request.started, share.progress.at)
            grace = request.settings.attempt_timeout

            async def attempt() -> Any:
                if request.first_failure is not None:
                    return request.attempt()  # raises it
                return await threads.run(
                    shard.workers, request.attempt, request.gives_up_at(), grace
                )

            try:
                answer = await retry(self._engine, request, attempt, ())
            except Exception as exc:
                raise request.failure(exc)  # noqa: B904 (failure() sets the cause)
            except asyncio.CancelledError:
                request.abandon()
                raise
        request.advance(answer)
        return request.result()

    async def whole(self, engine: Engine, call: Callable[[], T]) -> T:
        """Run all of a blocking call on a thread. It keeps its own time once it has started."""
        asked_at, limit = monotonic(), _time_limit(engine.settings)

        def work(overdue: Overdue | None) -> T:
            queued.set([Queued(asked_at, overdue)])
            return call()

        workers, deadline = self._common.workers, limit and asked_at + limit
        try:
            return await threads.run(workers, partial(work, None), deadline)
        except Overdue as exc:
            # The call fails at its first attempt, and so with the error that is usual for it.
            return await threads.run(self._spare, partial(work, exc), None)


async def retry(
    engine: Engine, call: Call, fun: Callable[..., Awaitable[T]], args: Sequence[Any]
) -> T:
    """Retry as ``engine.ensure`` does, with the sleeps on the loop."""

    async def back_off(seconds: float) -> None:
        if sleep := engine.hooks.own_sleep():
            await asyncio.to_thread(sleep, seconds)
        else:
            for nap in call.naps(seconds):
                await asyncio.sleep(nap)

    result = await retry_over_time_async(fun, args, call, back_off)
    call.succeeded()
    return result


def _time_limit(settings: Settings) -> float | None:
    """Return the seconds after which a caller stops waiting for a thread or for an attempt."""
    call_timeout = settings.call_timeout
    return None if call_timeout is None else call_timeout + settings.attempt_timeout


def _overdue(exc: Overdue) -> Share:
    """Return a share to replace one that timed out, which the lane's thread may yet write to."""
    share = Share(None)
    share.error = exc
    return share

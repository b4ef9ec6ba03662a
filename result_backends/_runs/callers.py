"""The two ways in which a run reaches its store: blocking, or awaited.

A run's steps are coroutines, so that they are written once. With ``AWAITED``, await them. With
``BLOCKING`` they never suspend, so pass them to ``run_now``.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from result_backends._engine.aio.dispatch import Dispatcher
from result_backends._engine.engine import Engine
from result_backends._engine.options import DEFAULT_OPTIONS, OPTIONAL, CallOptions
from result_backends._engine.requests import WriteResult
from result_backends._model import Change, Record
from result_backends.retry.policy import settled

T = TypeVar("T")


class Caller(Protocol):
    async def write(
        self,
        engine: Engine,
        task_id: str,
        build: Callable[[], Change],
        is_outcome: bool,
        options: CallOptions,
    ) -> WriteResult:
        """Write the change that ``build`` returns. ``is_outcome`` says that it may be spooled."""

    async def read(self, engine: Engine, task_id: str, options: CallOptions) -> Record | None:
        """Read a whole record."""

    async def call(self, engine: Engine, work: Callable[[], T]) -> T:
        """Do any other work that blocks."""

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """Finish the work even if the caller is cancelled, and only then pass that on."""


class _Blocking:
    async def write(
        self,
        engine: Engine,
        task_id: str,
        build: Callable[[], Change],
        is_outcome: bool,
        options: CallOptions,
    ) -> WriteResult:
        return engine.write(build(), "store_result", options)

    async def read(self, engine: Engine, task_id: str, options: CallOptions) -> Record | None:
        return engine.read(task_id, "get_task_meta", options)

    async def call(self, engine: Engine, work: Callable[[], T]) -> T:
        return work()

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        return await work


class _Awaited:
    async def write(
        self,
        engine: Engine,
        task_id: str,
        build: Callable[[], Change],
        is_outcome: bool,
        options: CallOptions,
    ) -> WriteResult:
        dispatcher = engine.service(Dispatcher).get()
        return await dispatcher.write(engine.using(options), task_id, build, is_outcome)

    async def read(self, engine: Engine, task_id: str, options: CallOptions) -> Record | None:
        return await engine.service(Dispatcher).get().read(engine.using(options), task_id)

    async def call(self, engine: Engine, work: Callable[[], T]) -> T:
        return await engine.service(Dispatcher).get().whole(engine, work)

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        task, cancellation = asyncio.ensure_future(work), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as exc:
                cancellation = exc
        if cancellation:
            raise cancellation from None if task.cancelled() else task.exception()
        return task.result()


BLOCKING: Caller = _Blocking()
AWAITED: Caller = _Awaited()


def run_now(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    steps.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


async def unless_down(engine: Engine, call: Callable[[CallOptions], Awaitable[T] | T]) -> T | None:
    """Make a call that a worker can do without, giving it the options to use.

    With a spool, return None if the store is down. With none, the call is an ordinary one.
    """
    spool = engine.spool
    if spool is None:
        return await settled(call(DEFAULT_OPTIONS))
    if not spool.store_is_down():
        with spool.noting_failure():
            return await settled(call(OPTIONAL))
    return None


async def call_unless_down(
    caller: Caller, engine: Engine, work: Callable[[CallOptions], T]
) -> T | None:
    """Make a blocking call that a worker can do without, as ``unless_down`` does."""
    return await unless_down(engine, lambda options: caller.call(engine, partial(work, options)))

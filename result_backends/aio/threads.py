"""Running blocking work on a thread, and awaiting it with a time limit."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, TypeVar

from result_backends._core.calls import Overdue
from result_backends._runtime.process import Workers

T = TypeVar("T")


def time_limit(call_timeout: float | None, attempt_timeout: float) -> float | None:
    """The seconds after which a caller stops waiting for a thread or for an attempt."""
    return None if call_timeout is None else call_timeout + attempt_timeout


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Run a callback on a loop from another thread, unless the loop has closed meanwhile."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Job:
    """Work for another thread, which gives it a ``value`` or an ``error`` and has it settled."""

    value: Any = None
    error: BaseException | None = None
    started = False

    def __init__(self, item: Any) -> None:
        self.item = item
        #: Done early if the caller is cancelled or runs out of time.
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()


def settle(jobs: Sequence[Job], timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
    for job in jobs:
        if not job.future.done():
            job.future.set_result(None)


def expire(jobs: Sequence[Job], even_if_started: bool = True) -> None:
    for job in jobs:
        if not job.future.done() and (even_if_started or not job.started):
            job.future.set_exception(Overdue())


async def run(
    workers: Workers, work: Callable[[], T], deadline: float | None, *, let_finish: bool = False
) -> T:
    """Run ``work`` in the caller's context. Raises ``Overdue`` at the deadline.

    With ``let_finish`` the deadline applies only to the wait for a free thread.
    """
    job, context = Job(work), copy_context()
    loop, timer = job.future.get_loop(), None
    if deadline is not None:
        timer = loop.call_later(deadline - monotonic(), expire, [job], not let_finish)

    def perform() -> None:
        if not job.future.done():
            job.started = True
            try:
                job.value = context.run(job.item)
            except BaseException as exc:
                job.error = exc
        post(loop, settle, [job], timer)

    workers.submit(perform)
    await job.future
    if job.error is not None:
        raise job.error
    value: T = job.value
    return value

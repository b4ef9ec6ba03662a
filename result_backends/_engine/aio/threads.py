"""Running blocking work on a thread, and awaiting it with a time limit."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, TypeVar

from result_backends._engine.calls import Overdue
from result_backends._runtime.deadline import Progress, progress
from result_backends._runtime.threads import Workers

T = TypeVar("T")


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Run a callback on a loop from another thread, unless the loop has closed meanwhile."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Job:
    """Work for another thread, which gives it a ``value`` or an ``error`` and has it settled."""

    value: Any = None
    error: BaseException | None = None
    #: Set once a thread has taken it up.
    progress: Progress | None = None

    def __init__(self, item: Any) -> None:
        self.item = item
        #: Done early if the caller is cancelled or runs out of time.
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()


def settle(jobs: Sequence[Job], timer: Timer | None) -> None:
    if timer is not None:
        timer.cancel()
    for job in jobs:
        if not job.future.done():
            job.future.set_result(None)


class Timer:
    """Fails jobs with ``Overdue`` at a deadline, or once they have had no progress for ``grace``.

    With a ``grace`` of None, a job that has started may take as long as it likes.
    """

    def __init__(self, jobs: Sequence[Job], seconds: float, grace: float | None) -> None:
        self._jobs = jobs
        self._grace = grace
        self._handle = asyncio.get_running_loop().call_later(seconds, self._expire)

    def cancel(self) -> None:
        self._handle.cancel()

    def _expire(self) -> None:
        waiting = [job for job in self._jobs if not job.future.done()]
        if waiting and (moving := waiting[0].progress):  # one thread serves them all
            if self._grace is None:
                return
            if (left := moving.at + self._grace - monotonic()) > 0:
                self._handle = asyncio.get_running_loop().call_later(left, self._expire)
                return
        for job in waiting:
            job.future.set_exception(Overdue())


async def run(
    workers: Workers, work: Callable[[], T], deadline: float | None, grace: float | None = None
) -> T:
    """Run ``work`` in the caller's context, under a ``Timer``."""
    job, context = Job(work), copy_context()
    loop = job.future.get_loop()
    timer = None if deadline is None else Timer([job], deadline - monotonic(), grace)

    def perform() -> None:
        if not job.future.done():
            job.progress = Progress()
            context.run(progress.set, job.progress)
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

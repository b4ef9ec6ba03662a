"""A wait's readings, awaited."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator

from result_backends.aio.merging import post
from result_backends.backend import Backend
from result_backends.meta import TaskMeta
from result_backends.waiting import News, Wait


class _Mailbox:
    """A queue from the watcher's thread to one task; a tenth the size of an ``asyncio.Queue``."""

    __slots__ = ("_loop", "_ringing", "_sleeper", "news")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sleeper: asyncio.Future[None] | None = None
        self._ringing = False
        self.news: list[News] = []

    def put(self, news: News) -> None:
        self.news.append(news)
        if not self._ringing:
            self._ringing = True
            post(self._loop, self._ring)

    def _ring(self) -> None:
        self._ringing = False
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    def take(self) -> list[News]:
        taken = self.news[:]
        del self.news[: len(taken)]
        return taken

    async def sleep(self, timeout: float | None) -> None:
        self._sleeper = self._loop.create_future()
        timer = None if timeout is None else self._loop.call_later(timeout, self._ring)
        try:
            await self._sleeper
        finally:
            if timer is not None:
                timer.cancel()


async def readings(backend: Backend, wait: Wait) -> AsyncGenerator[TaskMeta, None]:
    if not wait.pending:
        return
    mailbox = _Mailbox()
    wait.post = mailbox.put
    watcher = backend._watcher.get()
    try:
        watcher.add(wait)
        while wait.pending:
            left = wait.time_left()
            if not mailbox.news:
                if left == 0:
                    raise wait.timed_out()
                await mailbox.sleep(left)
            for news in mailbox.take():
                if (meta := wait.take(news)) is not None:
                    yield meta
    finally:
        if wait.pending:
            watcher.remove(wait)

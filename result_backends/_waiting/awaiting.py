"""A wait's readings, awaited."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator

from result_backends._engine.aio.threads import post
from result_backends._waiting.waiting import News, Wait
from result_backends._waiting.watcher import Watcher
from result_backends.meta import TaskMeta


class _Mailbox:
    """A queue from the watcher's thread to one task; a tenth the size of an ``asyncio.Queue``."""

    __slots__ = ("_loop", "_sleeper", "_wake_posted", "news")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sleeper: asyncio.Future[None] | None = None
        self._wake_posted = False
        self.news: list[News] = []

    def put(self, news: News) -> None:
        self.news.append(news)
        if not self._wake_posted:
            self._wake_posted = True
            post(self._loop, self._wake)

    def _wake(self) -> None:
        self._wake_posted = False
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    def take(self) -> list[News]:
        taken = self.news[:]
        del self.news[: len(taken)]
        return taken

    async def sleep(self, timeout: float | None) -> None:
        self._sleeper = self._loop.create_future()
        timer = None if timeout is None else self._loop.call_later(timeout, self._wake)
        try:
            await self._sleeper
        finally:
            if timer is not None:
                timer.cancel()


async def readings(wait: Wait) -> AsyncGenerator[TaskMeta, None]:
    if not wait.pending:
        return
    mailbox = _Mailbox()
    wait.post = mailbox.put
    watcher = wait.engine.service(Watcher).get()
    try:
        with wait.traced():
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

"""Carrying awaited calls to worker threads, and merging those that are pending together.

A merged batch gets one attempt. After a failure each caller retries alone, on its own deadline,
and sleeps on its own loop, so that no caller can hold up or fail another for long.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from result_backends.batches import read_batches, write_batches
from result_backends.calls import Call, Overdue, asked_at
from result_backends.operations import Operations
from result_backends.process import Workers
from result_backends.records import Change

_WORKERS = 16


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Run a callback on a loop from another thread, unless the loop has closed meanwhile."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Request:
    """One caller's share of a batch. It ends with ``value`` or ``error``, and sets ``future``."""

    __slots__ = ("error", "future", "item", "merged", "sent", "value")

    def __init__(self, item: Any) -> None:
        self.item = item
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.value: Any = None
        self.error: BaseException | None = None
        self.sent = False
        self.merged = False


def _settle(requests: Sequence[Request], timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
    for request in requests:
        if not request.future.done():
            request.future.set_result(None)


def _expire(requests: Sequence[Request], even_if_sent: bool) -> None:
    for request in requests:
        if not request.future.done() and (even_if_sent or not request.sent):
            request.future.set_exception(Overdue("the store did not answer in time"))


class Lane:
    """Runs ``serve`` on one thread, each time with every request that has queued up meanwhile."""

    def __init__(
        self, name: str, serve: Callable[[list[Request]], None], limit: float | None
    ) -> None:
        self._serve = serve
        self._limit = limit
        self._worker = Workers(name, 1)
        self._gathering: WeakKeyDictionary[asyncio.AbstractEventLoop, list[Request]] = (
            WeakKeyDictionary()
        )
        self._queued: deque[tuple[list[Request], asyncio.TimerHandle | None]] = deque()

    def submit(self, request: Request) -> None:
        loop = request.future.get_loop()
        requests = self._gathering.get(loop)
        if requests is None:
            requests = self._gathering[loop] = []
            loop.call_soon(self._hand_over, loop)
        requests.append(request)

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        requests = self._gathering.pop(loop)
        timer = (
            None if self._limit is None else loop.call_later(self._limit, _expire, requests, True)
        )
        self._queued.append((requests, timer))
        self._worker.submit(self._drain)

    def _drain(self) -> None:
        groups = [self._queued.popleft() for _ in range(len(self._queued))]
        live = [request for group, _ in groups for request in group if not request.future.done()]
        try:
            self._serve(live)
        except BaseException as exc:
            _fail(live, exc)
        for requests, timer in groups:
            post(requests[0].future.get_loop(), _settle, requests, timer)


def _fail(requests: Sequence[Request], exc: BaseException) -> None:
    for request in requests:
        request.error = exc
        request.merged = len(requests) > 1


class Threads:
    """One process's threads for one backend. None runs while there is nothing to do."""

    def __init__(self, backend: Operations) -> None:
        self._backend = backend
        settings = backend.settings
        timeout = settings.call_timeout
        self._limit = None if timeout is None else timeout + settings.attempt_timeout
        self.reads = Lane("reads", self._serve_reads, self._limit)
        self.writes = Lane("writes", self._serve_writes, self._limit)
        self._workers = Workers("calls", _WORKERS)

    def _serve_reads(self, requests: list[Request]) -> None:
        by_id: dict[str, list[Request]] = {}
        for request in requests:
            by_id.setdefault(request.item, []).append(request)
        for task_ids in read_batches(self._backend, list(by_id)):
            try:
                found = self._backend._attempt_read(task_ids)
            except Exception as exc:
                _fail([request for task_id in task_ids for request in by_id[task_id]], exc)
            else:
                for task_id in task_ids:
                    for request in by_id[task_id]:
                        request.value = found.get(task_id)

    def _serve_writes(self, requests: list[Request]) -> None:
        ready = list(self._encode(requests))
        changes: list[Change] = [request.item for request in ready]
        for indexes in write_batches(self._backend, changes):
            batch = [ready[index] for index in indexes if not ready[index].future.done()]
            for request in batch:
                request.sent = True
            try:
                accepted = (
                    self._backend._write([request.item for request in batch]) if batch else []
                )
            except Exception as exc:
                _fail(batch, exc)
            else:
                for request, ok in zip(batch, accepted, strict=True):
                    request.value = ok

    def _encode(self, requests: list[Request]) -> Iterator[Request]:
        """Turn each request's arguments into its ``Change``, off the loop."""
        for request in requests:
            try:
                request.item = self._backend._prepare(*request.item)
            except Exception as exc:
                request.error = exc
            else:
                yield request

    async def run(self, job: Callable[[], Any], call: Call, *, whole: bool = False) -> Any:
        """Run one attempt of ``call`` on a worker thread, or with ``whole``, all of it.

        A whole call keeps its own time once it has started, and may rightly take long.
        """
        request = Request(None)
        loop = request.future.get_loop()
        timer = None
        if self._limit is not None:
            left = call.started + self._limit - monotonic()
            timer = loop.call_later(left, _expire, [request], not whole)

        def work() -> None:
            if not request.future.done():
                request.sent = True
                token = asked_at.set([call.started] if whole else None)
                try:
                    request.value = job()
                except BaseException as exc:
                    request.error = exc
                asked_at.reset(token)
            post(loop, _settle, [request], timer)

        self._workers.submit(work)
        await request.future
        if request.error is not None:
            raise request.error
        return request.value

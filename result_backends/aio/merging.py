"""Carrying awaited calls to worker threads, and merging those that are pending together.

A merged batch gets one attempt. After a failure each caller retries alone, on its own deadline,
and sleeps on its own loop, so that no caller can hold up or fail another for long. Each shard
has its own threads, and later calls overtake a batch that has stalled.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from result_backends.batches import read_batches, write_batches
from result_backends.calls import Call, Overdue, asked_at
from result_backends.operations import Operations
from result_backends.process import Workers
from result_backends.records import Change, check_id

_WORKERS = 16


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Run a callback on a loop from another thread, unless the loop has closed meanwhile."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Request:
    """One caller's share of a batch. It ends with ``value`` or ``error``, and sets ``future``."""

    __slots__ = ("blameless", "error", "future", "item", "merged", "sent", "value")

    def __init__(self, item: Any) -> None:
        self.item = item
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.value: Any = None
        self.error: BaseException | None = None
        self.sent = False
        self.merged = False
        #: Whether ``error`` may be another caller's, and so counts as no attempt of this one.
        self.blameless = False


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


def _release(requests: Iterable[Request], exc: Exception) -> None:
    """Let unsent requests go on alone, instead of each batch waiting out the one before."""
    for request in requests:
        request.error, request.blameless = exc, True


class _Runner:
    """A lane's thread."""

    def __init__(self, name: str) -> None:
        self.thread = Workers(name, 1)
        #: When its present batch began, or None between batches.
        self.since: float | None = None


class Lane:
    """Runs ``serve`` on one thread, each time with every request that has queued up meanwhile.

    ``serve`` yields after each batch. One that takes longer than ``patience`` keeps its thread,
    and the lane gets a new one.
    """

    def __init__(
        self,
        name: str,
        serve: Callable[[list[Request]], Iterator[None]],
        limit: float | None,
        patience: float,
    ) -> None:
        self._name = name
        self._serve = serve
        self._limit = limit
        self._patience = patience
        self._runner = _Runner(name)
        self._drains = 0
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
        runner = self._runner
        runner.thread.submit(partial(self._drain, runner))
        self._overtake(loop, self._drains)

    def _overtake(self, loop: asyncio.AbstractEventLoop, drains: int) -> None:
        """Keep an eye on the batch that the queue is waiting for."""
        since = self._runner.since
        if since is None or drains != self._drains or not self._queued:
            return
        if (left := since + self._patience - monotonic()) > 0:
            loop.call_later(left, self._overtake, loop, drains)
        else:
            runner = self._runner = _Runner(self._name)
            runner.thread.submit(partial(self._drain, runner))

    def _drain(self, runner: _Runner) -> None:
        if runner is not self._runner:
            return
        self._drains += 1
        runner.since = monotonic()
        groups = []
        with suppress(IndexError):
            for _ in range(len(self._queued)):
                groups.append(self._queued.popleft())
        live = [request for group, _ in groups for request in group if not request.future.done()]
        try:
            for _ in self._serve(live):
                runner.since = monotonic()
        except BaseException as exc:
            for request in live:
                request.error, request.merged = exc, len(live) > 1
        runner.since = None
        for requests, timer in groups:
            post(requests[0].future.get_loop(), _settle, requests, timer)


class Shards:
    """One process's threads for one backend: a set for each shard, and one for whole calls."""

    def __init__(self, backend: Operations) -> None:
        self._backend = backend
        self._sharded = backend._overrides("_shard")
        self._threads: dict[Hashable, Threads] = {}
        self.common = Threads(backend)

    def of(self, task_id: str) -> Threads:
        if not self._sharded:
            return self.common
        shard = self._backend._shard(check_id(task_id))
        return self._threads.get(shard) or self._threads.setdefault(shard, Threads(self._backend))


class Threads:
    """None runs while there is nothing to do."""

    def __init__(self, backend: Operations) -> None:
        self._backend = backend
        settings = backend.settings
        timeout = settings.call_timeout
        self._limit = None if timeout is None else timeout + settings.attempt_timeout
        patience = min(1.0, settings.attempt_timeout / 10)
        self.reads = Lane("reads", self._serve_reads, self._limit, patience)
        self.writes = Lane("writes", self._serve_writes, self._limit, patience)
        self._workers = Workers("calls", _WORKERS)

    def _fail(self, batch: Sequence[Request], exc: Exception) -> bool:
        """Returns whether the fault is the server's, so that further batches would meet it too."""
        broken = self._backend._is_connection_error(exc)
        for request in batch:
            request.error = exc
            request.merged = len(batch) > 1
            request.blameless = request.merged and not broken
        return broken

    def _serve_reads(self, requests: list[Request]) -> Iterator[None]:
        by_id: dict[str, list[Request]] = {}
        for request in requests:
            by_id.setdefault(request.item, []).append(request)
        batches = read_batches(self._backend, list(by_id))
        for task_ids in batches:
            try:
                found = self._backend._attempt_read(task_ids)
            except Exception as exc:
                if self._fail([request for i in task_ids for request in by_id[i]], exc):
                    _release((r for rest in batches for i in rest for r in by_id[i]), exc)
            else:
                for task_id in task_ids:
                    for request in by_id[task_id]:
                        request.value = found.get(task_id)
            yield

    def _serve_writes(self, requests: list[Request]) -> Iterator[None]:
        ready = list(self._encode(requests))
        changes: list[Change] = [request.item for request in ready]
        batches = write_batches(self._backend, changes)
        for indexes in batches:
            batch = [ready[index] for index in indexes if not ready[index].future.done()]
            for request in batch:
                request.sent = True
            try:
                accepted = (
                    self._backend._write([request.item for request in batch]) if batch else []
                )
            except Exception as exc:
                if self._fail(batch, exc):
                    _release((ready[index] for rest in batches for index in rest), exc)
            else:
                for request, ok in zip(batch, accepted, strict=True):
                    request.value = ok
            yield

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

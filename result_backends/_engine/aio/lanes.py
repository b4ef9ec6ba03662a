"""Merging the awaited reads, or writes, that are pending together into one batch.

A merged batch gets one attempt. After a failure each caller retries alone, on its own deadline,
and sleeps on its own loop, so that no caller can hold up or fail another for long.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic

from result_backends._engine.aio.threads import Job, Timer, post, settle
from result_backends._engine.batches import read_batches, write_batches
from result_backends._engine.engine import Engine
from result_backends._engine.requests import REFUSED, STORED
from result_backends._model import Change
from result_backends._runtime.deadline import Progress, progress
from result_backends._runtime.threads import Workers


class Share(Job):
    """Holds one caller's part of a batch.

    Its item is an id to read, or a context and the function that makes a ``Change`` in it.
    """

    change: Change | None = None
    #: Whether the batch that failed held other callers' shares too.
    merged = False
    #: False if ``error`` may be another caller's fault, and so is not an attempt of this one.
    tried = True


class _Runner:
    """Holds a lane's thread."""

    def __init__(self, name: str) -> None:
        self.thread = Workers(name, 1)
        #: When its present batch began, or None between batches.
        self.since: float | None = None


class Lane(ABC):
    """Serves, on one thread, all the shares that have queued up since its last round.

    If a batch stalls, it keeps that thread and the lane goes on with a new one.
    """

    name: str

    def __init__(self, engine: Engine) -> None:
        self._store = engine.store
        self._outage = engine.outage
        self._attempt_timeout = engine.settings.attempt_timeout
        self._stalled_after = min(1.0, self._attempt_timeout / 10)
        self._runner = _Runner(self.name)
        self._rounds = 0
        #: The shares of each loop's present turn, by their time limit.
        self._gathering: dict[asyncio.AbstractEventLoop, dict[float | None, list[Share]]] = {}
        self._queued: deque[tuple[list[Share], Timer | None]] = deque()

    @abstractmethod
    def _serve(self, shares: list[Share]) -> Iterator[bool]:
        """Give each share its value or error, and yield whether each batch succeeded."""

    def submit(self, share: Share, limit: float | None) -> None:
        loop = share.future.get_loop()
        gathered = self._gathering.get(loop)
        if gathered is None:
            gathered = self._gathering[loop] = defaultdict(list)
            loop.call_soon(self._hand_over, loop)
        gathered[limit].append(share)

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        for limit, shares in self._gathering.pop(loop).items():
            timer = None if limit is None else Timer(shares, limit, self._longest_stall(limit))
            self._queued.append((shares, timer))
        runner = self._runner
        runner.thread.submit(partial(self._round, runner))
        self._replace_if_stalled(loop, self._rounds)

    def _longest_stall(self, limit: float) -> float:
        """Return how long a caller with this time limit waits for a transfer that has stalled."""
        # Twice, so that an attempt which stalls late in a transfer fails first, and is retried.
        return limit if limit < self._attempt_timeout else 2 * self._attempt_timeout

    def _replace_if_stalled(self, loop: asyncio.AbstractEventLoop, rounds: int) -> None:
        since = self._runner.since
        if since is None or rounds != self._rounds or not self._queued:
            return
        if (left := since + self._stalled_after - monotonic()) > 0:
            loop.call_later(left, self._replace_if_stalled, loop, rounds)
        else:
            runner = self._runner = _Runner(self.name)
            runner.thread.submit(partial(self._round, runner))

    def _round(self, runner: _Runner) -> None:
        if runner is not self._runner:
            return
        self._rounds += 1
        runner.since = monotonic()
        groups = []
        with suppress(IndexError):
            for _ in range(len(self._queued)):
                groups.append(self._queued.popleft())
        live = [share for group, _ in groups for share in group if not share.future.done()]
        moving = Progress()
        progress.set(moving)
        for share in live:
            share.progress = moving
        try:
            for succeeded in self._serve(live):
                runner.since = monotonic()
                if succeeded:
                    moving.at = runner.since
                    self._outage.answered()
        except BaseException as exc:
            for share in live:
                share.error, share.merged = exc, len(live) > 1
        runner.since = None
        for shares, timer in groups:
            post(shares[0].future.get_loop(), settle, shares, timer)

    def _fail(self, batch: Sequence[Share], exc: Exception, unsent: Iterable[Share]) -> None:
        broken = self._store.classify(exc).broken
        for share in batch:
            share.error = exc
            share.merged = len(batch) > 1
            share.tried = broken or not share.merged
        if broken:
            # Each later batch would wait for the same fault, so their callers go on alone.
            for share in unsent:
                share.error, share.tried = exc, False


class ReadLane(Lane):
    name = "reads"

    def _serve(self, shares: list[Share]) -> Iterator[bool]:
        by_id: dict[str, list[Share]] = {}
        for share in shares:
            by_id.setdefault(share.item, []).append(share)
        batches = read_batches(self._store, list(by_id))
        for task_ids in batches:
            try:
                found = {record.task_id: record for record in self._store.read(task_ids)}
            except Exception as exc:
                unsent = (share for rest in batches for i in rest for share in by_id[i])
                self._fail([share for i in task_ids for share in by_id[i]], exc, unsent)
                yield False
            else:
                for task_id in task_ids:
                    for share in by_id[task_id]:
                        share.value = found.get(task_id)
                yield True


class WriteLane(Lane):
    name = "writes"

    def _serve(self, shares: list[Share]) -> Iterator[bool]:
        ready: list[Share] = []
        changes: list[Change] = []
        for share in shares:
            try:
                share.change = Context.run(*share.item)  # encodes the value here, off the loop
            except Exception as exc:
                share.error = exc
            else:
                ready.append(share)
                changes.append(share.change)
        batches = write_batches(self._store, changes)
        for indexes in batches:
            wanted = [index for index in indexes if not ready[index].future.done()]
            try:
                accepted = self._store.write([changes[i] for i in wanted]) if wanted else []
            except Exception as exc:
                unsent = (ready[index] for rest in batches for index in rest)
                self._fail([ready[index] for index in wanted], exc, unsent)
                yield False
            else:
                for index, ok in zip(wanted, accepted, strict=True):
                    ready[index].value = STORED if ok else REFUSED
                yield bool(wanted)

"""Writes, reads and other steps, as work that is done one attempt at a time.

They hold no loop, so the blocking one in ``Engine.finish`` and the awaited one in ``aio`` drive
the same objects, and end in the same results, events and errors.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from enum import Enum, auto
from typing import Any, Generic, Self, TypeVar

from result_backends._engine.batches import BatchSize, read_batches, write_batches
from result_backends._engine.calls import Call, CallContext
from result_backends._model import Change, Record, is_internal, is_internal_id
from result_backends._model.past import token_mark, with_own_mark
from result_backends._runtime import clock, deadline
from result_backends.errors import BackendError, BackendGetMetaError, BackendStoreError

T = TypeVar("T")


class WriteResult(Enum):
    """Says what became of a write. It is true unless the write was refused."""

    STORED = auto()
    REFUSED = auto()
    #: It waits on disk, and the store has yet to accept or refuse it.
    SPOOLED = auto()

    def __bool__(self) -> bool:
        return self is not REFUSED


STORED, REFUSED, SPOOLED = WriteResult


class Request(Call, Generic[T]):
    """Holds a call's work, which is done in batches."""

    #: What the next attempt works on. It is empty once the request is done.
    batch: Sequence[Any]
    sent_at = math.inf

    def after(self, started: float, failed: list[Exception]) -> Self:
        """Take over a call that began earlier, and the error of its first attempt, if any.

        That is taken out of the list, so that the caller's frame and its traceback make no cycle.
        """
        self.started = self.began = self.asked_at = min(started, self.started)
        if failed:
            self.first_failure = failed.pop()
        return self

    def attempt(self) -> Any:
        if self.first_failure is not None:
            try:
                raise self.first_failure
            finally:
                self.first_failure = None
        self.sent_at = clock.monotonic()
        limit = self.attempt_limit
        answer = self.send() if limit is None else copy_context().run(self._send_within, limit)
        self.outage.answered()
        return answer

    def succeeded(self) -> None:
        """Do nothing, since only ``attempt`` can tell the store's answer from the spool's."""

    def _send_within(self, seconds: float) -> Any:
        deadline.limit.set(seconds)
        return self.send()

    @abstractmethod
    def send(self) -> Any:
        """Try the batch once. The caller may have stopped waiting by the time that this ends."""

    @abstractmethod
    def advance(self, answer: Any) -> None:
        """Keep what an attempt returned, and move on to the next batch."""

    @abstractmethod
    def result(self) -> T:
        """End the call, once no batch is left."""

    def abandon(self) -> None:
        """Clean up after an error or an interruption that leaves batches unsent."""


class SingleStep(Request[T]):
    """Calls one of the store's other methods, such as ``delete`` or ``scan``."""

    def __init__(self, engine: CallContext, operation: str, method: Callable[..., T]) -> None:
        super().__init__(engine, operation)
        self.batch = [method]

    def send(self) -> Any:
        return self.batch[0]()

    def advance(self, answer: T) -> None:
        self._answer, self.batch = answer, ()

    def result(self) -> T:
        self.finished()
        return self._answer


class Batched(Request[T]):
    """Sends a batch that times out again in parts."""

    def __init__(
        self, engine: CallContext, operation: str, batches: Iterator[Sequence[Any]]
    ) -> None:
        super().__init__(engine, operation)
        self._later = batches
        self._size = BatchSize(self.settings.attempt_timeout)
        #: What is left of a batch that has been split.
        self._rest: Sequence[Any] = ()
        self.batch = next(batches, ())

    def pause(self, exc: Exception) -> float | None:
        delay = super().pause(exc)
        if delay is not None and self._size.failed(len(self.batch), self._seconds(), exc):
            self.in_doubt = True  # whatever the error, a store may have got part of the way
            self._take([*self.batch, *self._rest])
        return delay

    def next_batch(self) -> None:
        self._size.succeeded(len(self.batch), self._seconds())
        if not self._rest:
            self.in_doubt = False
        self._take(self._rest or next(self._later, ()))
        if self.batch:
            self.start_afresh()

    def _take(self, items: Sequence[Any]) -> None:
        self.batch, self._rest = items[: self._size.most], items[self._size.most :]

    def _seconds(self) -> float:
        return clock.monotonic() - self.sent_at


class Writes(Batched[list[WriteResult]]):
    """Sends changes. Its batches are indexes into ``changes``."""

    def __init__(self, engine: CallContext, operation: str, changes: Sequence[Change]) -> None:
        super().__init__(engine, operation, write_batches(engine.store, changes))
        self.changes = changes
        self._forgotten = engine.forgotten
        #: What became of each change, or None while that is not known.
        self.results: list[Any] = [None] * len(changes)

    def send(self) -> Sequence[WriteResult]:
        return self.to_each_change(self._store)

    def to_each_change(
        self, send: Callable[[Sequence[Change]], Sequence[WriteResult]]
    ) -> Sequence[WriteResult]:
        """Send the batch's changes, but refuse any whose task was forgotten since a failure."""
        changes = self.changes
        if len(self.batch) < len(changes):
            changes = [changes[index] for index in self.batch]
        if not (self.failures and self._forgotten):
            return send(changes)
        gone = [self._forgotten.since(self.asked_at, c.record.task_id) for c in changes]
        wanted = [change for change, is_gone in zip(changes, gone, strict=True) if not is_gone]
        results = iter(send(wanted) if wanted else ())
        return [REFUSED if is_gone else next(results) for is_gone in gone]

    def _store(self, changes: Sequence[Change]) -> list[WriteResult]:
        accepted = self.store.write(list(map(_sent_again, changes)) if self.in_doubt else changes)
        if (self.failures or self.in_doubt) and not all(accepted):
            accepted = self._with_lost_replies(changes, accepted)
        return [STORED if ok else REFUSED for ok in accepted]

    def _with_lost_replies(self, changes: Sequence[Change], accepted: Sequence[bool]) -> list[bool]:
        """Count a refused change as accepted if it was its own earlier attempt that refused it."""
        pairs = list(zip(changes, accepted, strict=True))
        refused = [change.record.task_id for change, ok in pairs if not ok]
        stored = {head.task_id: head for head in self.store.heads(refused, True)}
        return [ok or _has_landed(c, stored.get(c.record.task_id)) for c, ok in pairs]

    def advance(self, answer: Sequence[WriteResult]) -> None:
        for index, result in zip(self.batch, answer, strict=True):
            self.results[index] = result
        self.next_batch()

    def result(self) -> list[WriteResult]:
        if self.settings.on_event:
            pairs = zip(self.changes, self.results, strict=True)
            refused = [change.record.task_id for change, result in pairs if not result]
            self.finished(refused=sum(not is_internal_id(task_id) for task_id in refused))
        return self.results

    def finished(self, exc: BaseException | None = None, **outcome: Any) -> None:
        if self.settings.on_event:
            pairs = zip(self.changes, self.results, strict=True)
            # A record that is copied or rewritten as it is gives its task no new state.
            states = (c.record.state for c, result in pairs if result and not c.verbatim)
            outcome["states"] = Counter(state for state in states if not is_internal(state))
        super().finished(exc, **outcome)

    def error(self, reason: str) -> BackendError:
        record = self.changes[self.batch[0]].record
        if is_internal_id(record.task_id):
            return super().error(reason)
        error = BackendStoreError(record.task_id, record.state, reason)
        # A store may get part of the way through a batch.
        error.outcome_unknown = self.in_doubt or len(self.batch) > 1
        return error


def _sent_again(change: Change) -> Change:
    if change.verbatim or change.deletes or is_internal_id(change.record.task_id):
        return change
    return change._replace(record=with_own_mark(change.record))


def _has_landed(change: Change, stored: Record | None) -> bool:
    if stored is None:
        return change.deletes
    # A rewrite may keep its record's token, which is also that record's first.
    token = change.record.token
    was_earlier = token == stored.first_token or token_mark(token) in (stored.past or "")
    return token == stored.token or (was_earlier and token != change.if_token)


class Reads(Batched[dict[str, Record]]):
    """Reads records, or their heads. Those that arrive before a failure are not read again."""

    def __init__(
        self,
        engine: CallContext,
        operation: str,
        task_ids: Sequence[str],
        heads: bool = False,
        fresh: bool = False,
    ) -> None:
        super().__init__(engine, operation, read_batches(engine.store, task_ids))
        self._heads, self._fresh = heads, fresh
        #: The ids that have been read so far, and the records among them.
        self.done: list[str] = []
        self.found: dict[str, Record] = {}
        self._arrived: dict[str, Record] = {}

    def send(self) -> dict[str, Record]:
        arrived = self._arrived = {}
        read = self.store.heads if self._heads else self.store.read
        for record in read(self.batch, self._fresh):
            arrived[record.task_id] = record
        return arrived

    def next_delay(self, exc: Exception) -> float | None:
        arrived, self._arrived = dict(self._arrived), {}
        if 0 < len(arrived) < len(self.batch):
            self.found |= arrived
            self.done += arrived
            self.batch = [task_id for task_id in self.batch if task_id not in arrived]
            self.start_afresh()
        return super().next_delay(exc)

    def advance(self, answer: dict[str, Record]) -> None:
        self.found |= answer
        self.done += self.batch
        self._arrived = {}
        self.next_batch()

    def result(self) -> dict[str, Record]:
        if self.settings.on_event:
            tasks = (r for key, r in self.found.items() if not is_internal_id(key))
            self.finished(sources=Counter(r.source or self.store.traits.name for r in tasks))
        return self.found

    def error(self, reason: str) -> BackendError:
        if is_internal_id(self.batch[0]):
            return super().error(reason)
        return BackendGetMetaError(self.batch[0], reason)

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
from typing import Any, Generic, Literal, Self, TypeVar

from result_backends._engine.batches import BatchSize, read_batches, write_batches
from result_backends._engine.calls import Call, EngineView
from result_backends._engine.store import Store
from result_backends._model import Change, Draft, Record, finished, is_internal_id
from result_backends._runtime import clock, deadline
from result_backends.errors import BackendError, BackendGetMetaError, BackendStoreError

T = TypeVar("T")


class Request(Call, Generic[T]):
    #: What the next attempt works on. It is empty once the request is done.
    batch: Sequence[Any]
    sent_at = math.inf

    def after(self, started: float, failed: list[Exception]) -> Self:
        """Take over a call that began earlier, and the error of its first attempt, if any.

        That is taken out of the list, so that the caller's frame and its traceback make no cycle.
        """
        self.started = self.began = min(started, self.started)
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
        hurry = self.hurry
        answer = self.send() if hurry is None else copy_context().run(self._send_within, hurry)
        self.outage.answered()
        return answer

    def succeeded(self) -> None:
        """Nothing, since only ``attempt`` can tell the store's answer from the spool's."""

    def _send_within(self, seconds: float) -> Any:
        deadline.hurry.set(seconds)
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
        """Hear that the call ends with batches left, by an error or an interruption."""


class Step(Request[T]):
    """One of the store's other methods, such as ``delete`` or ``scan``."""

    def __init__(self, engine: EngineView, operation: str, method: Callable[..., T]) -> None:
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
    """Work in batches. One that times out is sent again in parts."""

    def __init__(
        self, engine: EngineView, operation: str, batches: Iterator[Sequence[Any]]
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


class Writes(Batched[list[bool]]):
    """Its batches are indexes into ``changes``."""

    def __init__(self, engine: EngineView, operation: str, changes: Sequence[Change]) -> None:
        super().__init__(engine, operation, write_batches(engine.store, changes))
        self.changes = changes
        #: For each change: accepted, refused, or None while that is not known.
        self.outcomes: list[Any] = [None] * len(changes)

    def send(self) -> Sequence[bool]:
        changes = self.changes
        if len(self.batch) < len(changes):
            changes = [changes[index] for index in self.batch]
        accepted = self.store.write(changes)
        if not (self.failures or self.in_doubt) or all(accepted):
            return accepted
        # An earlier attempt may have landed and lost its reply, and so be what refused this one.
        records = [change.record for change in changes]
        refused = [record.task_id for record, ok in zip(records, accepted, strict=True) if not ok]
        stored = self.store.heads(refused, True)
        tokens = {token for record in stored for token in (record.first_token, record.token)}
        return [ok or record.token in tokens for record, ok in zip(records, accepted, strict=True)]

    def advance(self, answer: Sequence[bool]) -> None:
        for index, accepted in zip(self.batch, answer, strict=True):
            self.outcomes[index] = accepted
        self.next_batch()

    def result(self) -> list[bool]:
        if self.settings.on_event:
            pairs = zip(self.changes, self.outcomes, strict=True)
            refused = [change.record.task_id for change, accepted in pairs if not accepted]
            self.finished(refused=sum(not is_internal_id(task_id) for task_id in refused))
        return self.outcomes

    def error(self, reason: str) -> BackendError:
        record = self.changes[self.batch[0]].record
        if is_internal_id(record.task_id):
            return super().error(reason)
        error = BackendStoreError(record.task_id, record.state, reason)
        # A store may get part of the way through a batch.
        error.outcome_unknown = self.in_doubt or len(self.batch) > 1
        return error


def read_once(store: Store, task_ids: Sequence[str], fresh: bool = False) -> dict[str, Record]:
    return {record.task_id: record for record in store.read(task_ids, fresh)}


class Reads(Batched[dict[str, Any]]):
    """Its batches are ids. Records that a store yields before it fails are not asked for again.

    ``method`` names the one of the store's that is used, and so says what the result holds.
    """

    def __init__(
        self,
        engine: EngineView,
        operation: str,
        task_ids: Sequence[str],
        method: Literal["read", "drafts", "heads"] = "read",
        fresh: bool = False,
    ) -> None:
        super().__init__(engine, operation, read_batches(engine.store, task_ids))
        self._method, self._fresh = method, fresh
        #: The ids that have been read so far, and the records among them.
        self.done: list[str] = []
        self.found: dict[str, Draft] = {}
        self._arrived: dict[str, Draft] = {}

    def send(self) -> dict[str, Draft]:
        arrived = self._arrived = {}
        for record in getattr(self.store, self._method)(self.batch, self._fresh):
            arrived[record[0]] = record
        return arrived

    def next_delay(self, exc: Exception) -> float | None:
        arrived, self._arrived = dict(self._arrived), {}
        if 0 < len(arrived) < len(self.batch):
            self.found |= arrived
            self.done += arrived
            self.batch = [task_id for task_id in self.batch if task_id not in arrived]
            self.start_afresh()
        return super().next_delay(exc)

    def advance(self, answer: dict[str, Draft]) -> None:
        self.found |= answer
        self.done += self.batch
        self._arrived = {}
        self.next_batch()

    def result(self) -> dict[str, Draft]:
        if self.settings.on_event:
            tasks = (finished(r) for key, r in self.found.items() if not is_internal_id(key))
            self.finished(sources=Counter(r.source or self.store.traits.name for r in tasks))
        return self.found

    def error(self, reason: str) -> BackendError:
        if is_internal_id(self.batch[0]):
            return super().error(reason)
        return BackendGetMetaError(self.batch[0], reason)

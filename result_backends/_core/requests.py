"""Writes, reads and other steps, as work that is done one attempt at a time.

They hold no loop, so the blocking one in ``Engine.finish`` and the awaited one in ``aio`` drive
the same objects, and end in the same results, events and errors.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from result_backends._core.batches import read_batches, write_batches
from result_backends._core.calls import Call
from result_backends._core.store import Store
from result_backends.errors import BackendError, BackendGetMetaError, BackendStoreError
from result_backends.records import Change, Record, is_internal_id
from result_backends.settings import Settings

T = TypeVar("T")


class Request(Call, Generic[T]):
    #: What the next attempt works on. It is empty once the request is done.
    batch: Sequence[Any]

    def after(self, started: float, first_failure: Exception | None) -> Self:
        """Take over a call that began earlier, and whose first attempt may have failed."""
        self.started, self.first_failure = started, first_failure
        return self

    def attempt(self) -> Any:
        if (failure := self.first_failure) is not None:
            self.first_failure = None
            raise failure
        return self.send()

    @abstractmethod
    def send(self) -> Any:
        """Try the batch once. This changes nothing here, so it may be abandoned on its thread."""

    @abstractmethod
    def advance(self, answer: Any) -> None:
        """Keep what an attempt returned, and move on to the next batch."""

    @abstractmethod
    def result(self) -> T:
        """End the call, once no batch is left."""


class Step(Request[T]):
    """One of the store's other methods, such as ``delete`` or ``scan``."""

    def __init__(
        self, store: Store, settings: Settings, operation: str, method: Callable[[], T]
    ) -> None:
        super().__init__(store, settings, operation)
        self.batch = [method]

    def send(self) -> Any:
        return self.batch[0]()

    def advance(self, answer: T) -> None:
        self._answer, self.batch = answer, ()

    def result(self) -> T:
        self.finished()
        return self._answer


class Writes(Request[list[bool]]):
    """Its batches are indexes into ``changes``."""

    def __init__(
        self, store: Store, settings: Settings, operation: str, changes: Sequence[Change]
    ) -> None:
        super().__init__(store, settings, operation)
        self.changes = changes
        #: For each change: accepted, refused, or None while that is not known.
        self.outcomes: list[Any] = [None] * len(changes)
        self._later = write_batches(store, changes)
        self.batch = next(self._later, ())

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
        stored = self.store.read(refused, True)
        tokens = {token for record in stored for token in (record.first_token, record.token)}
        return [ok or record.token in tokens for record, ok in zip(records, accepted, strict=True)]

    def advance(self, answer: Sequence[bool]) -> None:
        for index, accepted in zip(self.batch, answer, strict=True):
            self.outcomes[index] = accepted
        self.batch = next(self._later, ())
        if self.batch:
            self.failures, self.in_doubt = 0, False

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


class Reads(Request[dict[str, Record]]):
    """Its batches are ids."""

    def __init__(
        self, store: Store, settings: Settings, operation: str, task_ids: Sequence[str]
    ) -> None:
        super().__init__(store, settings, operation)
        #: The ids that have been read so far, and the records among them.
        self.done: list[str] = []
        self.found: dict[str, Record] = {}
        self._later = read_batches(store, task_ids)
        self.batch = next(self._later, ())

    def send(self) -> dict[str, Record]:
        return read_once(self.store, self.batch)

    def advance(self, answer: dict[str, Record]) -> None:
        self.found |= answer
        self.done += self.batch
        self.batch = next(self._later, ())
        if self.batch:
            self.failures = 0

    def result(self) -> dict[str, Record]:
        if self.settings.on_event:
            tasks = (r for r in self.found.values() if not is_internal_id(r.task_id))
            self.finished(sources=Counter(r.source or self.store.traits.name for r in tasks))
        return self.found

    def error(self, reason: str) -> BackendError:
        if is_internal_id(self.batch[0]):
            return super().error(reason)
        return BackendGetMetaError(self.batch[0], reason)

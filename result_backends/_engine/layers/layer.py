"""The base of every layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

from result_backends._engine.store import (
    Expiry,
    Fault,
    Groups,
    Journal,
    Schema,
    Searcher,
    Store,
    Subscription,
    Traits,
)
from result_backends._model import Change, Record


class Layer:
    """A ``Store`` that passes everything on to ``inner``. A subclass overrides what it changes."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner

    @cached_property
    def traits(self) -> Traits:
        return self.inner.traits

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self.inner.write(changes)

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self.inner.read(task_ids, fresh)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self.inner.heads(task_ids, fresh)

    def delete(self, task_ids: Sequence[str]) -> None:
        self.inner.delete(task_ids)

    def ping(self) -> None:
        self.inner.ping()

    def close(self) -> None:
        self.inner.close()

    def classify(self, error: Exception) -> Fault:
        return self.inner.classify(error)

    def reset(self, error: Exception) -> None:
        self.inner.reset(error)

    def describe(self, error: BaseException) -> str:
        return self.inner.describe(error)

    def shard(self, task_id: str) -> Hashable:
        return self.inner.shard(task_id)

    def risks(self, as_cache: bool = False) -> Sequence[str]:
        return self.inner.risks(as_cache)

    def uri(self) -> str:
        return self.inner.uri()

    def address(self) -> str | None:
        return self.inner.address()

    @cached_property
    def search(self) -> Searcher | None:
        return self.inner.search

    @cached_property
    def journal(self) -> Journal | None:
        return self.inner.journal

    @cached_property
    def groups(self) -> Groups | None:
        return self.inner.groups

    @cached_property
    def push(self) -> Callable[[], Subscription] | None:
        return self.inner.push

    @cached_property
    def expiry(self) -> Expiry | None:
        return self.inner.expiry

    @cached_property
    def schema(self) -> Schema | None:
        return self.inner.schema

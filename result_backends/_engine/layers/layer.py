"""``Layer``: the base of every store that wraps another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from result_backends._engine.store import (
    DeleteCall,
    Expiry,
    Fault,
    Groups,
    Journal,
    Schema,
    Searcher,
    Skew,
    Store,
    Subscription,
    Traits,
)
from result_backends._model import Change, Query, Record
from result_backends._model.search import Field, Finder, Found, Search, Tally

Convert = Callable[[Iterable[Record]], Sequence[Record]]


class Layer:
    """Passes everything on to the store ``inner``. A subclass overrides what it changes."""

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

    def tombstones(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self.inner.tombstones(task_ids)

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        self.inner.delete(task_ids, call)

    def skew(self, task_id: str, may_ask: bool = True) -> Skew | None:
        return self.inner.skew(task_id, may_ask)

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


def converting(search: Searcher | None, whole: Convert, heads: Convert) -> Searcher | None:
    """Return a searcher that passes the records and the heads that it finds through these."""
    if search is None:
        return None
    listing, finder = search.list, search.finder

    def converted_list(query: Query) -> Sequence[Record]:
        assert listing is not None
        return whole(listing(query))

    return search._replace(
        list=converted_list if listing else None,
        finder=_ConvertingFinder(finder, whole, heads) if finder else None,
    )


@dataclass(frozen=True)
class _ConvertingFinder:
    inner: Finder
    whole: Convert
    heads: Convert

    def find(self, search: Search, heads: bool) -> Found:
        records, below = self.inner.find(search, heads)
        return Found(self.heads(records) if heads else self.whole(records), below)

    def tally(self, search: Search, by: Sequence[Field], step: int) -> Sequence[Tally] | None:
        return self.inner.tally(search, by, step)

"""The base of every layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from result_backends._engine.store import Store, Traits, forward
from result_backends._model import Record


class Layer:
    """A ``Store`` that passes everything on to ``inner``. A subclass overrides what it changes."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner

    @cached_property
    def traits(self) -> Traits:
        return self.inner.traits

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self.inner.read(task_ids, fresh)

    def drafts(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self.read(task_ids, fresh)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self.inner.heads(task_ids, fresh)

    write = forward("inner.write")
    delete = forward("inner.delete")
    scan = forward("inner.scan")
    list = forward("inner.list")
    find = forward("inner.find")
    tally = forward("inner.tally")
    migrate = forward("inner.migrate")
    append = forward("inner.append")
    tips = forward("inner.tips")
    entries = forward("inner.entries")
    restore = forward("inner.restore")
    count = forward("inner.count")
    purge = forward("inner.purge")
    count_expired = forward("inner.count_expired")
    subscribe = forward("inner.subscribe")
    group_add = forward("inner.group_add")
    group_count = forward("inner.group_count")
    group_read = forward("inner.group_read")
    group_drop = forward("inner.group_drop")
    shard = forward("inner.shard")
    ping = forward("inner.ping")
    risks = forward("inner.risks")
    cache_risks = forward("inner.cache_risks")
    close = forward("inner.close")
    classify = forward("inner.classify")
    reset = forward("inner.reset")
    describe = forward("inner.describe")
    uri = forward("inner.uri")
    address = forward("inner.address")

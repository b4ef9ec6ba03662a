"""Bytes under keys of a caller's own, beside the tasks, and a new lifetime for any record."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from result_backends._engine.engine import Engine
from result_backends._engine.requests import read_once
from result_backends._model import (
    Change,
    Record,
    internal_id,
    internal_record,
    new_record,
    time_to_live,
)
from result_backends.errors import format_size, too_large

KEY = " key"


def id_of(key: bytes) -> str:
    return internal_id("key", key.decode(errors="surrogateescape"))


def _record(record_id: str, value: bytes, ttl: float | None) -> Record:
    return internal_record(record_id, KEY, value, ttl)


def put(engine: Engine, key: bytes, value: bytes, ttl: float | None) -> None:
    if len(value) > (limit := engine.settings.max_result_bytes):
        raise too_large(repr(key), len(value), f"max_result_bytes is {format_size(limit)}.")
    engine.write(Change(_record(id_of(key), value, ttl), ttl), "set")


def increment(engine: Engine, key: bytes) -> int:
    def plus_one(old: Record | None) -> Record:
        value = b"%d" % (int(old.payload) + 1 if old else 1)
        ttl = time_to_live(old) if old else engine.settings.expires
        return _record(id_of(key), value, ttl)

    new = _swap(engine, "incr", id_of(key), plus_one)
    return int(new.payload) if new else 0


def set_lifetime(engine: Engine, record_id: str, ttl: float) -> bool:
    """Returns False if there is no such record. One in a final state stays as it is otherwise."""

    def renewed(old: Record | None) -> Record | None:
        fresh = new_record(record_id, KEY, b"", ttl)
        return old and old._replace(expires_at=fresh.expires_at, token=fresh.token)

    return _swap(engine, "expire", record_id, renewed) is not None


def _swap(
    engine: Engine, operation: str, record_id: str, change: Callable[[Record | None], Record | None]
) -> Record | None:
    """Replace a record by ``change(record)``, starting again if another writer comes between."""
    with engine.traced(operation):
        while True:
            read = partial(read_once, engine.store, [record_id], fresh=True)
            old = engine.run(operation, read).get(record_id)
            if (new := change(old)) is None:
                return None
            left = time_to_live(new)
            write = Change(new, None if left is None else max(left, 0.001), only=frozenset())
            if old is not None:
                new = new._replace(updated_at=old.updated_at + 1, first_token=old.first_token)
                write = Change(new, write.ttl, create=False, before=new.updated_at, verbatim=True)
            if engine.write(write, operation):
                return new

"""Bytes under keys of a caller's own, beside the tasks, and a new lifetime for any record."""

from __future__ import annotations

from collections.abc import Callable

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import Change, Record, internal_id, new_token, time_to_live
from result_backends.errors import format_size, too_large

KEY = " key"


def id_of(key: bytes) -> str:
    return internal_id("key", key.decode(errors="surrogateescape"))


def put(engine: Engine, key: bytes, value: bytes, ttl: float | None) -> None:
    if len(value) > (limit := engine.settings.max_result_bytes):
        raise too_large(repr(key), len(value), f"max_result_bytes is {format_size(limit)}.")
    engine.write(changes.internal(id_of(key), KEY, value, ttl), "set")


def increment(engine: Engine, key: bytes) -> int:
    """Add one to the number under a key, which keeps its lifetime, and return the sum."""

    def plus_one(old: Record | None) -> Change:
        number, ttl = 1, engine.settings.expires
        if old is not None:
            number, left = int(old.payload) + 1, time_to_live(old)
            ttl = None if left is None else max(left, changes.AT_ONCE)
        return changes.if_unchanged(changes.internal(id_of(key), KEY, b"%d" % number, ttl), old)

    change = _swap(engine, "incr", id_of(key), plus_one)
    return int(change.record.payload) if change else 0


def set_lifetime(engine: Engine, record_id: str, ttl: float) -> bool:
    """Make a record end in ``ttl`` seconds, even a final one. Return False if there is none."""
    ttl = max(ttl, changes.AT_ONCE)

    def renewal(old: Record | None) -> Change | None:
        if old is None:
            return None
        new = old._replace(token=new_token(), updated_at=old.updated_at + 1)
        return changes.rewriting(old, changes.with_lifetime(new, ttl), ttl)

    return _swap(engine, "expire", record_id, renewal) is not None


def _swap(
    engine: Engine,
    operation: str,
    record_id: str,
    change_for: Callable[[Record | None], Change | None],
) -> Change | None:
    """Write ``change_for(record)`` and return it. Start again if another writer comes between."""
    with engine.traced(operation):
        while True:
            old = engine.read_many([record_id], operation, fresh=True).get(record_id)
            if (change := change_for(old)) is None or engine.write(change, operation):
                return change

"""Records from rows, and guarded writes of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from result_backends.records import (
    OMITTED,
    READY_STATES,
    STATES,
    Change,
    Record,
    fence_of,
    tokens_of,
)
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.sql.statements import Statements

_new = tuple.__new__
#: All but the id of a row that has already expired.
_PLACEHOLDER = "-", None, b"-", 0, None, 0, None, 0, 0, 0


def text_of(value: str | bytes) -> str:
    return unescape(value if isinstance(value, str) else value.decode())


def _payload_of(value: Any) -> bytes:
    return OMITTED if value is None else bytes(value)


def records_of(rows: Sequence[Sequence[Any]]) -> list[Record]:
    # With as few calls as can be, which matters in a bulk read.
    return [
        _new(
            Record,
            (
                key if type(key) is str and key.isascii() and "\x01" not in key else text_of(key),
                state if type(state) is str and state in STATES else text_of(state),
                name and text_of(name),
                payload if type(payload) is bytes else _payload_of(payload),
                created,
                started,
                updated,
                expires,
                first,
                token,
                None,
            ),
        )
        for key, state, name, payload, created, started, updated, expires, first, token in rows
    ]


@lru_cache(256)
def _guard(never: frozenset[str], only: frozenset[str] | None) -> dict[str, str]:
    states = never if only is None else only - never
    return {f"s{index}": escape(state) for index, state in enumerate(states)}


def microseconds(ttl: float | None) -> int | None:
    return None if ttl is None else round(ttl * 1e6)


def write_one(
    sql: Statements, cursor: Any, change: Change, returning: str | None = None, mark: int = 0
) -> Any:
    """One statement, in which the database applies the guard. Returns the cursor."""
    record, ttl, never, only, create, before, verbatim = change
    states = _guard(never, only)
    values = {
        "new_task_id": escape(record.task_id),
        "new_state": escape(record.state),
        "new_name": record.name and escape(record.name),
        "new_payload": record.payload,
        "new_created_at": record.created_at,
        "new_started_at": record.started_at,
        "new_updated_at": record.updated_at,
        "new_expires_at": record.expires_at,
        "new_first_token": record.first_token,
        "new_token": record.token,
        "ttl": microseconds(ttl),
        "before": before,
        "mark": mark,
        **states,
    }
    fence = None if type(change) is Change else fence_of(change)
    if fence is not None:
        values |= fence_values(fence)
    unready = record.state not in READY_STATES
    shape = create, only is not None, len(states), before is not None, verbatim, unready
    return sql.write(returning, *shape, fence is not None).run(cursor, values)


def fence_values(stamp: int | None) -> dict[str, int]:
    """The tokens that pass."""
    tokens = range(2**63) if stamp is None else tokens_of(stamp)
    return {"least_token": tokens.start, "most_token": tokens.stop - 1}


def write_batch(sql: Statements, cursor: Any, changes: Sequence[Change]) -> list[bool]:
    """Three statements in the caller's transaction: lock the rows, read them, and write them.

    A row that is not there cannot be locked, so each new id first gets one that has expired.
    All go in the order of their ids, so that two batches do not deadlock.
    """
    by_id = dict(sorted((escape(change.record.task_id), change) for change in changes))
    if placeholders := [(key, *_PLACEHOLDER) for key, change in by_id.items() if change.create]:
        sql.put_rows(cursor, placeholders, replace=False)
    length, keys = sql.keys(list(by_id))
    heads = sql.lock(length).run(cursor, keys).fetchall()
    rows, accepted = [], set()
    for key, state, name, _, *numbers, evict_at, now in heads:
        (stored,) = records_of([(key, state, name, b"", *numbers)])
        change = by_id[escape(stored.task_id)]
        record = change.apply(stored if evict_at is None or evict_at > now else None)
        if record is not None:
            texts = [text and escape(text) for text in record[:3]]
            life = microseconds(change.ttl)
            rows.append((*texts, *record[3:10], None if life is None else now + life))
            accepted.add(record.task_id)
    if rows:
        sql.put_rows(cursor, rows, replace=True)
    return [change.record.task_id in accepted for change in changes]

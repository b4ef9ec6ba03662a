"""Writing many changes in three round trips: lock their rows, read them, and write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from result_backends._migrations.sql import copied_tokens
from result_backends._model import OPTIONAL_FIELDS, Change, Record
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import FIELDS
from result_backends.stores.sql.rows import microseconds, optional_columns, records_of
from result_backends.stores.sql.statements import Statements

_COLUMNS = (*FIELDS, "evict_at")


def write_batch(sql: Statements, cursor: Any, changes: Sequence[Change]) -> list[bool]:
    """Apply the changes in the caller's transaction, and return which were accepted.

    A row that is not there cannot be locked, so each new id first gets one that has expired.
    All go in the order of their ids, so that two batches do not deadlock.
    """
    by_id = dict(sorted((escape(change.record.task_id), change) for change in changes))
    if placeholders := [_placeholder(key, c.record) for key, c in by_id.items() if c.create]:
        _insert(sql, cursor, _COLUMNS, placeholders, {})
    length, keys = sql.keys([change.record.task_id for change in changes])
    locked = sql.lock(length).rows(cursor, keys)
    accepted: dict[str, tuple[Record, int | None]] = {}
    for stored, row in zip(records_of(locked), locked, strict=True):
        change, (evict_at, now) = by_id[escape(stored.task_id)], row[-2:]
        if record := change.apply(stored if evict_at is None or evict_at > now else None):
            life = microseconds(change.ttl)
            accepted[record.task_id] = record, None if life is None else now + life
    if accepted:
        _replace(sql, cursor, list(accepted.values()))
    return [change.record.task_id in accepted for change in changes]


def _placeholder(key: str, record: Record) -> tuple[Any, ...]:
    """Return a row that has expired. With the state and time to come, MySQL indexes those once."""
    return key, escape(record.state), None, b"-", record.created_at, None, 0, None, 0, 0, 0


def _replace(sql: Statements, cursor: Any, records: Sequence[tuple[Record, int | None]]) -> None:
    """Overwrite existing rows with these records, each of which comes with its ``evict_at``."""
    optional = [optional_columns(record) for record, _ in records]
    used = sorted(set().union(*optional))
    rows = [
        (*[text and escape(text) for text in record[:3]], *record[3:10], end, *map(more.get, used))
        for (record, end), more in zip(records, optional, strict=True)
    ]
    sources = {column: column for column in (*_COLUMNS[1:], *OPTIONAL_FIELDS)}
    _insert(sql, cursor, (*_COLUMNS, *used), rows, sources | copied_tokens(bool(used)))


def _insert(
    sql: Statements,
    cursor: Any,
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    sources: dict[str, str],
) -> None:
    """Insert rows in one round trip, and lock those that exist.

    In one that exists, each column in ``sources`` takes the new row's value of its source.
    """
    into = f"INSERT INTO {sql.name_of(sql.tasks)} ({', '.join(columns)})"
    pairs = sources.items() or [("token", "token")]
    if sql.family == "mysql":
        sets = ", ".join(f"{column} = VALUES({source})" for column, source in sources.items())
        marks = ", ".join(["%s"] * len(columns))
        # Both drivers turn executemany on this form into one statement.
        cursor.executemany(
            f"{into} VALUES ({marks}) ON DUPLICATE KEY UPDATE {sets or 'token = token'}", rows
        )
        return
    arrays = ", ".join(f"CAST(%s AS {sql.type_names[column]}[])" for column in columns)
    sets = ", ".join(f"{column} = excluded.{source}" for column, source in pairs)
    cursor.execute(
        f"{into} SELECT * FROM unnest({arrays}) "
        f"ON CONFLICT (task_id) DO UPDATE SET {sets} WHERE {bool(sources)}",
        [list(column) for column in zip(*rows, strict=True)],
    )

"""Turning rows into records, and records into rows."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from result_backends._migrations.sql import without_stale
from result_backends._model import (
    DEFAULT_TAIL,
    FIRST_OPTIONAL,
    NO_OPTIONAL_FIELDS,
    OMITTED,
    OPTIONAL_FIELDS,
    STATES,
    Record,
)
from result_backends.stores.sql.compiling import FIELDS, SEPARATOR
from result_backends.stores.sql.schema import KINDS, text_of

_OPTIONAL = [
    (field, KINDS[field], default)
    for field, default in zip(OPTIONAL_FIELDS, NO_OPTIONAL_FIELDS, strict=True)
]
_DECODERS = [(kind.decode, default) for _, kind, default in _OPTIONAL]
_RECORD = slice(len(FIELDS) + 1)


def microseconds(ttl: float | None) -> int | None:
    return None if ttl is None else round(ttl * 1e6)


def optional_columns(record: Record) -> dict[str, Any]:
    """Return the columns' values for the optional fields that the record has."""
    values = record[FIRST_OPTIONAL:]
    if values == NO_OPTIONAL_FIELDS:
        return {}
    return {
        field: kind.encode(value)
        for (field, kind, default), value in zip(_OPTIONAL, values, strict=True)
        if value != default
    }


def _tail_of(joined: str | bytes) -> tuple[Any, ...]:
    """Return a record's fields from ``source`` on. Damaged columns give the defaults."""
    try:
        *texts, age = (joined if isinstance(joined, str) else joined.decode()).split(SEPARATOR)
        if age:
            texts = without_stale(texts, int(age))
        pairs = zip(_DECODERS, texts, strict=True)
        return None, *[decode(text) if text else default for (decode, default), text in pairs]
    except (TypeError, ValueError, struct.error):
        return DEFAULT_TAIL


def _payload_of(value: Any) -> bytes:
    return OMITTED if value is None else bytes(value)


def records_of(rows: Iterable[Sequence[Any]]) -> list[Record]:
    """Return the records of rows that start with ``Builder.record_columns``."""
    records: list[Record] = []
    new = tuple.__new__
    # This makes as few calls as can be, which matters in a bulk read.
    for row in rows:
        start = row[_RECORD]
        key, state, name, payload, created, started, updated, expires, first, token, rest = start
        fields = (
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
        )
        tail = DEFAULT_TAIL if rest is None else _tail_of(rest)
        records.append(new(Record, fields + tail))
    return records

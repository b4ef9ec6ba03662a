"""Turning rows into records, and records into rows."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from result_backends._model import (
    DEFAULT_TAIL,
    FIRST_OPTIONAL,
    NO_OPTIONAL_FIELDS,
    OMITTED,
    OPTIONAL_FIELDS,
    STATES,
    Record,
)
from result_backends.stores.sql.compiling import FIELDS
from result_backends.stores.sql.schema import KINDS, text_of

_OPTIONAL = [
    (field, KINDS[field], default)
    for field, default in zip(OPTIONAL_FIELDS, NO_OPTIONAL_FIELDS, strict=True)
]
_FIRST = slice(len(FIELDS))
_REST = slice(len(FIELDS), len(FIELDS) + len(OPTIONAL_FIELDS))
_NULLS = (None,) * len(OPTIONAL_FIELDS)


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


def _tail_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """Return a record's fields from ``source`` on. Damaged columns give the defaults."""
    try:
        fields = [
            kind.decode(value) if value or value == 0 else default
            for (_, kind, default), value in zip(_OPTIONAL, values, strict=True)
        ]
    except (TypeError, ValueError, struct.error):
        return DEFAULT_TAIL
    return None, *fields


def _payload_of(value: Any) -> bytes:
    return OMITTED if value is None else bytes(value)


def records_of(rows: Iterable[Sequence[Any]]) -> list[Record]:
    """Return the records of rows that start with ``Builder.record_columns``."""
    records: list[Record] = []
    # This makes as few calls as can be, which matters in a bulk read.
    for row in rows:
        key, state, name, payload, created, started, updated, expires, first, token = row[_FIRST]
        optional = row[_REST]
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
        tail = DEFAULT_TAIL if optional == _NULLS else _tail_of(optional)
        records.append(tuple.__new__(Record, fields + tail))
    return records

"""Records as MongoDB's documents. docs/storage-format.md describes them.

An optional field that writes keep is a field of the document. The others are together in
``latest``, which each write replaces whole. So is a claimed run, since any other write ends it.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from result_backends._migrations import mongodb as old_formats
from result_backends._model import (
    DEFAULT_TAIL,
    FIRST_OPTIONAL,
    KEPT_FIELDS,
    NO_OPTIONAL_FIELDS,
    OPTIONAL_FIELDS,
    STATES,
    Record,
    RunInfo,
    unreadable,
)
from result_backends.errors import too_large
from result_backends.stores._shared.naming import escape, unescape

Document = dict[str, Any]

FORMAT = 3
#: The optional fields that outlive the write which gave them.
_OWN_KEYS = (*KEPT_FIELDS, "past", "first_made_at")
#: The fields of a document that hold a record's optional ones.
OPTIONAL_KEYS = (*_OWN_KEYS, "latest")
#: Every field of a document that ``to_record`` and ``is_live`` need, but for the payload.
HEAD_KEYS = (
    *("format", "state", "name", "first_token", "token"),
    *("created_at", "started_at", "updated_at", "expires_at", "evict_at"),
    *OPTIONAL_KEYS,
)
_LARGEST_PAYLOAD = 16 * 2**20 - 16 * 1024
_INDEXES = {name: index for index, name in enumerate(OPTIONAL_FIELDS, 1)}


def path_of(field: str) -> str:
    """Return where a document holds this field of a record."""
    return f"latest.{field}" if field in OPTIONAL_FIELDS and field not in _OWN_KEYS else field


def to_fields(record: Record, evict_at: datetime | None) -> Document:
    """Return the record's document without its ``_id``."""
    document: dict[str, Any] = {
        "format": FORMAT,
        "state": escape(record.state),
        "payload": record.payload,
        "created_at": record.created_at,
        "updated_at": record.updated_at,
        "expires_at": record.expires_at,
        "evict_at": evict_at,
        "first_token": record.first_token,
        "token": record.token,
    }
    if record.name:
        document["name"] = escape(record.name)
    if record.started_at:
        document["started_at"] = record.started_at
    if (values := record[FIRST_OPTIONAL:]) != NO_OPTIONAL_FIELDS:
        for name, value, default in zip(OPTIONAL_FIELDS, values, NO_OPTIONAL_FIELDS, strict=True):
            if value != default:
                is_kept = name in _OWN_KEYS and not (isinstance(value, RunInfo) and value.claimed)
                place = document if is_kept else document.setdefault("latest", {})
                place[name] = _to_bson(value)
    return document


def _to_bson(value: Any) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, RunInfo):
        return value._asdict()
    return list(map(_to_bson, value)) if isinstance(value, tuple) else value


def _from_bson(value: Any) -> Any:
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, dict):
        return RunInfo._make(map(value.__getitem__, RunInfo._fields))
    return tuple(map(_from_bson, value)) if isinstance(value, list) else value


def to_document(record: Record, evict_at: datetime | None) -> Document:
    """Return the record's document."""
    return {"_id": escape(record.task_id), **to_fields(record, evict_at)}


def to_record(document: Document) -> Record:
    """Return the document's record. It never raises, and a damaged one gives UNREADABLE."""
    # This makes as few calls as can be, which matters in a bulk read.
    key, name = document["_id"], document.get("name")
    task_id = key if key.isascii() and "\x01" not in key else unescape(key)
    try:
        state = document["state"]
        fields = (
            task_id,
            state if state in STATES else unescape(state),
            name and unescape(name),
            document["payload"],
            document["created_at"],
            document.get("started_at"),
            document["updated_at"],
            document["expires_at"],
            document["first_token"],
            document["token"],
        )
    except (AttributeError, KeyError, TypeError):
        return unreadable(task_id)
    tail = DEFAULT_TAIL if document.keys().isdisjoint(OPTIONAL_KEYS) else _tail(document)
    return tuple.__new__(Record, fields + tail)


def _tail(document: Document) -> tuple[Any, ...]:
    """Return a record's fields from ``source`` on. Damaged ones give the defaults."""
    if old_formats.is_old(document):
        document = old_formats.upgraded(document)
    tail: list[Any] = list(DEFAULT_TAIL)
    try:
        for name in _OWN_KEYS:
            if name in document:
                tail[_INDEXES[name]] = _from_bson(document[name])
        for name, value in document.get("latest", {}).items():
            if name in _INDEXES:  # the writer may have known of more fields
                tail[_INDEXES[name]] = _from_bson(value)
    except (AttributeError, KeyError):
        return DEFAULT_TAIL
    return tuple(tail)


def check_size(task_id: str, payload: bytes) -> None:
    """Raise ``ResultTooLarge`` unless a document has room for the payload."""
    if len(payload) > _LARGEST_PAYLOAD:
        limit = "MongoDB accepts 16 MiB. Set compression or use another store."
        raise too_large(task_id, len(payload), limit)


def is_live(document: Document, now: datetime) -> bool:
    """Return whether the document has yet to expire. ``now`` is in UTC, without a zone."""
    end = document.get("evict_at")
    return end is None or (end > now.replace(tzinfo=UTC) if end.tzinfo else end > now)

"""Records as MongoDB's documents."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from result_backends._model import (
    FAILURE,
    STATES,
    Described,
    Facts,
    Latest,
    Record,
    with_stored_facts,
)
from result_backends.errors import too_large
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores._shared.packing import unreadable

Document = dict[str, Any]

FACT_FIELDS = "tags", "run_started_at", "latest"
_LARGEST_PAYLOAD = 16 * 2**20 - 16 * 1024
_new = tuple.__new__


def to_fields(record: Record, evict_at: datetime | None) -> Document:
    document = {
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
    return document | _fact_fields(record) if type(record) is Described else document


def _fact_fields(record: Described) -> Document:
    """The kept ones need no stamp, as no writer keeps them in a document that it starts afresh."""
    tags, run_started_at, latest = record.facts
    fields = {"tags": tags and list(map(escape, tags)), "run_started_at": run_started_at}
    document: Document = {name: each for name, each in fields.items() if each is not None}
    if latest:
        error_type = (latest.error_type or "") if record.state == FAILURE else None
        about = latest._replace(error_type=error_type)._asdict()
        known = {k: escape(v) if type(v) is str else v for k, v in about.items() if v is not None}
        document["latest"] = {"token": record.token, **known}
    return document


def _own_facts(record: Record, document: Document) -> Facts:
    tags, latest = document.get("tags"), None
    if (about := document.get("latest", {})).get("token") == record.token:
        each = map(about.get, Latest._fields)
        latest = Latest(*(unescape(v) or None if type(v) is str else v for v in each))  # type: ignore[arg-type]
    kept = None if tags is None else tuple(map(unescape, tags)), document.get("run_started_at")
    return Facts(*kept, latest)


def to_document(record: Record, evict_at: datetime | None) -> Document:
    return {"_id": escape(record.task_id), **to_fields(record, evict_at)}


def to_record(document: Document) -> Record:
    # With as few calls as can be, which matters in a bulk read.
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
            None,
        )
    except (AttributeError, KeyError, TypeError):
        return unreadable(task_id)
    if document.keys().isdisjoint(FACT_FIELDS):
        return _new(Record, fields)
    return with_stored_facts(fields, document, _own_facts)


def check_size(task_id: str, payload: bytes) -> None:
    if len(payload) > _LARGEST_PAYLOAD:
        limit = "MongoDB accepts 16 MiB. Set compression or use another store."
        raise too_large(task_id, len(payload), limit)


def alive(document: Document, now: datetime) -> bool:
    end = document.get("evict_at")
    return end is None or (end > now.replace(tzinfo=UTC) if end.tzinfo else end > now)

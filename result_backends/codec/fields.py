"""The optional fields of a record that its result and its extra show."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from result_backends._model import FAILURE, LONGEST_FIELD, OMITTED, Record
from result_backends.codec.error_data import outline
from result_backends.codec.payload import Codec
from result_backends.errors import DecodeError

#: The keys of ``extra`` that give a field. Celery's ``result_extended`` has ``retries``.
EXTRA_KEYS = frozenset({"worker", "queue", "attempt", "retries"})


def field_text(value: object) -> str | None:
    """Return as much of a string as a field holds, or None for anything else."""
    return (str.__str__(value)[:LONGEST_FIELD] or None) if isinstance(value, str) else None


def error_type_of(result: object) -> str | None:
    """Return the name of the class of a failure's error."""
    if isinstance(result, BaseException):
        name = field_text(outline(result, "")["type"])
    else:
        name = field_text(result.get("exc_type")) if type(result) is dict else None  # as Celery's
    return name if name and name.isprintable() and name.strip() else None


def fields_in(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the worker, the queue and the attempt in a mapping, with None for an unfit one."""
    retries = given.get("retries")
    attempt = given.get("attempt", retries + 1 if type(retries) is int else None)
    return {
        "worker": field_text(given.get("worker")),
        "queue": field_text(given.get("queue")),
        "attempt": attempt if type(attempt) is int and 0 < attempt < 2**31 else None,
    }


def has_fields(record: Record) -> bool:
    """Return whether the record has any of the fields that a payload can show."""
    return bool(record.worker or record.queue or record.attempt or record.error_type)


def with_payload_fields(record: Record, codec: Codec) -> Record:
    """Return the record with the fields that its payload shows, if it has none of its own.

    This serves a store that does not keep whole records.
    """
    if has_fields(record) or record.payload == OMITTED:
        return record
    fields: dict[str, Any] = {}
    with suppress(DecodeError):
        if extra := codec.details(record.task_id, record.payload)[1]:
            fields = fields_in(extra)
    if record.state == FAILURE:
        with suppress(DecodeError):
            error = codec.lenient().result(record.task_id, record.payload)
            fields["error_type"] = error_type_of(error)
    return record._replace(**fields) if fields else record

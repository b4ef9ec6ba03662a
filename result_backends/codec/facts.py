"""The facts that a write's result and extra hold, for searches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from result_backends._model import FAILURE, LONGEST_FACT, OMITTED, Latest, Record, facts_of
from result_backends.codec.error_data import outline
from result_backends.codec.payload import Codec
from result_backends.errors import DecodeError

#: The keys of ``extra`` that count. Celery's ``result_extended`` has ``retries``.
KEYS = frozenset({"worker", "queue", "attempt", "retries"})
_NOTHING = Latest()


def _text(value: object) -> str | None:
    return (str.__str__(value)[:LONGEST_FACT] or None) if isinstance(value, str) else None


def error_type_of(result: object) -> str | None:
    if isinstance(result, BaseException):
        name = _text(outline(result, "")["type"])
    else:
        name = _text(result.get("exc_type")) if type(result) is dict else None  # Celery's form
    return name if name and name.isprintable() and name.strip() else None


def latest_in(error_type: str | None, extra: Mapping[str, Any]) -> Latest:
    retries = extra.get("retries")
    attempt = extra.get("attempt", retries + 1 if type(retries) is int else None)
    return Latest(
        _text(extra.get("worker")),
        _text(extra.get("queue")),
        attempt if type(attempt) is int and 0 < attempt < 2**31 else None,
        error_type,
    )


def latest_of(record: Record, codec: Codec) -> Latest:
    """As stored beside the record, or else as far as its payload shows."""
    if (stored := facts_of(record).latest) is not None:
        return stored
    error_type, extra = None, dict[str, Any]()
    if record.payload == OMITTED:
        return _NOTHING
    with suppress(DecodeError):
        extra = codec.details(record.task_id, record.payload)[1]
    if record.state == FAILURE:
        with suppress(DecodeError):
            error_type = error_type_of(codec.lenient().result(record.task_id, record.payload))
    return latest_in(error_type, extra) if extra or error_type else _NOTHING

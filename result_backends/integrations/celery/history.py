"""Turning what Celery's own backends stored into our records."""

from __future__ import annotations

import pickle
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from celery import states
from celery.backends import base
from celery.result import ResultBase
from kombu import serialization
from kombu.exceptions import DecodeError

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._groups.groups import saved_group_id
from result_backends._model import (
    INTERNAL_CREATED_AT,
    LONGEST_ID,
    SAVED_GROUP,
    Record,
    check_id,
    check_text,
    digest,
)
from result_backends._runtime import clock
from result_backends.codec.exceptions import loaded_class, rebuild
from result_backends.errors import ConfigurationError
from result_backends.integrations._runs import tags_in
from result_backends.integrations.celery import serializers
from result_backends.integrations.celery.internals import kombu_formats
from result_backends.meta import EPOCH
from result_backends.stores._shared.history import Row

_OWN_FIELDS = (
    *("task_id", "status", "result", "traceback", "name"),
    *("date_done", "date_created", "date_started"),
)
_PICKLE = "application/x-python-serialize"


class Converter:
    """Turns rows into records.

    ``expires`` counts from when a task finished, for records whose store gives them no end. Both
    give way to the destination's ``retention``.
    """

    def __init__(
        self, destination: Engine, serializer: str, unpickle: bool, expires: float | None
    ) -> None:
        formats = kombu_formats()
        if serializer not in formats.keys() | {"bson"}:
            raise ConfigurationError(f"the serializer {serializer!r} is not one of kombu's")
        self._format = None if serializer == "pickle" else formats.get(serializer)
        self._by_content_type = {form[0]: form for form in formats.values()}
        self._is_bson = serializer == "bson"
        self._unpickle = unpickle
        self._expires, self._retention = expires, destination.settings.retention
        self._codec = destination.settings.codec()
        serializers.adapt(self._codec, {})

    def record(self, row: Row) -> Record:
        """Return the row's record. A bad row may raise any kind of error."""
        if isinstance(row.data, bytes):
            meta = self._decoded(row.data)
        elif row.format:
            meta = self._from_django(row.data, row.encoded, row.format)
        else:
            meta = {k: self._decoded(v) if k in row.encoded else v for k, v in row.data.items()}
        done = _microseconds(meta.get("date_done"))
        at = done or clock.now()
        expires_at: int | None
        if row.ttl is not None:
            expires_at = clock.now() + round(row.ttl * 1e6)
        else:
            expires_at = None if self._expires is None else at + round(self._expires * 1e6)
        if row.is_group:
            record_id, state, name, created_at = (
                saved_group_id(row.id),
                SAVED_GROUP,
                None,
                INTERNAL_CREATED_AT,
            )
            payload = self._codec.unredacted().encode(
                row.id, _group(row.id, meta["result"]), None, None
            )
        else:
            record_id, state = check_id(row.id), check_text("a state", meta["status"].strip(), 100)
            name = (meta.get("name") or "")[:LONGEST_ID] or None
            payload = self._payload(row.id, meta)
            created_at = _microseconds(meta.get("date_created")) or at
            otherwise = None if expires_at is None else (expires_at - at) / 1e6
            if rule := self._retention.rule_for(state, name, otherwise):
                expires_at = None if rule.expires is None else at + round(rule.expires * 1e6)
        token = _token(record_id, state, done)
        times = created_at, _microseconds(meta.get("date_started")), at, expires_at
        tags = tags_in({"periodic_task_name": meta.get("periodic_task_name")})
        return Record(record_id, state, name, payload, *times, token, token, tags=tags)

    def _payload(self, task_id: str, meta: Mapping[str, Any]) -> bytes:
        extra = {k: v for k, v in meta.items() if k not in _OWN_FIELDS and v is not None}
        stamps = extra.pop("stamps", None) or {}
        extra |= {**stamps.pop("stamps", {}), **stamps}
        result = meta.get("result")
        if meta["status"] in states.EXCEPTION_STATES and isinstance(result, Mapping):
            result = _error(result) if "exc_type" in result else result
        elif isinstance(result, ResultBase):
            result = result.as_tuple()
        return self._codec.encode(task_id, result, meta.get("traceback"), extra)

    def _from_django(
        self,
        columns: Mapping[str, Any],
        encoded: tuple[str, ...],
        said: tuple[str | None, str | None],
    ) -> dict[str, Any]:
        """Decode a row by its content type, or if that names no serializer by the app's.

        django-celery-results always takes the app's, so code that makes rows often leaves it out.
        """
        form = self._by_content_type.get(said[0] or "", self._format)

        def decoded(text: str | None) -> Any:
            data = text and (b64decode(text) if said[1] == "binary" else text)
            return (
                self._loads(data, None if form and form[0] == _PICKLE else form) if data else None
            )

        meta = dict(columns)
        for name in filter(meta.__contains__, encoded):
            # Its early releases kept arguments as plain text.
            with suppress(*(DecodeError, ValueError) if name in ("args", "kwargs") else ()):
                meta[name] = decoded(meta[name])
        more = meta.pop("more", None) or {}
        return {
            **meta,
            **more,
            **{k: v for k, v in meta.items() if v is not None or k in _OWN_FIELDS},
        }

    def _decoded(self, data: Any) -> Any:
        if data is None or self._is_bson:
            return data
        if hasattr(base, "decompress_payload"):  # since Celery 5.7
            data = base.decompress_payload(data)
        # Before 5.7 Celery's SQL backend pickled its results, whatever the serializer.
        is_pickled = isinstance(data, bytes) and data[:1] == b"\x80" and data[1:]
        return self._loads(data, None if is_pickled else self._format)

    def _loads(self, data: Any, form: tuple[str, str] | None) -> Any:
        """Decode data by its content type and encoding, or as a pickle if it has none."""
        if form:
            return serialization.loads(data, *form, accept={form[0]})
        if not self._unpickle:
            raise PermissionError("it is pickled. If you trust its writers, add --unpickle")
        return pickle.loads(data)


def _token(record_id: str, state: str, done: int | None) -> int:
    """Return a token that depends only on the write, so that a second import recognises it."""
    return int(digest(repr((record_id, state, done)))[:15], 16)


def is_undated(record: Record) -> bool:
    """Return whether a record was imported without a time, as an unfinished task is."""
    return record.token == _token(record.task_id, record.state, None)


def is_mirror(imported: Record, ours: Record) -> bool:
    """Return whether a row may be the copy that ``migrate_from`` made of our own write.

    Such a copy is later than our record, and holds less.
    """
    was_imported = is_undated(ours) or ours.token == _token(
        ours.task_id, ours.state, ours.updated_at
    )
    return imported.state == ours.state and not was_imported


def _microseconds(when: datetime | str | None) -> int | None:
    return (parsing.moment(when) - EPOCH) // timedelta(microseconds=1) if when else None


def _error(stored: Mapping[str, Any]) -> Exception:
    """Rebuild an exception with its name and arguments, even if its class is not loaded here."""
    given = stored.get("exc_message", "")
    args = list(given) if isinstance(given, list | tuple) else [given]
    module, name = str(stored.get("exc_module") or "builtins"), str(stored["exc_type"])
    cls = loaded_class(module, name) or Exception
    printer = next(base for base in (KeyError, OSError, Exception) if issubclass(cls, base))
    data = {"module": module, "type": name, "message": str(printer(*args))}
    return rebuild({**data, "args": [["value", item] for item in args]})


def _group(group_id: str, saved: Any) -> Any:
    if isinstance(saved, ResultBase):
        return saved.as_tuple()
    if all(isinstance(member, str) for member in saved):  # MongoDB keeps only the ids
        return (group_id, None), [((member, None), None) for member in saved]
    return saved

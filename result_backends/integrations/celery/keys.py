"""The calls of Celery's key-value backends, which add-ons such as Airflow and Dash use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from celery.app.task import Context
from celery.exceptions import BackendStoreError
from kombu.exceptions import ContentDisallowed, DecodeError, EncodeError
from kombu.utils.json import JSONEncoder

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._groups import keys
from result_backends._groups.groups import SavedGroups, saved_group_id
from result_backends._model import LONGEST_ID, PENDING, SAVED_GROUP, SUCCESS, Record
from result_backends.codec.jsonable import jsonable
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.translation import (
    celery_result,
    in_celerys_form,
    meta_of_record,
    our_id,
    translating,
)
from result_backends.meta import DEFAULT

_to_json: Callable[[Any], str] = JSONEncoder(check_circular=False).encode


class _Encoded(bytes):
    """Holds a task in Celery's format, and its meta, so that it need not be decoded again."""

    meta: dict[str, Any]


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, bool) or not isinstance(value, bytes | bytearray | str | int | float):
        raise TypeError(f"a key or a value is bytes, text or a number, not {type(value).__name__}")
    return bytes(value) if isinstance(value, bytes | bytearray) else str(value).encode()


def _plain(meta: dict[str, Any]) -> dict[str, Any]:
    """Return the meta with any exception in Celery's form."""
    whole = {"result": None, **meta}  # a result that cannot be decoded is missing
    return {**whole, "result": in_celerys_form(whole["result"])}


def _all_as_json(metas: list[dict[str, Any]]) -> list[bytes] | None:
    """Encode all the metas in one call, or return None if that fails.

    Setting the encoder up takes longer than encoding a small meta.
    """
    divider = os.urandom(8).hex()
    items: list[Any] = [divider] * (2 * len(metas) - 1)
    items[::2] = metas
    try:
        return _to_json(items).encode()[1:-1].split(f', "{divider}", '.encode()) if metas else None
    except (TypeError, ValueError, RecursionError):
        return None


class KeyValue:
    """Maps a task's key to its record, a group's to the saved group, and any other to bytes."""

    app: Any
    serializer: str
    task_keyprefix: bytes
    group_keyprefix: bytes
    encode: Callable[[Any], bytes | str]
    decode: Callable[[Any], Any]
    _engine_for_clients: Callable[[], Engine]
    old_backend: OldBackend | None
    forget: Callable[[str], None]
    _store: Callable[..., object]

    def get_key_for_task(self, task_id: Any, key: Any = "") -> bytes:
        if not task_id:
            raise ValueError(f"task_id must not be empty, but is {task_id!r}")
        text = task_id if type(task_id) is str else our_id(task_id)
        own = self.task_keyprefix + text.encode("utf-8", "surrogatepass")
        # With a suffix it is the caller's own key, and must not pass for another task's.
        return b"beside-" + own + _as_bytes(key) if key else own

    def get_key_for_group(self, group_id: Any, key: Any = "") -> bytes:
        if not group_id:
            raise ValueError(f"group_id must not be empty, but is {group_id!r}")
        own = self.group_keyprefix + our_id(group_id).encode("utf-8", "surrogatepass")
        return b"beside-" + own + _as_bytes(key) if key else own

    def _after(self, prefix: bytes, key: bytes) -> str | None:
        """Return the id that follows the prefix in a key, or None if it has none."""
        if not key.startswith(prefix):
            return None
        try:
            rest = key[len(prefix) :].decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return None
        return rest if 0 < len(rest) <= LONGEST_ID else None

    def _record_id(self, key: Any) -> str:
        key = key if type(key) is bytes else _as_bytes(key)
        if task_id := self._after(self.task_keyprefix, key):
            return task_id
        group_id = self._after(self.group_keyprefix, key)
        return saved_group_id(group_id) if group_id else keys.id_of(key)

    def get(self, key: Any) -> bytes | None:
        return self._read([key], "get")[0]

    def mget(self, keys: Iterable[Any]) -> list[bytes | None]:
        return self._read(keys, "mget")

    def _read(self, wanted: Iterable[Any], operation: str) -> list[bytes | None]:
        engine, ids = self._engine_for_clients(), list(map(self._record_id, wanted))
        with translating:
            found = engine.read_many(list(dict.fromkeys(ids)), operation)
            tasks = [i for i in ids if len(i) <= LONGEST_ID]
            metas = [meta_of_record(i, found.get(i), engine.codec) for i in tasks]
            metas = list(map(self.old_backend.merged, metas)) if self.old_backend else metas
            values = self._encoded([m for m in metas if "date_done" in m or m["status"] != PENDING])
            for record_id in found.keys() - tasks if len(tasks) < len(ids) else ():
                values[record_id] = self._value(engine, found[record_id])
        return list(map(values.get, ids))

    def _value(self, engine: Engine, record: Record) -> bytes:
        if record.state != SAVED_GROUP:
            return record.payload
        return _as_bytes(self.encode({"result": engine.codec.result("group", record.payload)}))

    def _encoded(self, metas: list[dict[str, Any]]) -> dict[str, bytes]:
        plain = [
            meta if meta["status"] == SUCCESS and "result" in meta else _plain(meta)
            for meta in metas
        ]
        texts = _all_as_json(plain) if self.serializer == "json" else None
        values: dict[str, bytes] = {}
        for meta, text in zip(metas, texts or map(self._one_encoded, plain), strict=True):
            value = values[meta["task_id"]] = _Encoded(text)
            value.meta = meta
        return values

    def _one_encoded(self, plain: dict[str, Any]) -> bytes:
        try:
            return _as_bytes(self.encode(plain))
        except EncodeError:  # it holds what only our own serializer can
            return _as_bytes(self.encode(jsonable(plain)))

    def decode_result(self, payload: Any) -> dict[str, Any]:
        if type(payload) is _Encoded:
            return payload.meta
        meta: dict[str, Any] = self.decode(payload)
        return {**meta, "result": celery_result(meta["status"], meta.get("result"))}

    def set(self, key: Any, value: Any, expires: Any = None, **_retry_policy: Any) -> None:
        key, engine = _as_bytes(key), self._engine_for_clients()
        ttl = engine.settings.expires if expires is None else parsing.lifetime(expires)
        with translating:
            if task_id := self._after(self.task_keyprefix, key):
                meta = self._decoded(key, value, "status")
                state = meta["status"]
                result = celery_result(state, meta.get("result"))
                request = Context(task=meta.get("name"))
                life = DEFAULT if expires is None else ttl
                traceback = meta.get("traceback")
                self._store(task_id, result, state, traceback, request, meta=meta, expires=life)
            elif group_id := self._after(self.group_keyprefix, key):
                SavedGroups(engine).save(group_id, self._decoded(key, value, "result")["result"])
            else:
                keys.put(engine, key, _as_bytes(value), ttl)

    def _decoded(self, key: bytes, value: Any, needed: str) -> dict[str, Any]:
        with suppress(DecodeError, ContentDisallowed):
            meta = self.decode(value)
            if isinstance(meta, dict) and needed in meta:
                return meta
        raise BackendStoreError(
            f"{key!r} is the key of a task or a group, so its value must be what encode() makes "
            f"of a dict with {needed!r}. For other data, use another key."
        )

    def delete(self, key: Any) -> None:
        if task_id := self._after(self.task_keyprefix, _as_bytes(key)):
            self.forget(task_id)
            return
        engine = self._engine_for_clients()
        with translating:
            engine.delete_stored([self._record_id(key)], "delete")

    def expire(self, key: Any, value: Any) -> bool:
        seconds = 0 if isinstance(value, int | float) and value < 0 else parsing.duration(value)
        engine = self._engine_for_clients()
        with translating:
            return keys.set_lifetime(engine, self._record_id(key), seconds)

    def incr(self, key: Any) -> int:
        with translating:
            return keys.increment(self._engine_for_clients(), _as_bytes(key))

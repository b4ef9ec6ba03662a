"""A journal's entries as bytes. docs/storage-format.md describes them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgpack

from result_backends._engine.store import StoredEntry
from result_backends._model import OMITTED, SUCCESS, NewEntry, Record, new_token
from result_backends._runtime import clock
from result_backends._runtime.process import this_process
from result_backends.codec.payload import Codec
from result_backends.errors import DecodeError, ResultTooLarge, format_size
from result_backends.meta import Entry, time_of

_LARGEST_VALUE = 2**20


class EntryFields(NamedTuple):
    at: int
    kind: Literal["item", "state"]
    state: str | None
    worker: str
    attempt: int | None
    #: It is encoded as a record's is. It is empty for a SUCCESS, and ``OMITTED`` if too large.
    payload: bytes


def _pack(fields: EntryFields) -> bytes:
    data: bytes = msgpack.packb(fields, unicode_errors="surrogatepass")
    return data


def for_item(
    task_id: str, payload: bytes, worker: str | None, attempt: int | None, limit: int
) -> NewEntry:
    """Return the entry for an item that a task emits."""
    if len(payload) > _LARGEST_VALUE:
        raise ResultTooLarge(
            f"an item of {task_id!r} is {len(payload):,} bytes once encoded; it may have "
            f"{_LARGEST_VALUE:,}. Emit it in parts."
        )
    fields = EntryFields(clock.now(), "item", None, worker or this_process(), attempt, payload)
    return NewEntry(new_token(), _pack(fields), limit)


def for_write(record: Record, limit: int) -> NewEntry:
    """Return the entry that tells of this record's write."""
    payload = b"" if record.state == SUCCESS else record.payload
    kept = payload if len(payload) <= _LARGEST_VALUE else OMITTED
    worker = record.worker or this_process()
    fields = EntryFields(record.updated_at, "state", record.state, worker, record.attempt, kept)
    return NewEntry(record.token, _pack(fields), limit)


def unpack(task_id: str, stored: StoredEntry) -> EntryFields:
    try:
        fields = msgpack.unpackb(stored.data, unicode_errors="surrogatepass")
        return EntryFields(*fields[: len(EntryFields._fields)])
    except (TypeError, ValueError, KeyError):
        raise DecodeError(f"entry {stored.seq} of {task_id!r} is damaged") from None


def decode(task_id: str, stored: StoredEntry, codec: Codec) -> Entry:
    """Return the entry as callers see it, with its value decoded."""
    at, kind, state, worker, attempt, payload = unpack(task_id, stored)
    value: Any
    try:
        if payload == OMITTED:
            raise DecodeError(f"the journal keeps no write over {format_size(_LARGEST_VALUE)}")
        value = codec.result(task_id, payload) if payload else None
    except DecodeError as exc:
        value = exc  # raising it would keep the reader from every later entry
    return Entry(stored.seq, time_of(at), kind, state, value, worker, attempt)

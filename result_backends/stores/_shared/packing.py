"""A record as one byte string, for stores that hold a value under a key."""

from __future__ import annotations

from functools import partial
from struct import Struct
from struct import error as StructError

import msgpack

from result_backends.records import STATES, UNREADABLE, Facts, Latest, Record, facts_of, with_facts

_VERSION = 1
# Version; created_at, started_at, updated_at, expires_at (0 for none); first_token, token; the
# lengths of state and name. redis/write.lua relies on these offsets.
_HEADER = Struct(">B6q2H")
_SIZE = _HEADER.size
#: No header, state and name are longer than this together.
HEAD_BYTES = 1500

_STATES = {state.encode(): state for state in STATES}
_STATE_BYTES = {state: state.encode() for state in STATES}
_new = tuple.__new__
# first_token and token; run_started_at, and the length of the tags. redis/facts.lua relies on them.
_STAMPS, _FACTS = Struct(">2q"), Struct(">qH")
_packb = partial(msgpack.packb, unicode_errors="surrogatepass")
_unpackb = partial(msgpack.unpackb, unicode_errors="surrogatepass")


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_utf8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def pack(record: Record) -> bytes:
    """Everything but the id, which is in the key."""
    _, state, name, payload, created, started, updated, expires, first, token, _ = record
    state_bytes, name_bytes = _STATE_BYTES.get(state) or utf8(state), utf8(name) if name else b""
    state_size, name_size = len(state_bytes), len(name_bytes)
    header = _HEADER.pack(
        _VERSION, created, started or 0, updated, expires or 0, first, token, state_size, name_size
    )
    return b"".join((header, state_bytes, name_bytes, payload))


def unpack(task_id: str, data: bytes) -> Record:
    """Never raises, so that one damaged value cannot fail a whole batch."""
    try:
        version, created, started, updated, expires, first, token, state_size, name_size = (
            _HEADER.unpack_from(data)
        )
        name_at = _SIZE + state_size
        payload_at = name_at + name_size
        if version == _VERSION and payload_at <= len(data):
            state = data[_SIZE:name_at]
            # Quicker than Record(), which matters in a bulk read.
            return _new(
                Record,
                (
                    task_id,
                    _STATES.get(state) or from_utf8(state),
                    from_utf8(data[name_at:payload_at]) if name_size else None,
                    data[payload_at:],
                    created,
                    started or None,
                    updated,
                    expires or None,
                    first,
                    token,
                    None,
                ),
            )
    except (StructError, UnicodeDecodeError):
        pass
    return unreadable(task_id)


def unreadable(task_id: str) -> Record:
    return Record(task_id, UNREADABLE, None, b"", 0, None, 0, None, 0, 0)


def pack_facts(facts: Facts) -> bytes:
    """Without the stamps that ``unpack_facts`` expects in front, which only the store knows."""
    tags, latest = (b"" if part is None else _packb(part) for part in (facts.tags, facts.latest))
    return _FACTS.pack(facts.run_started_at or 0, len(tags)) + tags + latest


def stamped_facts(record: Record) -> bytes:
    return _STAMPS.pack(record.first_token, record.token) + pack_facts(facts_of(record))


def unpack_facts(record: Record, data: bytes | None) -> Record:
    """The record, with as much of these facts as is its own. Never raises."""
    try:
        first_token, token = _STAMPS.unpack_from(data or b"")
        if not data or first_token != record.first_token:
            return record
        run_started_at, size = _FACTS.unpack_from(data, _STAMPS.size)
        rest = data[_STAMPS.size + _FACTS.size :]
        latest = (
            Latest(*_unpackb(rest[size:])[:4]) if rest[size:] and token == record.token else None
        )
        tags = tuple(_unpackb(rest[:size])) if size else None
    except (StructError, TypeError, ValueError, KeyError):
        return record
    return with_facts(record, Facts(tags, run_started_at or None, latest))

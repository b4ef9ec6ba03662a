"""A record as one byte string, for stores that hold a value under a key."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from struct import Struct
from struct import error as StructError

import msgpack

from result_backends._model import (
    NO_FACTS,
    STATES,
    UNREADABLE,
    Draft,
    Facts,
    Latest,
    Record,
    facts_of,
    finished,
    with_stored_facts,
)

_VERSION = 1
# Version; created_at, started_at, updated_at, expires_at (0 for none); first_token, token; the
# lengths of state and name. redis/write.lua relies on these offsets.
_HEADER = Struct(">B6q2H")
_SIZE = _HEADER.size
#: No header, state and name are longer than this together.
HEAD_BYTES = 1500

_NUMBERS, _LENGTHS = Struct(">B6q"), Struct(">2H")
#: What ``_state_and_name`` gives for the usual states, which all have seven letters, and no name.
_NAMELESS = {_LENGTHS.pack(7, 0) + s.encode(): (s, None, _SIZE + 7) for s in STATES if len(s) == 7}
_NUMBERS_PART, _NAMELESS_PART = slice(_NUMBERS.size), slice(_NUMBERS.size, _SIZE + 7)
_nameless = _NAMELESS.get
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


def _state_and_name(data: bytes) -> tuple[str, str | None, int]:
    """And where the payload starts."""
    state_size, name_size = _LENGTHS.unpack_from(data, _NUMBERS.size)
    name_at = _SIZE + state_size
    if (payload_at := name_at + name_size) > len(data):
        raise StructError
    return from_utf8(data[_SIZE:name_at]), from_utf8(data[name_at:payload_at]) or None, payload_at


def unpack(task_id: str, data: bytes, facts: bytes | None = None) -> Record:
    """Never raises, so that one damaged value cannot fail a whole batch."""
    return finished(drafts_of([task_id], [data], [facts])[0]) if data else unreadable(task_id)


def drafts_of(
    task_ids: Iterable[str], values: Iterable[bytes | None], facts: Iterable[bytes | None]
) -> list[Draft]:
    """One for each id that has a value. Its record has as much of the facts as is its own."""
    drafts: list[Draft] = []
    # With as few calls as can be, which matters in a bulk read.
    for key, data, beside in zip(task_ids, values, facts, strict=False):
        if not data:
            continue
        try:
            state, name, at = _nameless(data[_NAMELESS_PART]) or _state_and_name(data)
        except (StructError, UnicodeDecodeError):
            at = 0
        if at and data[0] == _VERSION:
            drafts.append((key, state, name, data[at:], _finish, data[_NUMBERS_PART], beside))
        else:
            drafts.append(unreadable(key))
    return drafts


def _finish(draft: Draft) -> Record:
    key, state, name, payload, _, numbers, beside = draft
    _, created, started, updated, expires, first, token = _NUMBERS.unpack(numbers)
    started, expires = started or None, expires or None
    fields = key, state, name, payload, created, started, updated, expires, first, token, None
    return with_stored_facts(fields, beside, _own_facts) if beside else _new(Record, fields)


def unreadable(task_id: str) -> Record:
    return Record(task_id, UNREADABLE, None, b"", 0, None, 0, None, 0, 0)


def pack_facts(facts: Facts) -> bytes:
    """Without the stamps that ``drafts_of`` expects in front, which only the store knows."""
    tags, latest = (b"" if part is None else _packb(part) for part in (facts.tags, facts.latest))
    return _FACTS.pack(facts.run_started_at or 0, len(tags)) + tags + latest


def stamped_facts(record: Record) -> bytes:
    return _STAMPS.pack(record.first_token, record.token) + pack_facts(facts_of(record))


def _own_facts(record: Record, data: bytes) -> Facts:
    first_token, token = _STAMPS.unpack_from(data)
    if first_token != record.first_token:
        return NO_FACTS
    run_started_at, size = _FACTS.unpack_from(data, _STAMPS.size)
    rest = data[_STAMPS.size + _FACTS.size :]
    latest = Latest(*_unpackb(rest[size:])[:4]) if rest[size:] and token == record.token else None
    return Facts(tuple(_unpackb(rest[:size])) if size else None, run_started_at or None, latest)

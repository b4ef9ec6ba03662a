"""A record as one byte string, for stores that hold a value under a key.

docs/storage-format.md describes the layout, which Redis's scripts rely on too.
"""

from __future__ import annotations

from collections.abc import Iterable
from struct import Struct
from struct import error as StructError

from result_backends._model import (
    DEFAULT_TAIL,
    DELETED,
    STATES,
    Record,
    unreadable,
)
from result_backends._model.packed_fields import pack_fields, unpack_fields

_VERSION = 1
# The version; created_at, started_at, updated_at and expires_at, with 0 for none; first_token and
# token; the lengths of the state and the name.
_HEADER = Struct(">B6q2H")
_SIZE = _HEADER.size
#: A task's optional fields follow its name: this marker, a byte that is the store's own, their
#: length, and a msgpack array. That byte is a space, or on Redis a "j" if the task has a journal.
_MARKER, _BLOCK = b"rb3", Struct(">4sH")
_EMPTY_BLOCK, _BLOCK_SIZE = _BLOCK.pack(_MARKER + b" ", 0), _BLOCK.size
#: No header, state and name are longer than this together.
HEADER_BYTES = 1500
#: Nothing that comes before the payload is longer than this.
HEAD_BYTES = 20_000

_STATE_BYTES = {state: state.encode() for state in STATES}
_STATE_TEXTS = {data: state for state, data in _STATE_BYTES.items()}
_DAMAGED = StructError, TypeError, ValueError, LookupError


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_utf8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def pack(record: Record) -> bytes:
    """Return the record as bytes, without its id."""
    state, name, payload, created, started, updated, expires, first, token = record[1:10]
    state_bytes, name_bytes = _STATE_BYTES.get(state) or utf8(state), utf8(name) if name else b""
    state_size, name_size = len(state_bytes), len(name_bytes)
    header = _HEADER.pack(
        _VERSION, created, started or 0, updated, expires or 0, first, token, state_size, name_size
    )
    if state[0] == " " and state != DELETED:  # the library's own records have no optional fields
        return b"".join((header, state_bytes, name_bytes, payload))
    fields = pack_fields(record)
    block = _BLOCK.pack(_MARKER + b" ", len(fields)) + fields if fields else _EMPTY_BLOCK
    return b"".join((header, state_bytes, name_bytes, block, payload))


def flag_offset(data: bytes) -> int | None:
    """Return where a readable value has the byte that is the store's own, if it has one."""
    at: int = _SIZE + sum(_HEADER.unpack_from(data)[-2:])
    return at + len(_MARKER) if data[_SIZE] != 32 and data.startswith(_MARKER, at) else None


def unpack(task_id: str, data: bytes) -> Record:
    """Return the record that ``pack`` turned into these bytes.

    It never raises, so that one damaged value cannot fail a batch. That gives an UNREADABLE record.
    """
    return unpack_all([task_id], [data])[0][0] if data else unreadable(task_id)


def unpack_all(
    task_ids: Iterable[str], values: Iterable[bytes | None]
) -> tuple[list[Record], list[int]]:
    """Return a record for each id that has a value, and the indexes of the tasks with no marker.

    A value without the marker is of an older format, whose store may hold more beside it.
    """
    records: list[Record] = []
    unmarked: list[int] = []
    # This makes as few calls as can be, which matters in a bulk read.
    header, states, new = _HEADER.unpack_from, _STATE_TEXTS.get, tuple.__new__
    for key, data in zip(task_ids, values, strict=False):
        if not data:
            continue
        try:
            version, created, started, updated, expires, first, token, at, size = header(data)
            at += _SIZE
            state = states(data[_SIZE:at]) or from_utf8(data[_SIZE:at])
            name = from_utf8(data[at : at + size]) if size else None
            at, tail = at + size, DEFAULT_TAIL
            block = data[at : at + _BLOCK_SIZE]
            if version != _VERSION or not (block or at == len(data)):
                raise ValueError
            if state[0] == " " and state != DELETED:
                pass
            elif block == _EMPTY_BLOCK:
                at += _BLOCK_SIZE
            elif block[:3] == _MARKER:
                start = at + _BLOCK_SIZE
                at = start + 256 * block[4] + block[5]
                tail = unpack_fields(data[start:at])
            else:
                unmarked.append(len(records))
        except _DAMAGED:
            records.append(unreadable(key))
            continue
        started, expires = started or None, expires or None
        fields = key, state, name, data[at:], created, started, updated, expires, first, token
        records.append(new(Record, fields + tail))
    return records, unmarked

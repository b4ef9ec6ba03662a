"""A write as the bytes of one file. docs/storage-format.md describes them."""

from __future__ import annotations

import zlib

import msgpack

from result_backends._model import (
    READY_STATES,
    Change,
    Facts,
    Latest,
    Record,
    facts_of,
    is_internal_id,
    time_to_live,
    with_facts,
)

_VERSION = b"rbs1"
_BODY_AT = 8
_RECORD_FIELDS = 10


class Damaged(ValueError):
    """The bytes are not what was written, as after a crash or a fault of the disk."""


def can_be_spooled(change: Change) -> bool:
    """Only an unconditional write can be answered before the store has seen it."""
    record = change.record
    conditional = change.only is not None or change.before is not None or not change.create
    return record.state in READY_STATES and not (
        conditional or change.verbatim or is_internal_id(record.task_id)
    )


def dump(change: Change) -> bytes:
    fields = *change.record[:-1], sorted(change.never), facts_of(change.record)
    body: bytes = msgpack.packb(fields, unicode_errors="surrogatepass")
    return _head(body) + body


def load(data: bytes) -> Change:
    """The write, with what is left of its lifetime."""
    body = data[_BODY_AT:]
    if data[:_BODY_AT] != _head(body):
        raise Damaged("its checksum is wrong")
    fields = msgpack.unpackb(body, use_list=False, unicode_errors="surrogatepass")
    record, (never, *facts) = Record(*fields[:_RECORD_FIELDS]), fields[_RECORD_FIELDS:]
    for tags, run_started_at, latest in facts[:1]:  # an entry may end without them
        if latest:
            record = with_facts(record, Facts(tags, run_started_at, Latest(*latest)))
    return Change(record, time_to_live(record), frozenset(never))


def _head(body: bytes) -> bytes:
    return _VERSION + zlib.crc32(body).to_bytes(4)

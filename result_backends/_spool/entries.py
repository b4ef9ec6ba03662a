"""A write as the bytes of one file. docs/storage-format.md describes them."""

from __future__ import annotations

import zlib

import msgpack

from result_backends._model import READY_STATES, Change, Record, RunInfo, is_internal_id

_VERSION = b"rbs3"
_BODY_AT = 8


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
    fields = change.record, sorted(change.never)
    body: bytes = msgpack.packb(fields, unicode_errors="surrogatepass")
    return _head(body) + body


def load(data: bytes) -> tuple[Record, frozenset[str]]:
    body = data[_BODY_AT:]
    if data[:_BODY_AT] != _head(body):
        raise Damaged("its checksum is wrong")
    fields = msgpack.unpackb(body, use_list=False, unicode_errors="surrogatepass")
    record = Record(*fields[0])
    return record._replace(run=record.run and RunInfo(*record.run)), frozenset(fields[1])


def _head(body: bytes) -> bytes:
    return _VERSION + zlib.crc32(body).to_bytes(4)

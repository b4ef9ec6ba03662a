"""A record's optional fields as bytes, for the stores and the spool."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

import msgpack

from result_backends._model.record import (
    DEFAULT_TAIL,
    FIRST_OPTIONAL,
    NO_OPTIONAL_FIELDS,
    OPTIONAL_FIELDS,
    Record,
    RunInfo,
)

_RUN, _COUNT = OPTIONAL_FIELDS.index("run"), len(OPTIONAL_FIELDS)
_packb = partial(msgpack.packb, unicode_errors="surrogatepass")


def pack_fields(record: Record) -> bytes:
    """Return the record's optional fields as a msgpack array, or no bytes if it has none."""
    fields = record[FIRST_OPTIONAL:]
    if fields == NO_OPTIONAL_FIELDS:
        return b""
    run = record.run and record.run.to_bytes()
    data: bytes = _packb((*fields[:_RUN], run, *fields[_RUN + 1 :]))
    return data


def unpack_fields(data: bytes) -> tuple[Any, ...]:
    """Return a record's fields from ``source`` on. Damaged bytes give the defaults."""
    try:
        fields = msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
        if len(fields) != _COUNT:  # the writer knew of fewer fields, or of more
            fields = (*fields, *NO_OPTIONAL_FIELDS[len(fields) :])[:_COUNT]
        run = fields[_RUN] and RunInfo.from_bytes(fields[_RUN])
    except (struct.error, TypeError, ValueError, LookupError):
        return DEFAULT_TAIL
    return (None, *fields[:_RUN], run, *fields[_RUN + 1 :])

"""The *facts* of format 2 as bytes, in which Redis and Cosmos DB kept a record's optional fields.

Format 1 wrote past them, so each part names the write that it belongs to.
"""

from __future__ import annotations

from functools import partial
from struct import Struct
from struct import error as StructError

import msgpack

from result_backends._model import Record

# first_token, token, run_started_at and the length of the tags. Two msgpack arrays follow.
_HEADER = Struct(">3qH")
_unpackb = partial(msgpack.unpackb, unicode_errors="surrogatepass")


def with_packed_facts(record: Record, data: bytes) -> Record:
    """Return the record with as much of these facts as is its own. Damaged ones are ignored."""
    try:
        first_token, token, run_started_at, size = _HEADER.unpack_from(data)
        if first_token != record.first_token:
            return record
        tags, latest = data[_HEADER.size : _HEADER.size + size], data[_HEADER.size + size :]
        found = record._replace(
            tags=tuple(_unpackb(tags)) if tags else None, run_started_at=run_started_at or None
        )
        if not latest or token != record.token:
            return found
        worker, queue, attempt, error_type = _unpackb(latest)[:4]
    except (StructError, LookupError, TypeError, ValueError):
        return record
    return found._replace(worker=worker, queue=queue, attempt=attempt, error_type=error_type)

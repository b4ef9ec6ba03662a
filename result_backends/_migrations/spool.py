"""Spool entries of format 2, which lie in the same folder as today's under names of their own.

They say nothing of a login, so any process at their store's address delivers them.
"""

from __future__ import annotations

import re
from typing import Any

from result_backends._model import Record

#: A file's name gives the record's ``updated_at`` and the file's size.
NAME = re.compile(r"([0-9]{20})-[0-9a-f]{16}-([0-9]+)\.entry")
MARKER = b"rbs1"
_RECORD_FIELDS = 10


def unpack(fields: tuple[Any, ...]) -> tuple[Record, frozenset[str]]:
    """Return the record and its writer's final states, given an entry's msgpack array."""
    record, (never, *rest) = Record(*fields[:_RECORD_FIELDS]), fields[_RECORD_FIELDS:]
    if rest and rest[0][2]:
        tags, run_started_at, (worker, queue, attempt, error_type) = rest[0]
        record = record._replace(tags=tags, run_started_at=run_started_at)
        record = record._replace(worker=worker, queue=queue, attempt=attempt, error_type=error_type)
    return record, frozenset(never)

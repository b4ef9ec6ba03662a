"""Going through the records' keys once each, whatever happens to the servers meanwhile.

SCAN repeats keys when a table shrinks. Its cursor means nothing to a server that has restarted or
taken over, and in a cluster a key can move to a node that has been scanned already.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import RedisError

from result_backends._model import GROUP_SIZE, Record, internal_record, is_chord_id, is_size_id
from result_backends.stores._shared.packing import from_utf8
from result_backends.stores.redis.connections import checked, exchange
from result_backends.stores.redis.keys import escaped
from result_backends.stores.redis.keyspace import Keyspace
from result_backends.stores.redis.reading import read_fields
from result_backends.stores.redis.topology import Servers

_RUN_ID = re.compile(rb"^run_id:(\w+)", re.MULTILINE)
_MOST_RESTARTS = 10


class Seen:
    """Remembers ids in 8 bytes each, which is a tenth of what a ``set`` takes."""

    def __init__(self) -> None:
        self._buckets = defaultdict[int, bytearray](bytearray)

    def add(self, task_ids: Sequence[str]) -> None:
        for code in map(hash, task_ids):
            self._buckets[code % 4093] += code.to_bytes(8, signed=True)

    def __contains__(self, task_id: str) -> bool:
        code = hash(task_id)
        return code.to_bytes(8, signed=True) in self._buckets[code % 4093]


class Cursor(NamedTuple):
    """Says how far a scan has come."""

    seen: Seen
    #: ``Servers.layout`` at the start. None in a second pass, which is the last.
    layout: object
    #: The last page's ids. Only the next call shows that the caller got them.
    given: Sequence[str] = ()
    node: int = 0
    place: bytes = b"0"
    #: Names the server's process that gave ``place``. It is empty if the server does not tell.
    run_id: Sequence[bytes] = ()
    restarts: int = 0


def _task_ids(keys: Sequence[bytes], prefix: bytes) -> Iterator[str]:
    for key in keys:
        with suppress(UnicodeDecodeError):  # no id of ours
            if not is_chord_id(task_id := from_utf8(key[len(prefix) :])):
                yield task_id


def scan(keyspace: Keyspace, cursor: Cursor | None) -> tuple[list[Record], Cursor | None]:
    """Return a page of records, with their payloads cut short, and the cursor for the next."""
    task_ids, cursor = scan_ids(keyspace, cursor)
    # Only a copy asks about chords, and the id of their size is all that it needs.
    records = [internal_record(i, GROUP_SIZE, b"", None) for i in task_ids if is_size_id(i)]
    if others := [task_id for task_id in task_ids if not is_size_id(task_id)]:
        records += read_fields(keyspace, keyspace.servers.get(), others)
    return records, cursor and cursor._replace(given=[record.task_id for record in records])


def scan_ids(keyspace: Keyspace, cursor: Cursor | None) -> tuple[list[str], Cursor | None]:
    """Start an attempt, and return a page of ids and the cursor for the next."""
    servers, prefix = keyspace.begin(), keyspace.prefix
    cursor = cursor or Cursor(Seen(), servers.layout())
    cursor.seen.add(cursor.given)
    nodes = servers.primaries()
    if cursor.node >= len(nodes):  # the cluster has shrunk
        return [], _second_pass(servers, cursor._replace(given=()))
    page = "SCAN", cursor.place, "MATCH", escaped(prefix) + b"*", "COUNT", 1000
    look = [("INFO", "server")] * bool(cursor.place == b"0" or cursor.run_id)
    reply, *info = exchange(nodes[cursor.node], [page, *look])
    ((place, keys),) = checked([reply])
    run_id = _RUN_ID.findall(info[0]) if info and isinstance(info[0], bytes) else []
    if cursor.place != b"0" and run_id != cursor.run_id:
        if cursor.restarts == _MOST_RESTARTS:
            raise RedisError("another server keeps answering at this address, so no scan can end")
        return [], cursor._replace(given=(), place=b"0", restarts=cursor.restarts + 1)
    task_ids = [i for i in dict.fromkeys(_task_ids(keys, prefix)) if i not in cursor.seen]
    node = cursor.node + (place == b"0")
    cursor = cursor._replace(given=task_ids, node=node, place=place, run_id=run_id)
    return task_ids, cursor if node < len(nodes) else _second_pass(servers, cursor)


def _second_pass(servers: Servers, cursor: Cursor) -> Cursor | None:
    """Go round again if keys have moved. One that moved in the first pass lies still in this."""
    if cursor.layout is None or (cursor.layout == servers.layout() and not servers.is_moving()):
        return None
    return cursor._replace(layout=None, node=0, place=b"0")

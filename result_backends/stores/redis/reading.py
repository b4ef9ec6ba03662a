"""Reading records, whole or in part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions

from result_backends._migrations.redis import OlderRecords
from result_backends._model import OMITTED, SMALL_PAYLOAD, Record
from result_backends.stores._shared.packing import HEAD_BYTES, HEADER_BYTES, unpack_all
from result_backends.stores.redis.connections import Command
from result_backends.stores.redis.keys import key_beside
from result_backends.stores.redis.keyspace import (
    Keyspace,
    run_script,
    script_call,
    send,
    unless_foreign,
)
from result_backends.stores.redis.scripts import HEADS
from result_backends.stores.redis.topology import Servers


def read(
    keyspace: Keyspace, servers: Servers, task_ids: Sequence[str], last_byte: int = -1
) -> list[Record]:
    """Return the records that there are, from their values up to ``last_byte``."""
    prefix = keyspace.prefix
    keys = [prefix + task_id.encode("utf-8", "surrogatepass") for task_id in task_ids]
    values = (
        _values(servers, keys) if last_byte < 0 else _starts(keyspace, servers, keys, last_byte)
    )
    records, unmarked = unpack_all(task_ids, values)
    if not unmarked:
        return records
    older = dict.fromkeys(records[i].task_id for i in unmarked)
    completed = older_records(keyspace).read(list(older), last_byte)
    return [r for r in records if r.task_id not in older] + [each.record for each in completed]


def read_heads(keyspace: Keyspace, servers: Servers, task_ids: Sequence[str]) -> list[Record]:
    """Return the records, with ``OMITTED`` in place of any large payload."""
    records = read(keyspace, servers, task_ids, HEAD_BYTES + SMALL_PAYLOAD)
    return [r._replace(payload=OMITTED) if len(r.payload) > SMALL_PAYLOAD else r for r in records]


def read_fields(keyspace: Keyspace, servers: Servers, task_ids: Sequence[str]) -> list[Record]:
    """Return the records with their payloads cut short, fetching as little as will do."""
    records = read(keyspace, servers, task_ids, HEADER_BYTES)
    # Where nothing of the payload has arrived, the optional fields may go on.
    if longer := [record.task_id for record in records if not record.payload]:
        return [r for r in records if r.payload] + read(keyspace, servers, longer, HEAD_BYTES)
    return records


def _values(servers: Servers, keys: list[bytes]) -> list[Any]:
    if servers.one_keyspace:
        try:
            values: list[Any] = servers.ask(keys[0], (b"MGET", *keys))
            return values
        except exceptions.ClusterCrossSlotError:
            servers.one_keyspace = False
    return unless_foreign(servers.send(keys, [(b"GET", key) for key in keys]))


def _starts(keyspace: Keyspace, servers: Servers, keys: list[bytes], last_byte: int) -> list[Any]:
    """Return the start of each key's value, which is empty or None where it has none."""
    last = b"%d" % last_byte
    if len(keys) > 1 and servers.one_keyspace and keyspace.runs_scripts:
        # One command is quicker, where the server and this user's rights allow it.
        with suppress(exceptions.ResponseError):
            return list(run_script(servers, HEADS, script_call(HEADS, keys, [last])))
    return unless_foreign(servers.send(keys, [(b"GETRANGE", key, b"0", last) for key in keys]))


def older_records(
    keyspace: Keyspace, exchange: Callable[[Sequence[Command]], list[Any]] | None = None
) -> OlderRecords:
    """Return the reader of older formats. ``exchange`` keeps it to one connection."""

    def ask(commands: Sequence[Command]) -> list[Any]:
        replies = exchange(commands) if exchange else send(keyspace.servers.get(), commands)
        # A user with a right to the records' keys alone has written nothing beside them.
        denied = exceptions.NoPermissionError
        return unless_foreign([None if isinstance(each, denied) else each for each in replies])

    return OlderRecords(ask, keyspace.key, key_beside, unpack_all)

"""Writing and deleting records. write.lua describes the calls that are made here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from redis import exceptions

from result_backends._engine.changes import deleting
from result_backends._model import Change
from result_backends._model.packed_fields import pack_fields
from result_backends._runtime import deadline
from result_backends.errors import ConfigurationError, too_large
from result_backends.stores._shared.packing import HEAD_BYTES, pack, utf8
from result_backends.stores.redis import index, reading, transactions
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.keys import journal_key
from result_backends.stores.redis.keyspace import (
    NO_INDEX,
    Keyspace,
    run_script,
    run_scripts,
    script_call,
    send,
)
from result_backends.stores.redis.replicas import Replicas
from result_backends.stores.redis.scripts import WRITE, milliseconds, set_lifetime
from result_backends.stores.redis.topology import Servers

_LARGEST_PAYLOAD = 512 * 2**20 - HEAD_BYTES
_ACCEPTED, _NEEDS_FIELDS = b"yf"
#: The outcomes of a write that need not be sent again.
_SETTLED = b"yn"
#: A call with several keys gets these from a slot that is moving, or for a user with few rights.
_ONE_KEY_ONLY = exceptions.TryAgainError, exceptions.NoPermissionError


class _Write(NamedTuple):
    """A change as write.lua takes it."""

    change: Change
    key: bytes
    #: The packed record, its lifetime and its guard.
    arguments: tuple[bytes, bytes, bytes]
    terms: dict[bytes, bytes]
    #: The terms whose values are keys.
    other_keys: dict[bytes, bytes]


def write(keyspace: Keyspace, servers: Servers, changes: Sequence[Change]) -> list[bool]:
    """Apply the changes, and return which were accepted.

    A write names only its record's key, unless it adds an entry. It is sent again, with more, if
    the record turns out to have a journal or an older format.
    """
    writes = [_prepare(keyspace.prefix, change) for change in changes]
    replicas = keyspace.replicas_for(any(change.durable for change in changes))
    outcomes = _send(keyspace, servers, writes, replicas)
    while needs := outcomes.translate(None, _SETTLED):
        if deadline.left() <= 0:
            raise TimeoutError("other writers kept changing the record")
        due = [w for w, outcome in zip(writes, outcomes, strict=True) if outcome not in _SETTLED]
        _add_terms(keyspace, due, needs)
        again = iter(_send(keyspace, servers, due, replicas))
        outcomes = bytes(each if each in _SETTLED else next(again) for each in outcomes)
    if keyspace.index_key:
        index.trim_by_chance(keyspace, servers, changes)
    return [outcome == _ACCEPTED for outcome in outcomes]


def delete(keyspace: Keyspace, servers: Servers, task_ids: Sequence[str]) -> None:
    """Remove the records, with all that belongs to them."""
    if keyspace.index_key and (records := reading.read_fields(keyspace, servers, task_ids)):
        with suppress(ConfigurationError):  # a user who may not run scripts can still delete
            write(keyspace, servers, list(map(deleting, records)))
    keys = list(map(keyspace.key, task_ids))
    others = [*map(journal_key, keys), *map(reading.older_records(keyspace).obsolete_key, keys)]
    commands = [*((b"DEL", key) for key in keys), *((b"UNLINK", key) for key in others)]
    # A user with no right to the keys beside a record has written none.
    checked(send(servers, commands, keyspace.replicas)[: len(keys)])


@lru_cache(256)
def _lifetime_and_guard(
    ttl: float | None,
    never: frozenset[str],
    only: frozenset[str] | None,
    create: bool,
    verbatim: bool,
) -> tuple[bytes, bytes]:
    flags = b"%d%d%d" % (create, verbatim, only is not None)
    forbidden = b"".join(b"\xff%b\xff" % utf8(state) for state in never)
    allowed = b"".join(b"\xfe%b\xfe" % utf8(state) for state in only or ())
    return milliseconds(ttl), flags + forbidden + allowed


def _prepare(prefix: bytes, change: Change) -> _Write:
    record, ttl, never, only, create, before, verbatim, if_token, if_run, entry, _, deletes = change
    if len(record.payload) > _LARGEST_PAYLOAD:
        raise too_large(record.task_id, len(record.payload), "Redis accepts 512 MiB.")
    key = prefix + utf8(record.task_id)
    terms, other_keys = {}, {}
    if before is not None:
        terms[b"before"] = max(before, 0).to_bytes(8)
    if if_token is not None:
        terms[b"if_token"] = if_token.to_bytes(8, signed=True)
    if if_run is not None:
        terms[b"if_run"] = if_run.to_bytes(8, signed=True)
    if deletes:
        terms[b"deletes"] = b""
    if entry:
        terms |= {b"entry": entry.token.to_bytes(8) + entry.data, b"limit": b"%d" % entry.limit}
        other_keys[b"journal"] = journal_key(key)
    arguments = pack(record), *_lifetime_and_guard(ttl, never, only, create, verbatim)
    return tuple.__new__(_Write, (change, key, arguments, terms, other_keys))


def _add_terms(keyspace: Keyspace, writes: list[_Write], outcomes: bytes) -> None:
    """Give each write what the script needs for a record with a journal or an older format."""
    older = reading.older_records(keyspace)
    by_id = {each.change.record.task_id: each for each in writes}
    for each in writes:
        each.other_keys[b"journal"] = journal_key(each.key)
    unmarked = [w for w, outcome in zip(by_id, outcomes, strict=True) if outcome == _NEEDS_FIELDS]
    for stored in older.read(unmarked, HEAD_BYTES):
        each = by_id[stored.record.task_id]
        each.terms.update({b"header": stored.header, b"fields": pack_fields(stored.record)})
        each.other_keys[b"obsolete"] = older.obsolete_key(each.key)


def _call(keyspace: Keyspace, servers: Servers, writes: Sequence[_Write]) -> Command:
    keys = [each.key for each in writes]
    arguments, further = [servers.channels, b"%d" % len(writes)], list[bytes]()
    for number, (_, _, own, terms, other_keys) in enumerate(writes, 1):
        arguments += own
        for name, value in terms.items():
            further += b"%d" % number, name, value
        for name, key in other_keys.items():
            keys.append(key)
            further += b"%d" % number, name, b"%d" % len(keys)
    if keyspace.index_key:
        keys.append(keyspace.index_key)
        further += b"0", b"index", b"%d" % len(keys)
    return script_call(WRITE, keys, arguments + further)


def _send(
    keyspace: Keyspace, servers: Servers, writes: list[_Write], replicas: Replicas | None
) -> bytes:
    """Send the writes in the quickest way that the server allows, and return their outcomes."""
    if servers.one_keyspace and keyspace.runs_scripts:
        try:
            outcomes: bytes = run_script(servers, WRITE, _call(keyspace, servers, writes), replicas)
            return outcomes
        except exceptions.ClusterCrossSlotError:
            servers.one_keyspace = False
        except _ONE_KEY_ONLY as exc:
            if not keyspace.gives_up_scripts(exc) and keyspace.index_key:
                raise
    if keyspace.index_key:
        raise ConfigurationError(NO_INDEX)
    if keyspace.runs_scripts:
        return _send_each(keyspace, servers, writes, replicas)
    accepted = transactions.write(keyspace, servers, [each.change for each in writes], replicas)
    return b"".join(b"y" if each else b"n" for each in accepted)


def _send_each(
    keyspace: Keyspace, servers: Servers, writes: list[_Write], replicas: Replicas | None
) -> bytes:
    """Make a call for each write, as a cluster needs."""
    calls = [_call(keyspace, servers, [each]) for each in writes]
    replies = run_scripts(servers, WRITE, calls, replicas)
    for i, each in enumerate(writes):
        # An entry and its write land together or not at all, so such a write has to wait.
        if isinstance(replies[i], _ONE_KEY_ONLY) and each.other_keys and not each.change.entry:
            replies[i] = _send_apart(keyspace, servers, each, replicas)
    return b"".join(checked(replies))


def _send_apart(
    keyspace: Keyspace, servers: Servers, whole: _Write, replicas: Replicas | None
) -> bytes:
    """Write the record alone, and then see to each of the other keys."""
    alone = whole._replace(terms={**whole.terms, b"apart": b""}, other_keys={})
    outcome: bytes = run_script(servers, WRITE, _call(keyspace, servers, [alone]), replicas)
    if outcome[0] == _ACCEPTED:
        ttl, deletes = whole.change.ttl, whole.change.deletes
        commands = [
            set_lifetime(key, ttl) if name == b"journal" and not deletes else (b"UNLINK", key)
            for name, key in whole.other_keys.items()
        ]
        send(servers, commands, replicas)
    return outcome

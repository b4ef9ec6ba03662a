"""Writing and deleting records. write.lua describes the calls that are made here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from redis import exceptions

from result_backends._engine.changes import deleting
from result_backends._model import DELETED, Change, Record
from result_backends._model.packed_fields import pack_fields
from result_backends._runtime import deadline
from result_backends.errors import ConfigurationError, too_large
from result_backends.stores._shared.packing import HEAD_BYTES, pack, utf8
from result_backends.stores.redis import index, reading, transactions, workflows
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
_IS_DURABLE = attrgetter("durable")
_REFUSED, _NEEDS_FIELDS, _KEPT_ROOT = b"nfw"
_ACCEPTED = b"yw"
#: The outcomes of a write that need not be sent again.
_SETTLED = b"ywn"
#: A call with several keys gets these from a slot that is moving, or for a user with few rights.
_ONE_KEY_ONLY = exceptions.TryAgainError, exceptions.NoPermissionError


class _More(NamedTuple):
    """Holds the terms that a write is sent again with, for a journal or an older format."""

    values: dict[bytes, bytes]
    keys: dict[bytes, bytes]


def write(keyspace: Keyspace, servers: Servers, changes: Sequence[Change]) -> list[bool]:
    """Apply the changes, and return which were accepted.

    A write names only its record's key, unless it adds an entry. It is sent again, with more, if
    the record turns out to have a journal or an older format.
    """
    replicas = keyspace.replicas_for(any(map(_IS_DURABLE, changes)))
    if steps := [change for change in changes if change.record.root_id]:
        workflows.enter(keyspace, (_step(c, c.record) for c in steps if not c.deletes))
    outcomes = _send(keyspace, servers, changes, {}, replicas)
    while needs := outcomes.translate(None, _SETTLED):
        if deadline.left() <= 0:
            raise TimeoutError("other writers kept changing the record")
        due = [c for c, outcome in zip(changes, outcomes, strict=True) if outcome not in _SETTLED]
        again = iter(_send(keyspace, servers, due, _more_for(keyspace, due, needs), replicas))
        outcomes = bytes(each if each in _SETTLED else next(again) for each in outcomes)
    if keyspace.index_key:
        index.trim_by_chance(keyspace, servers, changes)
    if steps or _KEPT_ROOT in outcomes:
        _update_workflows(keyspace, servers, list(zip(changes, outcomes, strict=True)))
    return [outcome != _REFUSED for outcome in outcomes]


def _step(change: Change, record: Record) -> workflows.Step:
    return record.task_id, record.root_id or "", change.ttl


def _update_workflows(keyspace: Keyspace, servers: Servers, done: list[tuple[Change, int]]) -> None:
    """Tell the workflows of deletes, and of new lifetimes from writes that did not name them."""
    deleted = [c for c, outcome in done if c.deletes and c.record.root_id and outcome != _REFUSED]
    if deleted:
        workflows.remove(keyspace, (_step(change, change.record) for change in deleted))
    if unnamed := {c.record.task_id: c for c, outcome in done if outcome == _KEPT_ROOT}:
        stored = reading.read_fields(keyspace, servers, list(unnamed))
        steps = (each for each in stored if each.root_id and each.state != DELETED)
        workflows.enter(keyspace, (_step(unnamed[each.task_id], each) for each in steps))


def delete(keyspace: Keyspace, servers: Servers, task_ids: Sequence[str]) -> None:
    """Remove the records, with all that belongs to them."""
    if keyspace.index_key and (records := reading.read_fields(keyspace, servers, task_ids)):
        with suppress(ConfigurationError):  # a user who may not run scripts can still delete
            write(keyspace, servers, [deleting(r.task_id, r, lasts=False) for r in records])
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


def _more_for(keyspace: Keyspace, changes: Sequence[Change], needs: bytes) -> dict[str, _More]:
    """Return what the script has asked for, by id."""
    task_ids, older = [c.record.task_id for c in changes], reading.older_records(keyspace)
    more = {i: _More({}, {b"journal": journal_key(keyspace.key(i))}) for i in task_ids}
    unmarked = [i for i, need in zip(task_ids, needs, strict=True) if need == _NEEDS_FIELDS]
    for record, header, _ in older.read(unmarked, HEAD_BYTES):
        more[record.task_id].values.update({b"header": header, b"fields": pack_fields(record)})
    for task_id in {*unmarked, *(c.record.task_id for c in changes if c.deletes)}:
        more[task_id].keys[b"obsolete"] = older.obsolete_key(keyspace.key(task_id))
    return more


def script_call_for(
    keyspace: Keyspace, servers: Servers, changes: Sequence[Change], more: Mapping[str, _More]
) -> Command:
    """Return the call of write.lua for these changes."""
    keys: list[bytes] = []
    arguments = [servers.channels, b"%d" % len(changes)]
    terms: list[bytes] = []
    key_terms = [(b"0", b"index", keyspace.index_key)] if keyspace.index_key else []
    for change in changes:
        record, ttl, never, only, create, before, verbatim, token, run, entry = change[:10]
        if len(record.payload) > _LARGEST_PAYLOAD:
            raise too_large(record.task_id, len(record.payload), "Redis accepts 512 MiB.")
        keys.append(keyspace.prefix + record.task_id.encode("utf-8", "surrogatepass"))
        arguments += pack(record), *_lifetime_and_guard(ttl, never, only, create, verbatim)
        if before is not None:
            terms += b"%d" % len(keys), b"before", max(before, 0).to_bytes(8)
        if token is not None:
            terms += b"%d" % len(keys), b"if_token", token.to_bytes(8, signed=True)
        if run is not None:
            terms += b"%d" % len(keys), b"if_run", run.to_bytes(8, signed=True)
        if change.deletes:
            terms += b"%d" % len(keys), b"deletes", b""
        if entry:
            number = b"%d" % len(keys)
            terms += number, b"entry", entry.token.to_bytes(8) + entry.data
            terms += number, b"limit", b"%d" % entry.limit
            key_terms.append((number, b"journal", journal_key(keys[-1])))
        if more:
            number, (values, others) = b"%d" % len(keys), more[record.task_id]
            terms += chain.from_iterable((number, *each) for each in values.items())
            key_terms += [(number, *each) for each in others.items()]
    for number, name, key in key_terms:
        keys.append(key)
        terms += number, name, b"%d" % len(keys)
    return script_call(WRITE, keys, arguments + terms)


def _send(
    keyspace: Keyspace,
    servers: Servers,
    changes: Sequence[Change],
    more: Mapping[str, _More],
    replicas: Replicas | None,
) -> bytes:
    """Send the changes in the quickest way that the server allows, and return their outcomes."""
    if servers.one_keyspace and keyspace.runs_scripts:
        try:
            call = script_call_for(keyspace, servers, changes, more)
            outcomes: bytes = run_script(servers, WRITE, call, replicas)
            return outcomes
        except exceptions.ClusterCrossSlotError:
            servers.one_keyspace = False
        except _ONE_KEY_ONLY as exc:
            if not keyspace.gives_up_scripts(exc) and keyspace.index_key:
                raise
    if keyspace.index_key:
        raise ConfigurationError(NO_INDEX)
    if not keyspace.runs_scripts:
        return transactions.write(keyspace, servers, changes, replicas)
    # A cluster needs a call for each change.
    calls = [script_call_for(keyspace, servers, [change], more) for change in changes]
    replies = run_scripts(servers, WRITE, calls, replicas)
    for i, change in enumerate(changes):
        # An entry and its write land together or not at all, so such a write has to wait.
        if more and isinstance(replies[i], _ONE_KEY_ONLY) and not change.entry:
            replies[i] = _send_apart(
                keyspace, servers, change, more[change.record.task_id], replicas
            )
    return b"".join(checked(replies))


def _send_apart(
    keyspace: Keyspace, servers: Servers, change: Change, more: _More, replicas: Replicas | None
) -> bytes:
    """Write the record alone, and then see to each of the other keys."""
    alone = {change.record.task_id: _More({**more.values, b"apart": b""}, {})}
    call = script_call_for(keyspace, servers, [change], alone)
    outcome: bytes = run_script(servers, WRITE, call, replicas)
    if outcome[0] in _ACCEPTED:
        kept = None if change.deletes else more.keys[b"journal"]
        commands = [
            set_lifetime(key, change.ttl) if key == kept else (b"UNLINK", key)
            for key in more.keys.values()
        ]
        send(servers, commands, replicas)
    return outcome

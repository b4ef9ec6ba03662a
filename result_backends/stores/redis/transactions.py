"""Doing what the scripts do, for a user who may not run any: WATCH, read, and then MULTI."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from redis.exceptions import NoPermissionError, TryAgainError

from result_backends._engine.store import StoredEntry
from result_backends._model import UNREADABLE, Change, NewStep, Record
from result_backends._runtime import deadline
from result_backends.stores._shared.packing import HEAD_BYTES, flag_offset, pack, unpack, unpack_all
from result_backends.stores.redis.connections import Command, checked, exchange_on
from result_backends.stores.redis.keys import journal_key
from result_backends.stores.redis.keyspace import Keyspace, run_script
from result_backends.stores.redis.reading import older_records
from result_backends.stores.redis.replicas import Replicas, send_on
from result_backends.stores.redis.scripts import Script, milliseconds, set_lifetime
from result_backends.stores.redis.topology import Servers

T = TypeVar("T")

_HAS_JOURNAL = b"j"


class Watched(NamedTuple):
    """Makes round trips on one connection. Those that change something wait for any replicas."""

    ask: Callable[[Sequence[Command]], list[Any]]
    change: Callable[[Sequence[Command]], list[Any]]


def _run(
    servers: Servers, key: bytes, replicas: Replicas | None, work: Callable[[Watched], T]
) -> T:
    """Do some work on one connection. ``key`` is one of those that it changes."""
    node = servers.primaries()[0]

    def on(connection: Any) -> T:
        def change(commands: Sequence[Command]) -> list[Any]:
            return send_on(connection, node, [key] * len(commands), commands, replicas)

        return work(Watched(partial(exchange_on, connection), change))

    return node.use(on)


def run_either(
    keyspace: Keyspace,
    script: Script,
    call: Command,
    transaction: Callable[[Watched], int],
    replicas: Replicas | None,
) -> int:
    """Run the script if this user may, or else the transaction, in an attempt that has begun."""
    servers = keyspace.servers.get()
    try:
        if keyspace.runs_scripts:
            return int(run_script(servers, script, call, replicas))
    except NoPermissionError as exc:
        if not keyspace.gives_up_scripts(exc):
            raise
    return _run(servers, call[3], replicas, transaction)


def _commit(link: Watched, commands: Sequence[Command], channels: Sequence[bytes]) -> bool:
    """Run the commands as one, and return False if a watched key has changed."""
    # These come after the transaction, since a user who may not publish may still write.
    publishing = [(b"PUBLISH", channel, b"") for channel in channels]
    replies = link.change([(b"MULTI",), *commands, (b"EXEC",), *publishing])
    return checked(replies[: len(commands) + 2])[-1] is not None


def _flagging(key: bytes, value: bytes) -> list[Command]:
    """Return the commands that flag a stored value as having a journal."""
    at = flag_offset(value)
    return [] if at is None or _is_flagged(value) else [(b"SETRANGE", key, at, _HAS_JOURNAL)]


def _is_flagged(value: bytes) -> bool:
    at = flag_offset(value)
    return at is not None and value.startswith(_HAS_JOURNAL, at)


def write(
    keyspace: Keyspace, servers: Servers, changes: Sequence[Change], replicas: Replicas | None
) -> bytes:
    """Do what write.lua does, and return its letters."""
    task_ids = [change.record.task_id for change in changes]
    keys = list(map(keyspace.key, task_ids))
    look: list[Command] = [(b"WATCH", *keys), *((b"GETRANGE", k, 0, HEAD_BYTES) for k in keys)]

    def attempt(link: Watched) -> bytes:
        while deadline.left() > 0:
            _, *heads = checked(link.ask(look))
            records, unmarked = unpack_all(task_ids, heads)
            older_ids = {records[i].task_id for i in unmarked}
            older = older_records(keyspace, link.ask)
            records += [each.record for each in older.read(list(older_ids), HEAD_BYTES)]
            stored = {record.task_id: record for record in records if record.state != UNREADABLE}
            commands: list[Command] = []
            outcomes, channels = b"", []
            for task_id, key, change, head in zip(task_ids, keys, changes, heads, strict=True):
                new = change.apply(stored.get(task_id))
                keeps_root = new and new.root_id != change.record.root_id
                outcomes += b"n" if new is None else b"w" if keeps_root else b"y"
                if new is not None:
                    may_be_older = task_id in older_ids or change.deletes
                    obsolete = older.obsolete_key(key) if may_be_older else None
                    flagged = task_id in stored and _is_flagged(head)
                    commands += _storing(link, key, change, new, flagged, obsolete)
                    channels.append(servers.channels + key)
            if _commit(link, commands, channels):
                return outcomes
        raise TryAgainError("other writers kept changing the record")

    return _run(servers, keys[0], replicas, attempt)


def _storing(
    link: Watched, key: bytes, change: Change, new: Record, flagged: bool, obsolete: bytes | None
) -> list[Command]:
    """Return the commands for an accepted change, and watch any journal that they go by."""
    value, journal = pack(new), journal_key(key)
    lifetime = () if change.ttl is None else (b"PX", milliseconds(change.ttl))
    commands: list[Command] = [(b"SET", key, value, *lifetime)]
    keeping = [set_lifetime(journal, change.ttl), *_flagging(key, value)]
    if entry := change.entry:
        entries = [StoredEntry(0, entry.token, entry.data)]
        commands += _adding(link, journal, new, entries, entry.limit) + keeping
    elif flagged or obsolete:
        _, owner = link.ask([(b"WATCH", journal), (b"HGET", journal, b"stamp")])
        if isinstance(owner, NoPermissionError):  # this user has a right to the records alone
            return commands
        keeps = checked([owner]) == [new.first_token.to_bytes(8)] and not change.deletes
        commands += keeping if keeps else [(b"UNLINK", journal)]
    return [*commands, (b"UNLINK", obsolete)] if obsolete else commands


def append(
    link: Watched,
    key: bytes,
    channels: bytes,
    entries: Sequence[StoredEntry],
    limit: int,
    accepts: Callable[[Record], bool],
) -> int:
    """Do what append.lua does."""
    journal = journal_key(key)
    look: list[Command] = [(b"WATCH", key), (b"GETRANGE", key, 0, HEAD_BYTES), (b"PTTL", key)]
    while deadline.left() > 0:
        _, head, left = checked(link.ask(look))
        record = unpack("", head)
        if record.state == UNREADABLE or not accepts(record):
            ask = b"HEXISTS", journal, b"t" + entries[0].token.to_bytes(8)
            return int(checked(link.change([(b"UNWATCH",), ask]))[1])
        end = _ending_with(journal, left)
        commands = [*_flagging(key, head), *_adding(link, journal, record, entries, limit), end]
        if _commit(link, commands, [channels + key]):
            return 1
    raise TryAgainError("other writers kept changing the journal")


def _adding(
    link: Watched, journal: bytes, record: Record, entries: Sequence[StoredEntry], limit: int
) -> list[Command]:
    """Watch the journal, and return the commands that do what journal.lua's add_entry does."""
    owner, tokens = record.first_token.to_bytes(8), [e.token.to_bytes(8) for e in entries]
    ask = b"HMGET", journal, b"stamp", b"first", b"last", *(b"t" + token for token in tokens)
    _, (known, first, last, *seen) = checked(link.ask([(b"WATCH", journal), ask]))
    commands: list[Command] = []
    if known != owner:
        commands.append((b"UNLINK", journal))
        first, last, seen = entries[0].seq or 1, 0, [None] * len(entries)
    first, last = int(first), int(last)
    for entry, token, is_there in zip(entries, tokens, seen, strict=True):
        if not is_there and (seq := entry.seq or last + 1) > last:
            commands.append((b"HSET", journal, seq, token + entry.data, b"t" + token, seq))
            last = seq
    if dropped := range(first, min(last - limit + 1, first + 100)):
        (old,) = checked(link.ask([(b"HMGET", journal, *dropped)]))
        commands.append((b"HDEL", journal, *dropped, *(b"t" + each[:8] for each in old if each)))
    ends = b"stamp", owner, b"first", first + len(dropped), b"last", last
    return [*commands, (b"HSET", journal, *ends)]


def add_step(link: Watched, key: bytes, first_token: int, field: bytes, step: NewStep) -> int:
    """Do what add_step.lua does."""
    journal, owner = journal_key(key), first_token.to_bytes(8)
    look: list[Command] = [(b"WATCH", key, journal), (b"GETRANGE", key, 0, HEAD_BYTES)]
    look += (b"PTTL", key), (b"HMGET", journal, b"stamp", field)
    while deadline.left() > 0:
        _, head, left, (known, old) = checked(link.ask(look))
        record = unpack("", head)
        is_taken = record.first_token == first_token and step.is_taken_by(record)
        if not is_taken or (known == owner and old):
            checked(link.change([(b"UNWATCH",)]))
            return 0
        commands = _flagging(key, head)
        if known != owner:
            commands.append((b"UNLINK", journal))
            commands.append((b"HSET", journal, b"stamp", owner, b"first", 1, b"last", 0))
        commands += (
            (b"HSET", journal, b"has_steps", 1, field, step.data),
            _ending_with(journal, left),
        )
        if _commit(link, commands, []):
            return 1
    raise TryAgainError("other writers kept changing the journal")


def _ending_with(journal: bytes, left: int) -> Command:
    """Return the command that makes a journal end with a record that has this PTTL."""
    return (b"PERSIST", journal) if left < 0 else (b"PEXPIRE", journal, left + 1)


def group_add(link: Watched, key: bytes, member: bytes, payload: bytes, ttl: float | None) -> int:
    """Do what group_add.lua does."""
    expire = [] if ttl is None else [(b"PEXPIRE", key, milliseconds(ttl))]
    commands = [(b"MULTI",), (b"HSETNX", key, member, payload), *expire, (b"HLEN", key), (b"EXEC",)]
    return int(checked(checked(link.change(commands))[-1])[-1])


def enlist(
    link: Watched, key: bytes, members: Sequence[bytes], oldest: bytes, ttl: float | None
) -> int:
    """Do what enlist.lua does."""
    adding = [(b"ZADD", key, b"GT", *members), (b"ZREMRANGEBYSCORE", key, b"-inf", oldest)]
    while deadline.left() > 0:
        _, left = checked(link.ask([(b"WATCH", key), (b"PTTL", key)]))
        is_longer = left != -1 and (ttl is None or left < ttl * 1000)
        if _commit(link, [*adding, *[set_lifetime(key, ttl)] * is_longer], []):
            return 1
    raise TryAgainError("other writers kept changing the workflow")

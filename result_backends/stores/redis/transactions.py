"""Guarded writes for a user who may not run scripts: WATCH, read, then MULTI. Two round trips."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from redis.exceptions import NoPermissionError, TryAgainError

from result_backends._engine.store import Stored
from result_backends._model import UNREADABLE, Change, Described, Record, note_of, removes
from result_backends._runtime import deadline
from result_backends.stores._shared.packing import (
    HEAD_BYTES,
    pack,
    stamped_facts,
    unpack,
)
from result_backends.stores.redis.connections import Command, Node, checked, exchange_on
from result_backends.stores.redis.keys import facts_key, journal_key, keys_beside
from result_backends.stores.redis.replicas import Replicas, send_on
from result_backends.stores.redis.scripts import end_in, milliseconds

T = TypeVar("T")


class Link(NamedTuple):
    """One connection's round trips. Those that change something wait for any replicas."""

    ask: Callable[[Sequence[Command]], list[Any]]
    change: Callable[[Sequence[Command]], list[Any]]


def run(node: Node, key: bytes, replicas: Replicas | None, work: Callable[[Link], T]) -> T:
    """Do some work on one connection. ``key`` is one of those that it changes."""

    def on(connection: Any) -> T:
        def change(commands: Sequence[Command]) -> list[Any]:
            return send_on(connection, node, [key] * len(commands), commands, replicas)

        return work(Link(partial(exchange_on, connection), change))

    return node.use(on)


def _commit(link: Link, commands: Sequence[Command], afterwards: Sequence[Command]) -> bool:
    """False if a watched key has changed. The user may lack the right to ``afterwards``."""
    replies = link.change([(b"MULTI",), *commands, (b"EXEC",), *afterwards])
    return checked(replies[: len(commands) + 2])[-1] is not None


def _record(task_id: str, head: bytes, facts: bytes | None = None) -> Record | None:
    record = unpack(task_id, head, facts)
    return None if record.state == UNREADABLE else record


def write(
    link: Link,
    keys: Sequence[bytes],
    changes: Sequence[Change],
    channel: bytes,
    with_facts: bool,
) -> list[bool]:
    """What write.lua does."""
    described = [with_facts and type(change.record) is Described for change in changes]
    look: list[Command] = [(b"WATCH", *keys), *((b"GETRANGE", k, 0, HEAD_BYTES) for k in keys)]
    look += [(b"GET", facts_key(key)) for key in compress(keys, described)]
    while deadline.left() > 0:
        _, *replies = checked(link.ask(look))
        old_facts = dict(zip(compress(keys, described), replies[len(keys) :], strict=True))
        commands: list[Command] = []
        afterwards: list[Command] = []
        accepted = []
        for key, change, head in zip(keys, changes, replies, strict=False):
            new = change.apply(_record(change.record.task_id, head, old_facts.get(key)))
            accepted.append(new is not None)
            if new is None:
                continue
            if removes(change):
                commands.append((b"DEL", key))
                afterwards += [(b"UNLINK", each) for each in keys_beside([key])]
                continue
            lifetime = () if change.ttl is None else (b"PX", milliseconds(change.ttl))
            commands.append((b"SET", key, pack(new), *lifetime))
            afterwards.append((b"PUBLISH", channel + key, b""))
            journal = journal_key(key)
            if note := note_of(change):
                entry = Stored(0, note.token, note.data)
                commands += _noting(link, journal, new, [entry], note.limit)
                commands.append(end_in(journal, change.ttl))
            if key in old_facts:
                commands.append((b"SET", facts_key(key), stamped_facts(new), *lifetime))
            if head:
                afterwards += [end_in(each, change.ttl) for each in (journal, facts_key(key))]
        if _commit(link, commands, afterwards):
            return accepted
    raise TryAgainError("other writers kept changing the record")


def append(
    link: Link,
    key: bytes,
    journal: bytes,
    channel: bytes,
    entries: Sequence[Stored],
    limit: int,
    accepts: Callable[[Record], bool],
) -> int:
    """What append.lua does."""
    look: list[Command] = [(b"WATCH", key), (b"GETRANGE", key, 0, HEAD_BYTES), (b"PTTL", key)]
    while deadline.left() > 0:
        _, head, left = checked(link.ask(look))
        if not ((record := _record("", head)) and accepts(record)):
            ask = b"HEXISTS", journal, b"t" + entries[0].token.to_bytes(8)
            return int(checked(link.change([(b"UNWATCH",), ask]))[1])
        end = (b"PERSIST", journal) if left < 0 else (b"PEXPIRE", journal, left + 1)
        commands = [*_noting(link, journal, record, entries, limit), end]
        if _commit(link, commands, [(b"PUBLISH", channel + key, b"")]):
            return 1
    raise TryAgainError("other writers kept changing the journal")


def _noting(
    link: Link, journal: bytes, record: Record, entries: Sequence[Stored], limit: int
) -> list[Command]:
    """Watch the journal, and return the commands that do what note.lua does."""
    stamp, tokens = record.first_token.to_bytes(8), [e.token.to_bytes(8) for e in entries]
    ask = b"HMGET", journal, b"stamp", b"first", b"last", *(b"t" + token for token in tokens)
    _, (known, first, last, *seen) = checked(link.ask([(b"WATCH", journal), ask]))
    commands: list[Command] = []
    if known != stamp:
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
    ends = b"stamp", stamp, b"first", first + len(dropped), b"last", last
    return [*commands, (b"HSET", journal, *ends)]


def group_add(link: Link, key: bytes, member: bytes, payload: bytes, ttl: float | None) -> int:
    """What group_add.lua does."""
    expire = [] if ttl is None else [(b"PEXPIRE", key, milliseconds(ttl))]
    commands = [(b"MULTI",), (b"HSETNX", key, member, payload), *expire, (b"HLEN", key), (b"EXEC",)]
    return int(checked(checked(link.change(commands))[-1])[-1])


def forbids_scripts(error: Exception) -> bool:
    return isinstance(error, NoPermissionError) and "'eval" in str(error).lower()

"""Guarded writes for a user who may not run scripts: WATCH, read, then MULTI. Two round trips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from redis.exceptions import NoPermissionError, TryAgainError

from result_backends._runtime import deadline
from result_backends.records import UNREADABLE, Change
from result_backends.stores._shared.packing import HEAD_BYTES, pack, unpack
from result_backends.stores.redis.connections import Command, checked, exchange_on
from result_backends.stores.redis.scripts import milliseconds


def write(
    connection: Any, keys: Sequence[bytes], changes: Sequence[Change], channel: bytes
) -> list[bool]:
    """What write.lua does."""
    look: list[Command] = [(b"WATCH", *keys), *((b"GETRANGE", k, 0, HEAD_BYTES) for k in keys)]
    while deadline.left() > 0:
        _, *heads = checked(exchange_on(connection, look))
        sets = [_set(*each) for each in zip(keys, changes, heads, strict=True)]
        commands = [command for command in sets if command]
        # After EXEC, so that a user who may not publish can still write.
        news = [(b"PUBLISH", channel + command[1], b"") for command in commands]
        replies = exchange_on(connection, [(b"MULTI",), *commands, (b"EXEC",), *news])
        if checked(replies[: len(commands) + 2])[-1] is not None:
            return list(map(bool, sets))
    raise TryAgainError("other writers kept changing the record")


def _set(key: bytes, change: Change, head: bytes) -> Command | None:
    old = unpack(change.record.task_id, head)
    new = change.apply(None if old.state == UNREADABLE else old)
    lifetime = () if change.ttl is None else (b"PX", milliseconds(change.ttl))
    return None if new is None else (b"SET", key, pack(new), *lifetime)


def group_add(connection: Any, key: bytes, member: bytes, payload: bytes, ttl: float | None) -> int:
    """What group_add.lua does."""
    expire = [] if ttl is None else [(b"PEXPIRE", key, milliseconds(ttl))]
    commands = [(b"MULTI",), (b"HSETNX", key, member, payload), *expire, (b"HLEN", key), (b"EXEC",)]
    return int(checked(checked(exchange_on(connection, commands))[-1])[-1])


def forbids_scripts(error: Exception) -> bool:
    return isinstance(error, NoPermissionError) and "'eval" in str(error).lower()

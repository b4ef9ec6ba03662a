"""Groups, each a hash of its members' payloads."""

from __future__ import annotations

from typing import Any

from result_backends.stores._shared.packing import from_utf8, utf8
from result_backends.stores.redis import transactions
from result_backends.stores.redis.connections import checked
from result_backends.stores.redis.keyspace import Keyspace, script_call, send
from result_backends.stores.redis.scripts import GROUP_ADD, milliseconds


def add(keyspace: Keyspace, group: str, member: str, payload: bytes, ttl: float | None) -> int:
    """Add a member unless it is there, and return the number of members."""
    key, field = keyspace.group_prefix + utf8(group), utf8(member)
    keyspace.begin()
    return transactions.run_either(
        keyspace,
        GROUP_ADD,
        script_call(GROUP_ADD, [key], [field, payload, milliseconds(ttl)]),
        lambda link: transactions.group_add(link, key, field, payload, ttl),
        keyspace.replicas,
    )


def count(keyspace: Keyspace, group: str) -> int:
    return int(_ask(keyspace, "HLEN", group))


def read(keyspace: Keyspace, group: str, cursor: int | None) -> tuple[dict[str, bytes], int | None]:
    """Return some members' payloads and the next cursor."""
    place, flat = _ask(keyspace, "HSCAN", group, cursor or 0, "COUNT", 1000)
    return dict(zip(map(from_utf8, flat[::2]), flat[1::2], strict=True)), int(place) or None


def drop(keyspace: Keyspace, group: str) -> None:
    _ask(keyspace, "UNLINK", group)


def _ask(keyspace: Keyspace, command: str, group: str, *arguments: Any) -> Any:
    key = keyspace.group_prefix + utf8(group)
    return checked(send(keyspace.begin(), [(command, key, *arguments)]))[0]

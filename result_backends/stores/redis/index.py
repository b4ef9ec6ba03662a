"""The setting ``index``: one sorted set, in which each record has a member for each way to find it.

A member is a letter for its kind, a value, a byte of 255, ``created_at`` in 8 bytes, and the id.
All scores are 0, so the members of one value lie together, in the order of a listing. A write
replaces its record's members. Those of a record that has expired stay until they are trimmed, so
each hit is checked against its record.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions

from result_backends._model import STATES, Change, position
from result_backends._model.search import Field, Found, Search
from result_backends._runtime import deadline
from result_backends.stores._shared.packing import from_utf8, utf8
from result_backends.stores.redis import reading
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.keyspace import Keyspace, run_script, script_call, send
from result_backends.stores.redis.scripts import FIND, TRIM
from result_backends.stores.redis.topology import Servers

#: The letters that members.lua gives to the members for each filter.
_KINDS = {
    "state": b"s",
    "name": b"n",
    "tag": b"t",
    "worker": b"w",
    "queue": b"q",
    "error_type": b"e",
}
#: One write in so many looks for stale members, and removes at most so many for each of them.
_TRIM_EVERY, _TRIM_FOR_EACH = 64, 32
_TRIM_AT_ONCE = 256


def _start(kind: str, value: str) -> bytes:
    return _KINDS[kind] + utf8(value) + b"\xff"


def trim_by_chance(keyspace: Keyspace, servers: Servers, changes: Sequence[Change]) -> None:
    """Remove some stale members after a few of the writes. This never fails a write.

    It goes by chance, so that processes which write only once do their share.
    """
    token = hash(changes[0].record.token.to_bytes(8))
    if keyspace.index_key and token % _TRIM_EVERY < len(changes):
        share = token // _TRIM_EVERY % 10**6 / 10**6
        most = _TRIM_FOR_EACH * max(_TRIM_EVERY, len(changes))
        with suppress(exceptions.RedisError, OSError):
            _trim(servers, keyspace.index_key, keyspace.prefix, share, most)


def _trim(servers: Servers, index: bytes, prefix: bytes, share: float, most: int) -> None:
    """Remove stale members, going down from this share of the index while many are found.

    Each value's oldest members are next to each other, so one find leads to many.
    """
    at, size = int(servers.ask(index, (b"ZCARD", index)) * share), 16
    # The write is done, and must not run out of time for this.
    while at >= 0 and most > 0 and deadline.left() > deadline.current().timeout / 2:
        first = max(0, at - size + 1)
        members = servers.ask(index, (b"ZRANGE", index, b"%d" % first, b"%d" % at))
        if (removed := _remove_stale(servers, index, prefix, members)) * 8 < size:
            return
        at, size, most = first - 1, min(size * 4, _TRIM_AT_ONCE), most - removed


def trim_after(keyspace: Keyspace, index: bytes, member: bytes) -> bytes | None:
    """Remove the stale members in the batch after this one. Return its last, or None at the end."""
    servers = keyspace.begin()
    members: list[bytes] = servers.ask(
        index, (b"ZRANGEBYLEX", index, b"(" + member, b"+", b"LIMIT", 0, _TRIM_AT_ONCE)
    )
    _remove_stale(servers, index, keyspace.prefix, members)
    return members[-1] if len(members) == _TRIM_AT_ONCE else None


def _remove_stale(servers: Servers, index: bytes, prefix: bytes, members: list[bytes]) -> int:
    keys = [index, *(prefix + member.partition(b"\xff")[2][8:] for member in members)]
    return int(run_script(servers, TRIM, script_call(TRIM, keys, members)))


class Index:
    """Finds records through the sorted set under ``key``."""

    def __init__(self, keyspace: Keyspace, key: bytes) -> None:
        self.key = key
        self._keyspace = keyspace

    def _ask(self, commands: Sequence[Command]) -> list[Any]:
        return checked(send(self._keyspace.begin(), commands))

    def _starts(self, search: Search) -> list[bytes]:
        """Return the starts of the fewest members that cover every match. No start means all."""
        choices = [
            [_start(kind, value)]
            for kind in _KINDS
            if (value := getattr(search, kind)) is not None and (kind, value) != ("name", "")
        ]
        if search.states:
            choices.append([_start("state", state) for state in search.states])
        if len(choices) < 2:
            return choices[0] if choices else []
        every = [start for starts in choices for start in starts]
        counts = self._ask([(b"ZLEXCOUNT", self.key, b"[" + s, b"[" + s + b"\xff") for s in every])
        sizes = dict(zip(every, counts, strict=True))
        return min(choices, key=lambda starts: sum(sizes[start] for start in starts))

    def _places(self, starts: list[bytes], high: bytes, low: bytes, most: bytes) -> set[bytes]:
        """Run find.lua, or for a reader who may not, send its commands in one round trip."""
        if self._keyspace.runs_scripts:
            try:
                call = script_call(FIND, [self.key], [high, low, most, *starts])
                return set(run_script(self._keyspace.begin(), FIND, call))
            except exceptions.NoPermissionError as exc:
                if not self._keyspace.gives_up_scripts(exc):
                    raise
        # Ask for the usual states too, since a task may enter one after it was found empty.
        starts = starts or list({*self._states(), *(_start("state", s) for s in STATES)})
        limit = b"LIMIT", b"0", most
        replies = self._ask(
            [(b"ZREVRANGEBYLEX", self.key, b"(" + s + high, b"[" + s + low, *limit) for s in starts]
        )
        return {m[len(s) :] for s, members in zip(starts, replies, strict=True) for m in members}

    def _states(self) -> Iterator[bytes]:
        after = b"[s"
        while found := self._ask([(b"ZRANGEBYLEX", self.key, after, b"(t", b"LIMIT", 0, 1)])[0]:
            yield (start := found[0][: found[0].index(b"\xff") + 1])
            after = b"[" + start + b"\xff"

    def find(self, search: Search, heads: bool) -> Found:
        until = 2**62 if search.until is None else search.until
        latest, below = min(search.below or (2**62, ""), (until, ""))
        low, high = max(search.since or 0, 0).to_bytes(8), max(latest, 0).to_bytes(8) + utf8(below)
        places = self._places(self._starts(search), high, low, b"%d" % search.limit)
        hits = [(int.from_bytes(p[:8]), from_utf8(p[8:])) for p in sorted(places, reverse=True)]
        hits = hits[: search.limit]
        read, task_ids = reading.read_heads if heads else reading.read, {i for _, i in hits}
        records = read(self._keyspace, self._keyspace.begin(), list(task_ids)) if hits else []
        found = {
            position(r): r for r in records if search.matches_head(r) and search.matches_fields(r)
        }
        more = len(hits) == search.limit
        return Found([found[hit] for hit in hits if hit in found], hits[-1] if more else None)

    def tally(self, search: Search, by: Sequence[Field], step: int) -> None:
        """Leave the counting to the engine, since exact counts need every hit checked."""

"""The setting ``index``: one sorted set, in which each record has a member for each way to find it.

A member is a letter for its kind, a value, a byte of 255, ``created_at`` in 8 bytes, and the id.
All scores are 0, so the members of one value lie together, in the order of a listing. A member may
outlive its truth, so each hit is checked against its record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions

from result_backends._model import FAILURE, STATES, Change, Record, facts_of, position
from result_backends._model.search import Field, Found, Search
from result_backends._runtime import deadline
from result_backends.stores._shared.packing import from_utf8, utf8
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.scripts import FIND, TRIM
from result_backends.stores.redis.sending import run_script
from result_backends.stores.redis.topology import Servers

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


def _start(kind: str, value: str) -> bytes:
    return _KINDS[kind] + utf8(value) + b"\xff"


def entries_of(record: Record) -> bytes:
    """The starts of its members, but for state and name, which write.lua knows better."""
    tags, _, latest = facts_of(record)
    pairs = [("tag", tag) for tag in tags or ()]
    if latest:
        pairs += [(kind, each) for kind in ("worker", "queue") if (each := getattr(latest, kind))]
        pairs += [("error_type", latest.error_type or "")] * (record.state == FAILURE)
    return b"".join(_start(*pair) for pair in pairs)


class Index:
    """``begin`` starts an attempt. ``read`` takes ids, and whether heads will do."""

    def __init__(
        self,
        prefix: bytes,
        begin: Callable[[], Servers],
        read: Callable[[Sequence[str], bool], list[Record]],
    ) -> None:
        self.key = prefix.removesuffix(b"task:") + b"group:index"
        self._prefix = prefix
        self._begin = begin
        self._read = read
        self._runs_scripts = True

    def trim_after(self, servers: Servers, changes: Sequence[Change]) -> None:
        """By chance, so that processes which write once do their share. It fails no write."""
        token = hash(changes[0].record.token.to_bytes(8))
        if token % _TRIM_EVERY < len(changes):
            most = _TRIM_FOR_EACH * max(_TRIM_EVERY, len(changes))
            with suppress(exceptions.RedisError, OSError):
                self._trim(servers, token // _TRIM_EVERY % 10**6 / 10**6, most)

    def _trim(self, servers: Servers, share: float, most: int) -> None:
        """Remove stale members, going down from this share of the index while many are found.

        Each value's oldest members are next to each other, so one find leads to many.
        """
        at, size = int(servers.ask(self.key, (b"ZCARD", self.key)) * share), 16
        # The write is done, and must not run out of time for this.
        while at >= 0 and most > 0 and deadline.left() > deadline.current().timeout / 2:
            first = max(0, at - size + 1)
            members = servers.ask(self.key, (b"ZRANGE", self.key, b"%d" % first, b"%d" % at))
            keys = [self.key, *(self._prefix + m.partition(b"\xff")[2][8:] for m in members)]
            call = b"EVALSHA", TRIM.digest, b"%d" % len(keys), *keys, *members
            if (removed := run_script(servers, TRIM, call)) * 8 < size:
                return
            at, size, most = first - 1, min(size * 4, 256), most - removed

    def _ask(self, commands: Sequence[Command]) -> list[Any]:
        return checked(self._begin().send([self.key] * len(commands), commands))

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
        if self._runs_scripts:
            with suppress(exceptions.NoPermissionError):
                call = b"EVALSHA", FIND.digest, b"1", self.key, high, low, most, *starts
                return set(run_script(self._begin(), FIND, call))
        # The usual states too, since a task may enter one after it was found empty.
        starts = starts or list({*self._states(), *(_start("state", s) for s in STATES)})
        limit = b"LIMIT", b"0", most
        replies = self._ask(
            [(b"ZREVRANGEBYLEX", self.key, b"(" + s + high, b"[" + s + low, *limit) for s in starts]
        )
        self._runs_scripts = False
        return {m[len(s) :] for s, members in zip(starts, replies, strict=True) for m in members}

    def _states(self) -> Iterator[bytes]:
        after = b"[s"
        while found := self._ask([(b"ZRANGEBYLEX", self.key, after, b"(t", b"LIMIT", 0, 1)])[0]:
            yield (start := found[0][: found[0].index(b"\xff") + 1])
            after = b"[" + start + b"\xff"

    def find(self, search: Search, heads: bool) -> Found:
        if search.described is False:  # whoever enters a record here describes it
            return Found([], None)
        until = 2**62 if search.until is None else search.until
        latest, below = min(search.below or (2**62, ""), (until, ""))
        low, high = max(search.since or 0, 0).to_bytes(8), max(latest, 0).to_bytes(8) + utf8(below)
        places = self._places(self._starts(search), high, low, b"%d" % search.limit)
        hits = [(int.from_bytes(p[:8]), from_utf8(p[8:])) for p in sorted(places, reverse=True)]
        hits = hits[: search.limit]
        records = self._read(list({task_id for _, task_id in hits}), heads) if hits else []
        found = {
            position(r): r for r in records if search.matches_head(r) and search.matches_facts(r)
        }
        more = len(hits) == search.limit
        return Found([found[hit] for hit in hits if hit in found], hits[-1] if more else None)

    def tally(self, search: Search, by: Sequence[Field], step: int) -> None:
        """Exact counts need every hit checked, which the engine does as well as we could."""

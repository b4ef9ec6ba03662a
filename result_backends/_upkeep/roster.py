"""The roster: which workers there are, and which long tasks each is running.

With it, the living workers find a dead one's tasks without a search, and so on every store.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import Change, Record, internal_id, time_to_live
from result_backends._runs import messages
from result_backends._runs.leases import SignOfLife, living

_ROSTER_ID = internal_id("roster", "")
_MOST_TRIES = 10


class RosterTask(NamedTuple):
    #: Names its tenant, or is empty.
    tenant: str
    task_id: str
    run_id: int
    #: Is None unless it began in an outage. Then it holds its STARTED, if it is to have one.
    start: str | None = None


class Member(NamedTuple):
    """Describes one worker."""

    #: Names its sign of life.
    holder: int
    #: The length of its leases, in seconds.
    lease: float
    #: Its name on the broker, and what ``process_mark`` gives in its main process.
    node: str
    process: str
    tasks: tuple[RosterTask, ...] = ()
    #: How many sweeps have found it dead. Its tasks are then those that have yet to end.
    sweeps: int = 0
    #: Names its app. Only that app's workers know how to send what follows its tasks.
    app: str = ""
    #: How many results wait in its spool, and when the oldest came, or 0 if none does.
    backlog: int = 0
    backlog_since: int = 0

    @classmethod
    def from_list(cls, fields: Sequence[Any]) -> Member:
        """Return a member that has been through JSON."""
        member = cls(*fields[: len(cls._fields)])
        return member._replace(tasks=tuple(RosterTask(*task) for task in member.tasks))


def _member_id(holder: int) -> str:
    return internal_id("worker", str(holder))


def _holders_in(record: Record | None) -> set[int]:
    return set(json.loads(record.payload)) if record and record.state == " roster" else set()


class Roster:
    """Reads and writes one store's roster. Each call may raise ``BackendError``."""

    def __init__(self, engine: Engine, lease: float) -> None:
        self._engine = engine
        self._lifetime = messages.lifetime(engine, lease)
        #: The list of the worker that calls ``store_own``, as it was last written or read.
        self._own: Record | None = None

    def _replacing(self, old: Record | None, member: Member) -> Change:
        """Return the change that stores a list. It has a guard, since several workers write one."""
        payload = json.dumps(member).encode()
        change = changes.internal(_member_id(member.holder), " worker", payload, self._lifetime)
        return changes.if_unchanged(change, old)

    def store_own(self, member: Member) -> bool:
        """Store what this worker is running.

        Returns False if the list has changed meanwhile. The caller then tries again with its
        newest tasks, since another worker may have heard of those first.
        """
        change = self._replacing(self._own, member)._replace(durable=False)
        if self._engine.write(change, "roster"):
            self._own = change.record
            return True
        self._own = self._engine.read(_member_id(member.holder), "roster")
        return False

    def replace(self, holder: int, seen: Member | None, swept: Member | None) -> None:
        """Replace or remove a silent worker's list, unless news of it has come since ``seen``."""
        if swept and swept == seen:
            return
        if _member_in(old := self._engine.read(_member_id(holder), "roster")) != seen:
            return
        if swept:
            self._engine.write(self._replacing(old, swept), "roster")
        else:
            self._remove(holder, old)

    def enrol(self, holder: int) -> bool:
        """Put a worker on the roster. Return False if another has changed that at the same time."""
        return self._change(add=[holder])

    def vouch_for(
        self, member: Member, keep: Callable[[Sequence[RosterTask]], Iterable[RosterTask]]
    ) -> bool:
        """Store for a worker that it lives, and that it runs these tasks besides those listed.

        ``keep`` chooses among them all. Returns False if another has written at the same time.
        """
        engine = self._engine
        SignOfLife(member.lease, member.holder).write(engine, "renew")
        old = engine.read(_member_id(member.holder), "roster")
        listed = (_member_in(old) or member).tasks
        tasks = {task.run_id: task for task in (*listed, *member.tasks)}
        new = member._replace(tasks=tuple(keep(list(tasks.values()))))
        return bool(engine.write(self._replacing(old, new), "roster")) and self.enrol(member.holder)

    def remove(self, holder: int) -> None:
        self._remove(holder, self._engine.read(_member_id(holder), "roster"))

    def _remove(self, holder: int, old: Record | None) -> None:
        """Take a worker off the roster, and put it back if its list has changed meanwhile."""
        gone = changes.internal(_member_id(holder), " gone", b"", changes.AT_ONCE)
        if self._change(remove=[holder]) and not self._engine.write(
            changes.if_unchanged(gone, old), "roster"
        ):
            any(self.enrol(holder) for _ in range(_MOST_TRIES))

    def _change(self, add: Iterable[int] = (), remove: Iterable[int] = ()) -> bool:
        old = self._engine.read(_ROSTER_ID, "roster")
        holders = _holders_in(old).union(add).difference(remove)
        is_fresh = old and (time_to_live(old) or 0) > self._lifetime / 2
        if is_fresh and holders == _holders_in(old):
            return True
        payload, ttl = json.dumps(sorted(holders)).encode(), self._lifetime
        new = changes.internal(_ROSTER_ID, " roster", payload, ttl if holders else changes.AT_ONCE)
        return bool(self._engine.write(changes.if_unchanged(new, old), "roster"))

    def holders(self) -> set[int]:
        """Return the names of the workers' signs of life."""
        return _holders_in(self._engine.read(_ROSTER_ID, "roster"))

    def silent(self) -> dict[int, Member | None]:
        """Return the workers that show no sign of life, with None for one whose record is gone."""
        holders = self.holders()
        return self._read(holders - living(self._engine, "roster", holders))

    def members(self) -> dict[int, Member]:
        """Return every worker that has a record, living or not."""
        return {holder: each for holder, each in self._read(self.holders()).items() if each}

    def _read(self, holders: Iterable[int]) -> dict[int, Member | None]:
        ids = {each: _member_id(each) for each in holders}
        found = self._engine.read_many(list(ids.values()), "roster") if ids else {}
        return {holder: _member_in(found.get(key)) for holder, key in sorted(ids.items())}

    def take_turn(self, app: str, holder: int, seconds: float) -> bool:
        """Return whether this worker is its app's sweeper. It stays that while it keeps asking."""
        key, own = internal_id("turn", app), f" turn {holder}"
        change = changes.internal(key, own, b"", seconds, only=frozenset({own}), durable=False)
        return bool(self._engine.write(change, "roster"))


def _member_in(record: Record | None) -> Member | None:
    if record is None or record.state != " worker":
        return None
    return Member.from_list(json.loads(record.payload))

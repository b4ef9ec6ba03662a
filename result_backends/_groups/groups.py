"""Groups, which serve Celery's chords: members report in, and one caller claims the full group.

A store keeps only the members. The size and the claim are ordinary records under internal ids,
so the guard, the expiry and a retry's self-recognition are those of every other write.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from result_backends._config.parsing import lifetime
from result_backends._engine.engine import Engine
from result_backends._engine.store import Groups
from result_backends._model import (
    GROUP_SIZE,
    SAVED_GROUP,
    Change,
    Record,
    digest,
    internal_id,
    internal_record,
    sibling_id,
)
from result_backends._runtime import clock
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError, lacks
from result_backends.meta import DEFAULT, Expires

#: Seconds that a claim lasts. Its holder renews it, so it lapses only if the holder dies.
LEASE = 10.0
#: Members may finish further apart than a task's record lives.
_SHORTEST_LIFE = 7 * 86400
_NOTE, _CLAIMED, _CONFIRMED = " note", " claimed", " confirmed"


def _get(engine: Engine, record_id: str) -> Record | None:
    return engine.read(record_id, "group")


def _put(
    engine: Engine, record_id: str, state: str, payload: bytes, ttl: float | None, **guard: Any
) -> bool:
    record = internal_record(record_id, state, payload, ttl)
    return bool(engine.write(Change(record, ttl, **guard), "group"))


def groups_of(engine: Engine) -> Groups:
    """Return the store's groups, or raise ``UnsupportedOperation``."""
    if (groups := engine.store.groups) is None:
        raise lacks(engine.store.traits.name, "keep groups")
    return groups


def saved_group_id(group_id: str) -> str:
    return internal_id("saved", group_id)


def count_open(engine: Engine, records: Iterable[Record]) -> int:
    """Count the groups that have their size among these records, and are not confirmed."""
    sizes = [record.task_id for record in records if record.state == GROUP_SIZE]
    claims = engine.read_many([sibling_id("claim", size_id) for size_id in sizes], "group")
    return len(sizes) - sum(claim.state == _CONFIRMED for claim in claims.values())


class SavedGroups:
    """A value under a group's id, apart from the tasks. Works on every store."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def save(self, group_id: str, value: Any) -> None:
        engine = self._engine
        payload = engine.codec.unredacted().encode(group_id, value, None, None)
        _put(engine, saved_group_id(group_id), SAVED_GROUP, payload, engine.settings.expires)

    def load(self, group_id: str) -> Any:
        record = _get(self._engine, saved_group_id(group_id))
        return record and self._engine.codec.result(group_id, record.payload)

    def delete(self, group_id: str) -> None:
        self._engine.run("group", self._engine.store.delete, [saved_group_id(group_id)])


class Group:
    """Every step is idempotent."""

    def __init__(self, engine: Engine, group_id: str, ttl: Expires = DEFAULT) -> None:
        self._engine = engine
        self._store = engine.store
        self._groups = groups_of(engine)
        self._get = partial(_get, engine)
        self._put = partial(_put, engine)
        self._step = partial(engine.run, "group")
        self._members = digest(group_id)
        self._additions = digest(f"additions {self._members}")
        self._size_id = internal_id("size", group_id)
        self._claim_id = internal_id("claim", group_id)
        self._note_id = internal_id("note", group_id)
        self._callback_id = internal_id("callback", group_id)
        self._owner_id = internal_id("owner", group_id)
        expires = engine.settings.expires
        self._ttl = (expires and max(expires, _SHORTEST_LIFE)) if ttl is DEFAULT else lifetime(ttl)

    def confirmed(self) -> bool:
        claim = self._get(self._claim_id)
        return claim is not None and claim.state == _CONFIRMED

    def reopen(self) -> None:
        """Let a group that has been confirmed run again, under the same id."""
        if self.confirmed():
            self._drop_members()  # any late duplicates from the run before
            ids = [self._size_id, self._note_id, self._callback_id, self._owner_id, self._claim_id]
            self._step(self._store.delete, ids)

    def set_size(self, size: int) -> None:
        """Call this before the last member reports, since only a report claims the group."""
        self._put(self._size_id, GROUP_SIZE, b"%d" % size, self._ttl)

    def set_note(self, payload: bytes) -> None:
        """Keep something for whoever claims the group."""
        self._put(self._note_id, _NOTE, payload, self._ttl)

    def note(self) -> bytes | None:
        record = self._get(self._note_id)
        return record.payload if record else None

    def set_callback(self, payload: bytes) -> None:
        """Keep what someone needs who reports in the place of a member that has died."""
        self._put(self._callback_id, _NOTE, payload, self._ttl)

    def callback(self) -> bytes | None:
        record = self._get(self._callback_id)
        return record.payload if record else None

    def grow(self, member_id: str) -> None:
        """Expect this member on top of the size."""
        self._step(self._groups.add, self._additions, digest(member_id), b"", self._ttl)

    def report(self, member_id: str, payload: bytes, *, patient: bool = True) -> Claim | None:
        """Add a member. Returns the claim if the group is full and nobody else has it.

        A report that finds its own member holding the claim is a redelivery, and the holder may
        be dead. If ``patient``, it stays until the claim is confirmed or lapses.
        """
        member = digest(member_id)
        upper_bound = self._step(self._groups.add, self._members, member, payload, self._ttl)
        if not (self._is_full(upper_bound) and self._may_claim(member)):
            return None
        deadline = clock.monotonic() + 6 * LEASE
        while (claim := self._claim(member)) is None and patient and clock.monotonic() < deadline:
            held = self._get(self._claim_id)
            if held is not None and (held.state, held.payload) != (_CLAIMED, member.encode()):
                break
            self._engine.sleep(LEASE / 100)
        return claim

    def awaits(self, member_id: str) -> bool:
        """Whether the group would hang if that member never reported, or never did again."""
        if self.confirmed():
            return False
        members = self.read_members()
        return digest(member_id) not in members or self._is_full(len(members))

    def read_members(self) -> dict[str, bytes]:
        members: dict[str, bytes] = {}
        cursor = None
        while True:
            page, cursor = self._step(self._groups.read, self._members, cursor)
            members.update(page)
            if cursor is None:
                return members

    def _is_full(self, upper_bound: int) -> bool:
        record = self._get(self._size_id)
        if record is None or upper_bound < (size := int(record.payload)):
            return False
        # A member adds others before it reports, so counting reports first misses no addition.
        reported = self._step(self._groups.size, self._members)
        return reported >= size and reported >= size + self._step(
            self._groups.size, self._additions
        )

    def _may_claim(self, member: str) -> bool:
        """Only the first member to ask may. A lease also lapses in an outage, with its holder
        alive, and another member's claim would then send the callback twice.
        """
        if self._put(self._owner_id, _NOTE, member.encode(), self._ttl, only=frozenset()):
            return True
        owner = self._get(self._owner_id)
        return owner is not None and owner.payload == member.encode()

    def _claim(self, member: str) -> Claim | None:
        won = self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset())
        return Claim(self, member) if won else None

    def renew_claim(self, member: str) -> None:
        self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset({_CLAIMED}))

    def confirm_claim(self) -> None:
        self._put(self._claim_id, _CONFIRMED, b"", self._ttl)
        self._drop_members()

    def _drop_members(self) -> None:
        for group in self._members, self._additions:
            self._step(self._groups.drop, group)


class Claim:
    """The right to act on a full group. Leaving its block confirms it; an error gives it up."""

    def __init__(self, group: Group, member: str) -> None:
        self._group = group
        self._member = member
        self._over = threading.Event()

    def payloads(self) -> list[bytes]:
        """Every member's, in no order."""
        return list(self._group.read_members().values())

    def _renew(self) -> None:
        while not self._over.wait(LEASE / 4):
            with suppress(BackendError):
                self._group.renew_claim(self._member)

    def __enter__(self) -> Self:
        spawn("lease", self._renew)
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._over.set()  # without renewals, an unconfirmed claim lapses
        if error is None:
            self._group.confirm_claim()

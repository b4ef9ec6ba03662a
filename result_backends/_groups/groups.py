"""Groups, which serve Celery's chords: members report in, and one caller claims the full group.

A store keeps only the members. The size and the claim are ordinary records under internal ids,
so the guard, the expiry and a retry's self-recognition are those of every other write.

A group that has ended keeps a confirmed claim until it expires. One that never expires is removed
instead. That is as safe, since a report claims no group that lacks its size.

Members that have failed may be sent again. They then report to the next *round*, a group of its
own, which gets its size when the one before it ends. Nobody may ever come, so it always expires.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from result_backends._config.parsing import lifetime
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.store import Groups
from result_backends._model import (
    GROUP_SIZE,
    SAVED_GROUP,
    Record,
    digest,
    internal_id,
    sibling_id,
    time_to_live,
)
from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError, ResultTooLarge, lacks
from result_backends.meta import DEFAULT, Expires

#: Seconds that a claim lasts. Its holder renews it, so it lapses only if the holder dies.
LEASE = 10.0
#: Members may finish further apart than a task's record lives.
_SHORTEST_LIFE = 7 * 86400
_LONGEST_ROUND = 90 * 86400
#: A group lasts for this many times as long as it may be idle, so that few reports renew it.
_MARGIN = 1.25
#: The bytes in one part of a large payload, and how the list of its parts starts.
_PART, _IN_PARTS = 2**18, b"parts "
_NOTE, _CLAIMED, _CONFIRMED = " note", " claimed", " confirmed"


def _get(engine: Engine, record_id: str) -> Record | None:
    return engine.read(record_id, "group")


def _put(
    engine: Engine,
    record_id: str,
    state: str,
    payload: bytes,
    ttl: float | None,
    only: frozenset[str] | None = None,
) -> bool:
    return bool(engine.write(changes.internal(record_id, state, payload, ttl, only=only), "group"))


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
    """Keeps a value under a group's id, apart from the tasks. It works on every store."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def save(self, group_id: str, value: Any) -> None:
        engine = self._engine
        payload = engine.codec.unredacted().encode(group_id, value, None, None)
        _put(
            engine,
            saved_group_id(group_id),
            SAVED_GROUP,
            payload,
            engine.settings.longest_lifetime(),
        )

    def load(self, group_id: str) -> Any:
        record = _get(self._engine, saved_group_id(group_id))
        return record and self._engine.codec.result(group_id, record.payload)

    def delete(self, group_id: str) -> None:
        self._engine.delete_stored([saved_group_id(group_id)], "group")


class Group:
    """Counts one group's members, and lets one of them claim it. Every step may be repeated."""

    def __init__(
        self, engine: Engine, group_id: str, ttl: Expires = DEFAULT, round: int = 0
    ) -> None:
        group_id = f"round {round} of {group_id}" if round else group_id
        self._engine = engine
        self._groups = groups_of(engine)
        self._get = partial(_get, engine)
        self._put = partial(_put, engine)
        self._step = partial(engine.run, "group")
        self._members = digest(group_id)
        self._additions = digest(f"additions {self._members}")
        self._parts = digest(f"parts {self._members}")
        self._resent = digest(f"resent {self._members}") if round else None
        # A copy must wait for an open group, and not for a round.
        self._size_id = (
            internal_id("note", f"size {group_id}") if round else internal_id("size", group_id)
        )
        self._size_state = _NOTE if round else GROUP_SIZE
        self._claim_id = internal_id("claim", group_id)
        self._note_id = internal_id("note", group_id)
        self._callback_id = internal_id("callback", group_id)
        self._owner_id = internal_id("owner", group_id)
        expires = engine.settings.longest_lifetime()
        idle = (expires and max(expires, _SHORTEST_LIFE)) if ttl is DEFAULT else lifetime(ttl)
        self._ttl = idle * _MARGIN if idle else _LONGEST_ROUND if round else None

    def confirmed(self) -> bool:
        claim = self._get(self._claim_id)
        return claim is not None and claim.state == _CONFIRMED

    def reopen(self) -> None:
        """Let a group that has ended run again under the same id, without its late duplicates."""
        if self.confirmed() or (self._ttl is None and not self._is_known()):
            self._remove()

    def clear(self) -> bool:
        """Remove a round that an earlier use of the id has left. Return whether there was one."""
        if is_known := self._is_known():
            self._remove()
        return is_known

    def is_open(self) -> bool:
        """Return whether the group has been begun, and has not ended."""
        return not self.confirmed() and self._is_known()

    def _is_known(self) -> bool:
        """Return whether the group has been begun, and has not been removed since."""
        return bool(self._engine.read_many([self._size_id, self._callback_id], "group"))

    def _remove(self) -> None:
        # In this order, whoever adds a member or wins the claim too late finds the group unknown.
        self._engine.delete_stored([self._size_id, self._callback_id], "group")
        self._drop_members()
        self._engine.delete_stored([self._note_id, self._owner_id, self._claim_id], "group")

    def set_size(self, size: int) -> None:
        """Store the size. Do so before the last member reports, since only a report claims."""
        self._put(self._size_id, self._size_state, b"%d" % size, self._ttl)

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
        self._add(self._additions, digest(member_id), b"")

    def note_resent(self, member_id: str) -> None:
        """Take note that a member of this round has been sent again."""
        assert self._resent
        self._add(self._resent, digest(member_id), b"")

    def is_under_way(self) -> bool:
        """Return whether each member of this round has been sent again, and it has not ended."""
        found = self._engine.read_many([self._size_id, self._claim_id], "group", fresh=True)
        if not self._resent or found.keys() != {self._size_id}:
            return False
        return self._step(self._groups.size, self._resent) >= int(found[self._size_id].payload)

    def _add(self, group: str, member: str, payload: bytes) -> int:
        """Add a member, and return their number or more. No late duplicate stays for ever."""
        if self._ttl is not None or not self._is_known():
            return self._step(self._groups.add, group, member, payload, self._ttl or _SHORTEST_LIFE)
        upper_bound = self._step(self._groups.add, group, member, payload, None)
        if not self._is_known():
            self._drop_members()
        return upper_bound

    def _add_in_parts(self, payload: bytes) -> bytes:
        """Store a payload that the store takes in no one piece, and return what stands for it."""
        parts = [payload[at : at + _PART] for at in range(0, len(payload), _PART)]
        names = [hashlib.sha256(part).hexdigest() for part in parts]
        for name, part in zip(names, parts, strict=True):
            self._add(self._parts, name, part)
        return _IN_PARTS + " ".join(names).encode()

    def report(self, member_id: str, payload: bytes) -> GroupClaim | None:
        """Add a member, and return the claim if the group is full and nobody else has it.

        A report that finds its own member holding the claim is a redelivery, and the holder may
        be dead. So it stays until the claim is confirmed or lapses.
        """
        member = digest(member_id)
        try:
            upper_bound = self._add(self._members, member, payload)
        except ResultTooLarge:
            upper_bound = self._add(self._members, member, self._add_in_parts(payload))
        return self._claim_if_full(member, upper_bound)

    def claim_if_full(self) -> GroupClaim | None:
        """Return the claim of a round whose members had all reported before it got its size."""
        return self._claim_if_full("opener", self._step(self._groups.size, self._members))

    def _claim_if_full(self, member: str, upper_bound: int) -> GroupClaim | None:
        if not (self._is_full(upper_bound) and self._may_claim(member)):
            return None
        deadline = clock.monotonic() + 6 * LEASE
        while (claim := self._claim(member)) is None and clock.monotonic() < deadline:
            held = self._get(self._claim_id)
            if held is not None and held.state != _CLAIMED:
                break
            self._engine.sleep(LEASE / 100)
        if claim and self._ttl is None and not self._is_full(upper_bound):
            self._engine.delete_stored([self._owner_id, self._claim_id], "group")
            return None  # the claim was free only because the group has been removed meanwhile
        return claim

    def awaits(self, member_id: str) -> bool:
        """Return whether the group would hang if that member never reported, or not again."""
        if self.confirmed() or not (self._resent or self._is_known()):
            return False
        members = self._read(self._members)
        return digest(member_id) not in members or self._is_full(len(members))

    def read_members(self) -> dict[str, bytes]:
        members = self._read(self._members)
        large = {k: payload for k, payload in members.items() if payload.startswith(_IN_PARTS)}
        parts = self._read(self._parts) if large else {}
        for member, payload in large.items():
            names = payload.removeprefix(_IN_PARTS).decode().split()
            members[member] = b"".join(parts[name] for name in names)
        return members

    def _read(self, group: str) -> dict[str, bytes]:
        members: dict[str, bytes] = {}
        cursor = None
        while True:
            page, cursor = self._step(self._groups.read, group, cursor)
            members.update(page)
            if cursor is None:
                return members

    def _renew_if_due(self, size: Record) -> None:
        """Give all of an open group a new lifetime, once its margin has gone."""
        if self._ttl is None or (time_to_live(size) or 0) > self._ttl / _MARGIN:
            return
        ids = [self._size_id, self._note_id, self._callback_id, self._owner_id]
        for old in self._engine.read_many(ids, "group").values():
            new = changes.with_lifetime(old, self._ttl)
            self._engine.write(changes.rewriting(old, new, self._ttl), "group")
        for group in self._members, self._additions, self._parts:
            for member, payload in self._read(group).items():
                self._add(group, member, payload)

    def _is_full(self, upper_bound: int) -> bool:
        if (record := self._get(self._size_id)) is None:
            return False
        self._renew_if_due(record)
        if upper_bound < (size := int(record.payload)):
            return False
        # A member adds others before it reports, so counting reports first misses no addition.
        reported = self._step(self._groups.size, self._members)
        return reported >= size and reported >= size + self._step(
            self._groups.size, self._additions
        )

    def _may_claim(self, member: str) -> bool:
        """Return whether this member may claim the group, as only the first to ask may.

        A lease also lapses in an outage, with its holder alive, and another member's claim would
        then send the callback twice.
        """
        if self._put(self._owner_id, _NOTE, member.encode(), self._ttl, only=frozenset()):
            return True
        owner = self._get(self._owner_id)
        return owner is not None and owner.payload == member.encode()

    def _claim(self, member: str) -> GroupClaim | None:
        won = self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset())
        return GroupClaim(self, member) if won else None

    def renew_claim(self, member: str) -> None:
        self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset({_CLAIMED}))

    def confirm_claim(self) -> None:
        """End the group, so that nobody claims it again."""
        if self._ttl is None:
            self._remove()
        else:
            self._put(self._claim_id, _CONFIRMED, b"", self._ttl)
            self._drop_members()

    def _drop_members(self) -> None:
        for group in filter(None, [self._members, self._additions, self._parts, self._resent]):
            self._step(self._groups.drop, group)


class GroupClaim:
    """Lets its holder act on a full group. Leaving its block confirms it; an error gives it up."""

    def __init__(self, group: Group, member: str) -> None:
        self._group = group
        self._member = member
        self._over: Inbox[None] = Inbox()

    def payloads(self) -> list[bytes]:
        """Return every member's payload, in no order."""
        return list(self._group.read_members().values())

    def _renew(self) -> None:
        while True:
            with suppress(Empty):
                return self._over.get(LEASE / 4)
            with suppress(BackendError):
                self._group.renew_claim(self._member)

    def __enter__(self) -> Self:
        spawn("lease", self._renew)
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._over.put(None)  # without renewals, an unconfirmed claim lapses
        if error is None:
            self._group.confirm_claim()

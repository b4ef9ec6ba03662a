"""Groups, which serve Celery's chords: members report in, and one caller claims the full group.

A store keeps only the members. The size and the claim are ordinary records under internal ids,
so the guard, the expiry and a retry's self-recognition are those of every other write.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Self, TypeVar

from result_backends.calls import Call
from result_backends.errors import BackendError
from result_backends.meta import DEFAULT, Expires
from result_backends.operations import Operations
from result_backends.parsing import lifetime
from result_backends.process import spawn
from result_backends.records import Change, Record, digest, internal_id, new_record

T = TypeVar("T")

#: Seconds that a claim outlives its holder, who renews it meanwhile.
LEASE = 10.0
#: Members may finish further apart than a task's record lives.
_SHORTEST_LIFE = 7 * 86400
_SIZE, _NOTE, _CLAIMED, _CONFIRMED, _SAVED = " size", " note", " claimed", " confirmed", " saved"


class _Records:
    """Reads and writes of the library's own records, under one retry policy."""

    def __init__(self, backend: Operations, policy: Mapping[str, Any] | None = None) -> None:
        self._backend = backend
        self._policy = policy

    def _call(self) -> Call:
        return Call(self._backend, "group", self._policy)

    def _step(self, primitive: Callable[..., T], *args: Any) -> T:
        return self._backend._run(self._call(), primitive, *args)

    def _get(self, record_id: str) -> Record | None:
        return self._step(self._backend._attempt_read, [record_id]).get(record_id)

    def _put(
        self, record_id: str, state: str, payload: bytes, ttl: float | None, **guard: Any
    ) -> bool:
        change = Change(new_record(record_id, state, payload, ttl), ttl, **guard)
        call = self._call()
        return self._backend._run(call, self._backend._attempt_write, [change], call)[0]


class SavedGroups(_Records):
    """A value under a group's id, apart from the tasks. Works on every store."""

    def save(self, group_id: str, value: Any) -> None:
        payload = self._backend._codec.encode(group_id, value, None, None)
        self._put(internal_id("saved", group_id), _SAVED, payload, self._backend.settings.expires)

    def load(self, group_id: str) -> Any:
        record = self._get(internal_id("saved", group_id))
        return record and self._backend._codec.result(group_id, record.payload)

    def delete(self, group_id: str) -> None:
        self._step(self._backend._delete, [internal_id("saved", group_id)])


class Group(_Records):
    """Every step is idempotent. ``policy`` overrides the retry settings."""

    def __init__(
        self,
        backend: Operations,
        group_id: str,
        policy: Mapping[str, Any] | None = None,
        ttl: Expires = DEFAULT,
    ) -> None:
        super().__init__(backend, policy)
        self._members = digest(group_id)
        self._additions = digest(f"additions {self._members}")
        self._size_id = internal_id("size", group_id)
        self._claim_id = internal_id("claim", group_id)
        self._note_id = internal_id("note", group_id)
        self._owner_id = internal_id("owner", group_id)
        expires = backend.settings.expires
        self._ttl = (expires and max(expires, _SHORTEST_LIFE)) if ttl is DEFAULT else lifetime(ttl)

    def confirmed(self) -> bool:
        claim = self._get(self._claim_id)
        return claim is not None and claim.state == _CONFIRMED

    def reopen(self) -> None:
        """Let a group that has been confirmed run again, under the same id."""
        if self.confirmed():
            self._drop_members()  # any late duplicates from the run before
            ids = [self._size_id, self._note_id, self._owner_id, self._claim_id]
            self._step(self._backend._delete, ids)

    def set_size(self, size: int) -> None:
        """Members may report before this, but for one: only a report claims the group."""
        self._put(self._size_id, _SIZE, b"%d" % size, self._ttl)

    def set_note(self, payload: bytes) -> None:
        """Keep something for whoever claims the group."""
        self._put(self._note_id, _NOTE, payload, self._ttl)

    def note(self) -> bytes | None:
        record = self._get(self._note_id)
        return record.payload if record else None

    def grow(self, member_id: str) -> None:
        """Expect this member on top of the size."""
        self._step(self._backend._group_add, self._additions, digest(member_id), b"", self._ttl)

    def report(self, member_id: str, payload: bytes, *, patient: bool = True) -> Claim | None:
        """Add a member. Returns the claim if the group is full and nobody else has it.

        A report that finds its own member holding the claim is a redelivery, and the holder may
        be dead. If ``patient``, it stays until the claim is confirmed or lapses.
        """
        member = digest(member_id)
        at_most = self._step(self._backend._group_add, self._members, member, payload, self._ttl)
        if not (self._is_full(at_most) and self._owns(member)):
            return None
        deadline = monotonic() + 6 * LEASE
        while (claim := self._claim(member)) is None and patient and monotonic() < deadline:
            held = self._get(self._claim_id)
            if held is not None and (held.state, held.payload) != (_CLAIMED, member.encode()):
                break
            self._backend._sleep(LEASE / 100)
        return claim

    def awaits(self, member_id: str) -> bool:
        """Whether the group would hang if that member never reported, or never did again."""
        if self.confirmed():
            return False
        members = self._read_members()
        return digest(member_id) not in members or self._is_full(len(members))

    def _read_members(self) -> dict[str, bytes]:
        members: dict[str, bytes] = {}
        cursor = None
        while True:
            page, cursor = self._step(self._backend._group_read, self._members, cursor)
            members.update(page)
            if cursor is None:
                return members

    def _is_full(self, at_most: int) -> bool:
        record = self._get(self._size_id)
        if record is None or at_most < (size := int(record.payload)):
            return False
        # Members first: a member adds others before it reports, so these are never missed.
        reported = self._step(self._backend._group_count, self._members)
        return reported >= size and reported >= size + self._step(
            self._backend._group_count, self._additions
        )

    def _owns(self, member: str) -> bool:
        """Only the first member to ask may ever claim, since a lease also lapses in an outage."""
        if self._put(self._owner_id, _NOTE, member.encode(), self._ttl, only=frozenset()):
            return True
        owner = self._get(self._owner_id)
        return owner is not None and owner.payload == member.encode()

    def _claim(self, member: str) -> Claim | None:
        won = self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset())
        return Claim(self, member) if won else None

    def _drop_members(self) -> None:
        for group in self._members, self._additions:
            self._step(self._backend._group_drop, group)


class Claim:
    """The right to act on a full group. Leaving its block confirms it; an error gives it up."""

    def __init__(self, group: Group, member: str) -> None:
        self._group = group
        self._member = member
        self._over = threading.Event()

    def payloads(self) -> list[bytes]:
        """Every member's, in no order."""
        return list(self._group._read_members().values())

    def _renew(self) -> None:
        group, held = self._group, frozenset({_CLAIMED})
        while not self._over.wait(LEASE / 4):
            with suppress(BackendError):
                group._put(group._claim_id, _CLAIMED, self._member.encode(), LEASE, only=held)

    def __enter__(self) -> Self:
        spawn("lease", self._renew)
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._over.set()  # without renewals, an unconfirmed claim lapses
        if error is None:
            group = self._group
            group._put(group._claim_id, _CONFIRMED, b"", group._ttl)
            group._drop_members()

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
from result_backends.operations import Operations
from result_backends.process import spawn
from result_backends.records import Change, Record, digest, internal_id, new_record

T = TypeVar("T")

#: Seconds that a claim outlives its holder, who renews it meanwhile.
LEASE = 10.0
#: Members may finish further apart than a task's record lives.
_SHORTEST_LIFE = 7 * 86400
_SIZE, _CLAIMED, _CONFIRMED = " size", " claimed", " confirmed"


class Group:
    """Every step is idempotent. ``policy`` overrides the retry settings."""

    def __init__(
        self, backend: Operations, group_id: str, policy: Mapping[str, Any] | None = None
    ) -> None:
        self._backend = backend
        self._policy = policy
        self._members = digest(group_id)
        self._additions = digest(f"additions {self._members}")
        self._size_id = internal_id("size", group_id)
        self._claim_id = internal_id("claim", group_id)
        expires = backend.settings.expires
        self._ttl = expires and max(expires, _SHORTEST_LIFE)

    def reopen(self) -> None:
        """Let a group that has been confirmed run again, under the same id."""
        claim = self._get(self._claim_id)
        if claim is not None and claim.state == _CONFIRMED:
            self._drop_members()  # any late duplicates from the run before
            self._step(self._backend._delete, [self._claim_id])

    def set_size(self, size: int) -> Claim | None:
        """Returns the claim if every member has reported already."""
        self._put(self._size_id, _SIZE, b"%d" % size, self._ttl)
        return self._claim("") if size and self._is_full(size) else None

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
        record = self._get(self._size_id)
        if record is None or at_most < (size := int(record.payload)) or not self._is_full(size):
            return None
        deadline = monotonic() + 6 * LEASE
        while (claim := self._claim(member)) is None and patient and monotonic() < deadline:
            held = self._get(self._claim_id)
            if held is not None and (held.state, held.payload) != (_CLAIMED, member.encode()):
                break
            self._backend._sleep(LEASE / 100)
        return claim

    def _is_full(self, size: int) -> bool:
        # Members first: a member adds others before it reports, so these are never missed.
        reported = self._step(self._backend._group_count, self._members)
        return reported >= size and reported >= size + self._step(
            self._backend._group_count, self._additions
        )

    def _claim(self, member: str) -> Claim | None:
        won = self._put(self._claim_id, _CLAIMED, member.encode(), LEASE, only=frozenset())
        return Claim(self, member) if won else None

    def _drop_members(self) -> None:
        for group in self._members, self._additions:
            self._step(self._backend._group_drop, group)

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


class Claim:
    """The right to act on a full group. Leaving its block confirms it; an error gives it up."""

    def __init__(self, group: Group, member: str) -> None:
        self._group = group
        self._member = member
        self._over = threading.Event()

    def payloads(self) -> list[bytes]:
        """Every member's, in no order."""
        group, cursor = self._group, None
        members: dict[str, bytes] = {}
        while True:
            page, cursor = group._step(group._backend._group_read, group._members, cursor)
            members.update(page)
            if cursor is None:
                return list(members.values())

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

"""States, and the record as stores see it."""

from __future__ import annotations

import hashlib
import os
import random
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast
from uuid import UUID

from result_backends._runtime import clock

T = TypeVar("T")

PENDING = "PENDING"
STARTED = "STARTED"
RETRY = "RETRY"
SUCCESS = "SUCCESS"
FAILURE = "FAILURE"
REVOKED = "REVOKED"
READY_STATES = frozenset({SUCCESS, FAILURE, REVOKED})
STATES = READY_STATES | {PENDING, STARTED, RETRY}
#: What a stored value that is no record of ours reads as.
UNREADABLE = "UNREADABLE"

TaskId = str | UUID

LONGEST_ID = 255
LONGEST_STATE = 100
#: For a tag, a worker, a queue or an error's class. MySQL can index no more.
LONGEST_FACT = 100

#: A *head* is a record with this in place of a payload that is longer than ``SMALL_PAYLOAD``.
OMITTED = b"omitted"
SMALL_PAYLOAD = 16 * 1024
#: The tokens of one run's writes differ only in this many low bits. The rest is its *stamp*.
_COUNTER_BITS = 24


class Record(NamedTuple):
    """What a store keeps for one task. Times are microseconds since 1970 UTC."""

    task_id: str
    state: str
    name: str | None
    #: Result, traceback and extra. Opaque to a store.
    payload: bytes
    created_at: int
    started_at: int | None
    updated_at: int
    #: For display. What ends a record is its ``Change.ttl``, on the store's clock.
    expires_at: int | None
    #: The tokens, 63-bit integers, of the write that created the record and of the last one.
    first_token: int
    token: int
    #: The store that answered, where that is not the backend itself. Never stored.
    source: str | None = None


#: A ``Record``, or a plain tuple that starts like one and is quicker to make: the id, state, name
#: and payload; a function that makes the record of this tuple; and whatever that function needs.
Draft = tuple[Any, ...]


def finished(draft: Draft) -> Record:
    record: Record = draft[4](draft) if type(draft) is tuple else draft  # type: ignore[assignment]
    return record


class Latest(NamedTuple):
    """What searches know of a record's last write."""

    worker: str | None = None
    queue: str | None = None
    attempt: int | None = None
    #: The class of a FAILURE's error.
    error_type: str | None = None


class Facts(NamedTuple):
    """What a store with ``"tags"`` keeps beside a record. None is "not known"."""

    #: These two are kept until a write gives others.
    tags: tuple[str, ...] | None = None
    run_started_at: int | None = None
    latest: Latest | None = None


NO_FACTS = Facts()


class RequiredTags(tuple[str, ...]):
    """A caller's own, which are an error where they cannot be kept. Others are then dropped."""


class _DecodedOnUse:
    """Few readers ask for a record's facts. (``cached_property`` has a lock that fork can copy.)"""

    def __get__(self, record: Described | None, owner: type) -> Facts:
        if record is None:
            return NO_FACTS
        try:
            facts = record.decode_facts(record, record.stored_facts)
        except (AttributeError, KeyError, TypeError, ValueError, struct.error):  # they are damaged
            facts = NO_FACTS
        vars(record)["facts"] = facts
        return facts


class Described(Record):
    """A record with its facts."""

    facts = cast("Facts", _DecodedOnUse())
    stored_facts: Any
    decode_facts: Callable[[Record, Any], Facts]

    def _replace(self, **fields: Any) -> Described:
        return with_facts(super()._replace(**fields), self.facts)

    def __getstate__(self) -> dict[str, Facts]:
        return {"facts": self.facts}


def with_facts(record: Record, facts: Facts) -> Described:
    described = tuple.__new__(Described, record)
    described.facts = facts
    return described


def with_stored_facts(
    fields: tuple[Any, ...], stored: T, decode: Callable[[Record, T], Facts]
) -> Described:
    """A record whose facts are ``decode(record, stored)``, once somebody asks for them."""
    described = tuple.__new__(Described, fields)
    described.stored_facts, described.decode_facts = stored, decode
    return described


def facts_of(record: Record) -> Facts:
    return record.facts if type(record) is Described else NO_FACTS


def run_start(record: Record) -> int | None:
    return facts_of(record).run_started_at or record.started_at


def _keeping_facts(new: Record, old: Record) -> Record:
    if new.first_token != old.first_token:
        return new
    given, kept = facts_of(new), facts_of(old)
    tags = kept.tags if given.tags is None else given.tags
    return with_facts(new, Facts(tags, given.run_started_at or kept.run_started_at, given.latest))


class Change(NamedTuple):
    """One guarded write. A store must do, atomically, what ``apply`` does."""

    #: The record to store where there is none.
    record: Record
    #: Seconds from now until the record ends, or None to keep it for ever.
    ttl: float | None
    #: Refuse if the stored record is in one of these states.
    never: frozenset[str] = frozenset()
    #: Refuse unless the stored record is in one of these states.
    only: frozenset[str] | None = None
    #: False: refuse if there is no record.
    create: bool = True
    #: Refuse unless the stored record's ``updated_at`` is below this.
    before: int | None = None
    #: Keep nothing of the stored record.
    verbatim: bool = False

    def apply(self, current: Record | None) -> Record | None:
        """The record that replaces ``current`` (None if absent or expired), or None to refuse."""
        new = self.record
        if current is None:
            return new if self.create else None
        if (
            current.state in self.never
            or (self.only is not None and current.state not in self.only)
            or (self.before is not None and current.updated_at >= self.before)
        ):
            return None
        if not self.verbatim:
            new = new._replace(
                name=new.name or current.name,
                created_at=current.created_at,
                started_at=current.started_at or new.started_at,
                # Always forward, so that it orders an id's writes whatever the writers' clocks.
                updated_at=max(new.updated_at, current.updated_at + 1),
                first_token=current.first_token,
            )
        return _keeping_facts(new, current) if type(current) is Described else new


#: The shortest lifetime that every store takes, in seconds.
AT_ONCE = 0.001


def removes(change: Change) -> bool:
    """Return whether this change is a guarded delete: it keeps nothing, and expires at once."""
    return change.verbatim and change.ttl == AT_ONCE


class Note(NamedTuple):
    """A journal's entry, as stores see it."""

    #: No two entries of a journal have the same, so that a repeated one is skipped.
    token: int
    #: Opaque to a store.
    data: bytes
    #: How many entries the journal keeps, this one included.
    limit: int


class Extended(Change):
    """A change with terms that only a store with ``"leases"`` or ``"journal"`` is given."""

    #: Refuse unless the stored record's token has this stamp. Such a change never creates.
    fence: int | None = None
    #: If the write is accepted, add this to the record's journal in the same step.
    note: Note | None = None

    def apply(self, current: Record | None) -> Record | None:
        if current is not None and self.fence not in (None, stamp_of(current.token)):
            return None
        return super().apply(current)

    def _replace(self, **fields: Any) -> Extended:
        changed = super()._replace(**fields)
        vars(changed).update(vars(self))
        return changed


def fenced(change: Change, stamp: int) -> Extended:
    return _extended(change._replace(create=False), fence=stamp)


def with_note(change: Change, note: Note) -> Extended:
    return _extended(change, note=note)


def _extended(change: Change, **terms: Any) -> Extended:
    extended = Extended(*change)
    vars(extended).update(getattr(change, "__dict__", {}), **terms)
    return extended


def fence_of(change: Change) -> int | None:
    return change.fence if isinstance(change, Extended) else None


def note_of(change: Change) -> Note | None:
    return change.note if isinstance(change, Extended) else None


def stamp_of(token: int) -> int:
    return token >> _COUNTER_BITS


def tokens_of(stamp: int) -> range:
    return range(stamp << _COUNTER_BITS, (stamp + 1) << _COUNTER_BITS)


class Query(NamedTuple):
    """A request for live records, in falling order of ``(created_at, task_id)``."""

    limit: int
    state: str | None = None
    name: str | None = None
    #: ``since <= created_at < until``
    since: int | None = None
    until: int | None = None
    #: Only records whose ``(created_at, task_id)`` is below this.
    below: tuple[int, str] | None = None
    #: Only records in one of these. It is given in place of ``state``, when there are several.
    states: tuple[str, ...] | None = None

    def matches(self, record: Record) -> bool:
        """Whether the record passes every filter."""
        return (
            self.state in (None, record.state)
            and (self.states is None or record.state in self.states)
            and self.name in (None, record.name)
            and (self.since is None or record.created_at >= self.since)
            and (self.until is None or record.created_at < self.until)
            and (self.below is None or position(record) < self.below)
        )


def position(record: Record) -> tuple[int, str]:
    return record.created_at, record.task_id


_tokens = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tokens.seed)


def new_token() -> int:
    # The pid tells apart the children of a server that forks without Python's hooks.
    return _tokens.getrandbits(63) ^ os.getpid()


def new_record(
    task_id: str, state: str, payload: bytes, ttl: float | None, name: str | None = None
) -> Record:
    moment, token = clock.now(), new_token()
    started_at = moment if state == STARTED else None
    expires_at = None if ttl is None else moment + round(ttl * 1e6)
    fields = task_id, state, name, payload, moment, started_at, moment, expires_at, token, token
    return tuple.__new__(Record, (*fields, None))  # quicker than Record(), on every write


def time_to_live(record: Record) -> float | None:
    """Seconds until ``expires_at`` by this machine's clock; not positive if that has passed."""
    return None if record.expires_at is None else (record.expires_at - clock.now()) / 1e6


# The library keeps records of its own beside the tasks'. No task can be mistaken for one: their
# ids are longer than a task's may be, and their states start with a space, which a task's cannot.

#: Their ``created_at``, which puts them after every task in an index, where no listing goes.
INTERNAL_CREATED_AT = 0
#: A saved group is of use by itself, and so worth copying.
SAVED_GROUP = " saved"
#: The record that says how many members a chord has.
GROUP_SIZE = " size"
#: A hot tier's tombstone, which refuses copies of a task that was forgotten.
FORGOTTEN = " forgotten"
#: The states of a lease's own records. A running task writes them again by itself.
_LEASE_STATES = frozenset({" lease", " alive", " released"})


def internal_id(kind: str, key: str) -> str:
    return _padded_id(kind, digest(key))


def sibling_id(kind: str, record_id: str) -> str:
    """Return the internal id of that kind for the same key as ``record_id``."""
    return _padded_id(kind, record_id.split("-")[1])


def _padded_id(kind: str, key_digest: str) -> str:
    return f"{kind}-{key_digest}".ljust(LONGEST_ID + 1, "-")


def internal_record(record_id: str, state: str, payload: bytes, ttl: float | None) -> Record:
    return new_record(record_id, state, payload, ttl)._replace(created_at=INTERNAL_CREATED_AT)


def digest(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()


def is_internal(state: str) -> bool:
    return state.startswith(" ")


def is_internal_id(record_id: str) -> bool:
    return len(record_id) > LONGEST_ID


def is_chord_id(record_id: str) -> bool:
    """Whether this is one of the library's own records that neither a listing nor a copy wants."""
    return is_internal_id(record_id) and not record_id.startswith(("saved-", "key-", "size-"))


def is_size_id(record_id: str) -> bool:
    return is_internal_id(record_id) and record_id.startswith("size-")


def must_last(change: Change) -> bool:
    """Return whether a store should make this write outlive a crash before it acknowledges it.

    That holds for an outcome, a delete, and whatever an outcome depends on: a chord's records, and
    a claim or another swap that makes its writer the only one to act. It does not for PENDING,
    STARTED, RETRY or progress, which a later write replaces, nor for a hot tier's copy.
    """
    state = change.record.state
    if FORGOTTEN in change.never:
        return False
    if state in READY_STATES or state in change.never or removes(change):
        return True
    if is_internal(state):
        return state not in _LEASE_STATES
    return change.before is not None or (state == STARTED and change.only == frozenset())


def check_id(task_id: Any) -> str:
    if type(task_id) is str and 0 < len(task_id) <= LONGEST_ID:
        return task_id
    if isinstance(task_id, UUID):
        return str(task_id)
    return check_text("a task id", task_id, LONGEST_ID)


def check_ids(task_ids: Iterable[Any]) -> list[str]:
    """The distinct ids, in order."""
    if isinstance(task_ids, str | bytes):
        raise TypeError("expected a list of task ids, not one string; wrap it in a list")
    ids = list(task_ids)
    # The same test as check_id's, without a Python call for each id.
    if set(map(type, ids)) != {str} or not all(ids) or max(map(len, ids)) > LONGEST_ID:
        ids = list(map(check_id, ids))
    return list(dict.fromkeys(ids))


def check_state(state: Any) -> str:
    """A standard state in any letter case, or a custom one as it is spelt."""
    if type(state) is str and state in STATES:
        return state
    custom = check_text(
        "a state", state.strip() if isinstance(state, str) else state, LONGEST_STATE
    )
    return custom.upper() if custom.upper() in STATES else custom


def check_states(states: str | Iterable[str]) -> frozenset[str]:
    return frozenset(map(check_state, [states] if isinstance(states, str) else states))


def check_text(what: str, value: Any, longest: int) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is a string, not {type(value).__name__}")
    if not 0 < len(value) <= longest:
        raise ValueError(f"{what} has 1 to {longest} characters, not {len(value)}")
    return str.__str__(value)

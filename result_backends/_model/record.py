"""``Record``: everything that a store keeps for one task."""

from __future__ import annotations

import os
import random
from struct import Struct
from typing import NamedTuple

from result_backends._model.states import STARTED, UNREADABLE
from result_backends._runtime import clock

#: A *head* is a record with this in place of a payload that is longer than ``SMALL_PAYLOAD``.
OMITTED = b"omitted"
SMALL_PAYLOAD = 16 * 1024

#: The attempt of a run's final state. That would have refused every later attempt had it come in
#: time, so it is never late.
LAST_ATTEMPT = 2**31 - 1
#: The series of a step of a workflow, until that step is sent.
NOT_SENT = 0

# Redis's scripts and SQL's statements compare parts of these bytes, and so rely on the layout.
_RUN_LAYOUT = Struct(">qqIqIq?")


class RunInfo(NamedTuple):
    """Says which run made a write, where the write comes in that run, and what lease it has."""

    #: A random number that names one delivery of the task to one worker.
    id: int
    #: A random number that all the attempts of one sending share. A redelivery has a new one.
    series: int
    #: The run's place in its series, and the write's place in its run.
    attempt: int
    seq: int
    #: The length of the lease in milliseconds, or 0 if the run has none.
    lease: int = 0
    #: Names the sign of life that keeps the lease alive. It is 0 once the lease is given up, and
    #: negative for an *advisory* lease, whose lapse shows the task as lost but does not fail it.
    holder: int = 0
    #: Whether the run has claimed the task, so that anyone else's write ends it.
    claimed: bool = False

    def comes_too_late(self, stored: RunInfo) -> bool:
        """Return whether the write that left ``stored`` was made after this one, or is this one."""
        if self.id == stored.id:
            return self.seq <= stored.seq
        return self.series == stored.series and self.attempt < stored.attempt

    def to_bytes(self) -> bytes:
        """Return the fields in order, big-endian, in 8, 8, 4, 8, 4, 8 and 1 bytes."""
        return _RUN_LAYOUT.pack(*self)

    @classmethod
    def from_bytes(cls, data: bytes) -> RunInfo:
        return tuple.__new__(cls, _RUN_LAYOUT.unpack(data))


class Record(NamedTuple):
    """Holds everything that a store keeps for one task. Times are microseconds since 1970 UTC."""

    task_id: str
    state: str
    name: str | None
    #: The result, the traceback and the extra. A store never looks inside.
    payload: bytes
    created_at: int
    started_at: int | None
    updated_at: int
    #: This is for display. A record ends after its ``Change.ttl``, on the store's clock.
    expires_at: int | None
    #: The tokens, 63-bit integers, of the write that created the record and of the last one.
    first_token: int
    token: int
    #: The store that answered, where that is not the backend itself. It is never stored.
    source: str | None = None

    # The optional fields. They are packed in this order, so a new one goes last.
    tags: tuple[str, ...] | None = None
    worker: str | None = None
    queue: str | None = None
    #: The number of the try, from 1.
    attempt: int | None = None
    #: The name of the class of a FAILURE's error.
    error_type: str | None = None
    #: When the last run started, if a write said so. ``run_start`` falls back on ``started_at``.
    run_started_at: int | None = None
    #: The first task of this one's workflow, and the task that sent it, where they are others.
    root_id: str | None = None
    parent_id: str | None = None
    run: RunInfo | None = None
    #: Whether this is a sweep's failure, which the task's own outcome may replace.
    provisional: bool = False
    #: Marks of the writes that must not come back. ``past.py`` describes them.
    past: str | None = None
    #: When the first write and the last were made, by the store's clock. They are None where
    #: ``created_at`` and ``updated_at`` say that.
    first_made_at: int | None = None
    made_at: int | None = None


#: The index of the first optional field.
FIRST_OPTIONAL = Record._fields.index("source") + 1
OPTIONAL_FIELDS = Record._fields[FIRST_OPTIONAL:]
#: The values of the optional fields in a record that has none of them.
NO_OPTIONAL_FIELDS = tuple(Record._field_defaults[name] for name in OPTIONAL_FIELDS)
#: The optional fields that a write keeps unless it gives others. ``Change.apply`` has the rest.
KEPT_FIELDS = ("tags", "run_started_at", "root_id", "parent_id", "run")
#: The defaults of a record's fields from ``source`` on, for code that builds many records.
DEFAULT_TAIL = (None, *NO_OPTIONAL_FIELDS)

_tokens = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tokens.seed)


def new_token() -> int:
    """Return a random 63-bit number."""
    # The pid tells apart the children of a server that forks without Python's hooks.
    return _tokens.getrandbits(63) ^ os.getpid()


def new_record(
    task_id: str, state: str, payload: bytes, ttl: float | None, name: str | None = None
) -> Record:
    """Return a record that is created now, with a new token."""
    moment, token = clock.now(), new_token()
    started_at = moment if state == STARTED else None
    expires_at = None if ttl is None else moment + round(ttl * 1e6)
    fields = task_id, state, name, payload, moment, started_at, moment, expires_at, token, token
    return tuple.__new__(Record, fields + DEFAULT_TAIL)


def unreadable(task_id: str) -> Record:
    """Return the record that stands for a damaged value."""
    return Record(task_id, UNREADABLE, None, b"", 0, None, 0, None, 0, 0)


def run_start(record: Record) -> int | None:
    """Return when the task's last run started, if that is known."""
    return record.run_started_at or record.started_at


def root_of(record: Record) -> str:
    """Return the id that names a task's workflow. A task that nothing has sent is its own root."""
    return record.root_id or record.task_id


def first_write_time(record: Record) -> int:
    """Return when the record's first write was made, by the store's clock."""
    return record.first_made_at or record.created_at


def last_write_time(record: Record) -> int:
    """Return when the record's last write was made, by the store's clock."""
    return record.made_at or record.updated_at


def time_to_live(record: Record) -> float | None:
    """Return the seconds until ``expires_at`` by this machine's clock, which may be negative."""
    return None if record.expires_at is None else (record.expires_at - clock.now()) / 1e6

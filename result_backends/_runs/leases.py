"""Leases, which tell a living run from a dead one.

A lease is in its task's record, and names a *sign of life*: a record that lasts for one lease, by
the store's clock. A process's runs share one sign, so one write renews them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from result_backends._config import parsing
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import DEFAULT_OPTIONS, CallOptions
from result_backends._migrations.leases import marked_leases
from result_backends._model import PENDING, READY_STATES, RETRY, Record, internal_id, new_token
from result_backends._runtime import clock
from result_backends.errors import UnsupportedOperation

#: The seconds of a task system's lease, unless ``heartbeat`` gives others.
USUAL_LEASE = 60.0
_SHORTEST, _LONGEST = 0.05, 30 * 86400
#: The most seconds that a renewal may take, and that pass before a failed one is tried again.
_LONGEST_TRY = 5.0


def read_lease(value: Any) -> float:
    """Return a lease's length in seconds, or raise ``ValueError``."""
    if isinstance(value, bool) or not _SHORTEST <= (seconds := parsing.duration(value)) <= _LONGEST:
        raise ValueError(f"expected a duration from 50ms to 30d, such as 30, got {value!r}")
    return seconds


def check_lease(engine: Engine, value: Any, setting: str = "lease") -> float:
    """Return a lease's length in seconds, or raise if it is bad or the store has no leases."""
    try:
        seconds = read_lease(value)
    except ValueError as exc:
        raise ValueError(f"bad value for {setting}: {exc}") from None
    require_leases(engine)
    return seconds


def require_leases(engine: Engine) -> None:
    if not engine.store.traits.whole_records:
        name = engine.store.traits.name
        raise UnsupportedOperation(f"the {name} store has no leases. Every built-in store does.")


def retry_pause(seconds: float) -> float:
    """Return how soon a failed renewal of a lease of that length is tried again."""
    return min(seconds / 6, _LONGEST_TRY)


def time_to_renew(seconds: float) -> float:
    """Return how long a living process may need to renew such a lease after an outage."""
    return 3 * retry_pause(seconds)


def new_holder() -> int:
    """Return a name for a sign of life. Its negative names the sign of an advisory lease."""
    return new_token() or 1


def living(engine: Engine, operation: str, holders: Iterable[int]) -> set[int]:
    """Return those of these holders that show a sign of life."""
    by_id = {_sign_id(holder): holder for holder in holders}
    return {by_id[key] for key in engine.read_many(list(by_id), operation)} if by_id else set()


def _sign_id(holder: int) -> str:
    return internal_id("alive", str(holder))


class SignOfLife:
    """Shows that this process is alive, for its leases of one length."""

    def __init__(self, seconds: float, holder: int = 0) -> None:
        self.seconds = seconds
        self.holder = holder or new_holder()
        self._fresh_until = -math.inf

    def is_fresh(self) -> bool:
        """Return whether it was written lately enough for a new run to rely on it."""
        return clock.monotonic() < self._fresh_until

    def write(self, engine: Engine, operation: str, options: CallOptions = DEFAULT_OPTIONS) -> None:
        started = clock.monotonic()
        change = changes.internal(_sign_id(self.holder), " alive", b"", self.seconds, durable=False)
        engine.write(change, operation, options)
        self._fresh_until = started + self.seconds / 3


class Lease(NamedTuple):
    seconds: float
    live: bool
    #: Whether its lapse only shows the task as lost, since that may live or be delivered again.
    advisory: bool = False


def can_have_lease(state: str, claimed: bool) -> bool:
    """Return whether a lease counts in this state. A task system's RETRY waits in a queue."""
    return state not in READY_STATES and state != PENDING and (claimed or state != RETRY)


def leases_of(engine: Engine, operation: str, records: Iterable[Record]) -> dict[str, Lease]:
    """Return the lease of each record that has one, by task id."""
    if not engine.store.traits.whole_records:
        return {}
    by_id = {record.task_id: record for record in records}
    named = [
        (task_id, run.lease / 1000, _sign_id(run.holder))
        for task_id, record in by_id.items()
        if (run := record.run) and run.lease and can_have_lease(record.state, run.claimed)
    ]
    # Where a record names a run, a marker counts only while it lives.
    may_lapse = {task_id for task_id, _, _ in named} | {k for k, r in by_id.items() if not r.run}
    named += marked_leases(engine, operation, by_id.values())
    signs = list({sign_id: None for _, _, sign_id in named})
    alive = engine.read_many(signs, operation) if signs else {}
    leases: dict[str, Lease] = {}
    for task_id, seconds, sign_id in named:
        if sign_id in alive or (task_id in may_lapse and task_id not in leases):
            run = by_id[task_id].run
            leases[task_id] = Lease(seconds, sign_id in alive, bool(run and run.holder < 0))
    return leases


def live_among(engine: Engine, operation: str, records: Iterable[Record]) -> set[str]:
    """Return the ids of the records whose lease is live."""
    return {key for key, lease in leases_of(engine, operation, records).items() if lease.live}

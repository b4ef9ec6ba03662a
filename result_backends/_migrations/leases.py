"""Leases of format 2, which kept a *marker* record beside each leased task.

A claim's marker went by the upper bits of its task's token, so that any other write ended it.
"""

from __future__ import annotations

from collections.abc import Iterable

from result_backends._engine.engine import Engine
from result_backends._model import PENDING, READY_STATES, RETRY, Record, internal_id

#: The state of a marker.
MARKER = " lease"
_COUNTER_BITS = 24


def marker_ids(record: Record) -> list[str]:
    """Return the ids under which format 2 would have marked a lease on this task."""
    if record.state in READY_STATES or record.state == PENDING:
        return []
    claim = internal_id("lease", f"{record.token >> _COUNTER_BITS} {record.task_id}")
    heartbeat = internal_id("lease", f" {record.task_id}")
    return [claim] if record.state == RETRY else [claim, heartbeat]


def lease_in(marker: Record) -> tuple[float, str]:
    """Return the length of a marker's lease, and the id of its sign of life."""
    seconds, holder = marker.payload.decode().split(" ", 1)
    return float(seconds), internal_id("alive", holder)


def marked_leases(
    engine: Engine, operation: str, records: Iterable[Record]
) -> list[tuple[str, float, str]]:
    """Return the task's id, the length and the id of the sign of life, for each marked lease."""
    owners = {marker: record.task_id for record in records for marker in marker_ids(record)}
    leases = []
    for marker in engine.read_many(list(owners), operation).values() if owners else ():
        if marker.state == MARKER:
            leases.append((owners[marker.task_id], *lease_in(marker)))
    return leases

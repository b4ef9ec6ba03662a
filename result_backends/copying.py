"""Copying one store's records to another, as they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from result_backends import upkeep
from result_backends.calls import Call
from result_backends.errors import ResultTooLarge
from result_backends.operations import Operations
from result_backends.records import UNREADABLE, Change, Query, Record, is_internal, time_to_live

_BATCH = 500
#: The one internal record that stands alone. A chord's size and claim mean nothing without its
#: members, which stores do not list.
_SAVED_GROUP = " saved"


@dataclass
class Tally:
    """What became of the source's records."""

    copied: int = 0
    #: The destination had the very same write.
    unchanged: int = 0
    #: The destination had a final or a newer record, which stays.
    kept: int = 0
    #: Saved groups that were copied. The counts above are of tasks alone.
    groups: int = 0
    #: Why each of these ids could not be copied.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def seen(self) -> int:
        return self.copied + self.unchanged + self.kept + len(self.failed)


def copy_records(source: Operations, destination: Operations, tally: Tally) -> Iterator[None]:
    """Copy every live record, undecoded, and yield after each batch.

    The source is only read, and each write is guarded, so both may be in use and it may be rerun.
    """
    records = upkeep.walk(source, "copy", Query(_BATCH))
    wanted = (r for r in records if r.state == _SAVED_GROUP or not is_internal(r.state))
    while batch := list(islice(wanted, _BATCH)):
        _copy_batch(upkeep.with_payloads(source, "copy", batch), destination, tally)
        yield


def _copy_batch(records: list[Record], destination: Operations, tally: Tally) -> None:
    there = destination._fetch([record.task_id for record in records], Call(destination, "copy"))
    changes = []
    for record in records:
        ttl, old = time_to_live(record), there.get(record.task_id)
        if record.state == UNREADABLE:
            tally.failed[record.task_id] = "it is damaged, or no record of this library"
        elif old is not None and old.token == record.token:
            tally.unchanged += not is_internal(record.state)
        elif ttl is None or ttl > 0:
            final = destination.settings.final_states
            changes.append(Change(record, ttl, final, before=record.updated_at, verbatim=True))
    _commit(changes, destination, tally)


def _commit(changes: list[Change], destination: Operations, tally: Tally) -> None:
    try:
        outcomes = destination._commit(changes, Call(destination, "copy"))
    except ResultTooLarge as exc:
        if len(changes) == 1:
            tally.failed[changes[0].record.task_id] = str(exc)
            return
        # One record has failed its batch. Batches before that one have landed.
        outcomes = exc.outcomes
    for change, accepted in zip(changes, outcomes, strict=True):
        if accepted is None:
            _commit([change], destination, tally)
        elif is_internal(change.record.state):
            tally.groups += accepted
        elif accepted:
            tally.copied += 1
        else:
            tally.kept += 1

"""Copying one store's records to another, as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from result_backends._core.engine import Engine
from result_backends._services import listing
from result_backends.errors import ResultTooLarge
from result_backends.records import (
    SAVED_GROUP,
    UNREADABLE,
    Change,
    Query,
    Record,
    is_internal,
    time_to_live,
)

_BATCH = 500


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


def copy_records(source: Engine, destination: Engine, tally: Tally) -> Iterator[None]:
    """Copy every live record, undecoded, and yield after each batch.

    The source is only read, and each write is guarded, so both may be in use and it may be rerun.
    """
    records = listing.walk(source, "copy", Query(_BATCH))
    wanted = (r for r in records if r.state == SAVED_GROUP or not is_internal(r.state))
    while batch := list(islice(wanted, _BATCH)):
        copy_batch(listing.with_payloads(source, "copy", batch), destination, tally)
        yield


def copy_batch(
    records: list[Record],
    destination: Engine,
    tally: Tally,
    is_undated: Callable[[Record], bool] = lambda record: False,
) -> None:
    """An undated record may be of any age. It replaces no dated one, and any other replaces it."""
    there = destination.read_many(list({record.task_id: 0 for record in records}), "copy")
    changes = []
    for record in records:
        ttl, old = time_to_live(record), there.get(record.task_id)
        if record.state == UNREADABLE:
            tally.failed[record.task_id] = "it is damaged, or no record of this library"
        elif old is not None and old.token == record.token:
            tally.unchanged += not is_internal(record.state)
        elif ttl is None or ttl > 0:
            final = destination.settings.final_states
            change = Change(record, ttl, final, before=record.updated_at, verbatim=True)
            if old is not None and is_undated(old):
                change = change._replace(before=old.updated_at + 1)
            elif is_undated(record):
                change = change._replace(only=frozenset())
            changes.append(change)
    _write(changes, destination, tally)


def _write(changes: list[Change], destination: Engine, tally: Tally) -> None:
    try:
        outcomes = destination.write_many(changes, "copy")
    except ResultTooLarge as exc:
        if len(changes) == 1:
            tally.failed[changes[0].record.task_id] = str(exc)
            return
        # One record has failed its batch. Batches before that one have landed.
        outcomes = exc.outcomes
    for change, accepted in zip(changes, outcomes, strict=True):
        if accepted is None:
            _write([change], destination, tally)
        elif is_internal(change.record.state):
            tally.groups += accepted
        elif accepted:
            tally.copied += 1
        else:
            tally.kept += 1

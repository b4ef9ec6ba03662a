"""``Change``: everything that one write means, and the rule by which a store applies it."""

from __future__ import annotations

from typing import NamedTuple

from result_backends._model.record import KEPT_FIELDS, Record
from result_backends._model.states import FAILURE, READY_STATES, SUCCESS

# A write over a record is the usual one, and setting fields by index is quicker than by name.
_KEPT = tuple(map(Record._fields.index, ("name", *KEPT_FIELDS)))
_CREATED_AT, _STARTED_AT, _UPDATED_AT, _FIRST_TOKEN, _RUN = map(
    Record._fields.index, ("created_at", "started_at", "updated_at", "first_token", "run")
)


class NewEntry(NamedTuple):
    """An entry that is to be added to a task's journal."""

    #: No two entries of a journal have the same token, so a repeated one is skipped.
    token: int
    #: A store never looks inside.
    data: bytes
    #: How many entries the journal keeps, this one included.
    limit: int


class Change(NamedTuple):
    """One guarded write. A store must do, in one atomic step, what ``apply`` does."""

    #: The record to store where there is none.
    record: Record
    #: Seconds from now until the record ends, or None to keep it for ever.
    ttl: float | None
    #: Refuse if the stored record is in one of these states.
    never: frozenset[str] = frozenset()
    #: Refuse unless the stored record is in one of these states.
    only: frozenset[str] | None = None
    #: If False, refuse where there is no record. It is False with ``if_token`` or ``if_run``.
    create: bool = True
    #: Refuse unless the stored record's ``updated_at`` is below this.
    before: int | None = None
    #: Keep nothing of the stored record, and pay no heed to the order of runs.
    verbatim: bool = False
    #: Refuse unless the stored record has this token, and so is unchanged since it was read.
    if_token: int | None = None
    #: Refuse unless the stored record has the run with this id. This fences a claim.
    if_run: int | None = None
    #: If the write is accepted, add this to the record's journal in the same step.
    entry: NewEntry | None = None
    #: Whether the write must outlive a crash of the server before it is acknowledged.
    durable: bool = True
    #: If the write is accepted, remove the record and its journal. A store that cannot do so in
    #: the same step may store ``record``, which is empty and expires at once.
    deletes: bool = False

    @property
    def is_outcome(self) -> bool:
        """Return whether this write replaces a provisional failure, whatever ``never`` says."""
        return self.record.state in (SUCCESS, FAILURE) and not self.record.provisional

    def apply(self, current: Record | None) -> Record | None:
        """Return the record that replaces ``current``, or None to refuse the write.

        ``current`` is None if the record is absent or has expired.
        """
        if current is None:
            return self.record if self.create else None
        if not self._may_replace(current):
            return None
        return self.record if self.verbatim else _merged(self.record, current)

    def _may_replace(self, current: Record) -> bool:
        run, stored_run = self.record.run, current.run
        gives_way = current.provisional and current.state == FAILURE and self.is_outcome
        if current.state in self.never and not gives_way:
            return False
        if run and stored_run and not self.verbatim and run.comes_too_late(stored_run):
            return False
        return (
            (self.only is None or current.state in self.only)
            and (self.before is None or current.updated_at < self.before)
            and (self.if_token is None or current.token == self.if_token)
            and (self.if_run is None or is_of_run(current, self.if_run))
        )


def _merged(new: Record, current: Record) -> Record:
    """Return ``new``, with what it keeps of the record before it."""
    fields = list(new)
    for index in _KEPT:
        if fields[index] is None:
            fields[index] = current[index]
    if new.run is None and current.run and current.run.claimed:
        fields[_RUN] = None  # only the claim's own writes carry it on
    fields[_CREATED_AT], fields[_FIRST_TOKEN] = current.created_at, current.first_token
    fields[_STARTED_AT] = current.started_at or new.started_at
    # It always moves forward, so that it orders an id's writes whatever the writers' clocks.
    fields[_UPDATED_AT] = max(new.updated_at, current.updated_at + 1)
    return Record._make(fields)


def is_of_run(record: Record, run_id: int) -> bool:
    """Return whether the record has the run with this id."""
    return record.run is not None and record.run.id == run_id


def takes_items(record: Record | None, if_run: int | None) -> bool:
    """Return whether ``emit`` may add an item to this record's journal."""
    if record is None or record.state in READY_STATES:
        return False
    return if_run is None or is_of_run(record, if_run)

"""``Change``: everything that one write means, and the rule by which a store applies it."""

from __future__ import annotations

from typing import NamedTuple

from result_backends._model.internal import DELETED
from result_backends._model.lifetimes import ByName
from result_backends._model.past import displaced, is_in_past, joined, token_mark
from result_backends._model.record import KEPT_FIELDS, Record, last_write_time
from result_backends._model.states import FAILURE, READY_STATES, SUCCESS

#: A record in one of these states takes no items.
CLOSED_STATES = READY_STATES | {DELETED}
# A write over a record is the usual one, and setting fields by index is quicker than by name.
_KEPT = tuple(map(Record._fields.index, ("name", *KEPT_FIELDS)))
_CREATED_AT, _STARTED_AT, _UPDATED_AT, _FIRST_TOKEN = map(
    Record._fields.index, ("created_at", "started_at", "updated_at", "first_token")
)
_RUN, _PAST, _FIRST_MADE_AT, _MADE_AT = map(
    Record._fields.index, ("run", "past", "first_made_at", "made_at")
)


class NewEntry(NamedTuple):
    """An entry that is to be added to a task's journal."""

    #: No two entries of a journal have the same token, so a repeated one is skipped.
    token: int
    #: A store never looks inside.
    data: bytes
    #: How many entries the journal keeps, this one included.
    limit: int


class NewStep(NamedTuple):
    """A step that is to be added to a task's journal."""

    key: int
    #: A store never looks inside.
    data: bytes
    #: The run and the state that the record must have, where they are given.
    if_run: int | None = None
    if_state: str | None = None
    #: Whether the record is known to have no other data under this key, so a store need not look.
    is_first: bool = False

    def is_taken_by(self, record: Record) -> bool:
        """Return whether the record has the run and the state that this step asks for."""
        is_fenced = self.if_run is not None and not is_of_run(record, self.if_run)
        return not is_fenced and self.if_state in (None, record.state)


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
    #: If False, refuse where there is no record. It is False with ``if_run``.
    create: bool = True
    #: Refuse unless the stored record's ``updated_at`` is below this.
    before: int | None = None
    #: Keep nothing of the stored record, and pay no heed to the order of writes.
    verbatim: bool = False
    #: Refuse unless any stored record or tombstone has this token, and so is as it was read.
    if_token: int | None = None
    #: Refuse unless the stored record has the run with this id. This fences a claim.
    if_run: int | None = None
    #: If the write is accepted, add this to the record's journal in the same step.
    entry: NewEntry | None = None
    #: Whether the write must outlive a crash of the server before it is acknowledged.
    durable: bool = True
    #: Whether ``record`` is a tombstone. If the write is accepted, remove the task's journal and
    #: anything else that is kept beside its record.
    deletes: bool = False
    #: If the name that the record keeps decides its lifetime, this has the choices, and ``ttl`` is
    #: the longest. The engine makes that choice, so a store passes over this.
    by_name: ByName | None = None

    @property
    def is_outcome(self) -> bool:
        """Return whether this write replaces a provisional failure, whatever ``never`` says."""
        return self.record.state in (SUCCESS, FAILURE) and not self.record.provisional

    def apply(self, current: Record | None) -> Record | None:
        """Return the record that replaces ``current``, or None to refuse the write.

        ``current`` is None if the record is absent or has expired. A tombstone counts as absent,
        but for its past and its token.
        """
        new = self.record
        if current is None:
            return new if self.create else None
        if self._is_barred_by(current):
            return None
        if current.state == DELETED:
            inherited = new.past if self.verbatim else joined(new.past, current.past)
            is_expected = self.create and self.if_token in (None, current.token)
            return new._replace(past=inherited) if is_expected else None
        if not self._meets_conditions(current):
            return None
        return new if self.verbatim else _merged(new, current)

    def _is_barred_by(self, current: Record) -> bool:
        """Return whether the record is final for this write, or shows that it comes too late."""
        gives_way = current.provisional and current.state == FAILURE and self.is_outcome
        if current.state in self.never and not gives_way:
            return True
        if self.verbatim:
            return False
        run, stored_run = self.record.run, current.run
        if run and stored_run and run.comes_too_late(stored_run):
            return True
        return is_in_past(self.record, current.past)

    def _meets_conditions(self, current: Record) -> bool:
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
    fields[_FIRST_MADE_AT] = current.first_made_at
    if new.updated_at <= current.updated_at:
        # It always moves forward, so that it orders an id's writes whatever the writers' clocks.
        fields[_UPDATED_AT], fields[_MADE_AT] = current.updated_at + 1, last_write_time(new)
    ended = token_mark(current.token) if current.state in READY_STATES else ""
    fields[_PAST] = joined(new.past, ended, displaced(new.run, current.run), current.past)
    return Record._make(fields)


def is_of_run(record: Record, run_id: int) -> bool:
    """Return whether the record has the run with this id."""
    return record.run is not None and record.run.id == run_id


def takes_items(record: Record | None, if_run: int | None) -> bool:
    """Return whether ``emit`` may add an item to this record's journal."""
    if record is None or record.state in CLOSED_STATES:
        return False
    return if_run is None or is_of_run(record, if_run)

"""Journals, in a table of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from result_backends._engine.store import JournalRange, StoredEntry
from result_backends._model import CLOSED_STATES, NewEntry, Record, takes_items
from result_backends._runtime import deadline
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import compiled, literal, value
from result_backends.stores.sql.rows import records_of
from result_backends.stores.sql.steps import JournalRows, SQLSteps, has_steps
from result_backends.stores.sql.tables import Tables
from result_backends.stores.sql.writes import is_of_run, run_id_digits

#: Rows past a journal's limit are removed at every entry whose number is a multiple of this.
_TRIM_EVERY = 100


class JournalStatements(JournalRows):
    """Builds the statements on journals."""

    @compiled
    def ranges(self, length: int, with_steps: bool) -> Any:
        """Select each live record, its last entry's ``seq`` and ``kept``, and if it has steps."""
        task, entry = self.tasks.c, self.journal.c

        def of_the_last(column: Any) -> Any:
            # Not a join on max(seq), for which PostgreSQL may go through all of a new journal.
            own = entry.task_id == task.task_id, entry.first_token == task.first_token
            newest = sa.select(column).where(*own).order_by(entry.seq.desc())
            return newest.suffix_with("LIMIT 1").correlate(self.tasks).scalar_subquery()

        last = map(of_the_last, (entry.seq, entry.kept))
        steps = has_steps(self) if with_steps else sa.null()
        select = sa.select(*self.record_columns(sa.null()), *last, steps)
        return select.where(self.live, self._among(task.task_id, length))

    @compiled
    def add(self) -> Any:
        return self.unless_there(self.insert(self.journal).values(self._given).inline())

    @compiled
    def add_if_open(self, if_run: bool) -> Any:
        """Add an entry if ``takes_items``. The lock keeps the task from ending meanwhile."""
        c, given = self.tasks.c, self._given
        is_open = sa.select(*given.values()).where(
            c.task_id == given["task_id"],
            c.first_token == given["first_token"],
            c.state.not_in([literal(state) for state in sorted(CLOSED_STATES)]),
            self.live,
        )
        if if_run:
            is_open = is_open.where(is_of_run(self.tasks))
        insert = self.insert(self.journal)
        return self.unless_there(insert.from_select(given, is_open.with_for_update(read=True)))

    @compiled
    def find_token(self) -> Any:
        c = self.journal.c
        return sa.select(c.seq).where(*self._own, c.token == self._given["token"])

    @compiled
    def entries(self) -> Any:
        c = self.journal.c
        within = c.seq > value("after"), c.seq <= value("last")
        return sa.select(c.seq, c.token, c.data).where(*self._own, *within).order_by(c.seq)

    @compiled
    def trim(self) -> Any:
        return sa.delete(self.journal).where(*self._own, self.journal.c.seq <= value("dropped"))

    @compiled
    def remove(self) -> Any:
        within = self.journal.c.seq.between(value("first"), value("last"))
        return sa.delete(self.journal).where(*self._own, within)


def _owner(record: Record) -> dict[str, Any]:
    return {"new_task_id": escape(record.task_id), "new_first_token": record.first_token}


def _row(record: Record, entry: StoredEntry, first: int) -> dict[str, Any]:
    seq, token, data = entry
    new = {"new_seq": seq, "new_token": token, "new_kept": seq - first + 1, "new_data": data}
    return _owner(record) | new


def _next_row(span: JournalRange, new: NewEntry) -> dict[str, Any]:
    entry = StoredEntry(span.last + 1, new.token, new.data)
    return _row(span.record, entry, max(span.first, entry.seq - new.limit + 1))


class SQLJournal(SQLSteps):
    """Keeps each task's entries. ``Journal`` says what each method does."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._database = tables.database
        sql = tables.sql
        self._sql = JournalStatements(sql.namespace, sql.dialect, sql.tasks.schema)

    def _ranges(
        self, cursor: Any, task_ids: Sequence[str], with_steps: bool = False
    ) -> list[JournalRange]:
        length, keys = self._sql.keys(task_ids)
        rows = self._sql.ranges(length, with_steps).rows(cursor, keys)
        return [
            JournalRange(record, last - kept + 1 if last else 1, last or 0, bool(steps))
            for record, (*_, last, kept, steps) in zip(records_of(rows), rows, strict=True)
        ]

    def ranges(self, task_ids: Sequence[str]) -> Sequence[JournalRange]:
        return self._tables.read(self._ranges, task_ids, True)

    def entries(self, record: Record, after: int, last: int) -> list[StoredEntry]:
        values = _owner(record) | {"after": after, "last": last}
        rows = self._tables.read(self._sql.entries().rows, values)
        return [StoredEntry(seq, token, bytes(data)) for seq, token, data in rows]

    def append(self, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool) -> bool:
        add = self._sql.add_if_open(if_run is not None)

        def once(cursor: Any) -> bool | None:
            self._database.check_size(cursor, task_id, entry.data)
            for span in self._ranges(cursor, [task_id]):
                row, is_open = _next_row(span, entry), takes_items(span.record, if_run)
                if is_open and add.run(cursor, row | {"if_run": run_id_digits(if_run)}).rowcount:
                    self._trim(cursor, [row])
                    return True
                if self._sql.find_token().rows(cursor, row):
                    return True
                return None if is_open else False
            return False

        ends = deadline.start(self._tables.settings().attempt_timeout)
        while (accepted := self._tables.change(once)) is None:  # another writer took that number
            if ends.left() < 0:
                raise sa.exc.TimeoutError(f"other writers kept changing {task_id!r}")
        return accepted

    def _trim(self, cursor: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            if not row["new_seq"] % _TRIM_EVERY and (dropped := row["new_seq"] - row["new_kept"]):
                self._sql.trim().run(cursor, {**row, "dropped": dropped})

    def _add(self, cursor: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        """Insert rows, in a transaction that has locked their tasks."""
        if rows:
            self._sql.add().run_many(cursor, rows)
            self._trim(cursor, rows)

    def add_entries(self, cursor: Any, entries: Mapping[str, NewEntry]) -> None:
        """Add an entry for each of these tasks, in the transaction that has just written them."""
        spans = self._ranges(cursor, list(entries))
        self._add(cursor, [_next_row(span, entries[span.record.task_id]) for span in spans])

    def restore(self, record: Record, entries: Sequence[StoredEntry], limit: int) -> None:
        def add(cursor: Any) -> None:
            length, keys = self._sql.keys([record.task_id])
            self._tables.sql.lock(length).rows(cursor, keys)
            for span in self._ranges(cursor, [record.task_id]):
                first = span.first if span.last else entries[0].seq
                new = [entry for entry in entries if entry.seq > span.last]
                if span.record.first_token == record.first_token:
                    self._add(cursor, [_row(record, e, max(first, e.seq - limit + 1)) for e in new])

        self._tables.change(self._database.atomically, add)

    def remove(self, record: Record, entries: Sequence[StoredEntry]) -> None:
        # Consecutive numbers go in one statement.
        for _, stretch in groupby(enumerate(entries), lambda each: each[1].seq - each[0]):
            numbers = [entry.seq for _, entry in stretch]
            values = _owner(record) | {"first": numbers[0], "last": numbers[-1]}
            self._tables.change(self._sql.remove().run, values)

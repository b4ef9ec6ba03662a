"""Journals, in a table of their own, which is made when the first is used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from result_backends._engine.store import Stored, Tip, takes_items
from result_backends._model import Change, Note, Record, note_of
from result_backends._runtime import deadline
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import READY, Builder, compiled, value
from result_backends.stores.sql.database import Attempt, Database
from result_backends.stores.sql.rows import fence_values, records_of
from result_backends.stores.sql.schema import journal_table
from result_backends.stores.sql.side_tables import SideTable
from result_backends.stores.sql.statements import Statements

#: Rows past a journal's limit are removed at every entry whose number is a multiple of this.
_TRIM_EVERY = 100


class JournalStatements(Builder):
    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None) -> None:
        super().__init__(namespace, dialect, schema)
        self.journal = journal_table(self.tasks, namespace, self.family)
        c = self.journal.c
        self._given = {column.name: value(f"new_{column.name}", column) for column in c}
        self._own = c.task_id == self._given["task_id"], c.first_token == self._given["first_token"]

    @compiled
    def tips(self, length: int) -> Any:
        """Each live record, with the number and ``kept`` of its last entry."""
        task = self.tasks.c

        def own(entry: Any) -> Any:
            return sa.and_(entry.task_id == task.task_id, entry.first_token == task.first_token)

        any_entry, last = self.journal.alias("e").c, self.journal.c
        most = sa.select(sa.func.max(any_entry.seq)).where(own(any_entry)).correlate(self.tasks)
        joined = self.tasks.outerjoin(
            self.journal, own(last) & (last.seq == most.scalar_subquery())
        )
        select = sa.select(*self._fields(sa.null()), last.seq, last.kept).select_from(joined)
        return select.where(self._live, self._among(task.task_id, length))

    def _unless_there(self, insert: Any) -> Any:
        return insert.prefix_with("IGNORE") if self._mysql else insert.on_conflict_do_nothing()

    @compiled
    def add(self) -> Any:
        return self._unless_there(self._insert(self.journal).values(self._given).inline())

    @compiled
    def add_if_open(self) -> Any:
        """The lock keeps a write that would end the task from passing the entry."""
        c, given = self.tasks.c, self._given
        is_open = sa.select(*given.values()).where(
            *(c.task_id == given["task_id"], c.first_token == given["first_token"]),
            *(self._live, c.state.not_in(READY), self._within_fence()),
        )
        insert = self._insert(self.journal)
        return self._unless_there(insert.from_select(given, is_open.with_for_update(read=True)))

    @compiled
    def holds(self) -> Any:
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


def _owner(record: Record) -> dict[str, Any]:
    return {"new_task_id": escape(record.task_id), "new_first_token": record.first_token}


def _row(record: Record, entry: Stored, first: int) -> dict[str, Any]:
    seq, token, data = entry
    new = {"new_seq": seq, "new_token": token, "new_kept": seq - first + 1, "new_data": data}
    return _owner(record) | new


def _next_row(tip: Tip, note: Note) -> dict[str, Any]:
    entry = Stored(tip.last + 1, note.token, note.data)
    return _row(tip.record, entry, max(tip.first, entry.seq - note.limit + 1))


class SQLJournal:
    """``attempt`` creates the other tables if they are missing, and leaves ours to us."""

    def __init__(self, database: Database, attempt: Attempt, tasks: Statements) -> None:
        self._database = database
        self._on_tasks = attempt
        self._tasks = tasks
        self.sql = JournalStatements(database.settings.namespace, tasks.dialect, tasks.tasks.schema)
        self.side = SideTable(database, attempt, self.sql, self.sql.journal, "the journal needs")
        self._attempt = self.side.attempt
        self._has_table = False

    def _tips(self, cursor: Any, task_ids: Sequence[str]) -> list[Tip]:
        length, keys = self.sql.keys(task_ids)
        rows = self.sql.tips(length).rows(cursor, keys)
        records = records_of([row[:-2] for row in rows])
        return [
            Tip(record) if last is None else Tip(record, last - kept + 1, last)
            for record, (*_, last, kept) in zip(records, rows, strict=True)
        ]

    def _tips_if_any(self, cursor: Any, task_ids: Sequence[str]) -> list[Tip]:
        """A reader creates no table, so that it can be on a standby."""
        if not self._has_table:
            length, keys = self._tasks.keys(task_ids)
            # The records first: if the table is still missing afterwards, they had no entries.
            heads = records_of(self._tasks.read(length, True).rows(cursor, keys))
            if not self._database.has_table(cursor, self.sql.name_of(self.sql.journal)):
                return list(map(Tip, heads))
            self._has_table = True
        return self._tips(cursor, task_ids)

    def tips(self, task_ids: Sequence[str]) -> list[Tip]:
        try:
            return list(self._database.read(self._on_tasks, self._tips_if_any, task_ids))
        except Exception as exc:
            self.side.raise_unless_missing(exc)
        self._has_table = False  # it has been dropped
        return self._on_tasks(self._tips_if_any, task_ids)

    def entries(self, record: Record, after: int, last: int) -> list[Stored]:
        values = _owner(record) | {"after": after, "last": last}
        try:
            rows = self._on_tasks(self.sql.entries().rows, values)
        except Exception as exc:
            self.side.raise_unless_missing(exc)
            return []
        return [Stored(seq, token, bytes(data)) for seq, token, data in rows]

    def append(self, task_id: str, note: Note, fence: int | None, repeat: bool) -> bool:
        def once(cursor: Any) -> bool | None:
            self._database.check_size(cursor, task_id, note.data)
            for tip in self._tips(cursor, [task_id]):
                row, is_open = _next_row(tip, note), takes_items(tip.record, fence)
                if (
                    is_open
                    and self.sql.add_if_open().run(cursor, row | fence_values(fence)).rowcount
                ):
                    self._trim(cursor, [row])
                    return True
                if self.sql.holds().rows(cursor, row):
                    return True
                return None if is_open else False
            return False

        self._database.before_writing()
        ends = deadline.start(self._database.settings.attempt_timeout)
        while (accepted := self._attempt(once)) is None:  # another writer took that number
            if ends.left() < 0:
                raise sa.exc.TimeoutError(f"other writers kept changing {task_id!r}")
        return accepted

    def _trim(self, cursor: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            if not row["new_seq"] % _TRIM_EVERY and (dropped := row["new_seq"] - row["new_kept"]):
                self.sql.trim().run(cursor, {**row, "dropped": dropped})

    def _add(self, cursor: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        """In a transaction that has locked their tasks."""
        if rows:
            self.sql.add().run_many(cursor, rows)
            self._trim(cursor, rows)

    def noting(self, attempt: Attempt, changes: Sequence[Change]) -> Attempt:
        """An attempt at these writes, which adds their entries in the same transaction."""
        notes = {c.record.task_id: note for c in changes if (note := note_of(c))}

        def add(cursor: Any) -> None:
            pairs = [(tip, notes[tip.record.task_id]) for tip in self._tips(cursor, list(notes))]
            self._add(cursor, [_next_row(t, n) for t, n in pairs if t.record.token == n.token])

        return self.side.followed_by(attempt, add) if notes else attempt

    def restore(self, record: Record, entries: Sequence[Stored], limit: int) -> None:
        def add(cursor: Any) -> None:
            self._tasks.lock(1).rows(cursor, self._tasks.keys([record.task_id])[1])
            for tip in self._tips(cursor, [record.task_id]):
                first = tip.first if tip.last else entries[0].seq
                new = [entry for entry in entries if entry.seq > tip.last]
                if tip.record.first_token == record.first_token:
                    self._add(cursor, [_row(record, e, max(first, e.seq - limit + 1)) for e in new])

        self._database.before_writing()
        self._attempt(lambda cursor: self._database.atomically(cursor, lambda: add(cursor)))

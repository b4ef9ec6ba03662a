"""Steps, as rows of the journals' table, so that they are deleted with their task.

A step's row has the complement of its record's ``first_token``, which no entry has, and its key as
``seq`` and ``token``.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import sqlalchemy as sa

from result_backends._model import NewStep, Record
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import Builder, compiled, literal, series, value
from result_backends.stores.sql.tables import Tables
from result_backends.stores.sql.writes import is_of_run, run_id_digits

_REMOVED_AT_ONCE = 100


def has_steps(sql: Builder) -> Any:
    """Return the test that a task's row has steps."""
    task, step = sql.tasks.c, sql.journal.c
    own = step.task_id == task.task_id, step.first_token == literal(-1) - task.first_token
    return sa.exists().where(*own).correlate(sql.tasks)


class JournalRows(Builder):
    """Names the values of one row of the journals' table, and the test for its owner's rows."""

    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None) -> None:
        super().__init__(namespace, dialect, schema)
        c = self.journal.c
        self._given = {column.name: value(f"new_{column.name}", column) for column in c}
        self._own = c.task_id == self._given["task_id"], c.first_token == self._given["first_token"]


class _Statements(JournalRows):
    @compiled
    def add(self, if_run: bool, if_state: bool) -> Any:
        """Add a step to a live record. The lock keeps a takeover from coming between."""
        c, given = self.tasks.c, self._given
        is_same = c.task_id == given["task_id"], c.first_token == value("owner")
        row = sa.select(*given.values()).where(*is_same, self.live)
        row = row.where(is_of_run(self.tasks)) if if_run else row
        row = row.where(c.state == value("if_state", c.state)) if if_state else row
        insert = self.insert(self.journal).from_select(given, row.with_for_update(read=True))
        return self.unless_there(insert)

    @compiled
    def find(self) -> Any:
        """Select the live record's token and the step's data. Either may be NULL."""
        task, step = self.tasks.c, self.journal.c
        token = sa.select(task.token).where(task.task_id == self._given["task_id"], self.live)
        data = sa.select(step.data).where(*self._own, step.seq == self._given["seq"])
        return sa.select(token.scalar_subquery(), data.scalar_subquery())

    @compiled
    def page(self) -> Any:
        c = self.journal.c
        rows = sa.select(c.seq, c.data).where(*self._own, c.seq > value("after"))
        return self._limited(rows.order_by(c.seq))

    @compiled
    def remove(self) -> Any:
        seq = self.journal.c.seq
        chosen = seq.in_(series("key", _REMOVED_AT_ONCE, seq))
        return sa.delete(self.journal).where(*self._own, chosen)


def _owner(record: Record) -> dict[str, Any]:
    return {"new_task_id": escape(record.task_id), "new_first_token": ~record.first_token}


class SQLSteps:
    """Keeps each task's steps. ``Journal`` says what each method does."""

    def __init__(self, tables: Tables) -> None:
        self._tables, sql = tables, tables.sql
        self._step_sql = _Statements(sql.namespace, sql.dialect, sql.tasks.schema)

    def add_step(self, record: Record, step: NewStep) -> bytes | None:
        key, data, if_run, if_state, _ = step
        row = _owner(record) | {"new_seq": key, "new_token": key, "new_kept": 0, "new_data": data}
        row |= {"owner": record.first_token, "if_run": run_id_digits(if_run)}
        row["if_state"] = if_state and escape(if_state)
        insert = self._step_sql.add(if_run is not None, if_state is not None)

        def add(cursor: Any) -> bytes | None:
            self._tables.database.check_size(cursor, record.task_id, data)
            return data if insert.run(cursor, row).rowcount else self._find(cursor, record, key)[1]

        return self._tables.change(add)

    def find_step(self, record: Record, key: int) -> tuple[bool, bytes | None]:
        return self._tables.attempt(self._find, record, key)

    def _find(self, cursor: Any, record: Record, key: int) -> tuple[bool, bytes | None]:
        ((token, data),) = self._step_sql.find().rows(cursor, _owner(record) | {"new_seq": key})
        return token == record.token, data and bytes(data)

    def steps(self, record: Record, cursor: Any, most: int) -> tuple[dict[int, bytes], Any]:
        values = _owner(record) | {"after": -1 if cursor is None else cursor, "most": most}
        rows = self._tables.read(self._step_sql.page().rows, values)
        return {key: bytes(data) for key, data in rows}, rows[-1][0] if len(rows) == most else None

    def remove_steps(self, record: Record, keys: Sequence[int]) -> None:
        left = iter(keys)
        while some := list(islice(left, _REMOVED_AT_ONCE)):
            values = {f"key{n}": some[n % len(some)] for n in range(_REMOVED_AT_ONCE)}
            self._tables.change(self._step_sql.remove().run, _owner(record) | values)

"""The statements on tasks, tags and groups."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import sqlalchemy as sa

from result_backends._migrations.sql import conversion, is_current
from result_backends.stores.sql import writes
from result_backends.stores.sql.compiling import Builder, compiled, literal, value


class Statements(Builder):
    """Builds the statements that every use of the store may need."""

    @cached_property
    def type_names(self) -> dict[str, str]:
        """The types of the tasks' columns, without their collations."""
        return {c.name: c.type.compile(self.dialect).split()[0] for c in self.tasks.c}

    # Tasks.

    @compiled
    def read(self, length: int, heads: bool) -> Any:
        return self._select(heads).where(self._among(self.tasks.c.task_id, length))

    @compiled
    def tokens(self, length: int) -> Any:
        c = self.tasks.c
        return sa.select(c.task_id, c.token).where(self._among(c.task_id, length))

    @compiled
    def delete(self, table: sa.Table, length: int) -> Any:
        """Delete these tasks' rows from any table that has them."""
        return sa.delete(table).where(self._among(table.c.task_id, length))

    @compiled
    def time(self) -> Any:
        return sa.select(self.now)

    @compiled
    def write(self, shape: writes.Shape, returning: str | None) -> Any:
        """Apply one change. An accepted one answers ``returning``, which may use ``:mark``."""
        write = writes.statement(self, shape)
        if returning is None:
            return write
        return write.returning(sa.text(returning).bindparams(sa.bindparam("mark", None)))

    @compiled
    def lock(self, length: int) -> Any:
        """Lock these rows, live or not. Select each one's record, its end and the present time."""
        c = self.tasks.c
        select = sa.select(*self.record_columns(sa.null()), c.evict_at, self.now)
        return select.where(self._among(c.task_id, length)).order_by(c.task_id).with_for_update()

    @compiled
    def due_for_conversion(self) -> Any:
        """Select the ids past ``:after``, and whether each is older or lacks its tags' rows."""
        c = self.tasks.c
        indexed = sa.select(self.tags.c.tag).where(self.tags.c.task_id == c.task_id)
        is_due = sa.case(
            (is_current(self.tasks).is_not(sa.true()), literal(1)),
            (c.tags != literal("[]"), sa.case((~indexed.exists(), literal(1)))),
        )
        select = sa.select(c.task_id, is_due).where(c.task_id > value("after", c.task_id))
        return self._limited(select.order_by(c.task_id))

    @compiled
    def convert(self, length: int) -> Any:
        return conversion(self.tasks).where(self._among(self.tasks.c.task_id, length))

    def _expired_by_state(self, count: Any) -> Any:
        # Grouping by an expression keeps SQLite on the index of evict_at.
        state = sa.func.coalesce(self.tasks.c.state, self.tasks.c.state)
        return sa.select(state, count).where(self.expired).group_by(state)

    @compiled
    def count(self) -> Any:
        """Count all rows by state, which an index can do, and the expired as negative numbers."""
        every = sa.select(self.tasks.c.state, sa.func.count()).group_by(self.tasks.c.state)
        return sa.union_all(every, self._expired_by_state(-sa.func.count()))

    @compiled
    def count_expired(self) -> Any:
        return self._expired_by_state(sa.func.count())

    @compiled
    def purge(self, table: sa.Table) -> Any:
        expired = table.c.evict_at <= self.now
        if self.family == "mysql":
            where = expired.compile(dialect=self.dialect)
            text = f"DELETE FROM {self.name_of(table)} WHERE {where} ORDER BY evict_at LIMIT :most"
            return sa.text(text).bindparams(value("most"))
        row: Any = sa.literal_column("rowid" if self.family == "sqlite" else "ctid")
        some = self._limited(
            sa.select(row).where(expired).order_by(table.c.evict_at).correlate(None)
        )
        if self.family == "sqlite":
            return sa.delete(table).where(row.in_(some))
        # Skipping locked rows means that a purge never waits for a writer, nor deadlocks one.
        some = some.suffix_with("FOR UPDATE SKIP LOCKED")
        return sa.delete(table).where(row == sa.any_(sa.func.array(some.scalar_subquery())))

    # Tags.

    @compiled
    def tag_rows(self, length: int) -> Any:
        """Select these tasks, each once for every row that it has in the tags' table."""
        c, tags = self.tasks.c, self.tags.c
        select = sa.select(c.task_id, c.created_at, tags.tag, tags.created_at)
        joined = self.tasks.outerjoin(self.tags, tags.task_id == c.task_id)
        return select.select_from(joined).where(self._among(c.task_id, length))

    @compiled
    def tag(self) -> Any:
        return sa.insert(self.tags).values({c.name: value(c.name, c) for c in self.tags.c}).inline()

    # Groups.

    def _in_group(self) -> Any:
        return self.members.c.group_id == value("group_key", self.members.c.group_id)

    @compiled
    def group_add(self) -> Any:
        """Add the member's row and the group's own, or count one more report in each."""
        c = self.members.c
        shared = {
            "group_id": value("group_key", c.group_id),
            "reports": literal(1),
            "evict_at": self.now + value("ttl"),
        }
        insert = self.insert(self.members).values(
            [
                {
                    **shared,
                    "member_id": value("member", c.member_id),
                    "payload": value("data", c.payload),
                },
                {**shared, "member_id": literal(""), "payload": value("nothing", c.payload)},
            ]
        )
        changes = {"reports": c.reports + literal(1), "evict_at": shared["evict_at"]}
        if self.family == "mysql":
            return insert.on_duplicate_key_update(changes)
        return insert.on_conflict_do_update(index_elements=[c.group_id, c.member_id], set_=changes)

    @compiled
    def group_reports(self) -> Any:
        c = self.members.c
        return sa.select(c.reports).where(self._in_group(), c.member_id == literal(""))

    @compiled
    def group_count(self) -> Any:
        return sa.select(sa.func.count()).where(
            self._in_group(), self.members.c.member_id > literal("")
        )

    @compiled
    def group_read(self) -> Any:
        c = self.members.c
        after = c.member_id > value("after", c.member_id)
        return self._limited(
            sa.select(c.member_id, c.payload).where(self._in_group(), after).order_by(c.member_id)
        )

    @compiled
    def group_drop(self) -> Any:
        return sa.delete(self.members).where(self._in_group())

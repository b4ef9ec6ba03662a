"""The statements on tasks and groups."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any

import sqlalchemy as sa

from result_backends._model import AT_ONCE
from result_backends.stores.sql.compiling import (
    EMPTY,
    FACTS,
    FIELDS,
    FIRST_FACT_COLUMN,
    NO_FACT_COLUMNS,
    ONE,
    Builder,
    Statement,
    Values,
    compiled,
    series,
    value,
)
from result_backends.stores.sql.schema import search_indexes

COLUMNS = (*FIELDS, "evict_at")
_POSTGRESQL_TYPES = {
    **dict.fromkeys(["task_id", "state", "name", "tags", "worker", "queue", "error_type"], "TEXT"),
    "payload": "BYTEA",
}
#: What MySQL indexes in place of the name. A name, a time and an id would pass its 3,072 bytes for
#: a key, and a page would then sort every task of that name.
_NAME_CRC = "name_crc INT UNSIGNED AS (CRC32(name)) STORED"


class Statements(Builder):
    #: Until then, by ``monotonic``, the table is taken to lack the columns for facts.
    lacks_facts_until = 0.0
    #: What a read asks for. It is all of them once this process has met a row that has any.
    wanted_facts = FIRST_FACT_COLUMN

    @property
    def has_facts(self) -> bool:
        return not self.lacks_facts_until or self.lacks_facts_until < monotonic()

    def schema(self, for_searches: bool = True) -> list[str]:
        """Statements that create the two tables that every use needs, if they are missing."""
        indexes = search_indexes(self.tasks.name, self.family) if for_searches else {}
        if self._mysql:
            inline = [f"INDEX {name} ({keys})" for name, (keys, _) in indexes.items()]
            return self.creation(self.tasks, _NAME_CRC, *inline) + self.creation(self.members)
        more = list(map(self.index_creation, indexes))
        return self.creation(self.tasks) + more + self.creation(self.members)

    def index_creation(self, name: str, how: str = "") -> str:
        keys, rows = search_indexes(self.tasks.name, self.family)[name]
        table = self.name_of(self.tasks)
        if self._mysql:
            return f"CREATE INDEX {name} ON {table} ({keys})"
        if self.family == "sqlite":  # where the index has the schema's name, and not the table
            name, table = table.removesuffix(self.tasks.name) + name, self.tasks.name
        return f"CREATE INDEX {how}IF NOT EXISTS {name} ON {table} ({keys}) WHERE {rows}"

    def reading(self, task_ids: Sequence[str], heads: bool) -> tuple[Statement, Values]:
        length, keys = self.keys(task_ids)
        lacking = self.lacks_facts_until and not self.has_facts  # mostly spares the call
        return self.read(length, heads, NO_FACT_COLUMNS if lacking else self.wanted_facts), keys

    @compiled
    def read(self, length: int, heads: bool = False, facts: int = NO_FACT_COLUMNS) -> Any:
        return self._select(heads, facts).where(self._among(self.tasks.c.task_id, length))

    @compiled
    def tokens(self, length: int) -> Any:
        c = self.tasks.c
        return sa.select(c.task_id, c.token).where(self._among(c.task_id, length))

    @compiled
    def delete(self, length: int) -> Any:
        return sa.delete(self.tasks).where(self._among(self.tasks.c.task_id, length))

    @compiled
    def delete_removed(self, length: int) -> Any:
        """Delete the rows that guarded deletes have left, but none that a later write has taken."""
        c = self.tasks.c
        is_removal = c.expires_at - c.updated_at == sa.literal_column(str(round(AT_ONCE * 1e6)))
        return sa.delete(self.tasks).where(self._among(c.task_id, length), is_removal)

    @compiled
    def write(self, returning: str | None, *shape: Any) -> Any:
        """``returning`` is SQL, for what an accepted write answers. It may use ``:mark``."""
        write = self._write(*shape)
        if returning is None:
            return write
        return write.returning(sa.text(returning).bindparams(sa.bindparam("mark", None)))

    def _write(
        self,
        create: bool,
        allow: bool,
        states: int,
        before: bool,
        verbatim: bool,
        fence: bool,
        facts: bool,
    ) -> Any:
        """``Change.apply``. ``allow`` says whether the states are the allowed or the forbidden."""
        c = self.tasks.c
        listed = c.state.in_(series("s", states, c.state)) if states else ONE != ONE
        guard = listed if allow else sa.not_(listed)
        if before:
            guard = sa.and_(guard, c.updated_at < value("before"))
        given = {field: value(f"new_{field}", c[field]) for field in FIELDS + FACTS * facts}
        given["evict_at"] = self._now + value("ttl")
        if not create:
            where = [c.task_id == given["task_id"], self._live, guard]
            where += [self._within_fence()] * fence
            merged = self._merged(given, verbatim)
            if facts:
                merged |= self._merged_facts(given, merged.get("first_token", c.first_token))
            merged["state"] = merged.pop("state")  # last, for MySQL: see below
            return sa.update(self.tasks).where(*where).ordered_values(*merged.items())
        insert = self._insert(self.tasks).values(given).inline()
        new = insert.inserted if self._mysql else insert.excluded
        merged = self._merged(new, verbatim)
        if not verbatim:
            for field in "name", "created_at", "started_at", "updated_at", "first_token":
                merged[field] = sa.case(
                    (self._expired, new[field]), else_=merged.get(field, c[field])
                )
        if facts:
            merged |= self._merged_facts(new, merged["first_token"])
        guard = sa.or_(self._expired, guard)
        if not self._mysql:
            return insert.on_conflict_do_update(
                index_elements=[c.task_id], set_=merged, where=guard
            )
        # MySQL applies assignments in order and later ones see earlier ones. So the columns that
        # the guard reads go last, and follow the token too; the guard itself serves a session in
        # which all see the old values. The row count cannot tell an insert from a refusal, so a
        # refusal signals through LAST_INSERT_ID.
        accepted = sa.or_(c.token == new.token, guard)
        last = ["updated_at"] * before + ["state", "evict_at"]
        refused = c.token + sa.func.last_insert_id(ONE) - ONE
        return insert.on_duplicate_key_update(
            [
                *(
                    (f, sa.case((guard, merged[f]), else_=c[f]))
                    for f in merged
                    if f not in [*last, "token"]
                ),
                ("token", sa.case((guard, new.token), else_=refused)),
                *((f, sa.case((accepted, merged[f]), else_=c[f])) for f in last),
            ]
        )

    @compiled
    def lock(self, length: int, facts: int = NO_FACT_COLUMNS) -> Any:
        """Locks these rows, live or not. Each comes without its payload, and with its end."""
        c = self.tasks.c
        select = sa.select(*self._fields(EMPTY, facts), c.evict_at, self._now).where(
            self._among(c.task_id, length)
        )
        return select.order_by(c.task_id).with_for_update()

    def put_rows(self, cursor: Any, rows: Sequence[Sequence[Any]], replace: bool) -> None:
        """Insert rows in one round trip. One that is there is replaced or locked.

        Each has ``COLUMNS``, and either all or none have ``FACTS`` too.
        """
        columns = (*COLUMNS, *FACTS)[: len(rows[0])]
        into = f"INSERT INTO {self.name_of(self.tasks)} ({', '.join(columns)})"
        if self._mysql:
            # Both drivers turn executemany on this form into one statement.
            sets = ", ".join(
                f"{c} = VALUES({c})" for c in (columns[1:] if replace else columns[:1])
            )
            marks = ", ".join(["%s"] * len(columns))
            cursor.executemany(f"{into} VALUES ({marks}) ON DUPLICATE KEY UPDATE {sets}", rows)
            return
        arrays = ", ".join(f"CAST(%s AS {_POSTGRESQL_TYPES.get(c, 'BIGINT')}[])" for c in columns)
        sets = ", ".join(f"{c} = excluded.{c}" for c in columns[1:])
        cursor.execute(
            f"{into} SELECT * FROM unnest({arrays}) "
            f"ON CONFLICT (task_id) DO UPDATE SET {sets} WHERE {replace}",
            [list(column) for column in zip(*rows, strict=True)],
        )

    def _merged(self, new: Any, verbatim: bool) -> dict[str, Any]:
        merged: dict[str, Any] = {field: new[field] for field in (*FIELDS[1:], "evict_at")}
        if not verbatim:
            c: Any = self.tasks.c
            greatest: Any = sa.func.max if self.family == "sqlite" else sa.func.greatest
            merged["name"] = sa.func.coalesce(new["name"], c.name)
            merged["started_at"] = sa.func.coalesce(c.started_at, new["started_at"])
            merged["updated_at"] = greatest(new["updated_at"], c.updated_at + ONE)
            del merged["created_at"], merged["first_token"]
        return merged

    def _merged_facts(self, new: Any, first_token: Any) -> dict[str, Any]:
        """In the order of ``FACTS``, so that MySQL assigns the stamp after its last use."""
        merged, c = {field: new[field] for field in FACTS}, self.tasks.c
        for field in "tags", "run_started_at":
            kept = sa.case((c.facts_first_token == first_token, c[field]))
            merged[field] = sa.func.coalesce(new[field], kept)
        return merged | {"facts_first_token": first_token}

    def _expired_by_state(self, count: Any) -> Any:
        # Grouping by an expression keeps SQLite on the index of evict_at.
        state = sa.func.coalesce(self.tasks.c.state, self.tasks.c.state)
        return sa.select(state, count).where(self._expired).group_by(state)

    @compiled
    def count(self) -> Any:
        """All by state, and the expired as negative counts, so that most is read from an index."""
        every = sa.select(self.tasks.c.state, sa.func.count()).group_by(self.tasks.c.state)
        return sa.union_all(every, self._expired_by_state(-sa.func.count()))

    @compiled
    def count_expired(self) -> Any:
        return self._expired_by_state(sa.func.count())

    @compiled
    def purge(self, members: bool) -> Any:
        table = self.members if members else self.tasks
        expired = table.c.evict_at <= self._now
        if self._mysql:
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

    def _in_group(self) -> Any:
        return self.members.c.group_id == value("group_key", self.members.c.group_id)

    @compiled
    def group_add(self) -> Any:
        """The member's row and the tally's, together. Both count every report."""
        c = self.members.c
        shared = {
            "group_id": value("group_key", c.group_id),
            "reports": ONE,
            "evict_at": self._now + value("ttl"),
        }
        insert = self._insert(self.members).values(
            [
                {
                    **shared,
                    "member_id": value("member", c.member_id),
                    "payload": value("data", c.payload),
                },
                {**shared, "member_id": EMPTY, "payload": value("nothing", c.payload)},
            ]
        )
        changes = {"reports": c.reports + ONE, "evict_at": shared["evict_at"]}
        if self._mysql:
            return insert.on_duplicate_key_update(changes)
        return insert.on_conflict_do_update(index_elements=[c.group_id, c.member_id], set_=changes)

    @compiled
    def group_tally(self) -> Any:
        c = self.members.c
        return sa.select(c.reports).where(self._in_group(), c.member_id == EMPTY)

    @compiled
    def group_count(self) -> Any:
        return sa.select(sa.func.count()).where(self._in_group(), self.members.c.member_id > EMPTY)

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

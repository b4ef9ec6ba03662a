"""Every statement, built with SQLAlchemy Core and compiled once for the driver.

Running the compiled text on a pooled connection skips SQLAlchemy's work for each execution, which
costs as much as the round trip.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, cast

import sqlalchemy as sa

from result_backends.stores.sql.schema import tables

_NOW = {
    "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT)",
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
}
#: In the order of Record's fields.
FIELDS = (
    *("task_id", "state", "name", "payload", "created_at", "started_at", "updated_at"),
    *("expires_at", "first_token", "token"),
)
COLUMNS = (*FIELDS, "evict_at")
_POSTGRESQL_TYPES = (*["TEXT"] * 3, "BYTEA", *["BIGINT"] * 7)
#: What MySQL indexes in place of the name. A name, a time and an id would pass its 3,072 bytes for
#: a key, and a page would then sort every task of that name.
_NAME_CRC = "name_crc INT UNSIGNED AS (CRC32(name)) STORED"
#: The older row formats, which a server may have as its default, index at most 767 bytes.
_INNODB = "ENGINE=InnoDB ROW_FORMAT=DYNAMIC"
#: No escaped text holds this.
_BETWEEN_KEYS = "\x01,"
_ONE: Any = sa.literal_column("1")
_EMPTY: Any = sa.literal_column("''")


class Statement:
    __slots__ = ("_order", "text")

    def __init__(self, clause: Any, dialect: sa.Dialect) -> None:
        compiled = clause.compile(dialect=dialect)
        self.text: str = compiled.string
        #: The names of its values, for a driver that takes them by position.
        self._order: list[str] | None = compiled.positiontup

    def run(self, cursor: Any, values: Mapping[str, Any], **options: Any) -> Any:
        order = self._order
        given = values if order is None else tuple(map(values.__getitem__, order))
        cursor.execute(self.text, given, **options)
        return cursor

    def rows(self, cursor: Any, values: Mapping[str, Any]) -> Sequence[Any]:
        rows: Sequence[Any] = self.run(cursor, values).fetchall()
        return rows


def _compiled(build: Callable[..., Any]) -> Callable[..., Statement]:
    """Makes a method that builds a clause return its statement, compiled once for each shape."""

    def for_one_database(self: Statements) -> Callable[..., Statement]:
        return cache(lambda *shape: Statement(build(self, *shape), self._dialect))

    return cast("Callable[..., Statement]", cached_property(for_one_database))


def _value(name: str, column: Any = None) -> Any:
    return sa.bindparam(name, None, type_=sa.BigInteger if column is None else column.type)


@lru_cache(64)
def _numbered(name: str, length: int) -> list[str]:
    return [f"{name}{index}" for index in range(length)]


def _series(name: str, length: int, column: Any) -> list[Any]:
    return [_value(each, column) for each in _numbered(name, length)]


class Statements:
    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None = None) -> None:
        self._dialect = dialect
        self._family = "mysql" if dialect.name == "mariadb" else dialect.name
        self._mysql = self._family == "mysql"
        self._insert = importlib.import_module(f"sqlalchemy.dialects.{self._family}").insert
        self._now: Any = sa.literal_column(_NOW[self._family], sa.BigInteger)
        self.tasks, self.members = tables(namespace, self._family, schema)
        c = self.tasks.c
        self._expired = c.evict_at <= self._now
        self._live = sa.or_(c.evict_at.is_(None), c.evict_at > self._now)
        self._select = sa.select(*(c[field] for field in FIELDS)).where(self._live)

    def schema(self) -> list[str]:
        """Statements that create whatever is missing."""

        def text(ddl: Any) -> str:
            return str(ddl.compile(dialect=self._dialect)).strip()

        statements = []
        for table in self.tasks, self.members:
            create = text(sa.schema.CreateTable(table, if_not_exists=True))
            indexes = sorted(table.indexes, key=lambda index: str(index.name))
            if self._mysql:
                # MySQL has neither CREATE INDEX IF NOT EXISTS nor transactions around DDL.
                inline = [f", {_NAME_CRC}"] if table is self.tasks else []
                for index in indexes:
                    keys = ["name_crc" if c.key == "name" else c.key for c in index.columns]
                    inline.append(f", INDEX {index.name} ({', '.join(keys)})")
                statements.append(f"{create[:-1]}{''.join(inline)}) {_INNODB}")
            else:
                statements.append(create)
                statements += [text(sa.schema.CreateIndex(i, if_not_exists=True)) for i in indexes]
        return statements

    def name_of(self, table: sa.Table) -> str:
        return self._dialect.identifier_preparer.format_table(table)

    def keys(self, task_ids: list[str]) -> tuple[int, dict[str, Any]]:
        """The shape and the values of ``_among``."""
        if len(task_ids) == 1:
            return 1, {"k0": task_ids[0]}
        if self._family == "postgresql":
            return 0, {"keys": _BETWEEN_KEYS.join(task_ids)}
        # Padded to a power of two, so that few statements serve every length.
        length = 1 << (len(task_ids) - 1).bit_length()
        padded = task_ids + task_ids[:1] * (length - len(task_ids))
        return length, dict(zip(_numbered("k", length), padded, strict=True))

    def _among(self, column: Any, length: int) -> Any:
        if length == 0:
            # The server splits one string in far less time than a driver makes an array.
            between: Any = sa.literal_column("chr(1) || ','")
            parts = sa.func.string_to_array(_value("keys", column), between)
            return column.in_(sa.select(sa.func.unnest(parts)))
        keys = _series("k", length, column)
        return column == keys[0] if length == 1 else column.in_(keys)

    @_compiled
    def read(self, length: int) -> Any:
        return self._select.where(self._among(self.tasks.c.task_id, length))

    @_compiled
    def tokens(self, length: int) -> Any:
        c = self.tasks.c
        return sa.select(c.task_id, c.token).where(self._among(c.task_id, length))

    @_compiled
    def delete(self, length: int) -> Any:
        return sa.delete(self.tasks).where(self._among(self.tasks.c.task_id, length))

    @_compiled
    def write(self, returning: str | None, *shape: Any) -> Any:
        """``returning`` is SQL, for what an accepted write answers. It may use ``:mark``."""
        write = self._write(*shape)
        if returning is None:
            return write
        return write.returning(sa.text(returning).bindparams(sa.bindparam("mark", None)))

    def _write(self, create: bool, allow: bool, states: int, before: bool, verbatim: bool) -> Any:
        """``Change.apply``. ``allow`` says whether the states are the allowed or the forbidden."""
        c = self.tasks.c
        listed = c.state.in_(_series("s", states, c.state)) if states else _ONE != _ONE
        guard = listed if allow else sa.not_(listed)
        if before:
            guard = sa.and_(guard, c.updated_at < _value("before"))
        given = {field: _value(f"new_{field}", c[field]) for field in FIELDS}
        given["evict_at"] = self._now + _value("ttl")
        if not create:
            where = c.task_id == given["task_id"], self._live, guard
            return sa.update(self.tasks).where(*where).values(self._merged(given, verbatim))
        insert = self._insert(self.tasks).values(given).inline()
        new = insert.inserted if self._mysql else insert.excluded
        merged = self._merged(new, verbatim)
        if not verbatim:
            for field in "name", "created_at", "started_at", "updated_at", "first_token":
                merged[field] = sa.case(
                    (self._expired, new[field]), else_=merged.get(field, c[field])
                )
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
        refused = c.token + sa.func.last_insert_id(_ONE) - _ONE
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

    @_compiled
    def heads(self, length: int) -> Any:
        """Locks these rows, live or not. Each comes without its payload, and with its end."""
        c = self.tasks.c
        fields = [_EMPTY if field == "payload" else c[field] for field in FIELDS]
        select = sa.select(*fields, c.evict_at, self._now).where(self._among(c.task_id, length))
        return select.order_by(c.task_id).with_for_update()

    def put_rows(self, cursor: Any, rows: Sequence[Sequence[Any]], replace: bool) -> None:
        """Insert rows of ``COLUMNS`` in one round trip. One that is there is replaced or locked."""
        into = f"INSERT INTO {self.name_of(self.tasks)} ({', '.join(COLUMNS)})"
        if self._mysql:
            # Both drivers turn executemany on this form into one statement.
            sets = ", ".join(
                f"{c} = VALUES({c})" for c in (COLUMNS[1:] if replace else COLUMNS[:1])
            )
            marks = ", ".join(["%s"] * len(COLUMNS))
            cursor.executemany(f"{into} VALUES ({marks}) ON DUPLICATE KEY UPDATE {sets}", rows)
            return
        arrays = ", ".join(f"CAST(%s AS {kind}[])" for kind in _POSTGRESQL_TYPES)
        sets = ", ".join(f"{c} = excluded.{c}" for c in COLUMNS[1:])
        cursor.execute(
            f"{into} SELECT * FROM unnest({arrays}) "
            f"ON CONFLICT (task_id) DO UPDATE SET {sets} WHERE {replace}",
            [list(column) for column in zip(*rows, strict=True)],
        )

    def _merged(self, new: Any, verbatim: bool) -> dict[str, Any]:
        merged: dict[str, Any] = {field: new[field] for field in (*FIELDS[1:], "evict_at")}
        if not verbatim:
            c: Any = self.tasks.c
            greatest: Any = sa.func.max if self._family == "sqlite" else sa.func.greatest
            merged["name"] = sa.func.coalesce(new["name"], c.name)
            merged["started_at"] = sa.func.coalesce(c.started_at, new["started_at"])
            merged["updated_at"] = greatest(new["updated_at"], c.updated_at + _ONE)
            del merged["created_at"], merged["first_token"]
        return merged

    def _limited(self, select: Any) -> Any:
        # Not limit(), for which SQLite's compiler adds a parameter of its own.
        return select.suffix_with(sa.text("LIMIT :most").bindparams(_value("most")))

    @_compiled
    def page(self, state: bool, name: bool) -> Any:
        c = self.tasks.c
        select = self._select.where(
            c.created_at >= _value("since"),
            c.created_at <= _value("latest"),
            sa.or_(c.created_at < _value("latest"), c.task_id < _value("below", c.task_id)),
            *([c.state == _value("state", c.state)] if state else []),
            *([c.name == _value("name", c.name)] if name else []),
        )
        if self._mysql:
            # Left to choose, MariaDB reaches a deep page of a common value from the very top.
            kinds = ["state"] * state + ["name"] * name or ["created"]
            indexes = ", ".join(f"ix_{kind}_{self.tasks.name}" for kind in kinds)
            select = select.with_hint(self.tasks, f"FORCE INDEX ({indexes})")
            if name:
                select = select.where(
                    sa.column("name_crc") == sa.func.crc32(_value("name", c.name))
                )
        return self._limited(select.order_by(c.created_at.desc(), c.task_id.desc()))

    def _expired_by_state(self, count: Any) -> Any:
        # Grouping by an expression keeps SQLite on the index of evict_at.
        state = sa.func.coalesce(self.tasks.c.state, self.tasks.c.state)
        return sa.select(state, count).where(self._expired).group_by(state)

    @_compiled
    def count(self) -> Any:
        """All by state, and the expired as negative counts, so that most is read from an index."""
        every = sa.select(self.tasks.c.state, sa.func.count()).group_by(self.tasks.c.state)
        return sa.union_all(every, self._expired_by_state(-sa.func.count()))

    @_compiled
    def count_expired(self) -> Any:
        return self._expired_by_state(sa.func.count())

    @_compiled
    def purge(self, members: bool) -> Any:
        table = self.members if members else self.tasks
        expired = table.c.evict_at <= self._now
        if self._mysql:
            where = expired.compile(dialect=self._dialect)
            text = f"DELETE FROM {self.name_of(table)} WHERE {where} ORDER BY evict_at LIMIT :most"
            return sa.text(text).bindparams(_value("most"))
        row: Any = sa.literal_column("rowid" if self._family == "sqlite" else "ctid")
        some = self._limited(
            sa.select(row).where(expired).order_by(table.c.evict_at).correlate(None)
        )
        if self._family == "sqlite":
            return sa.delete(table).where(row.in_(some))
        # Skipping locked rows means that a purge never waits for a writer, nor deadlocks one.
        some = some.suffix_with("FOR UPDATE SKIP LOCKED")
        return sa.delete(table).where(row == sa.any_(sa.func.array(some.scalar_subquery())))

    def _in_group(self) -> Any:
        return self.members.c.group_id == _value("group_key", self.members.c.group_id)

    @_compiled
    def group_add(self) -> Any:
        """The member's row and the tally's, together. Both count every report."""
        c = self.members.c
        shared = {
            "group_id": _value("group_key", c.group_id),
            "reports": _ONE,
            "evict_at": self._now + _value("ttl"),
        }
        insert = self._insert(self.members).values(
            [
                {
                    **shared,
                    "member_id": _value("member", c.member_id),
                    "payload": _value("data", c.payload),
                },
                {**shared, "member_id": _EMPTY, "payload": _value("nothing", c.payload)},
            ]
        )
        changes = {"reports": c.reports + _ONE, "evict_at": shared["evict_at"]}
        if self._mysql:
            return insert.on_duplicate_key_update(changes)
        return insert.on_conflict_do_update(index_elements=[c.group_id, c.member_id], set_=changes)

    @_compiled
    def group_tally(self) -> Any:
        c = self.members.c
        return sa.select(c.reports).where(self._in_group(), c.member_id == _EMPTY)

    @_compiled
    def group_count(self) -> Any:
        return sa.select(sa.func.count()).where(self._in_group(), self.members.c.member_id > _EMPTY)

    @_compiled
    def group_read(self) -> Any:
        c = self.members.c
        after = c.member_id > _value("after", c.member_id)
        return self._limited(
            sa.select(c.member_id, c.payload).where(self._in_group(), after).order_by(c.member_id)
        )

    @_compiled
    def group_drop(self) -> Any:
        return sa.delete(self.members).where(self._in_group())

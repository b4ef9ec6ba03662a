"""Building statements. Each is made with SQLAlchemy Core, and compiled once.

Running the compiled text on a pooled connection skips SQLAlchemy's work for each execution, which
costs as much as the round trip.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, cast

import sqlalchemy as sa

from result_backends._migrations.sql import age, may_have_fields
from result_backends._model import OPTIONAL_FIELDS, SMALL_PAYLOAD
from result_backends.stores._shared.naming import escape, escape_all
from result_backends.stores.sql.schema import journal_table, members_table, tags_table, tasks_table

_NOW = {
    "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT)",
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
}
#: The columns of a record's first fields, in their order.
FIELDS = (
    *("task_id", "state", "name", "payload", "created_at", "started_at", "updated_at"),
    *("expires_at", "first_token", "token"),
)
#: This joins texts, since no escaped text holds it.
SEPARATOR = "\x01,"

#: Values go by name, or are already in the order of a statement that takes them by position.
Values = dict[str, Any] | tuple[Any, ...]


class Statement:
    """Holds a compiled statement, and runs it on a driver's cursor."""

    __slots__ = ("_order", "options", "text")

    def __init__(self, clause: Any, dialect: sa.Dialect) -> None:
        built = clause.compile(dialect=dialect)
        self.text: str = built.string
        #: The names of its values, for a driver that takes them by position.
        self._order: list[str] | None = built.positiontup
        # PostgreSQL keeps a prepared statement's plan as the table grows. One that was made for a
        # few rows would compare each row with each of the keys.
        unprepared = dialect.driver == "psycopg" and "keys" in built.binds
        #: The keywords for the driver's ``execute``.
        self.options: dict[str, Any] = {"prepare": False} if unprepared else {}

    def run(self, cursor: Any, values: Values, **options: Any) -> Any:
        if self._order is not None and isinstance(values, dict):
            values = tuple(map(values.__getitem__, self._order))
        cursor.execute(self.text, values, **(options or self.options))
        return cursor

    def run_many(self, cursor: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        order = self._order
        given = rows if order is None else [tuple(map(row.__getitem__, order)) for row in rows]
        cursor.executemany(self.text, given)

    def rows(self, cursor: Any, values: Values) -> Sequence[Any]:
        rows: Sequence[Any] = self.run(cursor, values).fetchall()
        return rows


def compiled(build: Callable[..., Any]) -> Callable[..., Statement]:
    """Make a method that builds a clause return its statement, compiled once for each shape."""

    def for_one_database(self: Builder) -> Callable[..., Statement]:
        return cache(lambda *shape: Statement(build(self, *shape), self.dialect))

    return cast("Callable[..., Statement]", cached_property(for_one_database))


def literal(constant: int | str) -> Any:
    """Return one of our own constants as a part of the statement's text."""
    return sa.literal_column(f"'{constant}'" if isinstance(constant, str) else f"{constant:d}")


def value(name: str, column: Any = None) -> Any:
    """Return a parameter of the column's type, or an integer one."""
    return sa.bindparam(name, None, type_=sa.BigInteger if column is None else column.type)


@lru_cache(64)
def _numbered(name: str, length: int) -> list[str]:
    return [f"{name}{index}" for index in range(length)]


def series(name: str, length: int, column: Any) -> list[Any]:
    return [value(each, column) for each in _numbered(name, length)]


class Builder:
    """Holds the tables of one namespace, and the parts of statements in one database's dialect."""

    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None = None) -> None:
        self.dialect = dialect
        self.family = "mysql" if dialect.name == "mariadb" else dialect.name
        self._positional = dialect.positional
        self.insert = importlib.import_module(f"sqlalchemy.dialects.{self.family}").insert
        self.namespace = namespace
        self.tasks = tasks_table(namespace, self.family, schema)
        self.members = members_table(self.tasks, namespace, self.family)
        self.journal = journal_table(self.tasks, namespace, self.family)
        self.tags = tags_table(self.tasks, namespace, self.family)
        self.tables = self.tasks, self.members, self.journal, self.tags
        #: The quoted name of the tables' schema and a dot, or nothing.
        self.schema_prefix = self.name_of(self.tasks).removesuffix(self.tasks.name)
        self.now: Any = sa.literal_column(_NOW[self.family], sa.BigInteger)
        evict_at = self.tasks.c.evict_at
        self.expired = evict_at <= self.now
        self.live = sa.or_(evict_at.is_(None), evict_at > self.now)

    def name_of(self, table: sa.Table) -> str:
        return self.dialect.identifier_preparer.format_table(table)

    def record_columns(self, payload: Any, only: tuple[str, ...] = ()) -> list[Any]:
        """Return what ``records_of`` reads, with this payload, and all optional fields or some."""
        first = [payload if field == "payload" else self.tasks.c[field] for field in FIELDS]
        return [*first, self._optional_fields(only)]

    def _optional_fields(self, only: tuple[str, ...]) -> Any:
        """Return the optional fields and the row's age as one text, or NULL if it has no field.

        Drivers take so long over each column that one for each field slows a read by a quarter.
        """
        c = self.tasks.c
        parts: list[Any] = [c[f] if f in only or not only else literal("") for f in OPTIONAL_FIELDS]
        parts.append(age(self.tasks))
        if self.family == "sqlite":
            joined = sa.func.printf(literal(SEPARATOR.join(["%s"] * len(parts))), *parts)
        elif self.family == "postgresql":
            joined = sa.func.concat(*[x for part in parts for x in (literal(SEPARATOR), part)][1:])
        else:
            texts = (sa.func.ifnull(part, literal("")) for part in parts)
            joined = sa.func.concat_ws(literal(SEPARATOR), *texts)
        has_any = [c[f].is_not(None) for f in only]
        return sa.case((sa.or_(*has_any) if only else may_have_fields(self.tasks), joined))

    def _select(self, heads: bool) -> Any:
        """Select live records. A head has NULL for a large payload."""
        payload: Any = self.tasks.c.payload
        if heads:
            payload = sa.case((sa.func.length(payload) <= literal(SMALL_PAYLOAD), payload))
        return sa.select(*self.record_columns(payload)).where(self.live)

    def unless_there(self, insert: Any) -> Any:
        """Return the insert, so that it passes over a row whose key is taken."""
        if self.family == "mysql":
            return insert.prefix_with("IGNORE")
        return insert.on_conflict_do_nothing()

    def _limited(self, select: Any) -> Any:
        # SQLite's compiler would add a parameter of its own to limit().
        return select.suffix_with(sa.text("LIMIT :most").bindparams(value("most")))

    def keys(self, task_ids: Sequence[str]) -> tuple[int, Values]:
        """Return the ``length`` for ``_among``, and the keys as a statement's only values."""
        if (length := len(task_ids)) == 1:
            key = escape(task_ids[0])
            return 1, (key,) if self._positional else {"k0": key}
        keys = escape_all(task_ids)
        if self.family == "postgresql":
            joined = SEPARATOR.join(keys)
            return 0, (joined,) if self._positional else {"keys": joined}
        # They are padded to a power of two, so that few statements serve every length.
        length = 1 << (length - 1).bit_length()
        padded = (*keys, *[keys[0]] * (length - len(keys)))
        if self._positional:
            return length, padded
        return length, dict(zip(_numbered("k", length), padded, strict=True))

    def _among(self, column: Any, length: int) -> Any:
        """Return the test that the column holds one of the keys."""
        if length == 0:
            # The server splits one string in far less time than a driver makes an array. The
            # subquery keeps the planner from weighing each key.
            parts = sa.select(sa.func.string_to_array(value("keys", column), literal(SEPARATOR)))
            return column == sa.any_(sa.cast(parts.scalar_subquery(), sa.ARRAY(sa.Text)))
        keys = series("k", length, column)
        return column == keys[0] if length == 1 else column.in_(keys)

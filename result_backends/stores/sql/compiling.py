"""What statements are built from. Each is made with SQLAlchemy Core, and compiled once.

Running the compiled text on a pooled connection skips SQLAlchemy's work for each execution, which
costs as much as the round trip.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, cast

import sqlalchemy as sa

from result_backends._model import READY_STATES, SMALL_PAYLOAD
from result_backends.stores._shared.naming import escape, escape_all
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
KEPT_FACTS = "tags", "run_started_at", "facts_first_token"
LATEST_FACTS = "facts_token", "worker", "queue", "attempt", "error_type"
FACTS = *KEPT_FACTS, *LATEST_FACTS
#: What follows ``FIELDS`` in a row that is read. The first alone tells whether it has any facts.
READ_FACTS = "facts_first_token", "tags", "run_started_at", *LATEST_FACTS
#: How many of those a statement asks for. With none, as where the table lacks them, it has a NULL.
NO_FACT_COLUMNS, FIRST_FACT_COLUMN, ALL_FACT_COLUMNS = 0, 1, len(READ_FACTS)
#: The older row formats, which a server may have as its default, index at most 767 bytes.
INNODB = "ENGINE=InnoDB ROW_FORMAT=DYNAMIC"
#: No escaped text holds this.
_BETWEEN_KEYS = "\x01,"
ONE: Any = sa.literal_column("1")
EMPTY: Any = sa.literal_column("''")
READY: list[Any] = [sa.literal_column(f"'{state}'") for state in sorted(READY_STATES)]

#: By name, or already in the order of a statement that takes them by position.
Values = dict[str, Any] | tuple[Any, ...]


class Statement:
    __slots__ = ("_order", "options", "text")

    def __init__(self, clause: Any, dialect: sa.Dialect) -> None:
        built = clause.compile(dialect=dialect)
        self.text: str = built.string
        #: The names of its values, for a driver that takes them by position.
        self._order: list[str] | None = built.positiontup
        # PostgreSQL keeps a prepared statement's plan as the table grows. One that was made for a
        # few rows would compare each row with each of the keys.
        unprepared = dialect.driver == "psycopg" and "keys" in built.binds
        #: For the driver's ``execute``.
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
    """Makes a method that builds a clause return its statement, compiled once for each shape."""

    def for_one_database(self: Builder) -> Callable[..., Statement]:
        return cache(lambda *shape: Statement(build(self, *shape), self.dialect))

    return cast("Callable[..., Statement]", cached_property(for_one_database))


def value(name: str, column: Any = None) -> Any:
    return sa.bindparam(name, None, type_=sa.BigInteger if column is None else column.type)


@lru_cache(64)
def _numbered(name: str, length: int) -> list[str]:
    return [f"{name}{index}" for index in range(length)]


def series(name: str, length: int, column: Any) -> list[Any]:
    return [value(each, column) for each in _numbered(name, length)]


class Builder:
    """The tables of one namespace, in one database's dialect."""

    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None = None) -> None:
        self.dialect = dialect
        self.family = "mysql" if dialect.name == "mariadb" else dialect.name
        self._positional = dialect.positional
        self._mysql = self.family == "mysql"
        self._insert = importlib.import_module(f"sqlalchemy.dialects.{self.family}").insert
        self._now: Any = sa.literal_column(_NOW[self.family], sa.BigInteger)
        self.tasks, self.members = tables(namespace, self.family, schema)
        c = self.tasks.c
        self._expired = c.evict_at <= self._now
        self._live = sa.or_(c.evict_at.is_(None), c.evict_at > self._now)

    def _text(self, ddl: Any) -> str:
        return str(ddl.compile(dialect=self.dialect)).strip()

    def _fields(self, payload: Any, facts: int = NO_FACT_COLUMNS) -> list[Any]:
        """A record's columns, with something else for its payload."""
        c = self.tasks.c
        fields = [payload if field == "payload" else c[field] for field in FIELDS]
        more: list[Any] = [c[field] for field in READ_FACTS[:facts]]
        return fields + (more or [sa.null().label("no_facts")])

    def _select(self, heads: bool, facts: int) -> Any:
        """Live records. A head has NULL for a large payload."""
        payload = self.tasks.c.payload
        small = sa.func.length(payload) <= sa.literal_column(str(SMALL_PAYLOAD))
        fields = self._fields(sa.case((small, payload)) if heads else payload, facts)
        return sa.select(*fields).where(self._live)

    def _limited(self, select: Any) -> Any:
        # Not limit(), for which SQLite's compiler adds a parameter of its own.
        return select.suffix_with(sa.text("LIMIT :most").bindparams(value("most")))

    def creation(self, table: sa.Table, *inline: str) -> list[str]:
        """Statements that create a table and its indexes. ``inline`` is more for MySQL's."""
        create = self._text(sa.schema.CreateTable(table, if_not_exists=True))
        indexes = sorted(table.indexes, key=lambda index: str(index.name))
        if not self._mysql:
            each = (sa.schema.CreateIndex(index, if_not_exists=True) for index in indexes)
            return [create, *map(self._text, each)]
        # MySQL has neither CREATE INDEX IF NOT EXISTS nor transactions around DDL.
        for index in indexes:
            keys = ["name_crc" if column.key == "name" else column.key for column in index.columns]
            inline += (f"INDEX {index.name} ({', '.join(keys)})",)
        return [f"{', '.join([create[:-1], *inline])}) {INNODB}"]

    def side_creation(self, table: sa.Table) -> list[str]:
        """``creation``, for a table whose rows end with their task's."""
        trigger = (
            f"CREATE TRIGGER IF NOT EXISTS {self.name_of(table)}_ends AFTER DELETE ON "
            f"{self.tasks.name} BEGIN DELETE FROM {table.name} WHERE task_id = OLD.task_id; END"
        )
        return self.creation(table) + [trigger] * (self.family == "sqlite")

    def _within_fence(self) -> Any:
        return self.tasks.c.token.between(value("least_token"), value("most_token"))

    def name_of(self, table: sa.Table) -> str:
        return self.dialect.identifier_preparer.format_table(table)

    def columns_of(self, cursor: Any, table: sa.Table) -> set[str]:
        """As the database has them."""
        cursor.execute(f"SELECT * FROM {self.name_of(table)} WHERE 1 = 0")
        cursor.fetchall()
        return {column[0] for column in cursor.description}

    def keys(self, task_ids: Sequence[str]) -> tuple[int, Values]:
        """The shape of ``_among``, and the values of a statement that has no others."""
        if (length := len(task_ids)) == 1:
            key = escape(task_ids[0])
            return 1, (key,) if self._positional else {"k0": key}
        keys = escape_all(task_ids)
        if self.family == "postgresql":
            joined = _BETWEEN_KEYS.join(keys)
            return 0, (joined,) if self._positional else {"keys": joined}
        # Padded to a power of two, so that few statements serve every length.
        length = 1 << (length - 1).bit_length()
        padded = (*keys, *[keys[0]] * (length - len(keys)))
        if self._positional:
            return length, padded
        return length, dict(zip(_numbered("k", length), padded, strict=True))

    def _among(self, column: Any, length: int) -> Any:
        if length == 0:
            # The server splits one string in far less time than a driver makes an array. In a
            # subquery, so that the planner does not weigh each key.
            between: Any = sa.literal_column("chr(1) || ','")
            parts = sa.select(sa.func.string_to_array(value("keys", column), between))
            return column == sa.any_(sa.cast(parts.scalar_subquery(), sa.ARRAY(sa.Text)))
        keys = series("k", length, column)
        return column == keys[0] if length == 1 else column.in_(keys)

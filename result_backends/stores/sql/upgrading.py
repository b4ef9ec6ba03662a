"""Bringing the first release's table up to date. Nothing in it is changed or removed."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any

import sqlalchemy as sa

from result_backends.events import logger
from result_backends.stores.sql.compiling import FACTS, Builder
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.schema import search_indexes
from result_backends.stores.sql.side_tables import SideTable
from result_backends.stores.sql.statements import Statements

#: Seconds for which a process does without what it could not add to the schema.
LOOK_AGAIN_AFTER = 60.0


class NoFacts(Exception):
    """The table lacks their columns, which the statements now know. Make the statement again."""


def index_names(cursor: Any, sql: Builder) -> set[str]:
    """Those of the tasks' table that can be used."""
    table = sql.name_of(sql.tasks)
    if sql.family == "postgresql":
        cursor.execute(
            "SELECT 0, 0, relname FROM pg_index JOIN pg_class ON oid = indexrelid "
            "WHERE indisvalid AND indrelid = to_regclass(%s)",
            [table],
        )
    elif sql.family == "mysql":
        cursor.execute(f"SHOW INDEX FROM {table}")
    else:
        schema = table.removesuffix(sql.tasks.name)
        cursor.execute(f"SELECT 0, 0, name FROM {schema}sqlite_master WHERE type = 'index'")
    return {row[2] for row in cursor.fetchall()}


def _new_columns(cursor: Any, sql: Builder, at_once: bool) -> list[str]:
    """``at_once``: MySQL is to refuse where it would have to copy the table."""
    there = sql.columns_of(cursor, sql.tasks)
    additions = [
        f"ADD COLUMN {column.name} {column.type.compile(sql.dialect)}"
        for column in sql.tasks.c
        if column.name in FACTS and column.name not in there
    ]
    alter = f"ALTER TABLE {sql.name_of(sql.tasks)}"
    if sql.family == "sqlite" or not additions:
        return [f"{alter} {addition}" for addition in additions]
    instantly = ["ALGORITHM=INSTANT"] * (at_once and sql.family == "mysql")
    return [f"{alter} {', '.join(additions + instantly)}"]


def add_columns(database: Database, sql: Statements) -> bool:
    """On first use. If that cannot be done now, all but tags works without them."""

    def add(cursor: Any) -> None:
        database.create(cursor, [])  # so that processes take turns
        if sql.family == "postgresql":  # every other call queues behind one that waits for this
            cursor.execute("SET LOCAL lock_timeout = '200ms'")
        for statement in _new_columns(cursor, sql, at_once=True):
            cursor.execute(statement)

    try:
        if database.settings.create_schema:
            database.before_writing()
            database.use(lambda cursor: database.atomically(cursor, lambda: add(cursor)))
            return True
    except database.settings.pass_through:
        raise
    except Exception as exc:
        if database.is_connection_error(exc) and not database.is_read_only(exc):
            raise
        if not database.use(_new_columns, sql, True):  # another process was quicker
            return True
        logger.info("could not add columns to %s: %s", sql.tasks.name, type(exc).__name__)
    sql.lacks_facts_until = monotonic() + LOOK_AGAIN_AFTER
    return False


def _exists(database: Database, sql: Builder, table: sa.Table) -> bool:
    if database.path and not database.path.exists():
        return False
    try:
        return bool(database.use(sql.columns_of, table))
    except Exception as exc:
        if database.is_missing_table(exc):
            return False
        raise


def migrate(
    database: Database, sql: Statements, sides: Sequence[SideTable], apply: bool
) -> list[str]:
    """The statements that create whatever is missing. With ``apply`` they are run."""
    tables, indexes = sql.schema(), []
    if _exists(database, sql, sql.tasks):
        tables = database.use(_new_columns, sql, False)
        tables += [] if _exists(database, sql, sql.members) else sql.creation(sql.members)
        there = database.use(index_names, sql)
        for name in sorted(search_indexes(sql.tasks.name, sql.family).keys() - there):
            if sql.family == "postgresql":  # so that writers go on. A failure leaves a useless one.
                schema = sql.name_of(sql.tasks).removesuffix(sql.tasks.name)
                indexes.append(f"DROP INDEX CONCURRENTLY IF EXISTS {schema}{name}")
            indexes.append(sql.index_creation(name, "CONCURRENTLY " * (sql.family == "postgresql")))
    for side in sides:
        tables += [] if _exists(database, sql, side.table) else side.schema()
    if apply:
        if tables:
            database.use(database.create, tables)
        for statement in indexes:
            database.use(lambda cursor, text: cursor.execute(text), statement)
        sql.lacks_facts_until = 0.0
    return tables + indexes

"""The statements that create tables and indexes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from result_backends.stores.sql.compiling import Builder
from result_backends.stores.sql.schema import search_indexes

#: The older row formats, which a server may have as its default, index at most 767 bytes.
_INNODB = "ENGINE=InnoDB ROW_FORMAT=DYNAMIC"
#: MySQL indexes this in place of the name. A name, a time and an id would pass its 3,072 bytes for
#: a key, and a page would then sort every task of that name.
_NAME_CRC = "name_crc INT UNSIGNED AS (CRC32(name)) STORED"


def creating_tables(sql: Builder, tables: Iterable[sa.Table]) -> list[str]:
    """Return the statements that create these tables, with their indexes and triggers."""
    return [statement for table in tables for statement in _creating_table(sql, table)]


def _creating_table(sql: Builder, table: sa.Table) -> list[str]:
    def text(ddl: Any) -> str:
        return str(ddl.compile(dialect=sql.dialect)).strip()

    create = text(sa.schema.CreateTable(table, if_not_exists=True))
    indexes = sorted(table.indexes, key=lambda index: str(index.name))
    for_searches = search_indexes(table.name, sql.family) if table is sql.tasks else {}
    if sql.family == "mysql":  # it has neither CREATE INDEX IF NOT EXISTS nor DDL in transactions
        parts = [create[:-1], _NAME_CRC] if table is sql.tasks else [create[:-1]]
        parts += [f"INDEX {name} ({keys})" for name, (keys, _) in for_searches.items()]
        for index in indexes:
            columns = ["name_crc" if each.key == "name" else each.key for each in index.columns]
            parts.append(f"INDEX {index.name} ({', '.join(columns)})")
        return [f"{', '.join(parts)}) {_INNODB}"]
    statements = [create]
    statements += [text(sa.schema.CreateIndex(index, if_not_exists=True)) for index in indexes]
    statements += [_creating_index(sql, name) for name in for_searches]
    if sql.family == "sqlite" and table in (sql.journal, sql.tags):
        statements.append(
            f"CREATE TRIGGER IF NOT EXISTS {sql.name_of(table)}_ends AFTER DELETE ON "
            f"{sql.tasks.name} BEGIN DELETE FROM {table.name} WHERE task_id = OLD.task_id; END"
        )
    return statements


def adding_index(sql: Builder, name: str) -> list[str]:
    """Return the statements that add a search index to a table that is in use."""
    if sql.family != "postgresql":
        return [_creating_index(sql, name)]
    # Writers go on during a concurrent build, but one that fails leaves a useless index.
    drop = f"DROP INDEX CONCURRENTLY IF EXISTS {sql.schema_prefix}{name}"
    return [drop, _creating_index(sql, name, "CONCURRENTLY ")]


def _creating_index(sql: Builder, name: str, how: str = "") -> str:
    keys, rows = search_indexes(sql.tasks.name, sql.family)[name]
    table = sql.name_of(sql.tasks)
    if sql.family == "mysql":
        return f"CREATE INDEX {name} ON {table} ({keys})"
    if sql.family == "sqlite":  # there the schema's name goes with the index, and not the table
        name, table = sql.schema_prefix + name, sql.tasks.name
    return f"CREATE INDEX {how}IF NOT EXISTS {name} ON {table} ({keys}) WHERE {rows}"

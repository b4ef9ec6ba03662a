"""Reading the tables of Celery's own database backend."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import sqlalchemy as sa

from result_backends.backend import Backend
from result_backends.stores._shared.history import Row, Where
from result_backends.stores.sql.backend import database_class

_ENCODED = "result", "args", "kwargs", "children", "stamps"
_PAGE = 500


def rows(backend: Backend, where: Where) -> Generator[Row, None, None]:
    database = database_class(backend.store_name)(backend.url, backend.settings, None)
    engine = sa.create_engine(
        database.engine_url(backend.url),
        connect_args=database.connect_arguments(),
        isolation_level="AUTOCOMMIT",
        poolclass=sa.NullPool,
    )
    with engine.connect() as connection:
        yield from _of_table(connection, where.table or "celery_taskmeta", "task_id")
        yield from _of_table(connection, where.group_table or "celery_tasksetmeta", "taskset_id")


def _of_table(connection: sa.Connection, dotted: str, key: str) -> Iterator[Row]:
    schema, _, name = dotted.rpartition(".")
    if not sa.inspect(connection).has_table(name, schema or None):
        return
    table = sa.Table(name, sa.MetaData(), schema=schema or None, autoload_with=connection)
    query = sa.select(table).order_by(table.c.id).limit(_PAGE)
    page = connection.execute(query).mappings().all()
    while page:
        for row in page:
            columns = {column: value for column, value in row.items() if column not in ("id", key)}
            yield Row(str(row[key]), key == "taskset_id", columns, _ENCODED)
        page = connection.execute(query.where(table.c.id > page[-1]["id"])).mappings().all()

"""SQL tables and rows of formats 1 and 2.

An earlier release updates only the columns that it knows, and leaves the others as they were. So a
constant could not say which format a row has, and these columns hold a copy of a token instead:

- ``format_3`` equals ``token`` if this release made the last write. Its name gives the version
  of the table's schema.
- ``facts_token`` equals ``token`` if format 2 made the last write, and gave a worker or an error.
- ``facts_first_token`` equals ``first_token`` if the kept fields are this record's, and not those
  of an expired one. Format 2 drops a row's tags where it does not, so our writes set it too.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa

from result_backends._model import KEPT_FIELDS, OPTIONAL_FIELDS

VERSION = 3
_FORMAT = f"format_{VERSION}"
#: Each write sets the first column of a pair to the value that it gives the second.
FORMAT_COLUMNS = {_FORMAT: "token", "facts_first_token": "first_token"}
_LAST_WRITES_IN_FORMAT_2 = "worker", "queue", "attempt", "error_type"


def format_columns() -> list[sa.Column[int]]:
    """Return the columns of the tasks' table that tell the formats apart."""
    return [sa.Column(name, sa.BigInteger) for name in (*FORMAT_COLUMNS, "facts_token")]


def version_of(columns: Iterable[str]) -> int:
    """Return the version of a tasks' table that has these columns, or 0 if it names none."""
    matches = (re.fullmatch(r"format_([0-9]+)", column) for column in columns)
    return max((int(match[1]) for match in matches if match), default=0)


def is_current(tasks: sa.Table) -> Any:
    """Return the test that this release made a row's last write. It may be NULL for no."""
    return tasks.c[_FORMAT] == tasks.c.token


def is_valid(tasks: sa.Table, field: str) -> Any:
    """Return the test that an optional field's column belongs to the row's present record."""
    c = tasks.c
    if field in _LAST_WRITES_IN_FORMAT_2:
        return c.token.in_([c[_FORMAT], c.facts_token])
    if field in KEPT_FIELDS and field != "run":  # an older write ends a run
        return c.facts_first_token == c.first_token
    return is_current(tasks)


def stored(tasks: sa.Table, field: str) -> Any:
    """Return the value of an optional field, in a row of any format."""
    return sa.case((is_valid(tasks, field), tasks.c[field]))


def conversion(tasks: sa.Table) -> sa.Update:
    """Return the statement that turns rows into format 3. It leaves those of format 3 alike."""
    # MySQL's assignments see the earlier ones, so the columns that ``stored`` reads go last.
    return sa.update(tasks).ordered_values(
        *((field, stored(tasks, field)) for field in OPTIONAL_FIELDS),
        *((column, tasks.c[source]) for column, source in FORMAT_COLUMNS.items()),
    )


def adding_columns(
    tasks: sa.Table, present: Collection[str], dialect: sa.Dialect, instantly: bool
) -> list[str]:
    """Return the statements that add the columns which an older table lacks.

    With ``instantly``, MySQL refuses them where it would have to copy the table.
    """
    additions = [
        f"ADD COLUMN {column.name} {column.type.compile(dialect)}"
        for column in tasks.c
        if column.name not in present
    ]
    alter = f"ALTER TABLE {dialect.identifier_preparer.format_table(tasks)}"
    if dialect.name == "sqlite" or not additions:
        return [f"{alter} {addition}" for addition in additions]
    if instantly and dialect.name != "postgresql":
        additions.append("ALGORITHM=INSTANT")
    return [f"{alter} {', '.join(additions)}"]

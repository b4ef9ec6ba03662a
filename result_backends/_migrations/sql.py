"""SQL tables and rows of formats 1 and 2.

An earlier release updates only the columns that it knows, and leaves the others as they were. So a
constant could not say which format a row has, and these columns hold a copy of a token instead:

- ``format_3`` equals ``token`` if this release made the last write. Its name gives the version
  of the table's schema.
- ``facts_token`` equals ``token`` if format 2 made the last write, and gave a worker or an error.
- ``facts_first_token`` equals ``first_token`` if the kept fields are this record's, and not those
  of an expired one. Format 2 drops a row's tags where it does not, so our writes set it too.
  It is NULL in a row that has never had an optional field.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa

from result_backends._model import OPTIONAL_FIELDS

VERSION = 3
_FORMAT = f"format_{VERSION}"

# A row's *age* says who made its last write: this release; format 2, with a worker or an error;
# any release, over a record whose kept fields are stored; or any release, over no such record.
_OURS, _FORMAT_2, _KEPT_ONLY, _BARE = range(4)
#: The greatest age of a row in which each field's column is valid. An older write ends a run.
_VALID_UNTIL = {
    **dict.fromkeys(OPTIONAL_FIELDS, _OURS),
    **dict.fromkeys(["worker", "queue", "attempt", "error_type"], _FORMAT_2),
    **dict.fromkeys(["tags", "run_started_at"], _KEPT_ONLY),
}


def format_columns() -> list[sa.Column[int]]:
    """Return the columns of the tasks' table that tell the formats apart."""
    return [sa.Column(name, sa.BigInteger) for name in (*copied_tokens(True), "facts_token")]


def copied_tokens(has_fields: bool) -> dict[str, str]:
    """Return the columns that a write sets to a token, each with the column that it copies."""
    return {_FORMAT: "token"} | ({"facts_first_token": "first_token"} if has_fields else {})


def may_have_fields(tasks: sa.Table) -> Any:
    """Return a test that every row with an optional field passes."""
    return tasks.c.facts_first_token.is_not(None)


def version_of(columns: Iterable[str]) -> int:
    """Return the version of a tasks' table that has these columns, or 0 if it names none."""
    matches = (re.fullmatch(r"format_([0-9]+)", column) for column in columns)
    return max((int(match[1]) for match in matches if match), default=0)


def _age_tests(tasks: sa.Table) -> list[Any]:
    c = tasks.c
    return [c[_FORMAT] == c.token, c.facts_token == c.token, c.facts_first_token == c.first_token]


def is_current(tasks: sa.Table) -> Any:
    """Return the test that this release made a row's last write. It may be NULL for no."""
    return _age_tests(tasks)[_OURS]


def age(tasks: sa.Table) -> Any:
    """Return a row's age, for ``without_stale``. It is NULL in a row of format 3."""
    ages = sa.null(), *(sa.literal_column(str(n)) for n in (_FORMAT_2, _KEPT_ONLY, _BARE))
    return sa.case(*zip(_age_tests(tasks), ages, strict=False), else_=ages[_BARE])


def without_stale(texts: Iterable[str], row_age: int) -> list[str]:
    """Return the texts of an older row's optional fields, with each stale one made empty."""
    fields = zip(OPTIONAL_FIELDS, texts, strict=True)
    return [text if row_age <= _VALID_UNTIL[field] else "" for field, text in fields]


def is_valid(tasks: sa.Table, field: str) -> Any:
    """Return the test that an optional field's column belongs to the row's present record."""
    tests, oldest = _age_tests(tasks), _VALID_UNTIL[field]
    return tests[oldest] if oldest == _KEPT_ONLY else sa.or_(*tests[: oldest + 1])


def stored(tasks: sa.Table, field: str) -> Any:
    """Return the value of an optional field, in a row of any format."""
    return sa.case((is_valid(tasks, field), tasks.c[field]))


def conversion(tasks: sa.Table) -> sa.Update:
    """Return the statement that turns rows into format 3. It leaves those of format 3 alike."""
    # MySQL's assignments see the earlier ones, so the columns that ``stored`` reads go last.
    return sa.update(tasks).ordered_values(
        *((field, stored(tasks, field)) for field in OPTIONAL_FIELDS),
        (_FORMAT, tasks.c.token),
        ("facts_first_token", sa.case((may_have_fields(tasks), tasks.c.first_token))),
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

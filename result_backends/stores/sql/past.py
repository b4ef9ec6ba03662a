"""The order of writes as SQL: what ``RunInfo`` and ``_model/past.py`` do, on a row's columns.

A run's column and the past are hex digits, which sort as numbers do.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from result_backends._migrations.sql import stored
from result_backends._model import READY_STATES
from result_backends._model.past import LONGEST_PAST
from result_backends.stores.sql.compiling import Builder, literal, value

#: Where these fields are in the hex digits of ``RunInfo.to_bytes``.
_RUN_PARTS = {
    "id": slice(0, 16),
    "series": slice(16, 32),
    "attempt": slice(32, 40),
    "seq": slice(40, 56),
    "claimed": slice(80, 82),
}
#: The length of a mark's letter and key.
_KEY = 17


def run_values(run: str | None) -> dict[str, str]:
    """Return the values that these expressions need of a write's run, given its column."""
    return {f"run_{part}": run[where] for part, where in _RUN_PARTS.items()} if run else {}


def run_part(run: Any, part: str) -> Any:
    """Return one field of a run's column."""
    where = _RUN_PARTS[part]
    return sa.func.substr(run, literal(where.start + 1), literal(where.stop - where.start))


def _runs(sql: Builder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of the stored run, and those of the write's."""
    run = sql.tasks.c.run
    old = {part: run_part(run, part) for part in _RUN_PARTS}
    return old, {part: value(f"run_{part}", run) for part in _RUN_PARTS}


def _concat(sql: Builder, *texts: Any) -> Any:
    """Return texts as one, where NULL counts as empty."""
    if sql.family == "sqlite":
        return sa.func.printf(literal("%s" * len(texts)), *texts)
    return sa.func.concat_ws(literal(""), *texts)


def _find(sql: Builder, mark: Any) -> Any:
    """Return where the stored past has this text, from 1, or else 0."""
    find = sa.func.strpos if sql.family == "postgresql" else sa.func.instr
    return find(sql.tasks.c.past, mark)


def _has_number(sql: Builder, key: Any, length: int, compare: str, number: Any) -> Any:
    """Return the test that the past has a whole mark with this key, whose number compares so."""
    at, past = _find(sql, key), sql.tasks.c.past
    is_whole = at.between(literal(1), sa.func.length(past) - literal(_KEY + length - 1))
    digits = sa.func.substr(past, at + literal(_KEY), literal(length))
    return is_whole & digits.bool_op(compare)(number)


def _is_outcome(sql: Builder) -> Any:
    return sql.tasks.c.state.in_([literal(state) for state in sorted(READY_STATES)])


def is_usual(sql: Builder, has_run: bool) -> Any:
    """Return the test that the write plainly comes next, and that the row needs no past."""
    c, (old, new) = sql.tasks.c, _runs(sql)
    usual = c.past.is_(None) & ~_is_outcome(sql) & (c.updated_at < value("new_updated_at"))
    if not has_run:
        return usual
    follows = sa.case(
        (old["id"] == new["id"], old["seq"] < new["seq"]),
        else_=(old["series"] == new["series"]) & (old["attempt"] < new["attempt"]),
    )
    return usual & (c.run.is_(None) | follows)


def comes_in_order(sql: Builder, has_run: bool) -> Any:
    """Return the test that neither the stored run nor the past makes the write late."""
    tasks, (old, new) = sql.tasks, _runs(sql)
    in_past = _find(sql, value("token_mark", tasks.c.past)) > literal(0)
    if not has_run:
        return stored(tasks, "past").is_(None) | ~in_past
    in_past |= _has_number(sql, _concat(sql, literal("r"), new["id"]), 16, ">=", new["seq"])
    in_past |= _has_number(sql, _concat(sql, literal("s"), new["series"]), 8, ">", new["attempt"])
    follows = sa.case(
        (old["id"] == new["id"], old["seq"] < new["seq"]),
        else_=(old["series"] != new["series"]) | (old["attempt"] <= new["attempt"]),
    )
    return (stored(tasks, "past").is_(None) | ~in_past) & (stored(tasks, "run").is_(None) | follows)


def _hex(sql: Builder, number: Any) -> Any:
    if sql.family == "sqlite":
        return sa.func.printf(literal("%016x"), number)
    digits = sa.func.lower(sa.func.hex(number)) if sql.family == "mysql" else sa.func.to_hex(number)
    return sa.func.lpad(digits, literal(16), literal("0"))


def merged_past(sql: Builder, given: Any | None, has_run: bool) -> Any:
    """Return the past of a row that the write replaces. ``given`` is the write's own, if any."""
    tasks, (old, new) = sql.tasks, _runs(sql)
    marks = [] if given is None else [given]
    marks.append(sa.case((_is_outcome(sql), _concat(sql, literal("t"), _hex(sql, tasks.c.token)))))
    if has_run:
        is_displaced = sa.and_(
            stored(tasks, "run").is_not(None),
            old["id"] != new["id"],
            (old["series"] != new["series"]) | (old["attempt"] >= new["attempt"]),
        )
        parts = literal("r"), old["id"], old["seq"], literal("s"), old["series"], old["attempt"]
        marks.append(sa.case((is_displaced, _concat(sql, *parts))))
    whole = _concat(sql, *marks, stored(tasks, "past"))
    return sa.func.nullif(sa.func.substr(whole, literal(1), literal(LONGEST_PAST)), literal(""))

"""``Change.apply`` as one statement, in which the database applies the guard."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from result_backends._migrations.sql import copied_tokens, stored
from result_backends._model import FAILURE, KEPT_FIELDS, OPTIONAL_FIELDS, Change
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import FIELDS, Builder, literal, series, value
from result_backends.stores.sql.rows import microseconds, optional_columns

#: Where these fields are in the hex digits of ``RunInfo.to_bytes``.
_RUN_PARTS = {
    "id": slice(0, 16),
    "series": slice(16, 32),
    "attempt": slice(32, 40),
    "seq": slice(40, 56),
    "claimed": slice(80, 82),
}
#: What MySQL's upsert has decided about an existing row. It is the cursor's ``lastrowid``.
REFUSED, _REPLACED, _MERGED = 1, 2, 3


class Shape(NamedTuple):
    """Holds all of a change that its statement's text depends on."""

    create: bool
    verbatim: bool
    #: How many states the change forbids, and how many it allows if it names those.
    never: int
    only: int | None
    is_outcome: bool
    before: bool
    if_token: bool
    if_run: bool
    #: The optional fields that the record has.
    fields: tuple[str, ...]


@lru_cache(256)
def _states(never: frozenset[str], only: frozenset[str] | None) -> dict[str, str]:
    lists = {"never": never, "only": only or ()}
    return {f"{k}{n}": escape(state) for k, each in lists.items() for n, state in enumerate(each)}


def parameters(change: Change) -> tuple[Shape, dict[str, Any]]:
    """Return the shape of the change's statement, and the values to run it with."""
    record, only = change.record, change.only
    task_id, state, name, payload, created, started, updated, expires, first, token = record[:10]
    values = {
        "new_task_id": escape(task_id),
        "new_state": escape(state),
        "new_name": name and escape(name),
        "new_payload": payload,
        "new_created_at": created,
        "new_started_at": started,
        "new_updated_at": updated,
        "new_expires_at": expires,
        "new_first_token": first,
        "new_token": token,
        "ttl": microseconds(change.ttl),
        "before": change.before,
        "if_token": change.if_token,
        "if_run": run_id_digits(change.if_run),
        **_states(change.never, only),
    }
    if optional := optional_columns(record):
        values |= {f"new_{field}": each for field, each in optional.items()}
        if run := optional.get("run"):
            values |= {f"run_{part}": run[where] for part, where in _RUN_PARTS.items()}
    shape = Shape(
        change.create,
        change.verbatim,
        len(change.never),
        None if only is None else len(only),
        change.is_outcome,
        change.before is not None,
        change.if_token is not None,
        change.if_run is not None,
        tuple(optional),
    )
    return shape, values


def run_id_digits(run_id: int | None) -> str | None:
    """Return the value of ``:if_run``."""
    return None if run_id is None else run_id.to_bytes(8, signed=True).hex()


def is_of_run(tasks: sa.Table) -> Any:
    """Return the test that a row has the run ``:if_run``."""
    return _run_part(stored(tasks, "run"), "id") == value("if_run", tasks.c.run)


def _run_part(run: Any, part: str) -> Any:
    where = _RUN_PARTS[part]
    return sa.func.substr(run, literal(where.start + 1), literal(where.stop - where.start))


def _comes_in_order(tasks: sa.Table) -> Any:
    """Return the opposite of ``RunInfo.comes_too_late``. The digits sort as numbers do."""
    old = {part: _run_part(tasks.c.run, part) for part in _RUN_PARTS}
    new = {part: value(f"run_{part}", tasks.c.run) for part in _RUN_PARTS}
    in_order = sa.case(
        (old["id"] == new["id"], old["seq"] < new["seq"]),
        else_=(old["series"] != new["series"]) | (old["attempt"] <= new["attempt"]),
    )
    return stored(tasks, "run").is_(None) | in_order


def _guard(tasks: sa.Table, shape: Shape) -> Any:
    """Return the test that the change may replace a live row."""
    c, tests = tasks.c, [literal(1) == literal(1)]
    if shape.never:
        allowed = c.state.not_in(series("never", shape.never, c.state))
        if shape.is_outcome:
            allowed |= (c.state == literal(FAILURE)) & stored(tasks, "provisional").is_not(None)
        tests = [allowed]
    if shape.only == 0:
        return literal(1) != literal(1)
    if shape.only:
        tests.append(c.state.in_(series("only", shape.only, c.state)))
    if "run" in shape.fields and not shape.verbatim:
        tests.append(_comes_in_order(tasks))
    if shape.before:
        tests.append(c.updated_at < value("before"))
    if shape.if_token:
        tests.append(c.token == value("if_token"))
    if shape.if_run:
        tests.append(is_of_run(tasks))
    return sa.and_(*tests)


def _merged(sql: Builder, shape: Shape, new: dict[str, Any]) -> dict[str, Any]:
    """Return the values that differ from ``new`` where the change replaces a live row."""
    if shape.verbatim:
        return {}
    c: Any = sql.tasks.c
    greatest: Any = sa.func.max if sql.family == "sqlite" else sa.func.greatest
    merged = {field: stored(sql.tasks, field) for field in KEPT_FIELDS if field not in shape.fields}
    if "run" in merged:
        merged["run"] = sa.case((_run_part(c.run, "claimed") == literal("00"), merged["run"]))
    merged |= {
        "name": sa.func.coalesce(new["name"], c.name),
        "created_at": c.created_at,
        "started_at": sa.func.coalesce(c.started_at, new["started_at"]),
        "updated_at": greatest(new["updated_at"], c.updated_at + literal(1)),
        "first_token": c.first_token,
    }
    copies = copied_tokens(bool(shape.fields))
    return merged | {column: merged[of] for column, of in copies.items() if of in merged}


def _assigned(given: Any, shape: Shape) -> dict[str, Any]:
    """Return a value for every column but the id, in an order that suits MySQL.

    There an assignment sees the earlier ones, so each column comes before those that it reads.
    """
    new = {field: given[field] if field in shape.fields else sa.null() for field in OPTIONAL_FIELDS}
    others = *copied_tokens(bool(shape.fields)), *FIELDS[1:], "evict_at"
    return new | {column: given[column] for column in others}


def statement(sql: Builder, shape: Shape) -> Any:
    """Return the upsert, or for a change that creates no record the update."""
    tasks, guard = sql.tasks, _guard(sql.tasks, shape)
    given = {field: value(f"new_{field}", tasks.c[field]) for field in FIELDS + shape.fields}
    given |= {column: given[of] for column, of in copied_tokens(bool(shape.fields)).items()}
    given["evict_at"] = sql.now + value("ttl")
    if not shape.create:
        new = _assigned(given, shape)
        update = sa.update(tasks).where(tasks.c.task_id == given["task_id"], sql.live, guard)
        return update.ordered_values(*(new | _merged(sql, shape, new)).items())
    insert = sql.insert(tasks).values(given).inline()
    new = _assigned(insert.inserted if sql.family == "mysql" else insert.excluded, shape)
    merged = _merged(sql, shape, new)
    if sql.family == "mysql":
        return insert.on_duplicate_key_update(_mysql_assignments(sql, guard, new, merged))
    for column, each in merged.items():
        new[column] = sa.case((sql.expired, new[column]), else_=each)
    return insert.on_conflict_do_update(
        index_elements=[tasks.c.task_id], set_=new, where=sql.expired | guard
    )


def _mysql_assignments(
    sql: Builder, guard: Any, new: dict[str, Any], merged: dict[str, Any]
) -> list[tuple[str, Any]]:
    """Return the assignments of MySQL's upsert, which has no WHERE.

    The first one decides, while the row is unchanged, and leaves its decision in LAST_INSERT_ID for
    the others. That also tells the client of a refusal, which the row count does not.
    """
    decision = sa.func.last_insert_id(
        sa.case(
            (sql.expired, literal(_REPLACED)), (guard, literal(_MERGED)), else_=literal(REFUSED)
        )
    )
    assignments = []
    for column, each in new.items():
        cases = [(literal(REFUSED), sql.tasks.c[column])]
        if column in merged:
            cases.append((literal(_MERGED), merged[column]))
        assignments.append((column, sa.case(*cases, value=decision, else_=each)))
        decision = sa.func.last_insert_id()
    return assignments

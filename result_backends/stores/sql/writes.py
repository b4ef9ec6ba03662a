"""``Change.apply`` as one statement, in which the database applies the guard.

A long statement is slow even where it only inserts. So a short one goes first, which takes only
the *usual* writes: those that neither read a record's past nor add to it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from result_backends._migrations.sql import copied_tokens, stored
from result_backends._model import DELETED, FAILURE, KEPT_FIELDS, OPTIONAL_FIELDS, Change
from result_backends._model.past import token_mark
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql import past
from result_backends.stores.sql.compiling import FIELDS, Builder, literal, series, value
from result_backends.stores.sql.rows import microseconds, optional_columns

#: What MySQL's upsert has decided about an existing row. It is the cursor's ``lastrowid``.
REFUSED, _REPLACED, _MERGED, _REUSED = 1, 2, 3, 4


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
    #: Whether the statement also refuses every write that is not usual.
    only_usual: bool

    @property
    def may_leave_fields(self) -> bool:
        return bool(self.fields) or not self.only_usual


@lru_cache(256)
def _states(never: frozenset[str], only: frozenset[str] | None) -> dict[str, str]:
    lists = {"never": never, "only": only or ()}
    return {f"{k}{n}": escape(state) for k, each in lists.items() for n, state in enumerate(each)}


def parameters(change: Change, only_usual: bool) -> tuple[Shape, dict[str, Any]]:
    """Return the shape of one of the change's statements, and the values to run it with."""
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
        values |= past.run_values(optional.get("run"))
    if not only_usual:
        values["token_mark"] = token_mark(token)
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
        only_usual,
    )
    return shape, values


def run_id_digits(run_id: int | None) -> str | None:
    """Return the value of ``:if_run``."""
    return None if run_id is None else run_id.to_bytes(8, signed=True).hex()


def is_of_run(tasks: sa.Table) -> Any:
    """Return the test that a row has the run ``:if_run``."""
    return past.run_part(stored(tasks, "run"), "id") == value("if_run", tasks.c.run)


def _is_tombstone(tasks: sa.Table) -> Any:
    return tasks.c.state == literal(DELETED)


def _guard(sql: Builder, shape: Shape) -> Any:
    """Return the test that the change may replace a live row."""
    tasks = sql.tasks
    c, tests = tasks.c, [literal(1) == literal(1)]
    if shape.never:
        allowed = c.state.not_in(series("never", shape.never, c.state))
        if shape.is_outcome and not shape.only_usual:
            allowed |= (c.state == literal(FAILURE)) & stored(tasks, "provisional").is_not(None)
        tests = [allowed]
    if not shape.verbatim:
        in_order = past.is_usual if shape.only_usual else past.comes_in_order
        tests.append(in_order(sql, "run" in shape.fields))
    if shape.if_token:
        tests.append(c.token == value("if_token"))
    if shape.only_usual or not shape.create:
        tests += ~_is_tombstone(tasks), *_conditions(tasks, shape)
    elif conditions := _conditions(tasks, shape):
        tests.append(_is_tombstone(tasks) | sa.and_(*conditions))
    return sa.and_(*tests)


def _conditions(tasks: sa.Table, shape: Shape) -> list[Any]:
    c, tests = tasks.c, []
    if shape.only == 0:
        return [literal(1) != literal(1)]
    if shape.only:
        tests.append(c.state.in_(series("only", shape.only, c.state)))
    if shape.before:
        tests.append(c.updated_at < value("before"))
    if shape.if_run:
        tests.append(is_of_run(tasks))
    return tests


def _merged(sql: Builder, shape: Shape, new: dict[str, Any]) -> dict[str, Any]:
    """Return the values that differ from ``new`` where the change replaces a live row."""
    if shape.verbatim:
        return {}
    c: Any = sql.tasks.c
    greatest: Any = sa.func.max if sql.family == "sqlite" else sa.func.greatest
    merged = {field: stored(sql.tasks, field) for field in KEPT_FIELDS if field not in shape.fields}
    if "run" in merged:
        merged["run"] = sa.case((past.run_part(c.run, "claimed") == literal("00"), merged["run"]))
    merged |= {
        "name": sa.func.coalesce(new["name"], c.name),
        "created_at": c.created_at,
        "started_at": sa.func.coalesce(c.started_at, new["started_at"]),
        "first_token": c.first_token,
        "first_made_at": stored(sql.tasks, "first_made_at"),
    }
    if not shape.only_usual:
        given = new["past"] if "past" in shape.fields else None
        merged["past"] = past.merged_past(sql, given, "run" in shape.fields)
        merged["updated_at"] = greatest(new["updated_at"], c.updated_at + literal(1))
        if "made_at" not in shape.fields:
            merged["made_at"] = sa.case((new["updated_at"] <= c.updated_at, new["updated_at"]))
    copies = copied_tokens(shape.may_leave_fields)
    return merged | {column: merged[of] for column, of in copies.items() if of in merged}


def _assigned(given: Any, shape: Shape) -> dict[str, Any]:
    """Return a value for every column but the id, in an order that suits MySQL.

    There an assignment sees the earlier ones, so each column comes before those that it reads.
    """
    fields = dict.fromkeys(["past", *OPTIONAL_FIELDS])
    new = {field: given[field] if field in shape.fields else sa.null() for field in fields}
    others = *copied_tokens(shape.may_leave_fields), *FIELDS[1:], "evict_at"
    return new | {column: given[column] for column in others}


def statement(sql: Builder, shape: Shape) -> Any:
    """Return the upsert, or for a change that creates no record the update."""
    tasks, guard = sql.tasks, _guard(sql, shape)
    given = {field: value(f"new_{field}", tasks.c[field]) for field in FIELDS + shape.fields}
    given |= {column: given[of] for column, of in copied_tokens(shape.may_leave_fields).items()}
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
        is_new = sql.expired
        if not (shape.only_usual or column == "past"):  # which is all that a tombstone hands on
            is_new |= _is_tombstone(tasks)
        new[column] = sa.case((is_new, new[column]), else_=each)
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
    accepted = sa.case((_is_tombstone(sql.tasks), literal(_REUSED)), else_=literal(_MERGED))
    decision = sa.func.last_insert_id(
        sa.case((sql.expired, literal(_REPLACED)), (guard, accepted), else_=literal(REFUSED))
    )
    assignments = []
    for column, each in new.items():
        cases = [(literal(REFUSED), sql.tasks.c[column])]
        if column in merged:
            merges = (_MERGED, _REUSED) if column == "past" else (_MERGED,)
            cases += [(literal(each_case), merged[column]) for each_case in merges]
        assignments.append((column, sa.case(*cases, value=decision, else_=each)))
        decision = sa.func.last_insert_id()
    return assignments

"""Reading a workflow's records, and putting them in the order of sending."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from result_backends._engine.engine import Engine
from result_backends._model import (
    FAILURE,
    IGNORED,
    PENDING,
    REVOKED,
    STARTED,
    SUCCESS,
    Record,
    position,
    root_of,
    run_start,
)
from result_backends._model.search import Search
from result_backends._model.unsent import never_ran, workflow_time_of
from result_backends._runs.queued import Queued
from result_backends._runtime import clock
from result_backends._search.filters import STEP, Selection
from result_backends._search.walking import searcher_of, walk, walk_workflow
from result_backends._workflows.tree import relinked
from result_backends.meta import Workflow

#: Microseconds after its last write in which a workflow that looks complete may yet gain a task.
_SETTLED_AFTER = 600 * 10**6
_MOST_READINGS = 5


def read(engine: Engine, task_id: str, payload: bool) -> Workflow:
    """Return the workflow that has this task."""
    root_id, found = records(engine, task_id, heads=not payload)
    shown = found if payload else list(map(engine.without_payload, found))
    metas = {record.task_id: engine.meta(record.task_id, record) for record in shown}
    failure = first_failure(found)
    return Workflow(
        root_id, list(metas.values()), status_of(found), failure and metas[failure.task_id]
    )


def records(engine: Engine, task_id: str, heads: bool = True) -> tuple[str, list[Record]]:
    """Return the root of a task's workflow, and all its records in the order of sending."""
    searcher_of(engine)
    if queued := engine.service(Queued).peek():
        queued.flush()
    head = engine.read_head(task_id, "workflow")
    root_id = root_of(head) if head else task_id  # a root may have no record of its own
    wanted = Selection(Search(STEP, root_id=root_id))
    found = list(walk(engine, "workflow", wanted, heads=heads))
    # A task may have sent another and succeeded between the reading of the ids and of the records.
    for _ in range(_MOST_READINGS):
        is_recent = any(each.updated_at > clock.now() - _SETTLED_AFTER for each in found)
        if not (is_recent and status_of(found) == SUCCESS and _has_grown(engine, root_id, found)):
            break
        found = list(walk(engine, "workflow", wanted, heads=heads))
    is_missed = head and all(each.task_id != task_id for each in found)
    if is_missed and engine.read_head(task_id, "workflow"):  # the store has yet to be migrated
        found = list(walk_workflow(engine, "workflow", root_id, None, heads))
    return root_id, in_order(found)


def _has_grown(engine: Engine, root_id: str, found: Sequence[Record]) -> bool:
    task_ids = engine.run("workflow", searcher_of(engine).workflow, root_id)
    if task_ids is None:
        every = walk(engine, "workflow", Selection(Search(STEP, root_id=root_id)))
        task_ids = [record.task_id for record in every]
    others = set(task_ids).difference(record.task_id for record in found)
    heads = engine.read_many(list(others), "workflow", heads=True, fresh=True) if others else {}
    return any(head.root_id == root_id for head in heads.values())


def status_of(found: Sequence[Record]) -> str:
    """Return the state of a workflow as a whole."""
    states = {record.state for record in found}
    if REVOKED in states and all(never_ran(each) for each in found if each.state == FAILURE):
        return REVOKED  # a chord fails when one of its members is cancelled
    if FAILURE in states:
        return FAILURE
    if states <= {PENDING}:
        return PENDING
    return SUCCESS if states <= {SUCCESS, IGNORED} else STARTED


def first_failure(found: Iterable[Record]) -> Record | None:
    """Return the failure that came first. One that never ran counts only if there is no other."""
    failures = (record for record in found if record.state == FAILURE)
    return min(failures, key=lambda each: (never_ran(each), each.updated_at), default=None)


class Causes:
    """Finds the failure that has kept a step of this workflow from running."""

    def __init__(self, ordered: Sequence[Record]) -> None:
        first = first_failure(ordered)
        self._first = None if first is None or never_ran(first) else first
        self._nearest: dict[str | None, Record | None] = {}
        for record in ordered:
            if record.state == FAILURE:
                earlier = self._nearest.get(record.parent_id)
                self._nearest[record.task_id] = earlier if never_ran(record) else record

    def of(self, step: Record) -> Record | None:
        """Return the failure that the step follows, or else one such as a member of its chord."""
        return self._nearest.get(step.task_id) or self._first


def in_order(found: Iterable[Record]) -> list[Record]:
    """Sort a workflow's records as their tasks are sent.

    That is the order of their creation, but a step never comes before the one that it follows,
    and a chord's callback has its record before its members do.
    """
    stored = {record.task_id: record for record in found}
    by_age = relinked(sorted(stored.values(), key=position))
    by_id = {record.task_id: record for record in by_age}
    keys: dict[str, tuple[float, int]] = {}
    for record in _parents_first(by_id):
        parent, start = by_id.get(record.parent_id or ""), run_start(record)
        key: tuple[float, int] = record.created_at, 0
        if parent:
            after = keys.get(parent.task_id, (parent.created_at, 0))
            if position(record) < position(parent):
                key = (start, 0) if start else (after[0], after[1] + 1)
            if not start or start >= (run_start(parent) or 0):
                key = max(key, after)
        elif workflow_time_of(record) and not record.parent_id:
            key = math.inf, -record.created_at  # an inner chord is begun after the outer one
        keys[record.task_id] = key
    return [stored[task_id] for task_id in sorted(keys, key=keys.__getitem__)]


def _parents_first(by_id: Mapping[str, Record]) -> Iterator[Record]:
    """Yield the records in their order, but each after its ancestors, unless those form a loop."""
    left = dict(by_id)
    for task_id in by_id:
        line, record = [], left.pop(task_id, None)
        while record:
            line.append(record)
            record = left.pop(record.parent_id or "", None)
        yield from reversed(line)

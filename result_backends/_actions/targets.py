"""Choosing the tasks for an action, and telling later whether they are still as they were seen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from result_backends._engine.engine import Engine
from result_backends._model import (
    FAILURE,
    LAST_ATTEMPT,
    PENDING,
    READY_STATES,
    REVOKED,
    UNREADABLE,
    Record,
    root_of,
    run_start,
)
from result_backends._model.order import has_ended_it
from result_backends._model.unsent import never_ran
from result_backends._search.filters import Selection
from result_backends._search.listing import possible_states
from result_backends._search.walking import walk
from result_backends._workflows import reading

Action = Literal["retry", "cancel", "forget"]


class RunIdentity(NamedTuple):
    """Holds the fields of a running task's record that its progress leaves as they are."""

    first_token: int
    #: Each of these is 0 if it is not known.
    series: int
    attempt: int
    #: The id of the run that wrote the record, or else when the task last started.
    start: int


class Target(NamedTuple):
    """Describes a task as it was when the operator saw it."""

    task_id: str
    #: It is None if the task had no record.
    state: str | None = None
    token: int = 0
    updated_at: int = 0
    #: It is None unless the task was running, or between two attempts.
    run: RunIdentity | None = None
    # The rest is only for choosing and showing.
    name: str | None = None
    root_id: str | None = None
    #: Whether it is a later step that no worker has had.
    never_ran: bool = False


def ended_states(engine: Engine) -> frozenset[str]:
    """Return the states in which a task cannot be cancelled."""
    return READY_STATES | engine.settings.final_states | {UNREADABLE}


def may_still_run(engine: Engine, head: Record) -> bool:
    """Return whether a task is unfinished, or was cancelled and no worker has yet seen to that."""
    if head.state != REVOKED:
        return head.state not in ended_states(engine)
    run = head.run  # which a bare cancellation has as the last attempt
    return bool(run and run.attempt != LAST_ATTEMPT and not has_ended_it(head))


def target_of(engine: Engine, head: Record) -> Target:
    run = None
    if head.state != PENDING and head.state not in ended_states(engine):
        series = head.run.series if head.run else 0
        start = head.run.id if head.run and head.worker else run_start(head) or 0
        run = RunIdentity(head.first_token, series, head.attempt or 0, start)
    shown = head.name, root_of(head), never_ran(head)
    return Target(head.task_id, head.state, head.token, head.updated_at, run, *shown)


def named(engine: Engine, task_ids: Sequence[str]) -> list[Target]:
    """Return these tasks as they are now."""
    heads = engine.read_many(task_ids, "get_many", heads=True, fresh=True)
    return [target_of(engine, heads[each]) if each in heads else Target(each) for each in task_ids]


def matching(
    engine: Engine, action: Action, selection: Selection, most: int | None = None
) -> list[Target]:
    """Return up to ``most`` matches in the states that ``action`` applies to, the oldest first."""
    states = selection.states
    if action == "retry":
        states = frozenset({FAILURE}) & ({FAILURE} if states is None else states)
    elif action == "cancel":
        states = (possible_states(engine) if states is None else states) - ended_states(engine)
    heads = islice(walk(engine, "list_tasks", Selection(selection.search, states)), most)
    found = {head.task_id: (head.created_at, target_of(engine, head)) for head in heads}
    return [found[key][1] for key in sorted(found, key=lambda key: (found[key][0], key))]


def of_workflows(
    engine: Engine, action: Action, task_ids: Iterable[str], kills: bool = False
) -> list[Target]:
    """Return the tasks that ``action`` applies to in these tasks' workflows, as they were sent.

    A cancel that ``kills`` also takes those that were cancelled before, which may still run.
    """
    found: dict[str, Target] = {}
    sent_anew = set[str]()  # by the code of a task that is itself to be retried
    for task_id in task_ids:
        if task_id not in found:
            heads = reading.records(engine, task_id)[1]
            found |= {head.task_id: target_of(engine, head) for head in heads}
            for head in heads:
                parent = found.get(head.parent_id or "")
                has_failed = parent and parent.state == FAILURE and not parent.never_ran
                if has_failed or head.parent_id in sent_anew:
                    sent_anew.add(head.task_id)
    if action == "retry":
        failures = (target for target in found.values() if target.state == FAILURE)
        return [each for each in failures if each.never_ran or each.task_id not in sent_anew]
    ended = ended_states(engine) if action == "cancel" else frozenset()
    return [
        each
        for each in found.values()
        if each.state not in ended or (kills and each.state == REVOKED and not each.never_ran)
    ]


def without_followers(action: Action, chosen: list[Target]) -> list[Target]:
    """Leave out of a retry the steps that never ran, where their workflows are being resumed."""
    if action != "retry":
        return chosen
    resumed = {each.root_id for each in chosen if each.state == FAILURE and not each.never_ran}
    return [each for each in chosen if not (each.never_ran and each.root_id in resumed)]


def has_only_progressed(seen: Target, now: Target) -> bool:
    """Return whether a task is still in the run that was seen, or in a later attempt of its own."""
    old, new = seen.run, now.run
    if not (old and new and (old.first_token, old.series) == (new.first_token, new.series)):
        return False
    if old.attempt and new.attempt and old.attempt != new.attempt:
        return new.attempt > old.attempt
    return new.start == old.start

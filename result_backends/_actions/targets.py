"""Choosing the tasks for an action, and telling later whether they are still as they were seen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from result_backends._engine.engine import Engine
from result_backends._model import (
    AT_ONCE,
    FAILURE,
    PENDING,
    READY_STATES,
    UNREADABLE,
    Change,
    Record,
    facts_of,
    fenced,
    run_start,
    stamp_of,
)
from result_backends._search.filters import Selection
from result_backends._search.listing import possible_states
from result_backends._search.walking import batched, is_ordered, reread, walk

Action = Literal["retry", "cancel", "forget"]


class Run(NamedTuple):
    """The fields of a running task's record that its progress leaves as they are."""

    first_token: int
    #: Each is 0 if it is not known.
    started_at: int
    attempt: int


class Target(NamedTuple):
    """A task as it was when the operator saw it."""

    task_id: str
    #: None if it had no record.
    state: str | None = None
    token: int = 0
    updated_at: int = 0
    #: None unless it was running, or between two attempts.
    run: Run | None = None
    name: str | None = None


def ended_states(engine: Engine) -> frozenset[str]:
    """Return the states in which a task cannot be cancelled."""
    return READY_STATES | engine.settings.final_states | {UNREADABLE}


def _is_running(engine: Engine, record: Record) -> bool:
    return record.state != PENDING and record.state not in ended_states(engine)


def target_of(engine: Engine, head: Record) -> Target:
    run = None
    if _is_running(engine, head):
        latest = facts_of(head).latest
        run = Run(head.first_token, run_start(head) or 0, (latest and latest.attempt) or 0)
    return Target(head.task_id, head.state, head.token, head.updated_at, run, head.name)


def heads_of(engine: Engine, task_ids: Sequence[str], operation: str) -> dict[str, Record]:
    """Read these tasks' heads, and leave out another operator's delete that has yet to expire."""
    heads = engine.read_many(task_ids, operation, heads=True, fresh=True)
    return {k: h for k, h in heads.items() if h.expires_at != h.updated_at + round(AT_ONCE * 1e6)}


def named(engine: Engine, task_ids: Sequence[str]) -> list[Target]:
    """Return these tasks as they are now."""
    heads = heads_of(engine, task_ids, "get_many")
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
    found = {
        head.task_id: (head.created_at, target_of(engine, head))
        for head in islice(_heads(engine, Selection(selection.search, states)), most)
    }
    return [found[key][1] for key in sorted(found, key=lambda key: (found[key][0], key))]


def _heads(engine: Engine, selection: Selection) -> Iterator[Record]:
    """Yield the matches. A scan leaves out the facts that tell a run, so those are read again."""
    scans, states = not is_ordered(engine), selection.states
    for batch in batched(walk(engine, "list_tasks", selection)):
        running = {r.task_id: r for r in batch if scans and _is_running(engine, r)}
        yield from (record for record in batch if record.task_id not in running)
        for head in reread(engine, "list_tasks", list(running.values()), heads=True):
            if (states is None or head.state in states) and selection.search.matches_head(head):
                yield head


def has_only_progressed(seen: Target, now: Target) -> bool:
    """Return whether a task is still in the run that was seen, or in a later attempt of its own."""
    if not (seen.run and now.run and seen.run.first_token == now.run.first_token):
        return False
    if seen.run.attempt and now.run.attempt and seen.run.attempt != now.run.attempt:
        return now.run.attempt > seen.run.attempt
    return now.run.started_at == seen.run.started_at


def if_unchanged(engine: Engine, change: Change, target: Target) -> Change:
    """Return ``change``, guarded so that the store takes it only over exactly that record."""
    if target.state in (None, UNREADABLE):  # to a write, a damaged record is absent
        return change._replace(only=frozenset(), create=True)
    change = change._replace(
        only=frozenset({str(target.state)}), create=False, before=target.updated_at + 1
    )
    return fenced(change, stamp_of(target.token)) if engine.store.traits.leases else change


def despite_progress(engine: Engine, change: Change, earlier: Target, target: Target) -> Change:
    """Return ``change``, guarded for a run that reports progress faster than it can be read.

    The store takes it over any write in the same state, and for a claim only over that claim's.
    """
    change = change._replace(only=frozenset({str(target.state)}), create=False, before=None)
    is_claim = engine.store.traits.leases and stamp_of(earlier.token) == stamp_of(target.token)
    return fenced(change, stamp_of(target.token)) if is_claim else change

"""Exact counts of tasks in groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, READY_STATES, Record, is_internal, position
from result_backends._model.search import Field, Search, Tally
from result_backends._search import listing
from result_backends._search.filters import Selection, select
from result_backends._search.walking import is_ordered, searcher_of, store_search, walk
from result_backends.meta import FailureGroup, time_of


class Tallies:
    """Adds up tallies, from a store's own and from single records."""

    def __init__(self, by: Sequence[Field], step: int = 0, of_updates: bool = False) -> None:
        self.by, self.step, self._of_updates = by, step, of_updates
        self.tallies: dict[tuple[Any, ...], Tally] = {}

    def add(self, new: Tally) -> None:
        if old := self.tallies.get(new.key):
            ends = min(old.first, new.first), max(old.last, new.last), max(old.newest, new.newest)
            new = Tally(new.key, old.tasks + new.tasks, *ends, min(old.oldest, new.oldest))
        self.tallies[new.key] = new

    def start_of(self, record: Record) -> int:
        """Return the start of the record's step of time, or 0 if there are no steps."""
        at = record.updated_at if self._of_updates else record.created_at
        return self.step and at - at % self.step

    def key_of(self, record: Record) -> tuple[Any, ...]:
        fields = (getattr(record, name) for name in self.by)
        return *(field or "" for field in fields), self.start_of(record)

    def count(self, record: Record) -> None:
        updated_at, created_at = record.updated_at, record.created_at
        self.add(Tally(self.key_of(record), 1, updated_at, updated_at, created_at, created_at))

    def ask(self, engine: Engine, operation: str, selection: Selection) -> bool:
        """Have the store count, and return whether it can."""
        if (finder := searcher_of(engine).finder) is None or selection.search.root_id:
            return False
        search, states = store_search(selection), selection.states
        if states == frozenset():
            return True
        tallies = engine.run(operation, finder.tally, search, self.by, self.step)
        if tallies is None:
            return False
        for tally in tallies:
            self.add(tally)
        if states and search.state is None:
            at = self.by.index("state")
            self.tallies = {key: each for key, each in self.tallies.items() if key[at] in states}
        return True


def _tallied(
    engine: Engine, operation: str, selection: Selection, by: Sequence[Field]
) -> dict[tuple[Any, ...], Tally]:
    groups = Tallies(by)
    if not groups.ask(engine, operation, selection):
        for record in walk(engine, operation, selection, needs_fields="error_type" in by):
            groups.count(record)
    return groups.tallies


def count_states(engine: Engine, selection: Selection) -> dict[str, int]:
    states = selection.states
    if selection.search == select({}).search and (
        states is None or searcher_of(engine).count_by_state
    ):
        counts = listing.count_by_state(engine)  # which reads an index alone
        return {state: n for state, n in counts.items() if states is None or state in states}
    tallies = _tallied(engine, "count_tasks", selection, ["state"])
    counts = {key[0]: tally.tasks for key, tally in sorted(tallies.items())}
    return {state: n for state, n in counts.items() if not is_internal(state)}


def failures(engine: Engine, selection: Selection) -> list[FailureGroup]:
    """Return the failures in groups by name and class of error, the largest group first.

    Steps that never ran are left out, since each only repeats the failure that stopped it.
    """
    own = selection.search._replace(own_failures=True)
    selection = Selection(own, {FAILURE} & (selection.states or {FAILURE}))
    groups, newest = Tallies(["name", "error_type"]), dict[Any, tuple[int, str]]()

    def offer(record: Record) -> None:
        key = groups.key_of(record)
        newest[key] = max(position(record), newest.get(key, (0, "")))

    if groups.ask(engine, "failures", selection):
        for (name, error_type, _), tally in groups.tallies.items():
            search = selection.search._replace(name=name, error_type=error_type, limit=2)
            for record in _examples(engine, search, tally.newest):
                offer(record)
    else:
        for record in walk(engine, "failures", selection, needs_fields=True):
            groups.count(record)
            offer(record)
    found = [
        FailureGroup(
            key[0] or None, key[1] or None, n, time_of(first), time_of(last), newest[key][1]
        )
        for key, (_, n, first, last, *_) in sorted(groups.tallies.items())
        if key in newest  # or all of its tasks have changed since they were counted
    ]
    return sorted(found, key=lambda group: -group.count)


def _examples(engine: Engine, search: Search, created_at: int) -> list[Record]:
    """Return a group's failures of that time, or its newest if those have changed meanwhile."""

    def newest(search: Search) -> list[Record]:
        return list(islice(walk(engine, "failures", Selection(search, [FAILURE])), 1))

    return newest(search._replace(since=created_at, until=created_at + 1)) or newest(search)


def first_failures(engine: Engine, search: Search) -> dict[tuple[str | None, ...], datetime]:
    """Return when each name and class of error first failed, whatever times the search asks for."""
    ever = search._replace(since=None, until=None, updated_since=None, updated_until=None)
    own = Selection(ever._replace(own_failures=True), [FAILURE])
    tallies = _tallied(engine, "failures", own, ["name", "error_type"])
    return {(key[0] or None, key[1] or None): time_of(each.first) for key, each in tallies.items()}


def unfinished(engine: Engine, search: Search) -> dict[str | None, Counter[str]]:
    """Count the tasks that are not ready, by name and state."""
    states = listing.possible_states(engine) - READY_STATES if is_ordered(engine) else None
    tallies = _tallied(engine, "count_tasks", Selection(search, states), ["name", "state"])
    counts = defaultdict[str | None, Counter[str]](Counter)
    for (name, state, _), tally in tallies.items():
        if not (state in READY_STATES or is_internal(state)):
            counts[name or None][state] = tally.tasks
    return dict(counts)

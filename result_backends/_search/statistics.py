"""Exact counts of tasks in groups, and percentiles of their times."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._model import (
    FAILURE,
    SUCCESS,
    Record,
    is_internal,
    position,
    run_start,
)
from result_backends._model.search import Field, Search, Tally, is_in_sample
from result_backends._search import listing
from result_backends._search.filters import Selection, select
from result_backends._search.walking import searcher_of, store_search, walk
from result_backends.meta import Duration, FailureGroup, Stats, Timing, time_of

#: The percentiles of one name come from about this many tasks at most.
SAMPLE_SIZE = 5000


class _Tallies:
    """Adds up tallies, from a store's own and from single records."""

    def __init__(self, by: Sequence[Field], step: int = 0) -> None:
        self.by, self.step = by, step
        self.tallies: dict[tuple[Any, ...], Tally] = {}

    def add(self, new: Tally) -> None:
        if old := self.tallies.get(new.key):
            ends = min(old.first, new.first), max(old.last, new.last), max(old.newest, new.newest)
            new = Tally(new.key, old.tasks + new.tasks, *ends)
        self.tallies[new.key] = new

    def key_of(self, record: Record) -> tuple[Any, ...]:
        fields = (getattr(record, name) for name in self.by)
        return *(field or "" for field in fields), _step_of(record.created_at, self.step)

    def count(self, record: Record) -> None:
        updated_at = record.updated_at
        self.add(Tally(self.key_of(record), 1, updated_at, updated_at, record.created_at))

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


def _step_of(created_at: int, step: int) -> int:
    return step and created_at - created_at % step


def count_states(engine: Engine, selection: Selection) -> dict[str, int]:
    states = selection.states
    if selection.search == select({}).search and (
        states is None or searcher_of(engine).count_by_state
    ):
        counts = listing.count_by_state(engine)  # which reads an index alone
        return {state: n for state, n in counts.items() if states is None or state in states}
    groups = _Tallies(["state"])
    if not groups.ask(engine, "count_tasks", selection):
        for record in walk(engine, "count_tasks", selection):
            groups.count(record)
    counts = {key[0]: tally.tasks for key, tally in sorted(groups.tallies.items())}
    return {state: n for state, n in counts.items() if not is_internal(state)}


def failures(engine: Engine, selection: Selection) -> list[FailureGroup]:
    """Return the failures in groups by name and class of error, the largest group first."""
    selection = Selection(selection.search, {FAILURE} & (selection.states or {FAILURE}))
    groups, newest = _Tallies(["name", "error_type"]), dict[Any, tuple[int, str]]()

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
        for key, (_, n, first, last, _) in sorted(groups.tallies.items())
        if key in newest  # or all of its tasks have changed since they were counted
    ]
    return sorted(found, key=lambda group: -group.count)


def _examples(engine: Engine, search: Search, created_at: int) -> list[Record]:
    """Return a group's failures of that time, or its newest if those have changed meanwhile."""

    def newest(search: Search) -> list[Record]:
        return list(islice(walk(engine, "failures", Selection(search, [FAILURE])), 1))

    return newest(search._replace(since=created_at, until=created_at + 1)) or newest(search)


class _Times(NamedTuple):
    created_at: int
    queued: int | None
    ran: int | None


class _Sample:
    """Holds the times of one name's tasks. The more tasks it has, the fewer of them are kept."""

    def __init__(self) -> None:
        self.one_in = 1
        self._tasks = 0
        self.times: list[_Times] = []

    def count(self, tasks: int) -> None:
        self._tasks += tasks
        while self._tasks > SAMPLE_SIZE * self.one_in:
            self.one_in *= 2
            self.times = [t for t in self.times if is_in_sample(t.created_at, self.one_in)]

    def offer(self, record: Record) -> None:
        created_at, started_at = record.created_at, record.started_at
        if started_at and is_in_sample(created_at, self.one_in):
            ran = max(0, record.updated_at - (run_start(record) or started_at))
            queued = max(0, started_at - created_at) if started_at != created_at else None
            self.times.append(_Times(created_at, queued, ran if record.state == SUCCESS else None))


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


def _timing(microseconds: Iterable[int | None], sampled: bool) -> Timing | None:
    times = sorted(each for each in microseconds if each is not None)
    if not times:
        return None
    return Timing(percentile(times, 0.5) / 1e6, percentile(times, 0.95) / 1e6, len(times), sampled)


def read_step(every: Duration | None) -> int:
    try:
        if every is not None and not 1 <= (seconds := parsing.duration(every)) <= 1e9:
            raise ValueError(f"expected a duration from 1s, such as 1h, got {every!r}")
    except ValueError as exc:
        raise ValueError(f"bad value for every: {exc}") from None
    return 0 if every is None else round(seconds * 1e6)


def stats(engine: Engine, selection: Selection, step: int) -> list[Stats]:
    """Return the counts and times of each name in each step, by name and then by time."""
    groups, samples = _Tallies(["name", "state"], step), defaultdict[str, _Sample](_Sample)
    if groups.ask(engine, "stats", selection):
        for key, tally in groups.tallies.items():
            samples[key[0]].count(tally.tasks)
        for name, sample in samples.items():
            search = selection.search._replace(name=name, sample=sample.one_in, limit=2000)
            for record in walk(engine, "stats", Selection(search, selection.states)):
                sample.offer(record)
    else:
        every = Selection(selection.search._replace(sample=1), selection.states)  # no payloads
        for record in walk(engine, "stats", every):
            groups.count(record)
            samples[record.name or ""].count(1)
            samples[record.name or ""].offer(record)
    counts = defaultdict[tuple[str, int], dict[str, int]](dict)
    for (name, state, start), tally in sorted(groups.tallies.items()):
        if not is_internal(state):
            counts[name, start][state] = tally.tasks
    times = defaultdict[tuple[str, int], list[_Times]](list)
    for name, sample in samples.items():
        for each in sample.times:
            times[name, _step_of(each.created_at, step)].append(each)
    return [
        Stats(
            name or None,
            time_of(start) if step else None,
            by_state,
            _timing((each.queued for each in times[name, start]), samples[name].one_in > 1),
            _timing((each.ran for each in times[name, start]), samples[name].one_in > 1),
        )
        for (name, start), by_state in sorted(counts.items())
    ]

"""Counts and percentiles of times, for each name and each step of time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, SUCCESS, Record, is_internal, run_start
from result_backends._model.search import Tally, is_in_sample
from result_backends._model.unsent import first_queued_at
from result_backends._search.filters import Selection
from result_backends._search.statistics import Tallies
from result_backends._search.walking import batched, walk
from result_backends.meta import Duration, Stats, Timing, time_of

#: The percentiles of one name come from about this many tasks at most.
SAMPLE_SIZE = 5000


class Times(NamedTuple):
    """Holds the microseconds that a task waited, if that is known, and that its last run took."""

    queued: int | None
    ran: int
    #: Its record, for as long as its wait depends on that of its parent.
    child: Record | None = None


class _Times(NamedTuple):
    created_at: int
    #: The start of its step.
    start: int
    state: str
    times: Times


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

    def offer(self, record: Record, start: int) -> None:
        if record.started_at and is_in_sample(record.created_at, self.one_in):
            times = times_of(record)
            self.times.append(_Times(record.created_at, start, record.state, times))


def times_of(record: Record) -> Times:
    """Return the times of a task that has started. A later step's wait is left to ``settled``."""
    started_at = record.started_at or record.updated_at
    ran = max(0, record.updated_at - (run_start(record) or started_at))
    if record.parent_id:
        return Times(None, ran, record._replace(payload=b""))
    return Times(_queue_time(record, None), ran)


def settled(engine: Engine, operation: str, sample: Iterable[Times]) -> Iterator[Times]:
    """Yield the same times, with the waits that only a parent's record can tell."""
    for batch in batched(sample):
        ids = {each.child.parent_id for each in batch if each.child and each.child.parent_id}
        parents = engine.read_many(sorted(ids), operation, heads=True) if ids else {}
        for queued, ran, child in batch:
            parent = parents.get(child.parent_id or "") if child else None
            yield Times(_queue_time(child, parent) if child else queued, ran)


def _queue_time(record: Record, parent: Record | None) -> int | None:
    started_at, queued_at = record.started_at, first_queued_at(record, parent)
    if started_at is None or queued_at is None or started_at == queued_at == record.created_at:
        return None
    return max(0, started_at - queued_at)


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


class Measured:
    """Holds the counts and times of a selection, from one reading of the store."""

    def __init__(self, engine: Engine, selection: Selection, step: int) -> None:
        self._step, self._samples = step, defaultdict[str, _Sample](_Sample)
        groups = Tallies(["name", "state"], step, selection.search.steps_of_updates)
        if groups.ask(engine, "stats", selection):
            by_name = defaultdict[str, list[Tally]](list)
            for key, tally in groups.tallies.items():
                by_name[key[0]].append(tally)
            for name, tallies in by_name.items():
                sample = self._samples[name]
                sample.count(sum(tally.tasks for tally in tallies))
                # From the oldest match on, since a filter on the time of finishing has no index.
                since = min(tally.oldest for tally in tallies)
                search = selection.search._replace(
                    name=name, since=since, sample=sample.one_in, limit=2000
                )
                for record in walk(engine, "stats", Selection(search, selection.states)):
                    sample.offer(record, groups.start_of(record))
        else:
            every = Selection(selection.search._replace(sample=1), selection.states)  # no payloads
            for record in walk(engine, "stats", every):
                groups.count(record)
                self._samples[record.name or ""].count(1)
                self._samples[record.name or ""].offer(record, groups.start_of(record))
        for sample in self._samples.values():
            known = settled(engine, "stats", [each.times for each in sample.times])
            sample.times = [
                each._replace(times=times) for each, times in zip(sample.times, known, strict=True)
            ]
        self._tallies = {k: each for k, each in groups.tallies.items() if not is_internal(k[1])}
        #: The time of the latest write that is counted.
        self.last_write = max((tally.last for tally in self._tallies.values()), default=0)

    def rows(self, in_steps: bool = True) -> list[Stats]:
        """Return the figures of each name in each step, or in all, by name and then by time."""
        in_steps &= self._step > 0
        counts = defaultdict[tuple[str, int], Counter[str]](Counter)
        for (name, state, start), tally in self._tallies.items():
            counts[name, start * in_steps][state] += tally.tasks
        times = defaultdict[tuple[str, int], list[_Times]](list)
        for name, sample in self._samples.items():
            for each in sample.times:
                times[name, each.start * in_steps].append(each)
        rows = []
        for (name, start), by_state in sorted(counts.items()):
            own, sampled = times[name, start], self._samples[name].one_in > 1
            rows.append(
                Stats(
                    name or None,
                    time_of(start) if in_steps else None,
                    dict(sorted(by_state.items())),
                    _timing((each.times.queued for each in own), sampled),
                    _timing((each.times.ran for each in own if each.state == SUCCESS), sampled),
                    _timing((each.times.ran for each in own if each.state == FAILURE), sampled),
                )
            )
        return rows


def stats(engine: Engine, selection: Selection, step: int) -> list[Stats]:
    """Return the counts and times of each name in each step, by name and then by time."""
    return Measured(engine, selection, step).rows()

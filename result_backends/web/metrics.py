"""The metrics that a scrape gets. All are gauges, since the records that they count expire."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from result_backends._model import READY_STATES, STATES
from result_backends._monitoring.census import Census
from result_backends._monitoring.readings import Reading
from result_backends._monitoring.workers import Spooled, Workers
from result_backends._runtime import clock
from result_backends._search.timings import percentile

#: The format that ``generate_latest`` writes, and that every Prometheus reads.
MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATS = {"median": 0.5, "p95": 0.95}


def _gauge(name: str, meaning: str, labels: str, rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Return a gauge. Each row has a value for each of the labels, and last the number."""
    gauge = GaugeMetricFamily(f"result_backends_{name}", meaning, labels=labels.split())
    for *values, number in sorted(rows):
        gauge.add_metric(values, number)
    return gauge


@dataclass
class Scrape:
    """Holds what is known at one scrape. A figure that is not known is left out, and is never 0."""

    is_up: bool
    can_list: bool
    tasks: Reading[Census] | None
    workers: Reading[Workers] | None
    local_spool: Reading[Spooled] | None

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield _gauge("store_up", "Whether the store answers.", "", [(self.is_up,)])
        yield _gauge("store_can_list", "Whether the store can list tasks.", "", [(self.can_list,)])
        yield from _of_readings(
            {"tasks": self.tasks, "workers": self.workers, "spool": self.local_spool}
        )
        census = self.tasks.value if self.tasks else None
        workers = self.workers.value if self.workers else None
        if census:
            yield from _of_tasks(census)
        if workers:
            rows = ("alive", workers.alive), ("lost", workers.lost)
            yield _gauge("workers", "Workers, by whether they show a sign of life.", "state", rows)
        if census and workers:
            lost = ((name, workers.lost_tasks[name]) for name in census.names)
            yield _gauge("lost_tasks", "Running tasks whose lease has lapsed.", "name", lost)
        local = self.local_spool.value if self.local_spool else None
        yield from _of_spools({"workers": workers.spooled if workers else None, "local": local})


def _of_readings(readings: Mapping[str, Reading[Any] | None]) -> Iterator[Metric]:
    known = {part: each for part, each in readings.items() if each and each.value is not None}
    yield _gauge(
        "reading_ok",
        "Whether this scrape has the figures of that part.",
        "part",
        ((part, part in known) for part in readings),
    )
    yield _gauge(
        "reading_age_seconds",
        "How long ago the reading of those figures began.",
        "part",
        ((part, clock.monotonic() - each.started_at) for part, each in known.items()),
    )
    yield _gauge(
        "reading_duration_seconds",
        "How long that reading took.",
        "part",
        ((part, each.took) for part, each in known.items()),
    )


def _of_tasks(census: Census) -> Iterator[Metric]:
    names = census.names.items()
    yield _gauge(
        "tasks",
        "Tasks that the store holds.",
        "name state",
        ((name, s, each.tasks[s]) for name, each in names for s in STATES.union(each.tasks)),
    )
    yield _gauge(
        "queued_tasks",
        "Tasks that wait for a worker.",
        "name",
        ((name, each.queued) for name, each in names),
    )
    yield _gauge(
        "oldest_queued_age_seconds",
        "How long the oldest of the queued tasks has waited.",
        "name",
        ((name, each.longest_wait / 1e6) for name, each in names),
    )
    yield _gauge("window_seconds", "How far back a task counts as recent.", "", [(census.window,)])
    yield _gauge(
        "recent_tasks",
        "Tasks that finished within the window, but for steps that failed without running.",
        "name state",
        ((name, state, each.finished[state]) for name, each in names for state in READY_STATES),
    )
    yield _gauge(
        "queue_time_seconds",
        "From sending to the first start, among recent tasks.",
        "name stat",
        _stats({name: [t for t, _ in each.times if t is not None] for name, each in names}),
    )
    yield _gauge(
        "run_time_seconds",
        "From the last start to the success or failure, among recent tasks.",
        "name stat",
        _stats({name: [t for _, t in each.times] for name, each in names}),
    )


def _stats(microseconds: Mapping[str, list[int]]) -> Iterator[tuple[str, str, float]]:
    for name, times in microseconds.items():
        if ordered := sorted(times):
            yield from ((name, s, percentile(ordered, share) / 1e6) for s, share in _STATS.items())


def _of_spools(sources: Mapping[str, Spooled | None]) -> Iterator[Metric]:
    known = [(source, each) for source, each in sources.items() if each is not None]
    yield _gauge(
        "spool_results",
        "Results that wait in the workers' spools, or in this machine's.",
        "source",
        ((source, each.results) for source, each in known),
    )
    yield _gauge(
        "spool_age_seconds",
        "How long the oldest of the spooled results has waited.",
        "source",
        ((source, each.age) for source, each in known),
    )

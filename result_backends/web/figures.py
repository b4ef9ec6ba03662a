"""``Figures``: the numbers of an overview, which are read together so that they agree."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from result_backends._display.values import shown
from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, RETRY
from result_backends._model.search import Search
from result_backends._search import listing, statistics, timings
from result_backends._search.filters import Selection
from result_backends.codec.fields import error_type_of
from result_backends.meta import Stats, Timing, decoded, parts_of
from result_backends.web import charts
from result_backends.web.period import Period

#: The errors of so many tasks that wait for a retry are read, since only a payload has them.
_MOST_RETRIES = 500


class NameRow(NamedTuple):
    """Holds one row of the table of names."""

    stats: Stats
    steps: list[Stats]
    counts: charts.Counts
    unfinished: int


def _seconds(timing: Timing | None, share: str = "median") -> float | None:
    return getattr(timing, share, None)


#: Each column of figures, with its title and what it is sorted by.
COLUMNS: dict[str, tuple[str, Callable[[NameRow], float | None]]] = {
    "finished": ("Finished", lambda row: row.counts.total),
    "failed": ("Failed", lambda row: row.counts.failed),
    "rate": ("Failure rate", lambda row: row.counts.failed_share),
    "unfinished": ("Unfinished", lambda row: row.unfinished),
    "queued": ("Queued, median", lambda row: _seconds(row.stats.queue_time)),
    "run": ("Run, median", lambda row: _seconds(row.stats.run_time)),
    "p95": ("Run, 95th", lambda row: _seconds(row.stats.run_time, "p95")),
    "failed_after": ("Failed after, 95th", lambda row: _seconds(row.stats.failed_run_time, "p95")),
}


def sorted_by(rows: list[NameRow], order: str) -> list[NameRow]:
    """Sort by name, or by a column with the largest first. A leading ``-`` reverses that."""
    column, is_reversed = order.removeprefix("-"), order.startswith("-")
    rows = sorted(rows, key=lambda row: row.stats.name or "")
    if column == "name":
        return rows[::-1] if is_reversed else rows
    figure, sign = COLUMNS[column][1], 1 if is_reversed else -1
    return sorted(rows, key=lambda row: (figure(row) is None, sign * (figure(row) or 0)))


class RetryError(NamedTuple):
    """Describes the newest task that waits for a retry after one class of error."""

    task_id: str
    text: str


class Figures:
    """Counts a finished task in the period in which it finished, and an unfinished one in any."""

    def __init__(self, engine: Engine, period: Period) -> None:
        self.period, since, of_any_time = period, period.since.isoformat(), period.search
        finished = period.query.but(finished_since=since).selection()
        stepped = Selection(finished.search._replace(steps_of_updates=True), finished.states)
        measured = timings.Measured(engine, stepped, timings.read_step(period.step))
        steps, totals = measured.rows(), measured.rows(in_steps=False)
        self.counts, self.series = charts.Counts.of(totals), charts.series(steps, period)

        # Without the tasks that have failed since those were counted.
        counted = Selection(finished.search._replace(updated_until=measured.last_write + 1))
        self.failures = statistics.failures(engine, counted) if self.counts.failed else []
        own_failures = Counter[str | None]()
        for group in self.failures:
            own_failures[group.name] += group.count
        self.counts = self.counts.with_own_failures(own_failures.total())
        self.first_failures = (
            statistics.first_failures(engine, of_any_time) if self.failures else {}
        )

        created = period.query.but(since=since).selection()
        self.created = sum(statistics.count_states(engine, created).values())
        unfinished = statistics.unfinished(engine, of_any_time)
        self.unfinished = sum(unfinished.values(), Counter[str]())
        self.retries = Counter({n: each[RETRY] for n, each in unfinished.items() if each[RETRY]})
        self.retry_errors = _retry_errors(engine, of_any_time) if self.retries else {}
        self.names = list(_name_rows(totals, steps, unfinished, own_failures))


def _name_rows(
    totals: list[Stats],
    steps: list[Stats],
    unfinished: dict[str | None, Counter[str]],
    own_failures: Counter[str | None],
) -> Iterator[NameRow]:
    steps_of = defaultdict(list)
    for row in steps:
        steps_of[row.name].append(row)
    every = {name: Stats(name, None, {}, None, None) for name in unfinished}
    for name, row in (every | {row.name: row for row in totals}).items():
        waiting = unfinished.get(name, Counter()).total()
        counts = charts.Counts.of([row]).with_own_failures(own_failures[name])
        yield NameRow(row, steps_of[name], counts, waiting)


def _retry_errors(engine: Engine, search: Search) -> dict[str | None, list[RetryError]]:
    """Return one error of each class for each name, from the newest tasks that wait for a retry."""
    errors = defaultdict[str | None, dict[str | None, RetryError]](dict)
    page = listing.list_tasks(engine, Selection(search, [RETRY]), _MOST_RETRIES, None, "small")
    for meta in page.items:
        record = parts_of(meta)[1]
        if record and record.payload == OMITTED:  # of the large ones, a name's first must do
            record = None if errors[meta.name] else engine.read_whole(record, "list_tasks")
        if (error := decoded(engine.meta(meta.task_id, record))["result"]) is not None:
            example = RetryError(meta.task_id, shown(error, brief=True))
            errors[meta.name].setdefault(error_type_of(error), example)
    return {name: list(each.values()) for name, each in errors.items()}

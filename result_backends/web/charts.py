"""Turning ``Stats`` into the numbers that the overview's charts and table draw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from result_backends._model import FAILURE, SUCCESS
from result_backends.meta import Stats


class Counts(NamedTuple):
    succeeded: int
    failed: int
    other: int

    @classmethod
    def of(cls, rows: Sequence[Stats]) -> Counts:
        states = sum((Counter(row.counts) for row in rows), Counter[str]())
        succeeded, failed = states[SUCCESS], states[FAILURE]
        return cls(succeeded, failed, states.total() - succeeded - failed)

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def failure_rate(self) -> str:
        """Return the share of failures among the tasks that ended. It is 0% only if none failed."""
        if not self.failed:
            return "0%" if self.succeeded else "-"
        share = self.failed / (self.failed + self.succeeded)
        return "<0.1%" if share < 0.001 else f"{int(1000 * share) / 10:g}%"


class Bar(NamedTuple):
    start: datetime
    end: datetime
    counts: Counts
    #: The run times of the name that was the slowest then, in seconds.
    median: float
    p95: float


class Series(NamedTuple):
    bars: list[Bar]
    #: What the full height stands for.
    most_tasks: int
    longest: float


def series(rows: Sequence[Stats], starts: Sequence[datetime], step: timedelta) -> Series:
    by_start = defaultdict(list)
    for row in rows:
        by_start[row.start].append(row)
    bars = []
    for start in starts:
        timings = [(t.p95, t.median) for row in by_start[start] if (t := row.run_time)]
        p95, median = max(timings, default=(0.0, 0.0))
        bars.append(Bar(start, start + step, Counts.of(by_start[start]), median, p95))
    return Series(bars, max(1, *(b.counts.total for b in bars)), max(1e-6, *(b.p95 for b in bars)))

"""Turning ``Stats`` into the numbers that the overview's charts and table draw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from result_backends._display.words import percent
from result_backends._model import FAILURE, REVOKED, SUCCESS
from result_backends.meta import Stats
from result_backends.web.period import Period


class Counts(NamedTuple):
    succeeded: int
    failed: int
    revoked: int
    #: How many of the failed are steps that never ran.
    never_ran: int = 0

    @classmethod
    def of(cls, rows: Sequence[Stats]) -> Counts:
        states = sum((Counter(row.counts) for row in rows), Counter[str]())
        return cls(states[SUCCESS], states[FAILURE], states[REVOKED])

    def with_own_failures(self, count: int) -> Counts:
        """Return these counts, given that only so many of the failed tasks ran."""
        return self._replace(never_ran=max(0, self.failed - count))

    @property
    def total(self) -> int:
        return self.succeeded + self.failed + self.revoked

    @property
    def failed_share(self) -> float | None:
        failed = self.failed - self.never_ran
        return failed / ended if (ended := failed + self.succeeded) else None

    @property
    def failure_rate(self) -> str:
        """Return the share of failures among the tasks that ran. It is 0% only if none failed."""
        if (share := self.failed_share) is None:
            return "-"
        return "<0.1%" if 0 < share < 0.001 else percent(share, 1, 1)


class Bar(NamedTuple):
    start: datetime
    #: It is None for the last bar.
    end: datetime | None
    counts: Counts
    #: The run times of the name that was the slowest then, to succeed or to fail, in seconds.
    median: float
    p95: float


class Series(NamedTuple):
    bars: list[Bar]
    #: What the full height stands for.
    most_tasks: int
    longest: float


def series(rows: Sequence[Stats], period: Period) -> Series:
    """Return a bar for each step. The last also takes what a worker's clock has put after it."""
    by_start, last = defaultdict(list), period.starts[-1]
    for row in rows:
        by_start[min(row.start or last, last)].append(row)
    bars = []
    for start in period.starts:
        own = by_start[start]
        timings = [(t.p95, t.median) for r in own for t in (r.run_time, r.failed_run_time) if t]
        p95, median = max(timings, default=(0.0, 0.0))
        end = None if start == last else start + period.step
        bars.append(Bar(max(start, period.since), end, Counts.of(own), median, p95))
    return Series(bars, max(1, *(b.counts.total for b in bars)), max(1e-6, *(b.p95 for b in bars)))

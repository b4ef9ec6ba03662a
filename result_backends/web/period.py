"""``Period``: the time and the tasks that an overview is about."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from result_backends._display.query import TaskQuery, exactly
from result_backends.meta import EPOCH

#: Each period's number of bars, and the seconds of one.
PERIODS = {
    "5m": (60, 5),
    "15m": (60, 15),
    "1h": (60, 60),
    "6h": (72, 300),
    "24h": (48, 1800),
    "7d": (56, 3 * 3600),
    "30d": (60, 12 * 3600),
}


class Period:
    """Runs from exactly so long ago until now. Bars follow the clock, so its ends cut two short."""

    def __init__(self, params: Mapping[str, str]) -> None:
        self.label = params.get("period", "1h")
        if self.label not in PERIODS:
            raise ValueError(f"a period is one of {', '.join(PERIODS)}")
        bars, seconds = PERIODS[self.label]
        nameless = params.get("without") == "name"
        self.query = TaskQuery(exactly(name=None) if nameless else {"name": params.get("name", "")})
        #: It takes the chosen name's tasks, of any time.
        self.search = self.query.selection().search
        now, self.step = datetime.now(UTC), timedelta(seconds=seconds)
        self.since = now - bars * self.step
        first = EPOCH + (self.since - EPOCH) // self.step * self.step
        self.starts = [first + n * self.step for n in range(bars + 1)]

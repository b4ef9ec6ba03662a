"""The overview. Its page is quick, and each part that may be slow is fetched after it."""

from __future__ import annotations

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from starlette.responses import Response

from result_backends._search import statistics
from result_backends._search.filters import select
from result_backends._upkeep import sweeping
from result_backends.errors import UnsupportedOperation
from result_backends.meta import EPOCH
from result_backends.web import charts
from result_backends.web.visit import Visit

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
_MOST_ROWS = 50


class _Period:
    def __init__(self, visit: Visit) -> None:
        self.label = visit.params.get("period", "1h")
        if self.label not in PERIODS:
            raise ValueError(f"a period is one of {', '.join(PERIODS)}")
        bars, seconds = PERIODS[self.label]
        self.name, self.step = visit.params.get("name"), timedelta(seconds=seconds)
        last = EPOCH + (datetime.now(UTC) - EPOCH) // self.step * self.step
        self.starts = [last - n * self.step for n in reversed(range(bars))]
        self.since = self.starts[0].isoformat()


def page(visit: Visit) -> Response:
    backend = visit.site.viewer.backend
    if "listing" not in backend.capabilities:
        raise UnsupportedOperation(f"the {backend.store_name} store cannot list its records")
    return visit.page("overview.html", period=_Period(visit), periods=PERIODS)


def activity(visit: Visit) -> Response:
    viewer, period = visit.site.viewer, _Period(visit)

    def ask() -> dict[str, Any]:
        wanted = select({"since": period.since, "name": period.name})
        steps = statistics.stats(viewer.engine, wanted, statistics.read_step(period.step))
        totals = statistics.stats(viewer.engine, wanted, 0)
        by_name = defaultdict(list)
        for row in steps:
            by_name[row.name].append(row)
        ranked = sorted(totals, key=lambda row: -sum(row.counts.values()))
        return {
            "period": period,
            "counts": charts.Counts.of(totals),
            "series": charts.series(steps, period.starts, period.step),
            "names": [
                (
                    row,
                    charts.Counts.of([row]),
                    charts.series(by_name[row.name], period.starts, period.step),
                )
                for row in ranked[:_MOST_ROWS]
            ],
            "more": len(ranked[_MOST_ROWS:]),
        }

    return visit.page("activity.html", **viewer.kept(("activity", period.label, period.name), ask))


def failures(visit: Visit) -> Response:
    viewer, period = visit.site.viewer, _Period(visit)
    wanted = select({"finished_since": period.since, "name": period.name})
    groups = viewer.kept(
        ("failures", period.label, period.name), lambda: statistics.failures(viewer.engine, wanted)
    )
    more = len(groups[_MOST_ROWS:])
    return visit.page("failures.html", period=period, groups=groups[:_MOST_ROWS], more=more)


def lapsed(visit: Visit) -> Response:
    engine = visit.site.viewer.engine

    def ask() -> list[Any]:
        found = islice(sweeping.with_lapsed_leases(engine), _MOST_ROWS + 1)
        return [engine.meta(record.task_id, record) for record, _ in found]

    metas = visit.site.viewer.kept("lapsed", ask) if engine.store.traits.whole_records else []
    return visit.page("lapsed.html", metas=metas[:_MOST_ROWS], more=len(metas) > _MOST_ROWS)

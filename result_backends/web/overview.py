"""The overview. Its page is quick, and each part that may be slow is fetched after it."""

from __future__ import annotations

from functools import partial
from itertools import islice

from starlette.responses import Response

from result_backends._upkeep import sweeping
from result_backends.errors import UnsupportedOperation
from result_backends.meta import TaskMeta
from result_backends.web import charts
from result_backends.web.figures import COLUMNS, Figures, sorted_by
from result_backends.web.period import PERIODS, Period
from result_backends.web.visit import Visit

#: A table has so many rows, until the reader asks for all.
_FIRST_ROWS = 50


class _View:
    """Holds the reader's checked choices, which each link of the overview keeps."""

    def __init__(self, visit: Visit) -> None:
        self._visit, params = visit, visit.params
        self.period = Period(params)
        self.order = params.get("sort", "finished")
        if self.order.removeprefix("-") not in ("name", *COLUMNS):
            raise ValueError(f"sort is one of name, {', '.join(COLUMNS)}")
        self.most = None if params.get("all") else _FIRST_ROWS

    def link(self, path: str = "/", /, **changes: str | None) -> str:
        keys = "period", "name", "without", "sort", "all"
        return self._visit.url(path, **{key: self._visit.params.get(key) for key in keys} | changes)


def page(visit: Visit) -> Response:
    backend = visit.site.viewer.backend
    if "listing" not in backend.capabilities:
        raise UnsupportedOperation(f"the {backend.store_name} store cannot list its records")
    return visit.page("overview.html", periods=PERIODS, view=_View(visit))


def activity(visit: Visit) -> Response:
    viewer, view = visit.site.viewer, _View(visit)
    period = view.period
    question = "activity", period.label, *period.query.given.items()
    figures = viewer.kept(question, lambda: Figures(viewer.engine, period))
    return visit.page(
        "activity.html",
        figures=figures,
        period=figures.period,
        names=sorted_by(figures.names, view.order),
        columns=COLUMNS,
        trend_of=partial(charts.series, period=figures.period),
        view=view,
    )


def lapsed(visit: Visit) -> Response:
    viewer, view = visit.site.viewer, _View(visit)
    engine, period, most = viewer.engine, view.period, view.most

    def ask() -> list[TaskMeta]:
        lost = (record for record, _ in sweeping.with_lapsed_leases(engine))
        found = islice(filter(period.search.matches_head, lost), most and most + 1)
        return [engine.meta(record.task_id, record) for record in found]

    question = "lapsed", most, *period.query.given.items()
    metas = viewer.kept(question, ask) if engine.store.traits.whole_records else []
    return visit.page("lapsed.html", metas=metas, view=view)

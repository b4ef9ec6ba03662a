"""Retry, cancel and delete: first a confirmation, then the work and its report."""

from __future__ import annotations

from collections.abc import Iterator

from starlette.responses import Response

from result_backends._display.orders import Order, Report
from result_backends._display.query import TaskQuery
from result_backends.web.safety import Forbidden
from result_backends.web.visit import Visit


def _order(visit: Visit) -> Order:
    if visit.site.read_only:
        raise Forbidden("This dashboard is read-only.")
    return Order(visit.site.viewer.trusting, visit.site.broker, visit.form)


def _way_back(visit: Visit, order: Order, after_acting: bool = False) -> str:
    if task_id := order.task_to_return_to(visit.params, after_acting):
        return visit.url("/task", id=task_id)
    return visit.url("/tasks", **TaskQuery(visit.params).given)


def confirm(visit: Visit) -> Response:
    order = _order(visit)
    shown = {"preview": order.preview(), "order": order, "origin": dict(visit.params)}
    return visit.page("confirm.html", back=_way_back(visit, order), **shown)


def act(visit: Visit) -> Response:
    order = _order(visit)
    targets = order.targets()
    report = Report(len(targets))

    def work() -> Iterator[int]:
        yield from order.carry_out(targets, report)
        visit.site.viewer.forget_answers()

    back = _way_back(visit, order, after_acting=True)
    return visit.streamed_page("report.html", order=order, report=report, work=work(), back=back)

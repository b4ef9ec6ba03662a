"""Retry, cancel and delete: first a confirmation, then the work and its report."""

from __future__ import annotations

from collections.abc import Iterator

from starlette.responses import Response

from result_backends._display.orders import Order
from result_backends._display.query import TaskQuery
from result_backends.web.safety import Forbidden
from result_backends.web.visit import Visit


def _order(visit: Visit) -> Order:
    if visit.site.read_only:
        raise Forbidden("This dashboard is read-only.")
    return Order(visit.site.viewer.trusting, visit.site.broker, visit.form)


def _way_back(visit: Visit, to_the_list: bool = False) -> str:
    """Return the address of the page where the action began, as the form's own address tells."""
    if (task_id := visit.params.get("task")) and not to_the_list:
        return visit.url("/task", id=task_id)
    if (task_id := visit.params.get("workflow")) and not to_the_list:
        return visit.url("/workflow", id=task_id)
    return visit.url("/tasks", **TaskQuery(visit.params).given)


def without_a_form(visit: Visit) -> Response:
    """Lead back to the list, since a sign-in between two steps has dropped the form."""
    return visit.redirect("/tasks", **TaskQuery(visit.params).given)


def confirm(visit: Visit) -> Response:
    order = _order(visit)
    needs_app = order.action == "retry" or (order.action == "cancel" and visit.site.broker)
    preview = order.preview("result-backends -A yourapp" if needs_app else "result-backends")
    shown = {"preview": preview, "order": order, "origin": dict(visit.params)}
    return visit.page("confirm.html", back=_way_back(visit), **shown)


def act(visit: Visit) -> Response:
    order = _order(visit)
    report = order.confirmed()

    def work() -> Iterator[int]:
        yield from order.carry_out(report)
        visit.site.viewer.forget_answers()

    back = _way_back(visit, to_the_list=order.action == "forget")
    return visit.streamed_page("report.html", order=order, report=report, work=work(), back=back)

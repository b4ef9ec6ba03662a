"""The admin's pages, on the dashboard's queries and actions."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.utils import timezone

from result_backends._display import values
from result_backends._display.orders import VERBS, Order, Report
from result_backends._display.query import LABELS, TIMES, TaskQuery
from result_backends._display.viewer import states_in_order
from result_backends._display.words import counted, printable, sentence
from result_backends.errors import UnsupportedOperation
from result_backends.integrations.django.models import Task
from result_backends.integrations.django.visit import Visit
from result_backends.meta import Page, TaskMeta, decoded

_PERIODS = {"": "Any time", "1h": "Past hour", "24h": "Past 24 hours", "7d": "Past 7 days"}
_MOST_REASONS = 10


class Choice(NamedTuple):
    label: str
    url: str
    selected: bool
    number: int | None = None


def _query(visit: Visit) -> TaskQuery:
    """Times that name no zone are in the one that the admin shows."""
    return TaskQuery(visit.params).in_zone(timezone.get_current_timezone())


def _periodic_task(meta: TaskMeta) -> str:
    return str((decoded(meta)["extra"] or {}).get("periodic_task_name") or "")


def tasks(visit: Visit) -> HttpResponse:
    viewer, typed, params = visit.viewer, TaskQuery(visit.params), visit.params
    if task_id := viewer.id_in(params.get("q", "")):
        return visit.redirect(visit.url("detail", id=task_id))
    query, counting, status = _query(visit), params.get("counts"), 200
    page, counts, mistake = Page([], None), {}, None
    try:
        page = viewer.page(query, params.get("cursor"))
        counts = viewer.counts(query) if counting else {}  # on request, as they read every match
    except (ValueError, UnsupportedOperation) as exc:
        mistake, status = str(exc), 400 if isinstance(exc, ValueError) else 200

    def link(**changes: str | None) -> str:
        return visit.url("changelist", **{"counts": counting, **typed.given, **changes})

    def choice(name: str, value: str, label: str, number: int | None = None) -> Choice:
        return Choice(label, link(**{name: value}), typed.given.get(name, "") == value, number)

    seen = [*counts, *(meta.status for meta in page.items), *filter(None, [params.get("state")])]
    states = [choice("state", state, state, counts.get(state)) for state in states_in_order(seen)]
    rows = [(meta, _periodic_task(meta)) for meta in page.items]
    return visit.page(
        "tasks",
        "Tasks",
        status,
        rows=rows,
        any_periodic=any(periodic for _, periodic in rows),
        mistake=mistake,
        query=query.given,
        typed=typed.given,
        groups={
            "state": [
                choice("state", "", "All", sum(counts.values()) if counts else None),
                *states,
            ],
            "creation": [choice("since", age, label) for age, label in _PERIODS.items()],
        },
        fields=[
            (name, label, typed.given.get(name, ""), name in TIMES)
            for name, label in LABELS.items()
            if name not in ("q", "state")
        ],
        counts_link=link(counts=None if counting else "1"),
        confirm_link=visit.url("confirm", **typed.given),
        newest_link=params.get("cursor") and link(),
        older_link=page.next_cursor and link(cursor=page.next_cursor),
    )


def task(visit: Visit) -> HttpResponse:
    """A POST asks for a format that can run code, such as pickle."""
    trusted = visit.request.method == "POST"
    view = visit.viewer.task(visit.params.get("id", ""), trusted)
    if not view.meta.exists:
        return _no_such_task(visit)
    title = printable(view.meta.name or view.meta.task_id)
    # As pairs, since a template would take a key named "items" for the method.
    return visit.page("task", title, task=view, meta=view.meta, extra=list(view.extra.items()))


def _no_such_task(visit: Visit) -> HttpResponse:
    cause = "It has expired or been deleted, or it is still in its queue."
    return visit.problem(404, "No such task", cause)


def from_the_log(visit: Visit, object_id: str) -> HttpResponse:
    return visit.redirect(visit.url("detail", id=unquote(object_id)))


def download(visit: Visit) -> HttpResponse:
    meta = visit.viewer.meta(visit.params.get("id", ""), visit.request.method == "POST")
    if not meta.exists:
        return _no_such_task(visit)
    data, headers = values.download(meta)
    return HttpResponse(data, headers=headers)


def _order(visit: Visit) -> Order:
    """From the body of a POST alone, which Django has checked for forgery."""
    form = visit.request.POST
    if form.get("action") in VERBS.keys() - visit.allowed:
        raise PermissionDenied
    return Order(visit.viewer.trusting, visit.broker(), form)


def _way_back(visit: Visit, order: Order, after_acting: bool = False) -> str:
    if task_id := order.task_to_return_to(visit.params, after_acting):
        return visit.url("detail", id=task_id)
    return visit.url("changelist", **TaskQuery(visit.params).given)


def confirm(visit: Visit) -> HttpResponse:
    order = _order(visit)
    preview = order.preview()
    left = {outcome.task_id for outcome in preview.left}
    question = f"{order.verb} {counted(preview.done, 'task')}?"
    return visit.page(
        "confirm",
        question if preview.done else f"No task to {order.verb.lower()}",
        order=order,
        preview=preview,
        chosen=[task_id for task_id in order.task_ids if task_id not in left],
        filters=[
            (LABELS[name], text)
            for name, text in TaskQuery(visit.request.POST.dict()).given.items()
        ],
        act_link=visit.url("act", **visit.params),
        back=_way_back(visit, order),
    )


def act(visit: Visit) -> HttpResponse:
    order, request = _order(visit), visit.request
    targets = order.targets()
    report = Report(len(targets))
    deque(order.carry_out(targets, report), maxlen=0)
    visit.viewer.forget_answers()
    if report.done:
        _log(visit, order, summary := f"{order.past} {counted(report.done, 'task')}")
        messages.success(request, f"{summary}.")
    for reason, number in report.reasons.most_common(_MOST_REASONS):
        messages.warning(request, printable(f"Left {counted(number, 'task')}: {reason}."))
    if report.problem:
        to_go = report.total - report.seen
        messages.error(request, f"It stopped with {to_go:,} to go. {sentence(report.problem)}")
    return visit.redirect(_way_back(visit, order, after_acting=True))


def _log(visit: Visit, order: Order, summary: str) -> None:
    """One entry in the admin's log for the whole action."""
    task_ids = list(map(printable, order.task_ids))
    only = task_ids[0] if len(task_ids) == 1 else ""
    LogEntry.objects.create(
        user_id=visit.request.user.pk,
        content_type=get_content_type_for_model(Task()),
        object_id=only,
        object_repr=(f"{order.past} {only}" if only else summary)[:200],
        action_flag=DELETION if order.action == "forget" else CHANGE,
        change_message=printable(f"{summary}: {order.query.given if order.query else task_ids}"),
    )

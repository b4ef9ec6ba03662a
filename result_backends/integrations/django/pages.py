"""The admin's pages, on the dashboard's queries and actions."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from django.conf import settings
from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.utils import timezone

from result_backends._display import values
from result_backends._display.confirmation import LONGEST_FIELD
from result_backends._display.orders import VERBS, Order, Report, obstacle_to_retry
from result_backends._display.query import CARRIED, FIELDS, LABELS, TIMES, TaskQuery
from result_backends._display.viewer import states_in_order
from result_backends._display.words import counted, printable
from result_backends.errors import UnsupportedOperation
from result_backends.integrations.django.models import Task
from result_backends.integrations.django.visit import AdminVisit
from result_backends.meta import Page

_PERIODS = {"": "Any time", "1h": "Past hour", "24h": "Past 24 hours", "7d": "Past 7 days"}
_MOST_IN_A_MESSAGE, _MOST_IN_THE_LOG = 5, 200
#: Bytes, for a confirmation's action and CSRF token.
_REST_OF_FORM = 500


class Choice(NamedTuple):
    label: str
    url: str
    selected: bool
    number: int | None = None


def _query(visit: AdminVisit) -> TaskQuery:
    """Return the request's filters, with times in the admin's zone unless they name one."""
    return TaskQuery(visit.params).in_zone(timezone.get_current_timezone())


def tasks(visit: AdminVisit) -> HttpResponse:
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
    return visit.page(
        "tasks",
        "Tasks",
        status,
        rows=page.items,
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
            for name, label in FIELDS.items()
        ],
        carried=[(name, typed.given[name]) for name in CARRIED if name in typed.given],
        counts_link=link(counts=None if counting else "1"),
        confirm_link=visit.url("confirm", **typed.given),
        newest_link=params.get("cursor") and link(),
        older_link=page.next_cursor and link(cursor=page.next_cursor),
    )


def task(visit: AdminVisit) -> HttpResponse:
    """Show one task. Only a POST decodes a format that can run code, such as pickle."""
    trusted = visit.request.method == "POST"
    view = visit.viewer.task(visit.params.get("id", ""), trusted)
    if not view.meta.exists:
        return _no_such_task(visit)
    title = printable(view.meta.name or view.meta.task_id)
    obstacle = None
    if "retry" in visit.allowed and (broker := visit.broker()):
        engine = visit.viewer.trusting if trusted else visit.viewer.engine
        obstacle = obstacle_to_retry(engine, broker, view)
    # As pairs, since a template would take a key named "items" for the method.
    extra = list(view.extra.items())
    return visit.page(
        "task",
        title,
        task=view,
        meta=view.meta,
        history=view.history,
        extra=extra,
        obstacle=obstacle,
    )


def workflow(visit: AdminVisit) -> HttpResponse:
    view = visit.viewer.workflow(task_id := visit.params.get("id", ""))
    if not view.rows:
        return _no_such_task(visit)
    return visit.page(
        "workflow", f"Workflow {printable(view.root_id)}", workflow=view, task_id=task_id
    )


def _no_such_task(visit: AdminVisit) -> HttpResponse:
    cause = "It has expired or been deleted, or it is still in its queue."
    return visit.problem(404, "No such task", cause)


def from_the_log(visit: AdminVisit, object_id: str) -> HttpResponse:
    return visit.redirect(visit.url("detail", id=unquote(object_id)))


def download(visit: AdminVisit) -> HttpResponse:
    meta = visit.viewer.meta(visit.params.get("id", ""), visit.request.method == "POST")
    if not meta.exists:
        return _no_such_task(visit)
    data, headers = values.download(meta)
    return HttpResponse(data, headers=headers)


def _order(visit: AdminVisit) -> Order:
    """Return the order in the body of a POST, which Django has checked for forgery."""
    form = visit.request.POST
    if form.get("action") in VERBS.keys() - visit.allowed:
        raise PermissionDenied
    return Order(visit.viewer.trusting, visit.broker(), form)


def _way_back(visit: AdminVisit, to_the_list: bool = False) -> str:
    """Return the address of the page where the action began, as the form's own address tells."""
    if (task_id := visit.params.get("task")) and not to_the_list:
        return visit.url("detail", id=task_id)
    if (task_id := visit.params.get("workflow")) and not to_the_list:
        return visit.url("workflow", id=task_id)
    return visit.url("changelist", **TaskQuery(visit.params).given)


def _without_a_form(visit: AdminVisit) -> HttpResponse:
    """Lead back to the list, since a sign-in between two steps has dropped the form."""
    messages.warning(visit.request, "Nothing was changed. Choose the tasks again.")
    return visit.redirect(_way_back(visit, to_the_list=True))


def confirm(visit: AdminVisit) -> HttpResponse:
    if visit.request.method != "POST":
        return _without_a_form(visit)
    order = _order(visit)
    room = (settings.DATA_UPLOAD_MAX_MEMORY_SIZE or 2 * LONGEST_FIELD) - _REST_OF_FORM
    preview = order.preview("manage.py result_backends", min(room, LONGEST_FIELD))
    question = f"{order.verb} {counted(len(preview.targets), 'task')}?"
    filters = order.query.given if order.query else {}
    return visit.page(
        "confirm",
        question if preview.targets else f"No task to {order.verb.lower()}",
        order=order,
        preview=preview,
        filters=[(LABELS[name], text) for name, text in filters.items()],
        act_link=visit.url("act", **visit.params),
        back=_way_back(visit),
    )


def act(visit: AdminVisit) -> HttpResponse:
    if visit.request.method != "POST":
        return _without_a_form(visit)
    order, request = _order(visit), visit.request
    report = order.confirmed()
    deque(order.carry_out(report), maxlen=0)
    visit.viewer.forget_answers()
    if report.changed:
        _log(visit, order, report)
    level = messages.SUCCESS if report.done else messages.WARNING
    summary = f"{order.headline(report)}. {order.repeats(report) or ''}"
    messages.add_message(request, level, summary.strip())
    for reason, number in report.left.reasons:
        task_ids = [each.task_id for each in report.left.outcomes if each.reason == reason]
        which = f" ({_some(task_ids, _MOST_IN_A_MESSAGE)})" if task_ids else ""
        messages.warning(request, printable(f"Left {counted(number, 'task')}{which}: {reason}."))
    if stoppage := order.stoppage(report):
        messages.error(request, f"{stoppage} Go back and confirm again to go on.")
    return visit.redirect(_way_back(visit, to_the_list=order.action == "forget"))


def _some(task_ids: list[str], most: int) -> str:
    more = f" and {len(task_ids) - most:,} more" if len(task_ids) > most else ""
    return printable(", ".join(task_ids[:most])) + more


def _log(visit: AdminVisit, order: Order, report: Report) -> None:
    """Add one entry to the admin's log for the tasks that this request has changed."""
    task_ids = report.changed
    summary = f"{order.past} {counted(len(task_ids), 'task')}"
    only = printable(task_ids[0]) if len(task_ids) == 1 else ""
    LogEntry.objects.create(
        user_id=visit.request.user.pk,
        content_type=get_content_type_for_model(Task()),
        object_id=only,
        object_repr=(f"{order.past} {only}" if only else summary)[:200],
        action_flag=DELETION if order.action == "forget" else CHANGE,
        change_message=f"{summary}: {_some(task_ids, _MOST_IN_THE_LOG)}",
    )

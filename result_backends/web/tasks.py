"""The list of tasks, and one task."""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta, timezone, tzinfo
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from starlette.responses import Response

from result_backends._display import values
from result_backends._display.orders import obstacle_to_retry
from result_backends._display.query import TaskQuery
from result_backends._display.viewer import states_in_order
from result_backends.meta import Page
from result_backends.web.visit import Visit


def _zone(visit: Visit) -> tzinfo:
    """Return the browser's zone by its name, or where that is unknown here by its offset."""
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(visit.params["zone"])
    try:
        return timezone(timedelta(minutes=int(visit.params.get("offset", ""))))
    except (ValueError, OverflowError):
        raise ValueError("zone is a name such as Europe/Paris") from None


def page(visit: Visit) -> Response:
    viewer, query = visit.site.viewer, TaskQuery(visit.params)
    cursor = visit.params.get("cursor")
    if task_id := viewer.id_in(visit.params.get("q", "")):
        return visit.redirect("/task", id=task_id)
    if "zone" in visit.params:  # the address is to mean the same to every reader
        return visit.redirect("/tasks", **query.in_zone(_zone(visit)).given)
    try:
        found, mistake = viewer.page(query, cursor), None
    except ValueError as exc:
        found, mistake = Page([], None), str(exc)
    chosen = [query.given["state"]] if "state" in query.given else []
    counts = dict.fromkeys(states_in_order(chosen))  # they follow, as they may be slow
    shown = {"query": query, "page": found, "cursor": cursor, "counts": counts, "mistake": mistake}
    meant = None if mistake or found.items else viewer.state_meant(query)
    return visit.page("tasks.html", 400 if mistake else 200, meant=meant, **shown)


def rows(visit: Visit) -> Response:
    """Show these tasks as rows, for a list that holds them although they have left its page."""
    task_ids = [unquote(each, errors="surrogatepass") for each in visit.params.getlist("id")]
    return visit.page("rows.html", metas=visit.site.viewer.heads(task_ids))


def tabs(visit: Visit) -> Response:
    query = TaskQuery(visit.params)
    return visit.page("tabs.html", query=query, counts=visit.site.viewer.counts(query))


def one(visit: Visit, trusted: bool = False) -> Response:
    site = visit.site
    task = site.viewer.task(visit.params.get("id", ""), trusted)
    engine = site.viewer.trusting if trusted else site.viewer.engine
    obstacle = None if site.read_only else obstacle_to_retry(engine, site.broker, task)
    shown = {"task": task, "trusted": trusted, "obstacle": obstacle}
    return visit.page("task.html", 200 if task.meta.exists else 404, **shown)


def download(visit: Visit, trusted: bool = False) -> Response:
    meta = visit.site.viewer.meta(visit.params.get("id", ""), trusted)
    if not meta.exists:
        return visit.problem(404, "No such task", "It has expired or been deleted.")
    data, headers = values.download(meta)
    return Response(data, 200, headers)

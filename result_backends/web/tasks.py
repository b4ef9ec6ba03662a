"""The list of tasks, and one task."""

from __future__ import annotations

import json

from starlette.responses import Response

from result_backends._display.query import TaskQuery
from result_backends._display.viewer import states_in_order
from result_backends.codec.jsonable import jsonable
from result_backends.errors import DecodeError
from result_backends.meta import Page
from result_backends.web.visit import Visit


def page(visit: Visit) -> Response:
    viewer, query = visit.site.viewer, TaskQuery(visit.params)
    cursor, text = visit.params.get("cursor"), visit.params.get("q", "")
    for task_id in dict.fromkeys([text, text.strip()]):
        if viewer.exists(task_id):
            return visit.redirect("/task", id=task_id)
    try:
        found, mistake = viewer.page(query, cursor), None
    except ValueError as exc:
        found, mistake = Page([], None), str(exc)
    chosen = [query.given["state"]] if "state" in query.given else []
    counts = dict.fromkeys(states_in_order(chosen))  # they follow, as they may be slow
    shown = {"query": query, "page": found, "cursor": cursor, "counts": counts, "mistake": mistake}
    return visit.page("tasks.html", 400 if mistake else 200, **shown)


def tabs(visit: Visit) -> Response:
    query = TaskQuery(visit.params)
    return visit.page("tabs.html", query=query, counts=visit.site.viewer.counts(query))


def one(visit: Visit, trusted: bool = False) -> Response:
    task = visit.site.viewer.task(visit.params.get("id", ""), trusted)
    return visit.page("task.html", 200 if task.meta.exists else 404, task=task, trusted=trusted)


def download(visit: Visit, trusted: bool = False) -> Response:
    meta = visit.site.viewer.meta(visit.params.get("id", ""), trusted)
    if not meta.exists:
        return visit.problem(404, "No such task", "It has expired or been deleted.")
    try:
        value = meta.result
    except DecodeError as exc:
        raise ValueError(str(exc)) from None
    if isinstance(value, bytes):
        data, suffix = value, "bin"
    elif isinstance(value, str):
        data, suffix = value.encode(errors="backslashreplace"), "txt"
    else:
        data, suffix = json.dumps(jsonable(value)).encode(), "json"
    headers = {
        "Content-Disposition": f'attachment; filename="result.{suffix}"',
        "Cache-Control": "no-store",
    }
    return Response(data, 200, headers, "application/octet-stream")

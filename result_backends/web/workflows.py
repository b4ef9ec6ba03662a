"""A workflow's page."""

from __future__ import annotations

from starlette.responses import Response

from result_backends.web.visit import Visit


def page(visit: Visit) -> Response:
    workflow = visit.site.viewer.workflow(task_id := visit.params.get("id", ""))
    status = 200 if workflow.rows else 404
    return visit.page("workflow.html", status, workflow=workflow, task_id=task_id)

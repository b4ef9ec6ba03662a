"""Putting the dashboard together: its routes, and the one way that every request takes."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from result_backends._display.viewer import Viewer
from result_backends.aio.backend import AsyncBackend, sync_of
from result_backends.backend import Backend
from result_backends.errors import BackendError, UnsupportedOperation
from result_backends.integrations._apps import broker_for
from result_backends.web import acting, overview, safety, tasks, workflows
from result_backends.web.monitoring import HEALTH_PATH, METRICS_PATH, Monitoring
from result_backends.web.visit import Site, Visit

Authorize = Callable[[Request], bool | Awaitable[bool]]
Page = Callable[[Visit], Response]

_PAGES: dict[tuple[str, str], Page] = {
    ("GET", "/"): overview.page,
    ("GET", "/part/activity"): overview.activity,
    ("GET", "/part/lapsed"): overview.lapsed,
    ("GET", "/tasks"): tasks.page,
    ("GET", "/part/tabs"): tasks.tabs,
    ("GET", "/part/rows"): tasks.rows,
    ("GET", "/task"): tasks.one,
    ("GET", "/workflow"): workflows.page,
    ("GET", "/download"): tasks.download,
    ("POST", "/task"): partial(tasks.one, trusted=True),
    ("POST", "/download"): partial(tasks.download, trusted=True),
    ("POST", "/confirm"): acting.confirm,
    ("POST", "/act"): acting.act,
    ("GET", "/confirm"): acting.without_a_form,
    ("GET", "/act"): acting.without_a_form,
}


def create_app(
    backend: Backend | AsyncBackend,
    *,
    authorize: Authorize,
    read_only: bool = False,
    app: Any = None,
    celery: Any = None,
) -> ASGIApp:
    """Return the dashboard, to mount under any prefix.

    Args:
        backend: The store to show.
        authorize: Takes each of Starlette's requests, and returns whether to answer it. It may be
            a coroutine function. It guards ``/metrics`` too, and is not asked about ``/healthz``.
        read_only: Refuse to retry, cancel or delete.
        app: The Celery or Procrastinate app. With it tasks can be run again.
        celery: Another name for ``app``.
    """
    if not isinstance(backend, Backend | AsyncBackend):
        raise TypeError("create_app takes a backend: Backend.from_url(url), or app.backend.store")
    if not callable(authorize):
        raise TypeError("authorize is a function that takes a request and returns a bool")
    if app is not None and celery is not None:
        raise TypeError("give app or celery, not both")
    app = celery if app is None else app
    broker = None if app is None else broker_for(app)
    return app_for(Site(Viewer(sync_of(backend)), broker, read_only), authorize)


def app_for(site: Site, authorize: Authorize) -> ASGIApp:
    routes = [
        Route(path, partial(_answer, site, authorize, page), methods=[method])
        for (method, path), page in _PAGES.items()
    ]
    monitoring = Monitoring(site.viewer.engine)
    routes += [
        Route(HEALTH_PATH, monitoring.health),
        Route(METRICS_PATH, partial(_scrape, monitoring, authorize)),
    ]
    static = StaticFiles(directory=Path(__file__).with_name("static"))
    return safety.with_headers(Starlette(routes=[*routes, Mount("/static", static)]))


async def _is_allowed(authorize: Authorize, request: Request) -> bool:
    allowed = await run_in_threadpool(authorize, request)
    return await allowed if inspect.isawaitable(allowed) else allowed


async def _scrape(monitoring: Monitoring, authorize: Authorize, request: Request) -> Response:
    if not await _is_allowed(authorize, request):
        return PlainTextResponse("You may not see these metrics.\n", 403)
    return await monitoring.metrics()


async def _answer(site: Site, authorize: Authorize, page: Page, request: Request) -> Response:
    if not await _is_allowed(authorize, request):
        return Visit(None, request).problem(403, "Not allowed", "You may not see this dashboard.")
    visit = Visit(site, request)
    try:
        if request.method == "POST":
            visit.form = await safety.checked_form(request, site.hosts)
        return await run_in_threadpool(_checked, page, visit)
    except safety.Forbidden as exc:
        return visit.problem(403, "Not allowed", str(exc))
    except UnsupportedOperation as exc:
        return visit.problem(501, "This store cannot do that", str(exc), "search")
    except BackendError as exc:
        kind = "outage" if request.method == "GET" else None  # no form is sent again unasked
        return visit.problem(503, "The store does not answer", str(exc), kind)
    except ValueError as exc:
        return visit.problem(400, "That did not work", str(exc))


def _checked(page: Page, visit: Visit) -> Response:
    visit.health = visit.site.viewer.check()
    return page(visit)

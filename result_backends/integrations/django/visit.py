"""``AdminVisit``: one request to the admin, and rendering its answer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.loader import render_to_string
from django.urls import reverse

from result_backends._actions.retrying import Broker
from result_backends._display.query import query_string
from result_backends._display.viewer import Viewer
from result_backends._engine.proxy import pinned
from result_backends.backend import Backend
from result_backends.integrations._tenants import tenancy
from result_backends.integrations.django import project, retrying, sessions
from result_backends.integrations.django.models import Task


@lru_cache(128)
def _viewer_of(backend: Backend) -> Viewer:
    return Viewer(retrying.replacing_failures(backend))


def _backend() -> Backend:
    """Return the store of the request's tenant. One that tenants share is shown to none of them."""
    if not tenancy.separates() and sessions.has_left_its_schema(tenancy.alias()):
        raise PermissionDenied("The store holds every tenant's tasks, so no tenant may see it.")
    return pinned(project.get_backend())


class AdminVisit:
    """Holds one request to the admin. ``allowed`` are the actions that its user may take."""

    def __init__(self, request: HttpRequest, site: AdminSite, allowed: list[str]) -> None:
        self.request, self._site, self.allowed = request, site, allowed
        self.params = request.GET.dict()
        self.viewer = _viewer_of(_backend())
        request.current_app = site.name  # type: ignore[attr-defined, unused-ignore]

    def broker(self) -> Broker | None:
        return retrying.broker(in_a_request=True)

    def url(self, page: str, /, **params: object) -> str:
        name = f"admin:result_backends_task_{page}"
        return reverse(name, current_app=self._site.name) + query_string(params)

    def redirect(self, address: str) -> HttpResponse:
        return HttpResponseRedirect(address)

    def page(self, name: str, title: str, status: int = 200, /, **context: Any) -> HttpResponse:
        offered = [each for each in self.allowed if each != "retry" or retrying.is_possible()]
        shared = {"opts": Task._meta, "title": title, "visit": self, "offered": offered}  # noqa: SLF001 (Django's public name)
        context = self._site.each_context(self.request) | shared | context
        text = render_to_string(f"admin/result_backends/{name}.html", context, self.request)
        return HttpResponse(text.encode(errors="backslashreplace"), status=status)

    def problem(self, status: int, title: str, cause: object) -> HttpResponse:
        return self.page("problem", title, status, cause=str(cause))

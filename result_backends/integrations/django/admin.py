"""Tasks in Django's admin: their addresses, and who may do what."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from result_backends.errors import BackendError, UnsupportedOperation
from result_backends.integrations.django import pages
from result_backends.integrations.django.models import Task
from result_backends.integrations.django.visit import AdminVisit

#: Django's own pages link to the first two by these names.
_PAGES: dict[str, tuple[str, Callable[..., HttpResponse]]] = {
    "changelist": ("", pages.tasks),
    "change": ("<path:object_id>/change/", pages.from_the_log),
    "detail": ("detail/", pages.task),
    "workflow": ("workflow/", pages.workflow),
    "download": ("download/", pages.download),
    "confirm": ("confirm/", pages.confirm),
    "act": ("act/", pages.act),
}


def _may(user: Any, verb: str) -> bool:
    return bool(user.has_perm(f"result_backends.{verb}_task"))


@admin.register(Task)
class TaskAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Shows tasks in the admin. Its pages read the store, and never the model."""

    def get_urls(self) -> list[URLPattern]:
        return [
            path(route, self._view(page), name=f"result_backends_task_{name}")
            for name, (route, page) in _PAGES.items()
        ]

    def _view(self, page: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
        view = self.admin_site.admin_view(partial(self._answer, page))
        # A rollback would take a rerun out of a queue in the database, and leave it PENDING.
        for alias in connections if page is pages.act else ():
            view = transaction.non_atomic_requests(alias)(view)
        return view

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return _may(request.user, "retry")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return _may(request.user, "cancel")

    def _answer(
        self, page: Callable[..., HttpResponse], request: HttpRequest, **parts: str
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        rights = {
            "retry": self.has_retry_permission(request),
            "cancel": self.has_cancel_permission(request),
            "forget": self.has_delete_permission(request),
        }
        visit = AdminVisit(
            request, self.admin_site, [action for action in rights if rights[action]]
        )
        try:
            visit.viewer.check()
            return page(visit, **parts)
        except UnsupportedOperation as exc:
            return visit.problem(501, "This store cannot do that", exc)
        except BackendError as exc:
            return visit.problem(503, "The store does not answer", exc)
        except ValueError as exc:
            return visit.problem(400, "That did not work", exc)

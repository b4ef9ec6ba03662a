"""Keeping each task's record with its tenant, under tenant-schemas-celery."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from result_backends._engine.proxy import unproxied
from result_backends._spool import spool_of
from result_backends.backend import Backend
from result_backends.urls import URL

if TYPE_CHECKING:
    from result_backends.integrations._tenants.tenant_stores import TenantStores

T = TypeVar("T")

#: The header in which tenant-schemas-celery sends a task's schema.
HEADER = "_schema_name"
_AS_IT_IS = nullcontext()


class Tenants:
    """Chooses the store for each of Celery's calls. This one is for an app without tenants."""

    def __init__(self, store: Backend) -> None:
        #: What users get as ``app.backend.store``.
        self.store = store
        #: The store for tasks that have no tenant.
        self.public = unproxied(store)

    def current(self) -> Backend:
        """Return the store of this thread's tenant."""
        return self.public

    def opened(self) -> list[Backend]:
        """Return each store that has been opened."""
        return [self.public]

    def name(self) -> str:
        """Return the name of this thread's tenant, which is empty if it has none."""
        return ""

    def named(self, name: str) -> AbstractContextManager[object]:
        """Return a block whose calls are for the tenant of that name."""
        return self.of_message({HEADER: name})

    def with_spooled_entries(self) -> list[str]:
        """Return the names of the tenants whose spools may have entries."""
        return [""]

    def of_request(self, request: Any, task_id: Any = None) -> AbstractContextManager[object]:
        """Return a block whose calls are for that task's tenant."""
        return _AS_IT_IS

    def of_message(self, headers: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Return a block whose calls are for the tenant that a message's headers name."""
        return _AS_IT_IS

    def binding(self) -> Callable[..., Any]:
        """Return ``call(fun, *args)``, which on any thread runs ``fun`` for this one's tenant."""
        return partial(_call_in, nullcontext)

    async def awaited_binding(self) -> Callable[..., Any]:
        """Return ``binding()`` for the tenant whose request this coroutine serves."""
        return self.binding()

    def each(self) -> list[Callable[..., Any]]:
        """Return a binding for this thread's tenant, or for every tenant if it has none."""
        return [self.binding()]


class SchemaTenants(Tenants):
    """Gives each tenant of django-tenants its own store."""

    def __init__(self, app: Any, stores: TenantStores) -> None:
        from result_backends.integrations._tenants import tenancy

        super().__init__(stores.proxy)
        self._app, self._stores, self._tenancy = app, stores, tenancy

    def current(self) -> Backend:
        return self._stores.of(self._tenancy.current())

    def opened(self) -> list[Backend]:
        return self._stores.opened()

    def name(self) -> str:
        schema = self._tenancy.current()
        return "" if schema == self._tenancy.public() else schema

    def with_spooled_entries(self) -> list[str]:
        spool = spool_of(self.public.rb_engine)
        labels = spool.folder.waiting_stores() if spool else []
        return sorted({"", *filter(None, map(self._tenancy.schema_in, labels))})

    def of_request(self, request: Any, task_id: Any = None) -> AbstractContextManager[object]:
        # The worker's main process switches no schema, and a task may have left its own.
        if request is None:
            return self._of_a_received(task_id)
        headers = getattr(request, "headers", None) or {}
        if schema := headers.get(HEADER) or getattr(request, HEADER, None):
            return self._tenancy.entering(schema)
        was_sent = getattr(request, "hostname", None) and not getattr(request, "is_eager", False)
        return self.of_message({}) if was_sent else _AS_IT_IS

    def _of_a_received(self, task_id: Any) -> AbstractContextManager[object]:
        """Return a block for the tenant of a task that the main process knows by its id alone."""
        state = sys.modules.get("celery.worker.state")
        received = state and not self._app.current_worker_task and state.requests.get(task_id)
        if received and self._tenancy.current() == self._tenancy.public():
            return self.of_message(received.request_dict)
        return _AS_IT_IS

    def of_message(self, headers: Mapping[str, Any]) -> AbstractContextManager[object]:
        return self._tenancy.entering(headers.get(HEADER) or self._tenancy.public())

    def _binding(self, schema: str) -> Callable[..., Any]:
        return partial(_call_in, partial(self._tenancy.entering, schema))

    def binding(self) -> Callable[..., Any]:
        return self._binding(self._tenancy.current())

    async def awaited_binding(self) -> Callable[..., Any]:
        from asgiref.sync import sync_to_async

        if self._tenancy.current() != self._tenancy.public():
            return self.binding()
        return await sync_to_async(self.binding)()  # on the thread of the request's queries

    def each(self) -> list[Callable[..., Any]]:
        if self._tenancy.current() != self._tenancy.public():
            return super().each()
        return list(map(self._binding, self._tenancy.schemas()))


def _call_in(block: Callable[[], Any], fun: Callable[..., T], *args: Any) -> T:
    with block():
        return fun(*args)


def sends_tenants(app: Any) -> bool:
    """Return whether the app sends the tenant with each task."""
    return any(cls.__module__ == "tenant_schemas_celery.app" for cls in type(app).__mro__)


def tenants_of(
    app: Any,
    tiers: list[URL],
    options: Mapping[str, Any],
    open_store: Callable[[list[URL]], Backend],
    schema: str | None = None,
) -> Tenants:
    """Open the app's stores, or that of one ``schema``.

    An app that sends no tenant with its tasks keeps them all in the public store.
    """
    sends = sends_tenants(app)
    if schema or sends or any(tier.scheme == "django" for tier in tiers):
        from result_backends.integrations._tenants import tenancy
        from result_backends.integrations._tenants.tenant_stores import TenantStores

        def open_for(schema: str) -> Backend:
            return open_store(tenancy.tiers_of(schema, tiers, options))

        if tenancy.separates():
            if sends and schema is None:
                return SchemaTenants(app, TenantStores(open_for))
            return Tenants(open_for(schema or tenancy.public()))
    return Tenants(open_store(tiers))

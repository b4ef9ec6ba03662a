"""``TenantStores``: a backend for each tenant of django-tenants."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from result_backends._engine.proxy import BackendProxy
from result_backends._spool import replay_tenants_with
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations._tenants import tenancy
from result_backends.stores.tiered import TieredBackend

#: How many tenants keep idle connections, where they cannot share them.
_MOST_CONNECTED = 16


class TenantStores:
    """Opens each tenant's backend on its first use, with ``open_store(schema)``.

    A backend is bound to its tenant, so the threads that work for it need not know of any.
    """

    def __init__(self, open_store: Callable[[str], Backend]) -> None:
        self._open = open_store
        self._public_schema = tenancy.public()
        self._opened: dict[str, Backend] = {}
        #: The tenants that may hold connections, the least recently used first.
        self._connected: OrderedDict[str, None] = OrderedDict()
        self.public = open_store(self._public_schema)
        replay_tenants_with(self.public.rb_engine, self)
        #: The backend of whichever tenant is calling.
        self.proxy = cast("Backend", BackendProxy(self))

    def of(self, tenant: str | None) -> Backend:
        """Return the backend of the tenant with that schema, or for None the calling thread's."""
        schema = tenant or self._callers_schema()
        if schema == self._public_schema:
            return self.public
        backend = self._backend(schema)
        self._connected.pop(schema, None)
        self._connected[schema] = None
        if len(self._connected) > _MOST_CONNECTED:
            with suppress(KeyError):  # other threads have taken them all
                _rest(self._opened[self._connected.popitem(last=False)[0]])
        return backend

    def _backend(self, schema: str) -> Backend:
        return self._opened.get(schema) or self._opened.setdefault(schema, self._open(schema))

    def _callers_schema(self) -> str:
        schema = tenancy.current()
        if schema == self._public_schema and _on_an_event_loop():
            raise ConfigurationError(
                "django-tenants does not tell an event loop which tenant a request is for. "
                "Use get_backend(request.tenant)."
            )
        return schema

    def start_spools(self, labels: Sequence[str]) -> None:
        """Replay what waits for tenants, of whom this process may never hear otherwise."""
        for label in labels:
            with suppress(ConfigurationError):  # another project's label may name no tenant of ours
                self._start_spool(tenancy.schema_in(label))

    def _start_spool(self, schema: str | None) -> None:
        if schema and schema != self._public_schema:
            spool = self._backend(schema).rb_engine.spool
            if spool and spool.has_entries():
                spool.start()

    def opened(self) -> list[Backend]:
        """Return the backends that have been opened."""
        return [*list(self._opened.values()), self.public]

    def close_spools(self) -> None:
        """Make a last try to deliver each tenant's spool."""
        for backend in list(self._opened.values()):
            if spool := backend.rb_engine.spool:
                spool.close()

    def close(self) -> None:
        """Close every backend. A later call reconnects."""
        for backend in self.opened():
            backend.close()


def _in_namespaces(backend: Backend) -> list[Backend]:
    """Return those of a tenant's tiers that are in a namespace, with connections of their own."""
    tiers = [backend.hot, backend.durable] if isinstance(backend, TieredBackend) else [backend]
    return [tier for tier in tiers if not tenancy.has_schemas(tier.url)]


def _rest(backend: Backend) -> None:
    """Close an idle tenant's connections and end its thread. Its next call brings them back."""
    if (spool := backend.rb_engine.spool) and not spool.has_entries():
        spool.close()
    for tier in _in_namespaces(backend):
        tier.rb_engine.store.close()


def forget_all(backend: Backend) -> None:
    """Delete the tasks that a dropped schema leaves, which a new tenant of that name would see."""
    for tier in _in_namespaces(backend):
        engine, cursor = tier.rb_engine, None
        while "listing" in tier.capabilities:
            page = tier.list_tasks(limit=1000, cursor=cursor, payload=False)
            if page.items:
                engine.delete([meta.task_id for meta in page.items], "forget")
            if not (cursor := page.next_cursor):
                break


def _on_an_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False

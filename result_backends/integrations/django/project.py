"""The store that a project's settings name."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.signals import setting_changed

from result_backends import urls
from result_backends._engine.proxy import BackendProxy, pinned, unproxied
from result_backends._model import SUCCESS
from result_backends._opening.celery_names import from_celery_names
from result_backends._opening.opening import open_tiers
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations._tenants import tenancy
from result_backends.integrations._tenants.tenant_stores import TenantStores
from result_backends.settings import overridden_by_query

if TYPE_CHECKING:
    from result_backends.integrations.celery.config import Setup

URL_SETTING, OPTIONS_SETTING = "RESULT_BACKEND_URL", "RESULT_BACKEND_OPTIONS"
DEFAULT_URL = "django://default"


def is_ours(result_backend: object) -> bool:
    return isinstance(result_backend, str) and result_backend.startswith("rb+")


def celery_app() -> Any:
    """Return the project's app, if it has one. Asking Celery itself would make an empty one."""
    state = sys.modules.get("celery._state")
    return state.get_current_app() if state and state.default_app else None


def celerys_url() -> Any:
    if app := celery_app():
        return app.backend_cls or app.conf.result_backend
    return getattr(settings, "CELERY_RESULT_BACKEND", None)


class Source:
    """Opens the store that a URL and options in Django's settings name."""

    #: The Celery app whose backend this is.
    app: Any = None

    def __init__(self, url: Any, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options

    def tiers(self) -> list[urls.URL]:
        return urls.parse_tiers(self._url)

    def open(self, **overrides: Any) -> Backend:
        """Open a backend of the caller's own, on the current tenant's store."""
        return self.open_for(tenancy.current() if tenancy.separates() else None, **overrides)

    def open_for(self, schema: str | None, /, **overrides: Any) -> Backend:
        """Open that tenant's store, or the only one. The URL's query wins over any option."""
        tiers = tenancy.tiers_of(schema, self.tiers(), self._options) if schema else self.tiers()
        given = overridden_by_query({**self._options, **overrides}, tiers[-1])
        backend: Backend = open_tiers(tiers, given)
        return backend

    def check(self) -> None:
        """Raise ``ConfigurationError`` if the store cannot be opened."""
        self.open()

    def shared(self) -> Backend:
        backend = TenantStores(self.open_for).proxy if tenancy.separates() else self.open()
        if spool := unproxied(backend).rb_engine.spool:
            spool.start()
        return backend


class _CelerySource(Source):
    def __init__(self, app: Any, url: str) -> None:
        super().__init__(url, app.conf.result_backend_transport_options or {})
        self.app = app

    def _setup(self, schema: str | None, /, **overrides: Any) -> Setup:
        from result_backends.integrations.celery.config import separate_setup

        return separate_setup(self.app, self._url, {**self._options, **overrides}, schema)

    def open_for(self, schema: str | None, /, **overrides: Any) -> Backend:
        return self._setup(schema, **overrides).store

    def check(self) -> None:
        """Check without ``app.backend``, which would keep a test from configuring another."""
        from result_backends.integrations.celery.migration import OldBackend

        if (setup := self._setup(None)).migrate_from:
            OldBackend(self.app, setup.migrate_from, setup.tenants.current)

    def shared(self) -> Backend:
        backend: Backend = self.app.backend.store
        if backend is not unproxied(backend) or not tenancy.separates():
            return backend
        # The app's tasks have no tenant, but those that the project's own code stores do.
        public = tenancy.public()
        return TenantStores(lambda each: backend if each == public else self.open_for(each)).proxy


def source() -> Source:
    """Return Celery's store if that is one of ours, and otherwise the project's own."""
    if is_ours(url := celerys_url()):
        if app := celery_app():
            return _CelerySource(app, url)
        names = [name for name in dir(settings) if name.startswith("CELERY_RESULT_")]
        config = {name.lower().removeprefix("celery_"): getattr(settings, name) for name in names}
        config.pop("result_serializer", None)  # which may be one that only Celery has
        options = from_celery_names(config, urls.parse_tiers(url))
        return Source(url, {"final_states": [SUCCESS], **options})
    options = getattr(settings, OPTIONS_SETTING, None) or {}
    if not isinstance(options, Mapping):
        raise ConfigurationError(f"{OPTIONS_SETTING} is a dict, not {type(options).__name__}")
    return Source(getattr(settings, URL_SETTING, None) or DEFAULT_URL, options)


def app_of_store() -> Any:
    """Return the app whose tasks the current tenant's store holds. A plain one's are all public."""
    app = source().app
    if app and tenancy.separates() and tenancy.current() != tenancy.public():
        return app if isinstance(app.backend.store, BackendProxy) else None
    return app


@cache
def _shared(app: Any) -> Backend:
    return source().shared()


def get_backend(tenant: Any = None) -> Backend:
    """Return the project's backend, the same one in each call. Does no I/O.

    It is Celery's store if ``result_backend`` starts with ``rb+``. Otherwise the settings
    ``RESULT_BACKEND_URL`` and ``RESULT_BACKEND_OPTIONS`` name it; by default ``django://default``.

    Where each tenant of django-tenants has a store, every use goes to that of the caller's
    current tenant. With ``tenant``, which may be a schema's name, it stays with that one.
    """
    backend = _shared(celery_app())
    if tenant is None or backend is unproxied(backend):
        return backend
    schema = getattr(tenant, "schema_name", tenant)
    if not (isinstance(schema, str) and schema):
        raise TypeError(f"get_backend takes a tenant or its schema's name, not {tenant!r}")
    return pinned(backend, schema)


def _on_setting_changed(setting: str, **_: Any) -> None:
    if "RESULT_" in setting or "TENANT_" in setting:
        _shared.cache_clear()


setting_changed.connect(_on_setting_changed)

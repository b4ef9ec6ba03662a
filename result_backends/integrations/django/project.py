"""The store that a project's settings name."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.signals import setting_changed

from result_backends import urls
from result_backends._config.celery_names import from_celery_names
from result_backends._config.opening import open_tiers
from result_backends._services.spool import spool_of
from result_backends.backend import Backend, engine_of
from result_backends.errors import ConfigurationError
from result_backends.records import SUCCESS
from result_backends.settings import overridden_by_query

if TYPE_CHECKING:
    from result_backends.integrations.celery.config import Setup

URL_SETTING, OPTIONS_SETTING = "RESULT_BACKEND_URL", "RESULT_BACKEND_OPTIONS"
DEFAULT_URL = "django://default"


def is_ours(result_backend: object) -> bool:
    return isinstance(result_backend, str) and result_backend.startswith("rb+")


def celery_app() -> Any:
    """The project's app, if it has made one. Asking Celery itself would make an empty one."""
    state = sys.modules.get("celery._state")
    return state.get_current_app() if state and state.default_app else None


def celerys_url() -> Any:
    if app := celery_app():
        return app.backend_cls or app.conf.result_backend
    return getattr(settings, "CELERY_RESULT_BACKEND", None)


class Source:
    """A URL and options from Django's settings."""

    #: The Celery app whose backend this is.
    app: Any = None

    def __init__(self, url: Any, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options

    def tiers(self) -> list[urls.URL]:
        return urls.parse_tiers(self._url)

    def open(self, **overrides: Any) -> Backend:
        """A backend of the caller's own. The URL's query wins over any option."""
        tiers = self.tiers()
        given = overridden_by_query({**self._options, **overrides}, tiers[-1])
        backend: Backend = open_tiers(tiers, given)
        return backend

    def check(self) -> None:
        """Raises ``ConfigurationError``."""
        self.open()

    def shared(self) -> Backend:
        backend = self.open()
        if spool := spool_of(engine_of(backend)):
            spool.start()
        return backend


class _CelerySource(Source):
    def __init__(self, app: Any, url: str) -> None:
        super().__init__(url, app.conf.result_backend_transport_options or {})
        self.app = app

    def _setup(self, **overrides: Any) -> Setup:
        from result_backends.integrations.celery.config import separate_setup

        return separate_setup(self.app, self._url, {**self._options, **overrides})

    def open(self, **overrides: Any) -> Backend:
        return self._setup(**overrides).store

    def check(self) -> None:
        """Not through ``app.backend``, which would keep a test from configuring another."""
        from result_backends.integrations.celery.migration import OldBackend

        if (setup := self._setup()).migrate_from:
            OldBackend(self.app, setup.migrate_from, setup.store)

    def shared(self) -> Backend:
        backend: Backend = self.app.backend.store
        return backend


def source() -> Source:
    """Celery's store if that is one of ours, and otherwise the project's own."""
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


@cache
def _shared(app: Any) -> Backend:
    return source().shared()


def get_backend() -> Backend:
    """The project's backend, the same one in each call. Does no I/O.

    It is Celery's store if ``result_backend`` starts with ``rb+``. Otherwise the settings
    ``RESULT_BACKEND_URL`` and ``RESULT_BACKEND_OPTIONS`` name it; by default ``django://default``.
    """
    return _shared(celery_app())


def _on_setting_changed(setting: str, **_: Any) -> None:
    if "RESULT_" in setting:
        _shared.cache_clear()


setting_changed.connect(_on_setting_changed)

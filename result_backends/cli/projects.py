"""The project that a command runs in, which gives it a store and perhaps a Celery app.

``manage.py``, the ``celery`` program and the option ``-A`` each make one.
"""

from __future__ import annotations

import atexit
import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from typing import Any, NamedTuple, Protocol

import click

from result_backends._actions.retrying import Broker
from result_backends._engine.proxy import pinned
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError, missing_driver
from result_backends.urls import URL

_GIVEN = "result_backends.app"


class DjangoResults(Protocol):
    """Says where a project's django-celery-results keeps its rows."""

    def old_database(self, source: str) -> tuple[URL, dict[str, Any], tzinfo]: ...

    def old_serializer(self) -> str: ...

    def old_schemas(self, source: str, to_the_project: bool) -> Sequence[str | None]: ...

    def entering(self, schema: str) -> AbstractContextManager[object]: ...


class Project(NamedTuple):
    #: Opens its store, with any settings on top.
    open: Callable[..., Backend]
    #: Its Celery app, if it has one.
    app: Any
    #: What ``import django-db`` reads, under ``manage.py``.
    django_results: DjangoResults | None = None
    #: What sends its tasks again, where that is not the Celery app alone.
    broker: Broker | None = None


def of_app(app: Any) -> Project:
    """Return the project of a Celery app. Raises ``ConfigurationError`` if it stores elsewhere."""
    url = str(app.backend_cls or app.conf.result_backend)
    if not url.startswith("rb+"):
        raise ConfigurationError("this app's result_backend does not start with rb+")

    def open_store(**overrides: Any) -> Backend:
        from result_backends.integrations.celery.config import separate_setup

        options = {**(app.conf.result_backend_transport_options or {}), **overrides}
        return pinned(separate_setup(app, url, options, None).store)

    return Project(open_store, app)


def load_app(ctx: click.Context, param: click.Parameter, name: str | None) -> None:
    """Make the app that ``-A`` names the command's project."""
    if name is None:
        return
    try:
        from celery.app.utils import find_app
    except ModuleNotFoundError:
        raise missing_driver("celery", "celery") from None
    atexit.unregister(gc.freeze)  # the user's modules may leave files open
    try:
        app = find_app(name.strip().removesuffix(".py").replace("/", "."))
        app.conf.result_backend  # noqa: B018 (which loads its configuration)
    except Exception as exc:
        raise click.BadParameter(f"{type(exc).__name__}: {exc}.") from None
    ctx.meta[_GIVEN] = of_app(app)


def project(url: object = None) -> Project | None:
    """Return the command's project, unless it has none or is given another store's ``url``."""
    ctx = click.get_current_context()
    if _GIVEN in ctx.meta and ctx.params.get("url") is not None:
        raise click.UsageError("give -A or --url, not both.")
    return None if url is not None else ctx.meta.get(_GIVEN) or ctx.find_object(Project)


def app_of(url: object) -> Any:
    """Return the Celery app whose store the command is to use, or None."""
    return found.app if (found := project(url)) else None


def broker_of(url: object) -> Broker | None:
    """Return what sends that app's tasks again, or None."""
    if (found := project(url)) and found.broker:
        return found.broker
    if (app := app_of(url)) is None:
        return None
    from result_backends.integrations.celery.rerunning import CeleryBroker

    return CeleryBroker(app)

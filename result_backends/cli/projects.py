"""The project that a command runs in, which gives it a store and perhaps a way to send tasks.

``manage.py``, the ``celery`` program and the option ``-A`` each make one.
"""

from __future__ import annotations

import atexit
import gc
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import click

from result_backends._actions.retrying import Broker
from result_backends._engine.proxy import pinned
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError, missing_driver
from result_backends.integrations import _apps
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
    """Return the project of an app. Raises ``ConfigurationError`` if it stores elsewhere."""
    if _apps.is_procrastinates(app):
        reopen, broker = _apps.parts_of_procrastinate(app)
        return Project(reopen, None, broker=broker)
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
    has_celery = find_spec("celery") is not None
    if not (has_celery or find_spec("procrastinate")):
        raise missing_driver("celery", "celery")
    atexit.unregister(gc.freeze)  # the user's modules may leave files open
    try:
        app = _find_app(name.strip().removesuffix(".py").replace("/", "."), has_celery)
    except Exception as exc:
        raise click.BadParameter(f"{type(exc).__name__}: {exc}.") from None
    ctx.meta[_GIVEN] = of_app(app)


def _find_app(name: str, has_celery: bool) -> Any:
    """Return the Celery app that ``celery -A`` would find, or else a Procrastinate app."""
    problem: Exception = LookupError(f"{name} is no app, and holds none")
    if has_celery:
        from celery.app.utils import find_app

        try:
            app = find_app(name)
            if not _apps.is_procrastinates(app):
                app.conf.result_backend  # noqa: B018 (which loads its configuration)
            return app
        except AttributeError as exc:
            if "procrastinate" not in sys.modules:
                raise
            problem = exc
    if "" not in sys.path:
        sys.path.insert(0, "")  # the current folder
    named = pkgutil.resolve_name(name)
    held = [vars(named).get("app"), *vars(named).values()] if isinstance(named, ModuleType) else []
    for each in named, *held:
        if _apps.is_procrastinates(each):
            return each
    raise problem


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
    return None if (app := app_of(url)) is None else _apps.broker_for(app)

"""System checks. Only ``manage.py check`` runs the one that connects to the store."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.core import checks

from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations._tenants.alias_urls import alias_in
from result_backends.integrations.django import old_rows, project, sandbox, sessions
from result_backends.integrations.django.project import OPTIONS_SETTING, URL_SETTING
from result_backends.meta import Health
from result_backends.settings import READERS, canonical

_THE_LINE = 'Write CELERY_RESULT_BACKEND = "rb+django://default".'
#: Seconds that a silent server can hold up ``manage.py check``.
_PATIENCE = 5.0
#: What a store says if it lacks its tables, and may not create them.
_NOT_MADE_YET = "create_schema", "there is no file"


def check_settings(**_: Any) -> list[checks.CheckMessage]:
    return [*_celerys_url()] or [*_opening(), *_unread_settings()]


def check_store_if_asked(**_: Any) -> list[checks.CheckMessage]:
    """Ask the store under ``manage.py check``. Django runs checks before other commands too."""
    return _store() if _is_the_command() else []


def check_store_for_deployment(**_: Any) -> list[checks.CheckMessage]:
    """Ask the store when code runs the deployment checks."""
    return [] if _is_the_command() else _store()


def _is_the_command() -> bool:
    return sys.argv[1:2] == ["check"]


def _store() -> list[checks.CheckMessage]:
    """Return warnings and no errors, since a build may run the checks with no server in reach."""
    if sandbox.in_tests() or any(message.is_serious() for message in check_settings()):
        return []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # which are W003
        uri, health = _health()
    found = [checks.Warning(risk, id="result_backends.W005") for risk in health.warnings]
    if health.cause:
        problem = f"The result backend {uri} is {health.status}: {health.cause}"
        found.insert(0, checks.Warning(problem, id="result_backends.W004"))
    if count := old_rows.count_pending():
        problem = f"No worker will update the recent PENDING rows of TaskResult ({count:,})."
        found.append(checks.Warning(problem, old_rows.HINT, id="result_backends.W006"))
    return [*found]


def _health() -> tuple[str, Health]:
    """Ask the store, and create nothing. Missing tables are no fault if a first call makes them."""
    source = project.source()
    with source.open(create_schema=False, spool=False) as backend:
        health = backend.health(_PATIENCE)
    if any(sign in (health.cause or "") for sign in _NOT_MADE_YET):
        with source.open(spool=False) as as_configured:
            durable = getattr(as_configured, "durable", as_configured)
            if durable.settings.create_schema:
                health = replace(health, cause=_obstacle_to_creating(durable))
    return backend.as_uri(), health


def _obstacle_to_creating(backend: Backend) -> str | None:
    if backend.url.scheme != "django" or backend.store_name != "postgresql":
        return None
    if sessions.may_create_tables(alias_in(backend.url), backend.settings.store.get("schema")):
        return None
    return "its tables are missing, and its role has no schema in which it may create them"


def _celerys_url() -> Iterator[checks.CheckMessage]:
    url, written = project.celerys_url(), getattr(settings, "CELERY_RESULT_BACKEND", None)
    text = url.strip().lower() if isinstance(url, str) else ""
    is_well_formed = project.is_ours(url) and ("://" in text or "=" in text)
    if text.startswith(("django:", "rb+", "rb:")) and not is_well_formed:
        problem = "Celery cannot load its result backend, which needs rb+ and then a URL."
        yield checks.Error(problem, _THE_LINE, id="result_backends.E001")
    elif project.is_ours(written) and not project.is_ours(url):
        yield checks.Error(
            "The Celery app does not use CELERY_RESULT_BACKEND.",
            'Call app.config_from_object("django.conf:settings", namespace="CELERY"), and set '
            "the backend nowhere else.",
            id="result_backends.E002",
        )


def _opening() -> list[checks.CheckMessage]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            project.source().check()
        except ConfigurationError as exc:
            problem = f"The result backend is misconfigured: {exc}"
            return [checks.Error(problem, id="result_backends.E003")]
    notices = [str(each.message) for each in caught if each.category is UserWarning]
    return [checks.Warning(notice, id="result_backends.W003") for notice in notices]


def _unread_settings() -> Iterator[checks.CheckMessage]:
    url, given = project.celerys_url(), [n for n in dir(settings) if n.startswith("RESULT_BACKEND")]
    if url and not project.is_ours(url) and URL_SETTING not in given:
        problem = "Celery stores its results elsewhere, so the admin will not show them."
        yield checks.Warning(problem, _THE_LINE, id="result_backends.W001")
    if hasattr(settings, f"CELERY_{OPTIONS_SETTING}"):
        given.append(f"CELERY_{OPTIONS_SETTING}")
    for name in given:
        if project.is_ours(url):
            hint = "Celery's backend is the project's. Use CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS."
        elif name in (URL_SETTING, OPTIONS_SETTING):
            continue
        elif canonical(name) in READERS:
            hint = f"Put {canonical(name)!r} in {OPTIONS_SETTING}."
        else:
            hint = f"The settings are {URL_SETTING} and {OPTIONS_SETTING}."
        yield checks.Warning(f"{name} has no effect.", hint, id="result_backends.W002")

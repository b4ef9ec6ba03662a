"""Finding the tables of django-celery-results, for ``import``."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils import timezone

from result_backends import urls
from result_backends.errors import ConfigurationError
from result_backends.integrations._tenants import tenancy
from result_backends.integrations._tenants.alias_urls import alias_in
from result_backends.integrations.django import project, sandbox
from result_backends.integrations.django.aliases import Alias

_TABLE = "django_celery_results_taskresult"


def _alias_of(source: str) -> str:
    if "://" in source:
        return alias_in(urls.parse(source))
    if apps.is_installed("django_celery_results"):
        return router.db_for_write(apps.get_model("django_celery_results", "TaskResult"))
    return DEFAULT_DB_ALIAS


def old_serializer() -> str:
    """Return the project's ``result_serializer``."""
    if app := project.celery_app():
        return str(app.conf.result_serializer)
    return getattr(settings, "CELERY_RESULT_SERIALIZER", "json")


def old_schemas(source: str, to_the_project: bool) -> Sequence[str | None]:
    """Return the schemas whose rows to import: the current tenant's, or else every one with any.

    Raises ``ConfigurationError`` if several tenants' rows would end up in one store.
    """
    connection = connections[_alias_of(source)]
    if not (tenancy.is_used() and hasattr(connection, "schema_name")):
        return [None]
    if tenancy.current() != tenancy.public():
        return [tenancy.current()]
    with connection.cursor() as cursor:
        cursor.execute("SELECT schemaname FROM pg_tables WHERE tablename = %s", [_TABLE])
        found = {name for (name,) in cursor.fetchall()}
    public, *tenants = tenancy.schemas()
    tenants = [schema for schema in tenants if schema in found]
    if tenants and not (to_the_project and tenancy.separates()):
        raise ConfigurationError(
            "the tenants have results of their own, which this would put in one store. Add "
            '"result_backends.integrations.django" to TENANT_APPS and give no DST, or import one '
            "tenant with 'manage.py tenant_command result_backends import django-db --schema NAME'."
        )
    return [public, *tenants]


def entering(schema: str) -> AbstractContextManager[object]:
    """Return a block in which the project's store is that tenant's."""
    return tenancy.entering(schema)


def old_database(source: str) -> tuple[urls.URL, dict[str, Any], tzinfo]:
    """Return the URL, ``driver_options`` and time zone of ``django-db`` or ``django://alias``."""
    name = _alias_of(source)
    alias = Alias(name)
    if sandbox.in_tests() and not sandbox.has_test_database(alias):
        raise ConfigurationError(f"this test run has no test database for {name!r} to import from")
    url, options = alias.connecting({})
    return url, options, connections[name].timezone or timezone.get_default_timezone()

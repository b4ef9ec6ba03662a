"""Where django-celery-results keeps its tables, for ``import``."""

from __future__ import annotations

from datetime import tzinfo
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils import timezone

from result_backends import urls
from result_backends.errors import ConfigurationError
from result_backends.integrations.django import sandbox
from result_backends.integrations.django.aliases import Alias, alias_in


def old_database(source: str) -> tuple[urls.URL, dict[str, Any], tzinfo]:
    """A URL, ``driver_options``, and the zone of its times. ``source`` may be ``django://alias``."""
    if "://" in source:
        name = alias_in(urls.parse(source))
    elif apps.is_installed("django_celery_results"):
        name = router.db_for_write(apps.get_model("django_celery_results", "TaskResult"))
    else:
        name = DEFAULT_DB_ALIAS
    alias = Alias(name)
    if sandbox.in_tests() and not sandbox.has_test_database(alias):
        raise ConfigurationError(f"this test run has no test database for {name!r} to import from")
    url, options = alias.connecting({})
    return url, options, connections[name].timezone or timezone.get_default_timezone()

"""What Django does for this app when it starts, and after ``migrate``."""

from __future__ import annotations

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate

from result_backends.backend import engine_of
from result_backends.integrations.django import project, sandbox
from result_backends.integrations.django.aliases import alias_in
from result_backends.integrations.django.checks import check_settings

#: Seconds for one statement, which may be building an index.
_LONGEST_STEP = 3600.0


class ResultBackendsConfig(AppConfig):
    name = "result_backends.integrations.django"
    label = "result_backends"
    verbose_name = "Task results"

    def ready(self) -> None:
        sandbox.note_real_databases()
        checks.register(check_settings, self.label)
        post_migrate.connect(_create_tables, sender=self)


def _create_tables(using: str, **_: Any) -> None:
    """A store elsewhere is left alone, so that ``migrate`` does not depend on its server."""
    source = project.source()
    if any(url.scheme == "django" and alias_in(url) == using for url in source.tiers()):
        with source.open(create_schema=True, attempt_timeout=_LONGEST_STEP, spool=False) as backend:
            engine = engine_of(backend)
            engine.run("migrate", engine.store.migrate, True)

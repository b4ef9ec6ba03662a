"""The app's configuration, which acts at the start, after ``migrate``, and when a tenant goes."""

from __future__ import annotations

from functools import partial
from typing import Any

from django.apps import AppConfig, apps
from django.core import checks
from django.db import transaction
from django.db.models.signals import post_delete, post_migrate

from result_backends.integrations._tenants import tenancy
from result_backends.integrations._tenants.alias_urls import alias_in
from result_backends.integrations._tenants.tenant_stores import forget_all
from result_backends.integrations.django import old_rows, project, sandbox, task_api
from result_backends.integrations.django.checks import (
    check_settings,
    check_store_for_deployment,
    check_store_if_asked,
)

#: Seconds for one statement, which may be building an index.
_LONGEST_STEP = 3600.0


class ResultBackendsConfig(AppConfig):
    name = "result_backends.integrations.django"
    label = "result_backends"
    verbose_name = "Task results"

    def ready(self) -> None:
        sandbox.note_real_databases()
        checks.register(check_settings, self.label)
        checks.register(check_store_if_asked, self.label)
        checks.register(check_store_for_deployment, self.label, deploy=True)
        post_migrate.connect(_after_migrate, sender=self)
        old_rows.watch()
        task_api.watch()
        if tenancy.separates():
            for model in apps.get_models():
                if issubclass(model, tenancy.model()):  # a proxy model sends as itself
                    post_delete.connect(_after_deleting_a_tenant, sender=model)


def _after_migrate(using: str, **_: Any) -> None:
    """Create the tables of a store on this alias. ``migrate`` depends on no other server."""
    source, schema = project.source(), tenancy.current()
    if not any(url.scheme == "django" and alias_in(url) == using for url in source.tiers()):
        return
    if tenancy.separates():
        # Our connections cannot see a new tenant's schema until its transaction has ended.
        transaction.on_commit(partial(_create_tables, source, schema), using)
    elif not tenancy.is_used() or schema == tenancy.public():
        _create_tables(source, None)


def _create_tables(source: project.Source, schema: str | None) -> None:
    options = {"create_schema": True, "attempt_timeout": _LONGEST_STEP, "spool": False}
    with source.open_for(schema, **options) as backend:
        engine = backend.rb_engine
        if tables := engine.store.schema:
            engine.run("migrate", tables.migrate, True)


def _after_deleting_a_tenant(instance: Any, using: str, **_: Any) -> None:
    schema = instance.schema_name

    def forget_its_tasks() -> None:
        if not tenancy.exists(schema):  # a schema that is kept keeps its tasks too
            forget_all(project.get_backend(schema))

    transaction.on_commit(forget_its_tasks, using, robust=True)

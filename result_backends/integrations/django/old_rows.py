"""Noticing code that still makes rows of django-celery-results, which no worker now updates."""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.apps import apps
from django.db import Error
from django.db.models.signals import post_save
from django.utils import timezone

from result_backends.events import logger
from result_backends.integrations.django import project

_APP = "django_celery_results"
#: Older rows are taken to be from before the switch.
_RECENT = timedelta(days=7)
HINT = "Stop creating TaskResult rows: a task has a record from the moment that it is sent."


def _are_abandoned() -> bool:
    """Return whether workers store their results with us, and mirror none to those rows."""
    app = project.celery_app()
    mirrors = app and (app.conf.result_backend_transport_options or {}).get("migrate_from")
    return project.is_ours(project.celerys_url()) and not mirrors


def count_pending() -> int:
    """Return how many recent rows wait for an update that will not come."""
    if apps.is_installed(_APP) and _are_abandoned():
        with suppress(Error):  # there may be no database in reach, or no table
            rows = apps.get_model(_APP, "TaskResult").objects
            return int(
                rows.filter(status="PENDING", date_created__gt=timezone.now() - _RECENT).count()
            )
    return 0


def _after_saving(sender: Any, instance: Any, created: bool, **_: Any) -> None:
    if created and instance.status == "PENDING" and _are_abandoned():
        post_save.disconnect(_after_saving, sender=sender)
        logger.warning("the TaskResult of %r will stay PENDING. %s", instance.task_id, HINT)


def watch() -> None:
    """Log a warning for the first such row that this process makes."""
    if apps.is_installed(_APP):
        post_save.connect(_after_saving, sender=apps.get_model(_APP, "TaskResult"))

"""Celery, as the admin's ``Broker``."""

from __future__ import annotations

from functools import lru_cache

from django.urls import get_script_prefix, set_script_prefix

from result_backends.integrations.celery.rerunning import CeleryBroker


class _InARequest(CeleryBroker):
    def import_tasks(self) -> None:
        """Import the tasks, and keep the site's prefix, which ``django.setup()`` would reset."""
        prefix = get_script_prefix()
        try:
            super().import_tasks()
        finally:
            set_script_prefix(prefix)


broker_of = lru_cache(1)(_InARequest)

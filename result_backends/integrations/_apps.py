"""Telling a Celery app from a Procrastinate one, for the command line and the dashboard."""

from __future__ import annotations

import sys
from typing import Any

from result_backends._actions.retrying import Broker
from result_backends.errors import ConfigurationError
from result_backends.integrations._backends import Reopen


def is_procrastinates(app: object) -> bool:
    """Return whether this is a Procrastinate app, without importing Procrastinate."""
    return isinstance(app, getattr(sys.modules.get("procrastinate"), "App", ()))


def parts_of_procrastinate(app: Any) -> tuple[Reopen, Broker]:
    """Return what opens a Procrastinate app's store, and what retries its jobs."""
    from result_backends.integrations.procrastinate.manager import RecordingManager
    from result_backends.integrations.procrastinate.rerunning import ProcrastinateBroker

    if not isinstance(jobs := app.job_manager, RecordingManager):
        raise ConfigurationError("this app has no ProcrastinateBackend: make one beside the app")
    return jobs.reopen, ProcrastinateBroker(jobs)


def broker_for(app: Any) -> Broker:
    """Return what sends an app's tasks again."""
    if is_procrastinates(app):
        return parts_of_procrastinate(app)[1]
    if not hasattr(app, "send_task"):
        raise TypeError(f"expected a Celery or Procrastinate app, not {type(app).__name__}")
    from result_backends.integrations.celery.rerunning import CeleryBroker

    return CeleryBroker(app)

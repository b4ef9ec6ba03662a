"""Celery's result backend: put ``rb+`` before the URL."""

from result_backends.errors import missing_driver

try:
    import celery  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("celery", "celery") from None

from result_backends.integrations import celery_report  # noqa: F401 (masks a worker's reports too)
from result_backends.integrations.celery.awaiting import get_async
from result_backends.integrations.celery.backend import CeleryBackend

__all__ = ["CeleryBackend", "get_async"]

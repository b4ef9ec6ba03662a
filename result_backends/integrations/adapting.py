"""What the Dramatiq and Taskiq backends share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.meta import TaskMeta
from result_backends.records import FAILURE, REVOKED, SUCCESS


def open_backend(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any]
) -> Backend:
    """A backend in which a retry can replace a failure."""
    if not isinstance(target, Backend | AsyncBackend):
        defaults = {"result_backend": target, "result_backend_final_states": (SUCCESS, REVOKED)}
        return Backend.from_config(defaults, **settings)
    backend = target.sync if isinstance(target, AsyncBackend) else target
    if settings:
        raise ConfigurationError(f"give {min(settings)} to the backend itself, or pass a URL")
    if FAILURE in backend.settings.final_states:
        raise ConfigurationError(
            "FAILURE is final in this backend, so no retry could replace it. Open it with "
            "final_states=['SUCCESS', 'REVOKED'], or pass a URL."
        )
    return backend


def error_of(meta: TaskMeta) -> Exception | None:
    """The error that a ready task ended in, with the worker's traceback as its cause."""
    meta.result  # noqa: B018 (a DecodeError is the reader's fault, not the task's)
    try:
        meta.unwrap()
    except Exception as exc:
        return exc
    return None

"""Every private name of Celery's or kombu's that we use, other than the methods we override.

Neither has a public way to do these things. A test checks each against the installed versions.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from celery import _state
from celery.app import trace
from kombu import serialization


def current_worker_task() -> Any:
    """Return the task that a worker, or ``apply``, is running on this thread, or None."""
    return _state.get_current_worker_task()  # ``app.current_worker_task`` needs an app


def cached_meta(result: Any) -> Any:
    """Return the meta that an ``AsyncResult`` keeps once it is ready, or None."""
    return result._cache  # noqa: SLF001 (its public properties would read the store)


def cache_meta(result: Any, meta: Mapping[str, Any]) -> None:
    """Give an ``AsyncResult`` its meta, which fires its callbacks if that is ready."""
    result._maybe_set_cache(meta)  # noqa: SLF001 (Celery's own backends do the same)


def default_app() -> Any:
    """Return the app of a worker's child."""
    return _state.get_current_app()


def ignores_result(task: Any, request: Any) -> bool:
    """Return whether a worker stores no result. Only later versions let a sender ask for one."""
    effective = getattr(trace, "get_actual_ignore_result", None)
    return bool(
        effective(task, request) if effective else task.ignore_result or request.ignore_result
    )


def has_child_processes(pool: Any) -> bool:
    """Return whether a pool is prefork's, or derived from that."""
    return any(kind.__module__ == "celery.concurrency.prefork" for kind in type(pool).__mro__)


def discard_as_revoked(request: Any, reason: str) -> None:
    """Do what a worker does with a revoked task in place of running it."""
    request._announce_revoked(reason, False, None, False)  # noqa: SLF001 (``revoked`` goes by id)


def context_of(request: Any) -> Any:
    """Return what a worker's main process passes to the backend for one of its requests."""
    return request._context  # noqa: SLF001 (it is the same object each time)


def without_defaults(conf: Any) -> Any:
    """Return an app's settings as the user gave them, under whichever names."""
    # The last of the maps is Celery's own defaults.
    return type(conf)({}, conf.maps[:-1], conf._keys, conf.prefix)  # noqa: SLF001 (old names)


def kombu_formats() -> dict[str, tuple[str, str]]:
    """Return the content type and encoding of each serializer that kombu has registered."""
    encoders = serialization.registry._encoders  # noqa: SLF001 (only this has the encodings)
    return {name: (found.content_type, found.content_encoding) for name, found in encoders.items()}


def wrap_function(tracer: Any, wrap: Callable[[Any], Any]) -> bool:
    """Make a tracer call ``wrap(function)`` in place of its task's function. Return if it does.

    Celery has no hook between that function's return and the sending of the next step.
    """
    inner = inspect.unwrap(tracer)
    if not (inspect.isfunction(inner) and inner.__module__ == trace.__name__):
        return False
    cell = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True)).get("fun")
    if cell:
        cell.cell_contents = wrap(cell.cell_contents)
    return bool(cell)


def publisher(app: Any) -> Callable[..., Any]:
    """Return ``call(publish, *args)``, which on Celery 5.7 retries reaching the broker."""
    return getattr(app.amqp, "_retry_publish", operator.call)

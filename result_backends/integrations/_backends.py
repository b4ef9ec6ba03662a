"""Opening the backend of a task system's adapter."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from result_backends._engine.proxy import unproxied
from result_backends._model import FAILURE, REVOKED, SUCCESS
from result_backends._opening.opening import tiers_of
from result_backends._spool import attach_spool
from result_backends.aio.backend import AsyncBackend, sync_of
from result_backends.backend import Backend, with_engine
from result_backends.errors import ConfigurationError
from result_backends.meta import TaskMeta
from result_backends.settings import overridden_by_query

#: Opens an app's store for a command, with any settings on top.
Reopen = Callable[..., Backend]


def open_backend(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any]
) -> Backend:
    """Open a URL, or borrow an open backend, for a task system whose workers spool by default."""
    backend = unproxied(_replacing_failures(target, settings))
    if not isinstance(target, Backend | AsyncBackend):
        trace_with_the_app(backend)
    if spool := attach_spool(backend.rb_engine, for_workers=True):
        spool.check()  # these task systems do not tell a backend when a worker starts
        if spool.has_entries():
            spool.start()
    return backend


def reopen(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any], /, **overrides: Any
) -> Backend:
    """Open an adapter's store once more, with settings on top that only its URL wins over.

    An open backend is returned as it is.
    """
    if not isinstance(target, Backend | AsyncBackend):
        settings = {**settings, **overridden_by_query(overrides, tiers_of(target)[-1])}
    return unproxied(_replacing_failures(target, settings))


def trace_with_the_app(backend: Backend) -> None:
    """Turn tracing on for an app that instruments its libraries, as its old backend had spans."""
    if backend.settings.tracing is None and "opentelemetry.instrumentation" in sys.modules:
        backend.settings = replace(backend.settings, tracing=True)


def journals_unasked(backend: Backend) -> bool:
    """Return whether a task's updates and errors go in its journal without the setting ``history``.

    They do not for a subclass, which may change what is stored.
    """
    is_built_in = type(getattr(backend, "durable", backend)).__module__.startswith(
        "result_backends."
    )
    return backend.settings.history is None and is_built_in and "journal" in backend.capabilities


def _replacing_failures(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any]
) -> Backend:
    """Return a backend in which a retry can replace a failure."""
    if not isinstance(target, Backend | AsyncBackend):
        defaults = {"result_backend": target, "result_backend_final_states": (SUCCESS, REVOKED)}
        return Backend.from_config(defaults, **settings)
    backend = sync_of(target)
    if settings:
        raise ConfigurationError(f"give {min(settings)} to the backend itself, or pass a URL")
    if FAILURE in backend.settings.final_states:
        raise ConfigurationError(
            "FAILURE is final in this backend, so no retry could replace it. Open it with "
            "final_states=['SUCCESS', 'REVOKED'], or pass a URL."
        )
    return backend


def refuse_foreign_options(settings: Mapping[str, Any], mends: Mapping[str, str]) -> None:
    """Raise for a keyword of a task system's own backend, saying what takes its place."""
    for name in settings.keys() & mends.keys():
        raise ConfigurationError(f"unknown setting {name!r}: {mends[name]}")


def writing_with(
    backend: Backend, name: str, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]
) -> Backend:
    """Return a view that writes with a task system's own serializer, and reads that too."""
    engine = backend.rb_engine
    codec = engine.codec.writing(name, dumps)
    codec.substitute(name, dumps, loads)
    return with_engine(backend, engine.using(codec=codec))


def error_of(meta: TaskMeta) -> Exception | None:
    """Return the error that a ready task ended in, with the worker's traceback as its cause."""
    meta.result  # noqa: B018 (a DecodeError is the reader's fault, not the task's)
    try:
        meta.unwrap()
    except Exception as exc:
        return exc
    return None

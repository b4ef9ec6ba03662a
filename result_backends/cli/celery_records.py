"""Finding the records of Celery's own backends on a server."""

from __future__ import annotations

import importlib
from collections.abc import Generator
from contextlib import closing, suppress

from result_backends._opening.schemes import SQL_STORES
from result_backends.backend import Backend
from result_backends.errors import BackendError, ConfigurationError
from result_backends.stores._shared.history import Row, Where

_PACKAGES = {"redis": "redis", "mongodb": "mongodb"} | dict.fromkeys(SQL_STORES, "sql")


def rows_of(backend: Backend, where: Where) -> Generator[Row, None, None]:
    if backend.store_name not in _PACKAGES:
        raise ConfigurationError("Celery's records can be read from Redis, SQL or MongoDB")
    package = f"result_backends.stores.{_PACKAGES[backend.store_name]}"
    try:
        yield from importlib.import_module(f"{package}.celery_history").rows(backend, where)
    except Exception as exc:
        cause = backend.rb_engine.store.describe(getattr(exc, "orig", exc))
        raise BackendError(f"cannot read {backend.as_uri()}: {cause}") from None


def has_any(backend: Backend) -> bool:
    with suppress(BackendError), closing(rows_of(backend, Where())) as rows:
        return next(rows, None) is not None
    return False

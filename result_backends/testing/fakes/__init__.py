"""The real stores, on stand-ins for their servers."""

from __future__ import annotations

import importlib
from typing import Any

from result_backends._config import parsing
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError, missing_driver

FAKES = ("memory", "sqlite", "redis", "mongodb", "memcached")


def fake_backend(store: str = "memory", **settings: Any) -> Backend:
    """A new, empty backend of one of the ``FAKES``, which needs no server."""
    name = store.strip().lower()
    if name not in FAKES:
        raise ConfigurationError(
            f"no fake for {store!r}.{parsing.suggestion(name, FAKES)} Known: {', '.join(FAKES)}."
        )
    if name in ("redis", "mongodb", "memcached"):
        try:
            settings["client"] = importlib.import_module(f"{__name__}.{name}").client()
        except ModuleNotFoundError as exc:
            raise missing_driver(exc.name or name, "testing") from None
    return Backend.from_url(f"{name}://", **settings)

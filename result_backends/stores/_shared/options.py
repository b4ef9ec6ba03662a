"""The options that a URL and ``driver_options`` hold for a driver."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from result_backends.backend import Backend
from result_backends.errors import ConfigurationError


def driver_options(backend: Backend, known: Iterable[str]) -> dict[str, Any]:
    """The rest of the query, then ``driver_options``; each name must be among ``known``."""
    options = {name.lower(): value for name, value in backend.url.query}
    options.update(backend.settings.driver_options)
    known = sorted(known)
    for name in options:
        if name not in known:
            hint = f" Its driver takes: {', '.join(known)}." if known else ""
            raise ConfigurationError(
                f"the {backend.store_name} store has no option {name!r}.{hint}"
            )
    return options

"""Reading a ``django://`` URL, which needs no store."""

from __future__ import annotations

from django.db import DEFAULT_DB_ALIAS

from result_backends.errors import ConfigurationError
from result_backends.urls import URL


def alias_in(url: URL) -> str:
    """Return the alias of ``DATABASES`` that the URL names."""
    name, port = url.hosts[0] if url.hosts else (DEFAULT_DB_ALIAS, None)
    if url.username or url.password or url.path or port or len(url.hosts) > 1:
        raise ConfigurationError(
            "a django:// URL holds only an alias of DATABASES, as in django://default"
        )
    return name

"""Turning a URL into the keywords of a redis-py connection."""

from __future__ import annotations

import inspect
import ssl
import sys
from collections.abc import Mapping
from typing import Any

from redis.backoff import NoBackoff
from redis.connection import (
    URL_QUERY_ARGUMENT_PARSERS,
    AbstractConnection,
    Connection,
    SSLConnection,
)
from redis.retry import Retry

from result_backends._config import parsing
from result_backends.errors import ConfigurationError
from result_backends.urls import URL

KNOWN = {
    name
    for cls in (AbstractConnection, Connection, SSLConnection)
    for name in inspect.signature(cls.__init__).parameters
} - {"self", "kwargs", "host", "port"} | {"max_connections", "ssl", "virtual_host"}


def _cert_reqs(value: Any) -> ssl.VerifyMode:
    """Read Celery's spelling, such as CERT_REQUIRED, or redis-py's, such as required."""
    if isinstance(value, int):
        return ssl.VerifyMode(value)
    name = str(value).strip().upper().removeprefix("SSL.").removeprefix("CERT_")
    if name not in ("REQUIRED", "OPTIONAL", "NONE"):
        raise ValueError(f"expected required, optional or none, got {value!r}")
    return ssl.VerifyMode["CERT_" + name]


_READERS: dict[str, Any] = {
    **URL_QUERY_ARGUMENT_PARSERS,
    "ssl": parsing.flag,
    "ssl_check_hostname": parsing.flag,
    "db": parsing.count,
}


def connection_options(url: URL, given: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """Return the keywords for a connection, without its address, and three for its ``OwnNode``."""
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        # Half, so that a host's second address is tried when its first is silent.
        "socket_connect_timeout": timeout / 2,
        "username": url.username,
        "password": url.password,
        "db": "0" if url.scheme == "redis+socket" else url.path.strip("/ ") or "0",
        "max_connections": sys.maxsize,
        "attempt_timeout": timeout,
        # RESP3 adds nothing here, and lets the server relax our timeouts.
        "protocol": 2,
        **given,
    }
    options["db"] = options.pop("virtual_host", options["db"])
    for name, value in options.items():
        try:
            if name == "ssl_cert_reqs":
                options[name] = _cert_reqs(value)
            elif name in _READERS and isinstance(value, str):
                options[name] = _READERS[name](value)
        except ValueError as exc:
            what = "the Redis database number" if name == "db" else name
            raise ConfigurationError(f"bad value for {what}: {exc}") from None
    options["ssl"] = url.scheme.startswith("rediss") or bool(options.get("ssl"))
    if options["ssl"] and url.scheme == "redis+socket":
        raise ConfigurationError("a Unix socket has no TLS; remove ssl, or use rediss://")
    if options["ssl"]:
        verify = options.setdefault("ssl_cert_reqs", ssl.CERT_REQUIRED) != ssl.CERT_NONE
        options["ssl_check_hostname"] = verify and options.get("ssl_check_hostname", True)
    elif stray := [name for name in options if name.startswith("ssl_")]:
        raise ConfigurationError(
            f"{stray[0]} is set, but the connection would be plain text. Use rediss://, or "
            "add ssl=true."
        )
    options["max_connections"] = options["max_connections"] or sys.maxsize
    if options.get("credential_provider"):
        del options["username"], options["password"]  # redis-py refuses both together
    for name in "retry_on_timeout", "retry_on_error":
        options.pop(name, None)
    options["retry"] = Retry(NoBackoff(), 0)
    return options

"""Celery's ``redis_*``, ``database_*`` and ``mongodb_*`` settings. The URL wins over them."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from result_backends._opening.schemes import SQL_STORES
from result_backends.errors import ConfigurationError
from result_backends.settings import ENGINE_CALLBACK, WANTED_DATABASE
from result_backends.urls import URL

_REDIS_OPTIONS = {
    "redis_max_connections": "max_connections",
    "redis_socket_timeout": "socket_timeout",
    "redis_socket_connect_timeout": "socket_connect_timeout",
    "redis_socket_keepalive": "socket_keepalive",
    "redis_backend_health_check_interval": "health_check_interval",
    "redis_backend_credential_provider": "credential_provider",
    "redis_client_name": "client_name",
}
SETTINGS = (
    *_REDIS_OPTIONS,
    *("redis_host", "redis_port", "redis_db", "redis_username", "redis_password"),
    *("redis_backend_use_ssl", "database_engine_options", "mongodb_backend_settings"),
    *("database_table_schemas", "database_engine_callback"),
)
_NOT_FOR_PYMONGO = {
    *("host", "port", "user", "password", "database", "mongo_host", "options", "max_pool_size"),
    *("taskmeta_collection", "groupmeta_collection"),
}


def apply(given: Mapping[str, Any], tiers: list[URL]) -> tuple[list[URL], dict[str, Any]]:
    """Return the URLs as the settings complete them, and the last one's ``driver_options``."""
    *hot, (durable, options) = [_complete(given, url) for url in tiers]
    return [*(_into_query(*tier) for tier in hot), durable], options


def _complete(given: Mapping[str, Any], url: URL) -> tuple[URL, dict[str, Any]]:
    family = url.scheme.partition("+")[0]
    options: dict[str, Any] = {}
    if family in ("redis", "rediss", "sentinel"):
        url, options = _redis(given, url)
    elif family == "mongodb":
        url, options = _mongodb(given.get("mongodb_backend_settings") or {}, url)
    elif family in SQL_STORES:
        options = _sql(given)
    in_query = {name.lower() for name, _ in url.query}
    return url, {name: value for name, value in options.items() if name.lower() not in in_query}


def _into_query(url: URL, options: Mapping[str, Any]) -> URL:
    """Return the URL with the options in its query, since a hot tier takes them only there."""
    options = {name: value for name, value in options.items() if name != WANTED_DATABASE}
    for name, value in options.items():
        if "password" in name or not isinstance(value, str | int | float):
            raise ConfigurationError(f"the driver option {name} cannot be given to a hot tier")
    texts = {name: str(getattr(value, "name", value)) for name, value in options.items()}
    return replace(url, query=url.query + tuple(texts.items()))


def _located(url: URL, host: Any, port: Any, username: Any, password: Any, path: Any) -> URL:
    """Return the URL with these parts wherever it has none."""
    hosts = url.hosts or (((host or "localhost", None),) if host or port else ())
    return replace(
        url,
        hosts=tuple((name, own or (int(port) if port else None)) for name, own in hosts),
        username=url.username or username,
        password=url.password or password,
        path=url.path or str(path or ""),
    )


def _sql(given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given.get("database_engine_options") or {})
    # A dead connection costs one quick retry, where a ping costs every call a round trip.
    options.pop("pool_pre_ping", None)
    if schema := (given.get("database_table_schemas") or {}).get("task"):
        placed = {"schema_translate_map": {None: schema}}
        options["execution_options"] = placed | dict(options.get("execution_options") or {})
    if callback := given.get("database_engine_callback"):
        options[ENGINE_CALLBACK] = _loaded("database_engine_callback", callback)
    return options


def _loaded(what: str, given: Any) -> Any:
    try:
        return pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as exc:
        raise ConfigurationError(f"cannot load {what} {given!r}: {exc}") from None


def _redis(given: Mapping[str, Any], url: URL) -> tuple[URL, dict[str, Any]]:
    options = {ours: given[name] for name, ours in _REDIS_OPTIONS.items() if given.get(name)}
    query = dict(url.query)
    if provider := query.pop("credential_provider", options.get("credential_provider")):
        loaded = _loaded("the credential provider", provider)
        options["credential_provider"] = loaded() if isinstance(provider, str) else loaded
        url = replace(url, query=tuple(query.items()))
    if tls := given.get("redis_backend_use_ssl"):
        options |= {"ssl": True, **(tls if isinstance(tls, Mapping) else {})}
    names = "host", "port", "username", "password", "db"
    return _located(url, *(given.get(f"redis_{name}") for name in names)), options


def _mongodb(given: Mapping[str, Any], url: URL) -> tuple[URL, dict[str, Any]]:
    rest = {name: value for name, value in given.items() if name not in _NOT_FOR_PYMONGO}
    options = {**(given.get("options") or {}), **rest}
    if "max_pool_size" in given:
        options.setdefault("maxPoolSize", given["max_pool_size"])
    names = "host", "port", "user", "password", "database"
    located = _located(url, *map(given.get, names))
    if (
        located.username
        and located.path != url.path
        and "authsource" not in map(str.lower, options)
    ):
        options["authSource"] = "admin"  # as it was before the path named a database
    if url.path and given.get("database") not in (None, "", url.path):
        options[WANTED_DATABASE] = given["database"]
    return located, options

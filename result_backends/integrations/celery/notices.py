"""Warnings, at the start, for whatever a user has set up that can have no effect here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from result_backends.urls import URL

_OWN_TABLES = "our tables are named by global_keyprefix, and Celery's are left alone"
_IN_THE_URL = "the store is whatever follows rb+ in result_backend"
#: Settings, and why each has no effect.
NO_EFFECT = {
    "result_persistent": "it is for rpc://",
    "database_url": _IN_THE_URL,
    "cache_backend": _IN_THE_URL,
    "database_table_names": _OWN_TABLES,
    "database_short_lived_sessions": "a stale connection is replaced by a retry",
    "cache_backend_options": "they are pylibmc's; see driver_options",
    "cosmosdbsql_database_name": "the database is the URL's path",
    "cosmosdbsql_collection_name": _OWN_TABLES,
    "cosmosdbsql_consistency_level": "add ?consistency_level= to the URL",
    "cosmosdbsql_max_retry_attempts": "see result_backend_max_retries",
    "cosmosdbsql_max_retry_wait_time": "see the transport option call_timeout",
}
#: The same, for the keys of settings that are dicts.
_KEYS_WITH_NO_EFFECT = {
    "mongodb_backend_settings": {
        "taskmeta_collection": _OWN_TABLES,
        "groupmeta_collection": _OWN_TABLES,
        "mongo_host": _IN_THE_URL,
    },
    "database_engine_options": {
        "isolation_level": "each write is one statement, which commits by itself",
        "pool_timeout": "the wait for a connection follows attempt_timeout",
    },
    "result_backend_transport_options": {"visibility_timeout": "it is for the broker"},
}
#: Methods that Celery's own backends call for every result, and ours does not.
_NOT_CALLED = (
    *("get", "set", "mget", "_set_with_state", "encode", "decode", "decode_result"),
    *("encode_result", "prepare_value", "prepare_exception", "exception_to_python"),
    *("exception_safe_to_retry", "on_backend_retryable_error", "_update_result", "ensure"),
)


def about_settings(given: Mapping[str, Any], tiers: list[URL]) -> Iterator[str]:
    for name, why in NO_EFFECT.items():
        if given.get(name):
            yield f"{name} has no effect: {why}"
    for name, keys in _KEYS_WITH_NO_EFFECT.items():
        for key in keys.keys() & (given.get(name) or {}).keys():
            yield f"{key} in {name} has no effect: {keys[key]}"
    if given.get("redis_retry_on_timeout") is False:
        yield "redis_retry_on_timeout=False has no effect: see result_backend_max_retries"
    schemas = given.get("database_table_schemas") or {}
    if schemas.get("group") not in (None, schemas.get("task")):
        yield "group in database_table_schemas has no effect: groups are kept with the tasks"
    mongodb, url = given.get("mongodb_backend_settings") or {}, tiers[-1]
    host, port = url.hosts[0] if url.hosts else (None, None)
    in_url = {"host": host, "port": port, "user": url.username, "password": url.password}
    for key, value in in_url.items() if url.scheme.startswith("mongodb") else ():
        if value and str(mongodb.get(key) or value) != str(value):
            yield f"{key} in mongodb_backend_settings has no effect: the URL has another"


def about_classes(app: Any, cls: type, ours: type) -> Iterator[str]:
    for alias, path in (app.loader.override_backends or {}).items():
        if alias != "rb":
            yield (
                f"override_backends[{alias!r}] has no effect on an rb+ URL. Make {path} a subclass "
                f"of {ours.__module__.removesuffix('.backend')}.{ours.__name__}, under the key 'rb'"
            )
    for name in _NOT_CALLED:
        if getattr(cls, name, None) is not getattr(ours, name, None):
            yield (
                f"{cls.__name__}.{name} is not called when a result is stored or read. Override "
                "_store_result or _get_task_meta_for, or see the settings redact and serializer"
            )

"""Finding the class for a URL's scheme. Stores are imported only when asked for."""

from __future__ import annotations

import pkgutil
from typing import Any

from result_backends._config import parsing
from result_backends.errors import ConfigurationError

ENTRY_POINT_GROUP = "result_backends.stores"
TIERED = "result_backends.stores.tiered:TieredBackend"
SQL_STORES = "sqlite", "postgresql", "mysql", "mariadb"

# A scheme that ends in + takes any driver's name after it.
_STORES = {
    scheme: f"result_backends.stores.{target}"
    for schemes, target in [
        ("memory", "memory:MemoryBackend"),
        ("sqlite sqlite+ postgresql postgresql+ mysql mysql+ mariadb mariadb+", "sql:SQLBackend"),
        ("redis rediss redis+socket redis+cluster rediss+cluster sentinel", "redis:RedisBackend"),
        ("mongodb mongodb+srv", "mongodb:MongoBackend"),
        ("memcached", "memcached:MemcachedBackend"),
        ("cosmos", "cosmos:CosmosBackend"),
    ]
    for scheme in schemes.split()
} | {"django": "result_backends.integrations.django.backend:DjangoBackend"}


def store_class(scheme: str) -> Any:
    target = _STORES.get(scheme) or _STORES.get(scheme.partition("+")[0] + "+")
    if target:
        return pkgutil.resolve_name(target)
    from importlib.metadata import entry_points  # slow to import

    plugins = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if scheme in plugins:
        return plugins[scheme].load()
    known = sorted(name for name in {*_STORES, *plugins} if not name.endswith("+"))
    raise ConfigurationError(
        f"unknown URL scheme {scheme!r}.{parsing.suggestion(scheme, known)} "
        f"Known: {', '.join(known)}."
    )

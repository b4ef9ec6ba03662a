"""An ordinary redis-py client for a backend's server, for callers with commands of their own."""

from __future__ import annotations

from typing import Any

from redis import ConnectionPool, Redis, RedisCluster, Sentinel, SSLConnection
from redis import UnixDomainSocketConnection as UnixConnection
from redis.cluster import ClusterNode

from result_backends.backend import Backend
from result_backends.stores._shared.options import driver_options
from result_backends.stores.redis import options
from result_backends.stores.redis.sentinel import options_for_sentinels
from result_backends.stores.redis.topology import addresses_in


def client_for(backend: Backend) -> Any:
    """Return a client that has connections of its own."""
    url, settings = backend.url, backend.settings
    given = options.connection_options(
        url, driver_options(backend, options.KNOWN), settings.attempt_timeout
    )
    del given["attempt_timeout"], given["max_connections"]
    addresses = addresses_in(url)
    if url.scheme.endswith("+cluster"):
        del given["db"]
        return RedisCluster(startup_nodes=[ClusterNode(*each) for each in addresses], **given)
    if url.scheme == "sentinel":
        sentinels = Sentinel(
            addresses, sentinel_kwargs=options_for_sentinels(given, settings.store)
        )
        return sentinels.master_for(settings.store["master_name"], **given)
    if given.pop("ssl"):
        given["connection_class"] = SSLConnection
    if url.scheme == "redis+socket":
        given.pop("socket_keepalive", None)
        given |= {"connection_class": UnixConnection, "path": "/" + url.path.lstrip("/")}
    else:
        given["host"], given["port"] = addresses[0]
    return Redis(connection_pool=ConnectionPool(**given))

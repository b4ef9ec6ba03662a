"""From a URL or a ready client to the servers that hold the keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from redis import ConnectionPool, Redis, RedisCluster
from redis.exceptions import TryAgainError
from redis.sentinel import SentinelConnectionPool

from result_backends.stores.redis.cluster import Cluster
from result_backends.stores.redis.connections import (
    MANAGED,
    UNIX,
    Address,
    Command,
    exchange,
    pool_at,
)
from result_backends.stores.redis.replicas import Replicas
from result_backends.stores.redis.sentinel import Sentinels
from result_backends.urls import URL


class Server:
    """One primary, at a fixed address or wherever Sentinel says."""

    #: Whether one command may name any keys together.
    one_keyspace = True

    def __init__(self, pool: ConnectionPool, *others: ConnectionPool) -> None:
        self._pool = pool
        self._others = others
        self.database = int(pool.connection_kwargs.get("db") or 0)

    def primaries(self) -> list[ConnectionPool]:
        return [self._pool]

    def send(
        self, keys: Sequence[bytes], commands: Sequence[Command], replicas: Replicas | None = None
    ) -> list[Any]:
        """Each command's reply or rejection, once ``replicas`` have what the commands changed."""
        if replicas is None:
            return exchange(self._pool, commands)
        replies = exchange(self._pool, [*commands, *replicas.commands(keys[:1])])
        replicas.confirm(replies[: len(commands)], replies[len(commands) :])
        return replies[: len(commands)]

    def reset(self) -> None:
        for pool in self._pool, *self._others:
            pool.disconnect(inuse_connections=False)

    close = reset


Servers = Server | Cluster


def _pool_of(client: Any, address: Address) -> ConnectionPool:
    """A ready cluster client's own pool for a node."""
    address = client.nodes_manager.remap_host_port(*address)
    if client.get_node(*address) is None:
        client.nodes_manager.initialize()
    if (node := client.get_node(*address)) is None:
        raise TryAgainError("the client does not know the node at {}:{} yet".format(*address))
    pool: ConnectionPool = client.get_redis_connection(node).connection_pool
    return pool


def around(client: Redis | RedisCluster) -> Servers:
    if not isinstance(client, RedisCluster):
        return Server(client.connection_pool)
    seeds = [client.get_redis_connection(node).connection_pool for node in client.get_nodes()]
    return Cluster(seeds, partial(_pool_of, client))


def connect(url: URL, options: Mapping[str, Any], store: Mapping[str, Any]) -> Servers:
    """Does no I/O."""
    usual = 26379 if url.scheme == "sentinel" else 6379
    addresses = [(host, port or usual) for host, port in url.hosts] or [("localhost", usual)]
    if url.scheme.endswith("+cluster"):
        open_pool = partial(pool_at, options=options)
        return Cluster(list(map(open_pool, addresses)), open_pool)
    if url.scheme == "sentinel":
        sentinels = Sentinels(addresses, options, store)
        pool = SentinelConnectionPool(
            store["master_name"], sentinels, connection_class=MANAGED[options["ssl"]], **options
        )
        return Server(pool, *sentinels.pools)
    if url.scheme == "redis+socket":
        local = {k: v for k, v in options.items() if k not in ("ssl", "socket_keepalive")}
        return Server(ConnectionPool(UNIX, path="/" + url.path.lstrip("/"), **local))
    return Server(pool_at(addresses[0], options))

"""Finding the servers that hold the keys, given a URL or a ready client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from redis import Redis, RedisCluster, SentinelConnectionPool
from redis.exceptions import MovedError, ResponseError, TryAgainError

from result_backends.errors import ConfigurationError
from result_backends.stores.redis.cluster import Cluster
from result_backends.stores.redis.connections import (
    Address,
    BorrowedNode,
    Command,
    Node,
    ask_on,
    checked,
    exchange,
    node_at,
)
from result_backends.stores.redis.replicas import Replicas, send_on
from result_backends.stores.redis.sentinel import Sentinels
from result_backends.urls import URL


class Server:
    """Sends commands to one primary, at a fixed address or wherever Sentinel says."""

    def __init__(self, database: int, node: Node, *others: Node) -> None:
        #: What goes before a key to make its channel. A server's databases share their channels.
        self.channels = b"%d:" % database
        #: Whether one command may name any keys together. A cluster's proxy may say that it cannot.
        self.one_keyspace = True
        self._node = node
        self._others = others

    def primaries(self) -> list[Node]:
        return [self._node]

    def layout(self) -> object:
        """Return a value that changes when keys move from one primary to another."""
        return ()

    def is_moving(self) -> bool:
        return False

    def ask(self, key: bytes, command: Command, replicas: Replicas | None = None) -> Any:
        """Send one command that has no numbers in it. Return its reply, or raise its rejection."""
        if not (replicas is None or replicas.may_skip(self._node)):
            return checked(self.send([key], [command], replicas))[0]
        reply = self._node.use(ask_on, command)
        if isinstance(reply, ResponseError):
            if type(reply) is MovedError:
                self._refuse_several_shards()
            raise reply
        return reply

    def send(
        self, keys: Sequence[bytes], commands: Sequence[Command], replicas: Replicas | None = None
    ) -> list[Any]:
        """Return each command's reply or rejection, once ``replicas`` have what they changed."""
        replies = self._node.use(send_on, self._node, keys, commands, replicas)
        if MovedError in map(type, replies):
            self._refuse_several_shards()
        return replies

    def _refuse_several_shards(self) -> None:
        """Raise if this server is a node of a cluster that has several shards.

        A cluster of one shard redirects only during a failover, which a retry outlasts.
        """
        (ranges,) = checked(exchange(self._node, [("CLUSTER", "SLOTS")]))
        if len({tuple(primary[:2]) for _, _, primary, *_ in ranges}) > 1:
            raise ConfigurationError(
                "this Redis is one node of a cluster. Start the URL with redis+cluster://, or "
                "rediss+cluster:// for TLS."
            )

    def reset(self) -> None:
        for node in self._node, *self._others:
            node.close()

    close = reset


Servers = Server | Cluster


def _node_of(client: Any, address: Address) -> Node:
    """Return a ready cluster client's own pool for a node."""
    address = client.nodes_manager.remap_host_port(*address)
    if client.get_node(*address) is None:
        client.nodes_manager.initialize()
    if (node := client.get_node(*address)) is None:
        raise TryAgainError("the client does not know the node at {}:{} yet".format(*address))
    return BorrowedNode(client.get_redis_connection(node).connection_pool)


def around(client: Redis | RedisCluster) -> Servers:
    if not isinstance(client, RedisCluster):
        pool = client.connection_pool
        return Server(int(pool.connection_kwargs.get("db") or 0), BorrowedNode(pool))
    pools = [client.get_redis_connection(node).connection_pool for node in client.get_nodes()]
    return Cluster(list(map(BorrowedNode, pools)), partial(_node_of, client))


def is_under_sentinel(url: URL, client: object) -> bool:
    pool = getattr(client, "connection_pool", None)
    return url.scheme == "sentinel" or isinstance(pool, SentinelConnectionPool)


def addresses_in(url: URL) -> list[Address]:
    usual = 26379 if url.scheme == "sentinel" else 6379
    return [(host, port or usual) for host, port in url.hosts] or [("localhost", usual)]


def connect(url: URL, options: Mapping[str, Any], store: Mapping[str, Any]) -> Servers:
    """Return the servers that a URL names. This does no I/O."""
    addresses = addresses_in(url)
    if url.scheme.endswith("+cluster"):
        open_node = partial(node_at, options=options)
        return Cluster(list(map(open_node, addresses)), open_node)
    if url.scheme == "sentinel":
        sentinels = Sentinels(addresses, options, store)
        return Server(options["db"], sentinels.master, *sentinels.nodes)
    if url.scheme == "redis+socket":
        local = {name: value for name, value in options.items() if name != "socket_keepalive"}
        return Server(options["db"], node_at("/" + url.path.lstrip("/"), local))
    return Server(options["db"], node_at(addresses[0], options))

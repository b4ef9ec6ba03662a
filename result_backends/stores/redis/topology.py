"""Which server holds a key, and sending it commands.

Commands go straight to pooled connections. That skips the client's own retries, which a ready
client may have on, and its decoding of replies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from redis import ConnectionPool, Redis, RedisCluster, SSLConnection, UnixDomainSocketConnection
from redis.cluster import ClusterNode
from redis.exceptions import AskError, ResponseError
from redis.sentinel import Sentinel, SentinelConnectionPool

from result_backends.urls import URL

Command = Sequence[Any]


def exchange(pool: ConnectionPool, commands: Sequence[Command]) -> list[Any]:
    """One round trip. A command that the server rejects has its error in place of a reply."""
    connection = pool.get_connection()
    try:
        if len(commands) == 1:
            connection.send_command(*commands[0])
        else:
            connection.send_packed_command(connection.pack_commands(commands))
        replies: list[Any] = []
        for _ in commands:
            try:
                replies.append(connection.read_response(disable_decoding=True))
            except ResponseError as exc:
                replies.append(exc)
        return replies
    except BaseException:
        # Also on Ctrl-C or a time limit, or the next caller would read this one's reply.
        connection.disconnect()
        raise
    finally:
        pool.release(connection)


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, ResponseError):
            raise reply
    return replies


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
        self, keys: Sequence[bytes], commands: Sequence[Command], then: Command | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Each command's reply, and the replies to ``then`` on each connection that was used."""
        replies = checked(exchange(self._pool, [*commands, then] if then else commands))
        return replies[: len(commands)], replies[len(commands) :]

    def reset(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        for pool in self._pool, *self._others:
            pool.disconnect(inuse_connections=False)


class Cluster:
    """redis-py keeps the map of slots; a stale map is an error that the next attempt mends."""

    one_keyspace = False
    database = 0

    def __init__(self, client: Any) -> None:
        self._client = client
        self._stale = False

    def _pool(self, node: ClusterNode) -> ConnectionPool:
        pool: ConnectionPool = self._client.get_redis_connection(node).connection_pool
        return pool

    def _refresh(self) -> None:
        if self._stale:
            self._client.nodes_manager.initialize()
            self._stale = False

    def primaries(self) -> list[ConnectionPool]:
        self._refresh()
        return [self._pool(n) for n in sorted(self._client.get_primaries(), key=lambda n: n.name)]

    def send(
        self, keys: Sequence[bytes], commands: Sequence[Command], then: Command | None = None
    ) -> tuple[list[Any], list[Any]]:
        self._refresh()
        by_pool: dict[ConnectionPool, list[int]] = {}
        for index, key in enumerate(keys):
            by_pool.setdefault(self._pool(self._client.get_node_from_key(key)), []).append(index)
        tail = [then] if then else []
        replies: list[Any] = [None] * len(commands)
        afterwards: list[Any] = []
        for pool, indexes in by_pool.items():
            answers = exchange(pool, [*(commands[index] for index in indexes), *tail])
            afterwards += answers[len(indexes) :]
            for index, reply in zip(indexes, answers, strict=False):
                # ASK, unlike its subclass MOVED: the key's slot is on its way to another node.
                if type(reply) is AskError and (to := self._client.get_node(*reply.node_addr)):
                    asked = [("ASKING",), commands[index], *tail]
                    _, reply, *more = exchange(self._pool(to), asked)
                    afterwards += more
                replies[index] = reply
        return checked(replies), checked(afterwards)

    def reset(self) -> None:
        self._stale = True

    def close(self) -> None:
        self._client.close()


def around(client: Redis | RedisCluster) -> Server | Cluster:
    return Cluster(client) if isinstance(client, RedisCluster) else Server(client.connection_pool)


def connect(url: URL, options: Mapping[str, Any], store: Mapping[str, Any]) -> Server | Cluster:
    options = dict(options)
    hosts = url.hosts or (("localhost", None),)
    if url.scheme.endswith("+cluster"):
        del options["db"]
        nodes = [ClusterNode(host, port or 6379) for host, port in hosts]
        # Keeping the given nodes lets us find the cluster again whichever of the others fail.
        return Cluster(
            RedisCluster(
                startup_nodes=nodes,
                dynamic_startup_nodes=False,
                require_full_coverage=False,
                **options,
            )
        )
    if url.scheme == "sentinel":
        # A silent sentinel must leave time to ask the next.
        share = options["socket_timeout"] / (len(hosts) + 1)
        asking = {name: value for name, value in options.items() if name.startswith("ssl")}
        asking |= {"socket_timeout": share, "socket_connect_timeout": share, "protocol": 2}
        asking |= {"retry": options["retry"], **store.get("sentinel_kwargs", {})}
        if "sentinel_password" in store:
            asking["password"] = store["sentinel_password"]
        sentinel: Any = Sentinel(
            [(host, port or 26379) for host, port in hosts],
            store.get("min_other_sentinels", 0),
            asking,
        )
        pool = SentinelConnectionPool(store["master_name"], sentinel, **options)
        return Server(pool, *(each.connection_pool for each in sentinel.sentinels))
    secure = options.pop("ssl")
    if url.scheme == "redis+socket":
        options.pop("socket_keepalive", None)
        path = "/" + url.path.lstrip("/")
        return Server(ConnectionPool(UnixDomainSocketConnection, path=path, **options))
    if secure:
        options["connection_class"] = SSLConnection
    return Server(ConnectionPool(host=hosts[0][0], port=hosts[0][1] or 6379, **options))

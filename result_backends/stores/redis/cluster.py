"""Redis Cluster: the map of slots, and following redirections."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from redis import ConnectionPool
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from result_backends.stores._shared.unsent import mark_unsent
from result_backends.stores.redis.connections import Address, Command, ask_any, checked, exchange
from result_backends.stores.redis.replicas import Replicas

#: Enough to follow a slot that has moved, and is now moving again.
_MOST_REDIRECTIONS = 3


class Cluster:
    """``seeds`` lead to the cluster, and ``open_pool`` to a node at the address that it gives."""

    one_keyspace = False
    database = 0

    def __init__(
        self, seeds: Sequence[ConnectionPool], open_pool: Callable[[Address], ConnectionPool]
    ) -> None:
        self._seeds = seeds
        self._open_pool = open_pool
        self._nodes: dict[Address, ConnectionPool] = {}
        self._slots: list[ConnectionPool | None] | None = None
        self._turns = itertools.count()

    def _pools(self) -> list[ConnectionPool]:
        return [*self._seeds, *self._nodes.copy().values()]

    def _node(self, host: str, port: int, told_by: ConnectionPool) -> ConnectionPool:
        # A node that does not know its own address leaves it out.
        address = host or told_by.connection_kwargs["host"], port
        return self._nodes.get(address) or self._nodes.setdefault(address, self._open_pool(address))

    def _map(self) -> list[ConnectionPool | None]:
        slots = self._slots
        if slots is None:
            slots = self._slots = ask_any(self._pools(), next(self._turns), self._ask)
        return slots

    def _ask(self, pool: ConnectionPool) -> list[ConnectionPool | None]:
        (ranges,) = checked(exchange(pool, [("CLUSTER", "SLOTS")]))
        if not ranges:
            raise TryAgainError("the cluster has no slots yet")
        slots: list[ConnectionPool | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        current = set()
        for first, last, *nodes in ranges:
            # Replicas are kept too, since after a failover only one of them may still answer.
            pools = [self._node((host or b"").decode(), port, pool) for host, port, *_ in nodes]
            slots[first : last + 1] = pools[:1] * (last + 1 - first)
            current.update(pools)
        for address, known in self._nodes.copy().items():
            if known not in current:
                self._nodes.pop(address, None)
                known.disconnect(inuse_connections=False)
        return slots

    def primaries(self) -> list[ConnectionPool]:
        """In the order of their slots, which a failover keeps."""
        return [pool for pool in dict.fromkeys(self._map()) if pool is not None]

    def send(
        self, keys: Sequence[bytes], commands: Sequence[Command], replicas: Replicas | None = None
    ) -> list[Any]:
        slots = self._map()
        # The commands for each node, and whether it must first be told that we were sent there.
        routes: dict[tuple[ConnectionPool, bool], list[int]] = {}
        for index, key in enumerate(keys):
            if (owner := slots[key_slot(key)]) is None:
                error = ClusterDownError(f"no node serves slot {key_slot(key)}")
                mark_unsent(error)
                raise error
            routes.setdefault((owner, False), []).append(index)
        replies: list[Any] = [None] * len(commands)
        for _ in range(1 + _MOST_REDIRECTIONS):
            due, routes = routes, {}
            for (pool, asking), indexes in due.items():
                batch = [commands[index] for index in indexes]
                tail = replicas.commands([keys[index] for index in indexes]) if replicas else []
                answers = self._exchange(pool, [*batch, *tail], asking)
                if replicas:
                    replicas.confirm(answers[: len(batch)], answers[len(batch) :])
                for index, reply in zip(indexes, answers, strict=False):
                    replies[index] = reply
                    if isinstance(reply, AskError):
                        if moved := isinstance(reply, MovedError):
                            self.reset()
                        node = self._node(reply.host, reply.port, pool)
                        routes.setdefault((node, not moved), []).append(index)
        return replies

    def _exchange(self, pool: ConnectionPool, commands: list[Command], asking: bool) -> list[Any]:
        try:
            if asking:
                paired = [each for command in commands for each in (("ASKING",), command)]
                return exchange(pool, paired)[1::2]
            return exchange(pool, commands)
        except Exception:
            # The node's idle connections are likely dead too, and each would cost an attempt.
            pool.disconnect(inuse_connections=False)
            raise

    def reset(self) -> None:
        self._slots = None

    def close(self) -> None:
        for pool in self._pools():
            pool.disconnect(inuse_connections=False)

"""Redis Cluster: the map of slots, and following redirections."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from result_backends.stores._shared.unsent import mark_unsent
from result_backends.stores.redis.connections import (
    Address,
    Command,
    Node,
    ask_any,
    checked,
    exchange,
    exchange_on,
)
from result_backends.stores.redis.replicas import Replicas, send_on

#: Enough to follow a slot that has moved, and is now moving again.
_MOST_REDIRECTIONS = 3


def _exchange_asking(connection: Any, commands: Sequence[Command]) -> list[Any]:
    paired = [each for command in commands for each in (("ASKING",), command)]
    return exchange_on(connection, paired)[1::2]


class Cluster:
    """Sends each command to the node that has its key.

    ``seeds`` lead to the cluster, and ``open_node`` to a node at the address that it gives.
    """

    one_keyspace = False
    channels = b"0:"

    def __init__(self, seeds: Sequence[Node], open_node: Callable[[Address], Node]) -> None:
        self._seeds = seeds
        self._open_node = open_node
        self._nodes: dict[Address, Node] = {}
        self._slots: list[Node | None] | None = None
        self._turns = itertools.count()

    def _all(self) -> list[Node]:
        return [*self._seeds, *self._nodes.copy().values()]

    def _node(self, host: str, port: int, told_by: Node) -> Node:
        # A node that does not know its own address leaves it out.
        address = host or told_by.host, port
        return self._nodes.get(address) or self._nodes.setdefault(address, self._open_node(address))

    def _map(self) -> list[Node | None]:
        slots = self._slots
        if slots is None:
            slots = self._slots = ask_any(self._all(), next(self._turns), self._ask)
        return slots

    def _ask(self, node: Node) -> list[Node | None]:
        (ranges,) = checked(exchange(node, [("CLUSTER", "SLOTS")]))
        if not ranges:
            raise TryAgainError("the cluster has no slots yet")
        slots: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        current = set()
        for first, last, *nodes in ranges:
            # Replicas are kept too, since after a failover only one of them may still answer.
            found = [self._node((host or b"").decode(), port, node) for host, port, *_ in nodes]
            slots[first : last + 1] = found[:1] * (last + 1 - first)
            current.update(found)
        for address, known in self._nodes.copy().items():
            if known not in current:
                self._nodes.pop(address, None)
                known.close()
        return slots

    def primaries(self) -> list[Node]:
        """Return the primaries in the order of their slots, which a failover keeps."""
        return [node for node in dict.fromkeys(self._map()) if node is not None]

    def layout(self) -> object:
        """Ask anew which node has each slot."""
        self.reset()
        return self._map()

    def is_moving(self) -> bool:
        """Return whether a slot is on the move, which only the nodes that take part know."""
        views = (exchange(node, [("CLUSTER", "NODES")])[0] for node in self.primaries())
        return any(isinstance(view, bytes) and b"->-" in view for view in views)

    def ask(self, key: bytes, command: Command, replicas: Replicas | None = None) -> Any:
        return checked(self.send([key], [command], replicas))[0]

    def send(
        self, keys: Sequence[bytes], commands: Sequence[Command], replicas: Replicas | None = None
    ) -> list[Any]:
        slots = self._map()
        # The commands for each node, and whether it must first be told that we were sent there.
        routes: dict[tuple[Node, bool], list[int]] = {}
        for index, key in enumerate(keys):
            if (owner := slots[key_slot(key)]) is None:
                error = ClusterDownError(f"no node serves slot {key_slot(key)}")
                mark_unsent(error)
                raise error
            routes.setdefault((owner, False), []).append(index)
        replies: list[Any] = [None] * len(commands)
        for _ in range(1 + _MOST_REDIRECTIONS):
            due, routes = routes, {}
            for (node, asking), indexes in due.items():
                batch = [keys[i] for i in indexes], [commands[i] for i in indexes]
                answers = self._exchange(node, *batch, replicas, asking)
                for index, reply in zip(indexes, answers, strict=True):
                    replies[index] = reply
                    if isinstance(reply, AskError):
                        if moved := isinstance(reply, MovedError):
                            self.reset()
                        target = self._node(reply.host, reply.port, node)
                        routes.setdefault((target, not moved), []).append(index)
        return replies

    def _exchange(
        self,
        node: Node,
        keys: list[bytes],
        commands: list[Command],
        replicas: Replicas | None,
        asking: bool,
    ) -> list[Any]:
        try:
            how = _exchange_asking if asking else exchange_on
            return node.use(send_on, node, keys, commands, replicas, how)
        except Exception:
            # The node's idle connections are likely dead too, and each would cost an attempt.
            node.close()
            raise

    def reset(self) -> None:
        self._slots = None

    def close(self) -> None:
        for node in self._all():
            node.close()

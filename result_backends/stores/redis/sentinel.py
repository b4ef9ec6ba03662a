"""Asking the sentinels where the master is."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from redis.exceptions import ResponseError, TryAgainError

from result_backends.stores.redis.connections import (
    Address,
    Node,
    OwnNode,
    ask_any,
    checked,
    exchange,
    node_at,
)


def options_for_sentinels(options: Mapping[str, Any], store: Mapping[str, Any]) -> dict[str, Any]:
    shared = ("ssl", "socket_", "protocol", "retry", "max_connections", "attempt_timeout")
    asking = {name: value for name, value in options.items() if name.startswith(shared)}
    asking |= store.get("sentinel_kwargs", {})
    if "sentinel_password" in store:
        asking["password"] = store["sentinel_password"]
    return {name: value for name, value in asking.items() if asking["ssl"] or name[:4] != "ssl_"}


class Sentinels:
    """Stands in for redis-py's ``Sentinel``, which hides why none answered, and takes too long."""

    def __init__(
        self, addresses: Sequence[Address], options: Mapping[str, Any], store: Mapping[str, Any]
    ) -> None:
        asking = options_for_sentinels(options, store)
        self.nodes = [node_at(address, asking) for address in addresses]
        self._others = store.get("min_other_sentinels", 0)
        self._turns = itertools.count()
        self._name = store["master_name"]
        self._address: Address | None = None
        self.master = OwnNode(self._locate_master, options)

    def _locate_master(self) -> Address:
        address = ask_any(self.nodes, next(self._turns), self._ask)
        if address != self._address:
            if self._address is not None:
                self.master.close()  # its connections lead to the old one
            self._address = address
        return address

    def _ask(self, node: Node) -> Address:
        name = self._name
        questions = [("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)]
        try:
            flat, (host, port) = checked(exchange(node, questions))
        except ResponseError as exc:
            raise ResponseError(f"asking a sentinel for the master {name!r}: {exc}") from exc
        master = flat if isinstance(flat, dict) else dict(zip(flat[::2], flat[1::2], strict=True))
        # Until a failover is over, the first answer is about the old master, which may be up.
        promoted = (host, port) != (master[b"ip"], master[b"port"])
        if b"_down" in master[b"flags"] and not promoted:
            raise TryAgainError(f"the sentinels say that the master {name!r} is down")
        if int(master[b"num-other-sentinels"]) < self._others:
            raise TryAgainError(f"a sentinel knows fewer than {self._others} others")
        return host.decode(), int(port)

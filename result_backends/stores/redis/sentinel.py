"""Asking the sentinels where the master is."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from redis import ConnectionPool
from redis.exceptions import ResponseError, TryAgainError

from result_backends.stores.redis.connections import Address, ask_any, checked, exchange, pool_at


class Sentinels:
    """Stands in for redis-py's ``Sentinel``, which hides why none answered, and takes too long."""

    def __init__(
        self, addresses: Sequence[Address], options: Mapping[str, Any], store: Mapping[str, Any]
    ) -> None:
        shared = ("ssl", "socket_", "protocol", "retry", "max_connections")
        asking = {name: value for name, value in options.items() if name.startswith(shared)}
        asking |= store.get("sentinel_kwargs", {})
        if "sentinel_password" in store:
            asking["password"] = store["sentinel_password"]
        if not asking["ssl"]:
            asking = {name: value for name, value in asking.items() if not name.startswith("ssl_")}
        self.pools = [pool_at(address, asking) for address in addresses]
        self._others = store.get("min_other_sentinels", 0)
        self._turns = itertools.count()

    def discover_master(self, name: str) -> Address:
        return ask_any(self.pools, next(self._turns), lambda pool: self._ask(pool, name))

    def _ask(self, pool: ConnectionPool, name: str) -> Address:
        questions = [("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)]
        try:
            flat, (host, port) = checked(exchange(pool, questions))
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

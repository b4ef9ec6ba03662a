"""The settings of a server that can lose results, for ``health()``."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from redis.exceptions import NoPermissionError

from result_backends.stores.redis.connections import Node, exchange
from result_backends.stores.redis.replication import PATIENCE, is_refusal, lags_in
from result_backends.stores.redis.topology import Servers

_CONFIGS = "appendonly", "appendfsync", "no-appendfsync-on-rewrite", "maxmemory*", "save"


class ServerConfig:
    """Holds a master's settings, as far as it tells them. Managed servers allow only INFO."""

    def __init__(self, node: Node) -> None:
        asked = [("INFO",), ("WAIT", 0, 1), *(("CONFIG", "GET", name) for name in _CONFIGS)]
        info, wait, *configs = exchange(node, asked)
        self.denies_info, self.refuses_wait = isinstance(info, NoPermissionError), is_refusal(wait)
        info = info if isinstance(info, bytes) else b""
        self.lags = lags_in(info)
        # INFO has two of them under other names, and the rest with _ for -.
        fields: dict[Any, Any] = dict(re.findall(rb"^(\w+):(.*?)\r?$", info, re.MULTILINE))
        fields[b"appendonly"] = {b"0": b"no", b"1": b"yes"}.get(fields.get(b"aof_enabled", b""))
        fields[b"maxmemory-policy"] = fields.get(b"maxmemory_policy")
        for reply in configs:
            if isinstance(reply, list):
                fields.update(zip(reply[::2], reply[1::2], strict=True))
            elif isinstance(reply, dict):
                fields.update(reply)
        self._fields = fields

    def get(self, name: str) -> str:
        """Return a setting, or an empty string if it is not known."""
        return str((self._fields.get(name.encode()) or b"").decode(errors="replace"))


def of_durable_store(setup: ServerConfig) -> Iterator[str]:
    if setup.get("appendonly") == "no":
        yield (
            "keeps no log of its writes, so a crash loses results: set `appendonly yes` and "
            "`appendfsync always`."
        )
    elif setup.get("appendfsync") not in ("", "always"):
        yield "syncs its log late, so a power loss loses results: set `appendfsync always`."
    if (setup.get("appendonly"), setup.get("no-appendfsync-on-rewrite")) == ("yes", "yes"):
        yield (
            "does not sync its log during a rewrite, so a power loss loses results: set "
            "`no-appendfsync-on-rewrite no`."
        )
    evicts = setup.get("maxmemory-policy") not in ("", "noeviction")
    if evicts and setup.get("maxmemory") not in ("", "0"):
        yield "evicts results when it is full: set `maxmemory-policy noeviction`."


def of_replicas(setup: ServerConfig) -> Iterator[str]:
    """Yield what keeps an outcome from waiting for a replica, as it does by default."""
    if setup.denies_info:
        yield (
            "does not tell this user whether it has a replica, so a failover may lose results: "
            "grant `+info` and `+wait`."
        )
    elif setup.lags and setup.refuses_wait:
        yield "will not wait for its replica, so a failover loses results: grant `+wait`."
    elif setup.lags and min(setup.lags) > PATIENCE:
        yield "has no replica that answers, so a failover loses results: restart the replica."


def of_cache(setup: ServerConfig) -> Iterator[str]:
    if setup.get("appendonly") == "yes" or setup.get("save"):
        yield (
            "is a hot tier that persists, so a restart can bring back results that were forgotten: "
            'set `save ""` and `appendonly no`.'
        )


def warnings(servers: Servers, *checks: Callable[[ServerConfig], Iterator[str]]) -> list[str]:
    """Return one sentence for each risk. In a cluster it names the masters that have it."""
    masters, found = servers.primaries(), dict[str, list[str]]()
    for node in masters:
        setup = ServerConfig(node)
        address = f"{node.host}:{setup.get('tcp_port')}".rstrip(":") if len(masters) > 1 else ""
        for risk in (risk for check in checks for risk in check(setup)):
            found.setdefault(risk, []).append(address)
    return [
        f"Redis at {', '.join(addresses)} {risk}" if len(masters) > 1 else f"Redis {risk}"
        for risk, addresses in found.items()
    ]

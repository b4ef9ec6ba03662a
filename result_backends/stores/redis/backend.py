"""``RedisBackend``: the Redis store's URL, errors and hooks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Unpack, cast

from redis import exceptions

from result_backends._config import parsing
from result_backends._engine.describing import error_text
from result_backends._engine.store import Journal, Schema
from result_backends._migrations.redis import Conversion
from result_backends._model import Change, Record
from result_backends._model.search import Finder
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.settings import BackendOptions, Reader, RedisOptions
from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.options import driver_options
from result_backends.stores._shared.pool import PoolTimeout
from result_backends.stores._shared.unsent import unsent
from result_backends.stores.redis import (
    groups,
    options,
    reading,
    risks,
    scanning,
    topology,
    workflows,
    writing,
)
from result_backends.stores.redis.connections import LOGIN_ERRORS, checked, exchange
from result_backends.stores.redis.index import Index, trim_after
from result_backends.stores.redis.journal import RedisJournal
from result_backends.stores.redis.keys import escaped
from result_backends.stores.redis.keyspace import NO_INDEX, Keyspace, is_reply, server_time
from result_backends.stores.redis.push import RedisSubscription
from result_backends.stores.redis.replicas import replica_rule
from result_backends.stores.redis.replication import NotReplicated
from result_backends.urls import URL

# These mean that we are talking to the wrong server, or to none.
_MISDIRECTED = (
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.ClusterDownError,
    exceptions.RedisClusterException,
    NotReplicated,  # as on a master that has been replaced and does not know it
)
_PERMANENT = re.compile("CERTIFICATE_VERIFY_FAILED|CERTIFICATE_REQUIRED|UNKNOWN_CA")
# Redis 6 puts the error of a script's command behind words of its own.
_IN_SCRIPT = r"(?:Error running script .*: -)?"
_READ_ONLY_REPLY = re.compile(_IN_SCRIPT + r"(READONLY|UNBLOCKED)\b")
_TRANSIENT_REPLY = re.compile(_IN_SCRIPT + r"(BUSY|NOREPLICAS|MASTERDOWN|LOADING)\b")


@error_text.register(exceptions.NoPermissionError)
def _with_what_to_grant(error: Exception, namespace: str) -> str:
    keys = escaped(key_prefix(namespace, "").removesuffix(b":")).decode()
    return (
        f"NoPermissionError: {error}. Grant this Redis user the keys ~{keys}* and the commands "
        "+@read +@write +@scripting +@connection +info +wait, and for quick waits +@pubsub "
        "allchannels"
    )


class RedisBackend(Backend):
    """Keeps results on one Redis server, under Sentinel or in a cluster.

    ``client`` is a ready ``Redis`` or ``RedisCluster``, whose pool and timeouts are used.
    """

    store_name = "redis"
    connection_errors = (
        *(exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError),
        *_MISDIRECTED,
    )
    _whole_records = _tombstones = True
    _store_settings: ClassVar[dict[str, Reader]] = {
        "master_name": parsing.text,
        "min_other_sentinels": parsing.count,
        "sentinel_kwargs": parsing.mapping,
        "sentinel_password": parsing.text,
        "wait_for_replicas": parsing.count,
        "index": parsing.flag,
    }

    def __init__(
        self, url: str | URL | None = None, *, client: Any = None, **settings: Unpack[RedisOptions]
    ) -> None:
        super().__init__(url, **cast("BackendOptions", settings))
        url, store, timeout = self.url, self.settings.store, self.settings.attempt_timeout
        given = options.connection_options(url, driver_options(self, options.KNOWN), timeout)
        if url.scheme == "sentinel" and "master_name" not in store:
            raise ConfigurationError(
                "a sentinel:// URL needs its master's name: ?master_name=mymaster"
            )
        if url.scheme.endswith("+cluster"):
            if given["db"]:
                raise ConfigurationError("Redis Cluster has database 0 alone; use a namespace")
            if store.get("index"):
                raise ConfigurationError(NO_INDEX)
        elif len(url.hosts) > 1 and url.scheme != "sentinel":
            raise ConfigurationError("for several Redis hosts use sentinel:// or redis+cluster://")
        self._shareable = client is None
        self._rb_keyspace = Keyspace(
            lambda: (
                topology.connect(url, given, store) if client is None else topology.around(client)
            ),
            lambda: self.rb_engine.settings.attempt_timeout,
            self.settings.namespace,
            replica_rule(store.get("wait_for_replicas"), topology.is_under_sentinel(url, client)),
            has_index=bool(store.get("index")),
            owns_connections=client is None,
        )

    def _close(self) -> None:
        self._rb_keyspace.close()

    def _is_connection_error(self, exc: Exception) -> bool:
        return is_reply(exc, _READ_ONLY_REPLY) or (
            isinstance(exc, self.connection_errors)
            and not any(isinstance(error, LOGIN_ERRORS) for error in (exc, exc.__cause__))
            and not _PERMANENT.search(str(exc))
        )

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return (
            isinstance(exc, exceptions.TryAgainError)
            or self._is_connection_error(exc)
            or is_reply(exc, _TRANSIENT_REPLY)
        )

    def on_connection_error(self, exc: Exception) -> None:
        if (servers := self._rb_keyspace.servers.peek()) and not isinstance(exc, PoolTimeout):
            servers.reset()

    def _may_have_landed(self, exc: Exception) -> bool:
        # A ready Sentinel client turns READONLY into a ConnectionError.
        demoted = "master is now a slave" in str(exc) and self._rb_keyspace.replicas is None
        rejected = isinstance(exc, (exceptions.ResponseError, *LOGIN_ERRORS))
        return not (unsent(exc) or rejected or demoted)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        return writing.write(self._rb_keyspace, self._rb_keyspace.begin(), changes)

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return reading.read(self._rb_keyspace, self._rb_keyspace.begin(), task_ids)

    def _read_heads(self, task_ids: Sequence[str]) -> list[Record]:
        return reading.read_heads(self._rb_keyspace, self._rb_keyspace.begin(), task_ids)

    def _delete(self, task_ids: Sequence[str]) -> None:
        writing.delete(self._rb_keyspace, self._rb_keyspace.begin(), task_ids)

    def _server_time(self, task_id: str) -> tuple[int, int] | None:
        try:
            return server_time(self._rb_keyspace, task_id)
        except exceptions.ResponseError as exc:
            if self.exception_safe_to_retry(exc):
                raise
            return None  # a server that does not tell must still take a delete

    def _scan(self, cursor: Any) -> tuple[list[Record], Any]:
        return scanning.scan(self._rb_keyspace, cursor)

    def _workflow(self, root_id: str) -> list[str] | None:
        return workflows.task_ids(self._rb_keyspace, root_id)

    def _subscribe(self) -> RedisSubscription:
        servers = self._rb_keyspace.begin()
        channels = servers.channels + self._rb_keyspace.prefix
        return RedisSubscription(servers.primaries()[0], channels, self.settings.attempt_timeout)

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        return groups.add(self._rb_keyspace, group, member, payload, ttl)

    def _group_count(self, group: str) -> int:
        return groups.count(self._rb_keyspace, group)

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        return groups.read(self._rb_keyspace, group, cursor)

    def _group_drop(self, group: str) -> None:
        groups.drop(self._rb_keyspace, group)

    def _open_journal(self) -> Journal:
        return RedisJournal(self._rb_keyspace)

    def _open_finder(self) -> Finder | None:
        key = self._rb_keyspace.index_key
        return Index(self._rb_keyspace, key) if key else None

    def _open_schema(self) -> Schema:
        keyspace = self._rb_keyspace
        return Conversion(
            reading.older_records(keyspace),
            keyspace.begin,
            partial(scanning.scan_ids, keyspace),
            lambda changes: writing.write(keyspace, keyspace.servers.get(), changes),
            partial(trim_after, keyspace, keyspace.index_key) if keyspace.index_key else None,
        )

    def _ping(self) -> None:
        servers = self._rb_keyspace.servers.get()
        self._read(["result-backends-health"])
        if not servers.one_keyspace:
            for node in servers.primaries():
                checked(exchange(node, [("PING",)]))

    def _server_risks(self, as_cache: bool) -> list[str]:
        if as_cache:
            checks = [risks.of_cache]
        elif self.settings.store.get("wait_for_replicas") is None:
            checks = [risks.of_durable_store, risks.of_replicas]
        else:
            checks = [risks.of_durable_store]
        return risks.warnings(self._rb_keyspace.begin(), *checks)

"""The Memcached store, on pymemcache."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Any, Self, Unpack

from result_backends._config import parsing
from result_backends._engine.describing import error_text
from result_backends._model import Change, Record
from result_backends._runtime import clock, deadline
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError, format_size, missing_driver, too_large
from result_backends.settings import BackendOptions
from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.options import driver_options
from result_backends.stores._shared.packing import pack, unpack_all, utf8
from result_backends.stores._shared.pool import Pool
from result_backends.stores._shared.sockets import TimedSocket
from result_backends.stores._shared.unsent import unsent
from result_backends.urls import URL

try:
    from pymemcache import Client, HashClient
    from pymemcache.exceptions import (
        MemcacheServerError,
        MemcacheUnexpectedCloseError,
        MemcacheUnknownCommandError,
    )
except ModuleNotFoundError:
    raise missing_driver("pymemcache", "memcached") from None

__all__ = ["MemcachedBackend"]

_PLAIN_KEY = re.compile(rb"[!-~]{1,200}").fullmatch
#: Memcached reads a longer lifetime as a Unix time, which must fit 31 bits.
_LONGEST_RELATIVE = 30 * 86400
#: Up to this size, sending a record on the chance that its id is new is cheaper than asking.
_LARGEST_BLIND_ADD = 4096
_MOST_UNFINISHED = 4096
_FOR_EVER = bytes(8)


def _server_lifetime(ttl: float | None) -> int:
    """Never shorter than ``ttl``, on a clock that ticks in whole seconds."""
    if ttl is None:
        return 0
    seconds = math.ceil(ttl) + 1
    if seconds <= _LONGEST_RELATIVE:
        return seconds
    moment = clock.now() // 10**6 + seconds + 60
    return moment if moment < 2**31 else 0


def _wrap(record: Record, ttl: float | None) -> bytes:
    """The exact end goes in front, since the server's own is coarse."""
    return (0 if ttl is None else clock.now() + round(ttl * 1e6)).to_bytes(8) + pack(record)


def _unwrap(task_ids: Iterable[str], values: Iterable[bytes]) -> list[Record]:
    """Those that have not ended. A value that is too short to hold an end is unreadable."""
    moment = clock.now().to_bytes(8)
    live = [None if _FOR_EVER < value[:8] <= moment else value[8:] or b"?" for value in values]
    return unpack_all(task_ids, live)[0]


@error_text.register(MemcacheUnknownCommandError)
def _explain_error_reply(error: Exception, namespace: str) -> str:
    return "the server answered ERROR, as it does when it has too many connections"


class _TimedClient(Client):  # type: ignore[misc]
    def _connect(self) -> None:
        super()._connect()
        self.sock: Any = TimedSocket(self.sock)

    def check_key(self, key: bytes, key_prefix: bytes) -> bytes:
        return key_prefix + key  # the store makes only keys that are valid

    def connected(self) -> Self:
        self._connect()
        return self


def _on_a_connection(method: str) -> Callable[..., Any]:
    def call(server: _Server, *args: Any, **keywords: Any) -> Any:
        return server.pool.use(methodcaller(method, *args, **keywords))

    return call


class _Server:
    """Stands in for a ``PooledClient``, which is slower and does not survive an interruption."""

    def __init__(self, address: Any, timeout: float, options: Mapping[str, Any]) -> None:
        options = {"connect_timeout": timeout, "timeout": timeout, "no_delay": True, **options}
        self.pool = Pool(
            lambda: _TimedClient(address, **options).connected(), methodcaller("close"), timeout
        )
        self.close = self.pool.close

    add, cas, gets, get_many = map(_on_a_connection, ["add", "cas", "gets", "get_many"])
    delete, stats, version = map(_on_a_connection, ["delete", "stats", "version"])


class MemcachedBackend(Backend):
    """``client`` is a ``PooledClient``, or a list with one for each server."""

    store_name = "memcached"
    # A full server says "ERROR Too many open connections", of which pymemcache reads one word.
    connection_errors = (OSError, MemcacheUnexpectedCloseError, MemcacheUnknownCommandError)
    # Each write is its own exchange, so each has its own attempt and a known outcome.
    _write_batch = 1
    _whole_records = True

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: Any = None,
        **settings: Unpack[BackendOptions],
    ) -> None:
        super().__init__(url, **settings)
        if self.url.username or self.url.password:
            raise ConfigurationError("pymemcache cannot log in; remove the user and password")
        self.__options = driver_options(self, ["socket_keepalive", "tls_context", "socket_module"])
        self.__given = [] if client is None else client if isinstance(client, list) else [client]
        self._shareable = client is None
        if any(isinstance(each, Client | HashClient) for each in self.__given):
            raise ConfigurationError(
                "pass a PooledClient for each server. Client is not safe for threads, and "
                "HashClient reports a dead server's keys as missing."
            )
        self.__servers: list[Any] = [each.server for each in self.__given] or [
            (host, port or 11211) for host, port in self.url.hosts
        ]
        if not self.__servers:
            self.__servers = [
                "/" + self.url.path.lstrip("/") if self.url.path else ("localhost", 11211)
            ]
        self.__server_names = [
            (server if isinstance(server, str) else "{}:{}".format(*server)).encode()
            for server in self.__servers
        ]
        self.__prefix = key_prefix(self.settings.namespace, "task")
        #: Keys that we have written and expect to write again. Only a hint that they exist.
        self.__unfinished: dict[bytes, bool] = {}
        self.__pid = os.getpid()
        self.__clients = PerProcess(self.__connect)

    def __connect(self) -> list[Any]:
        if self.__given and os.getpid() != self.__pid:
            for client in self.__given:
                client.close()  # only this child's copies of the sockets
        timeout = self.settings.attempt_timeout
        return self.__given or [_Server(each, timeout, self.__options) for each in self.__servers]

    def _close(self) -> None:
        if not self.__given:
            for client in self.__clients.peek() or ():
                client.close()

    def _may_have_landed(self, exc: Exception) -> bool:
        rejected = isinstance(exc, MemcacheUnknownCommandError)
        return not (unsent(exc) or rejected) and super()._may_have_landed(exc)

    def on_connection_error(self, exc: Exception) -> None:
        # The pool has dropped the connection that failed. After a restart its idle ones are
        # dead too, and each would cost an attempt.
        self._close()

    def __key(self, task_id: str) -> bytes:
        key = self.__prefix + task_id.encode("utf-8", "surrogatepass")
        return key if _PLAIN_KEY(key) else b"rb#" + hashlib.sha256(key).hexdigest().encode()

    def _shard(self, task_id: str) -> int | None:
        """Rendezvous hashing: the order of the servers does not matter, and no key ever moves."""
        if len(self.__server_names) == 1:
            return None
        key = utf8(task_id)
        scores = [
            hashlib.blake2b(seed + b" " + key, digest_size=8).digest()
            for seed in self.__server_names
        ]
        return scores.index(max(scores))

    def __begin(self, task_id: str) -> Any:
        """Start an attempt, and return the client for this id."""
        deadline.start(self.settings.attempt_timeout)
        return self.__clients.get()[self._shard(task_id) or 0]

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        return [self.__swap(change) for change in changes]

    def __swap(self, change: Change) -> bool:
        task_id = change.record.task_id
        client, key = self.__begin(task_id), self.__key(task_id)
        small = len(change.record.payload) <= _LARGEST_BLIND_ADD
        guess_absent = not self.__unfinished.pop(key, False) and change.create and small
        if change.record.state not in change.never:
            if len(self.__unfinished) >= _MOST_UNFINISHED:
                self.__unfinished.clear()
            self.__unfinished[key] = True
        while True:
            value, version = (None, None) if guess_absent else client.gets(key)
            guess_absent = False
            stored = _unwrap([task_id], [value]) if value else None
            record = change.apply(stored[0] if stored else None)
            if record is None:
                return False
            data, lifetime = _wrap(record, change.ttl), _server_lifetime(change.ttl)
            # Memcached's set is not used, because one that is too large deletes the old value.
            try:
                if version is None:
                    if client.add(key, data, lifetime, noreply=False):
                        return True
                elif client.cas(key, data, version, lifetime, noreply=False):
                    return True
            except MemcacheServerError as exc:
                if "too large" not in str(exc):
                    raise
                limit = format_size(parsing.number(client.stats(b"settings")[b"item_size_max"]))
                raise too_large(
                    task_id,
                    len(data),
                    f"this Memcached accepts {limit}. Set compression or use another store.",
                ) from exc
            if deadline.left() < 0:
                raise TimeoutError(f"other writers kept changing {task_id!r}")

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        # A batch never spans shards.
        keys = dict(zip(map(self.__key, task_ids), task_ids, strict=True))
        values = self.__begin(task_ids[0]).get_many(keys)
        return _unwrap(map(keys.__getitem__, values), values.values())

    def _delete(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self.__begin(task_id).delete(self.__key(task_id), noreply=False)

    def _ping(self) -> None:
        deadline.start(self.settings.attempt_timeout)
        for client in self.__clients.get():
            client.version()

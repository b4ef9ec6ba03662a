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
        MemcacheError,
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
    """Return a lifetime that lasts at least ``ttl`` on a clock that ticks in whole seconds."""
    if ttl is None:
        return 0
    seconds = math.ceil(ttl) + 1
    if seconds <= _LONGEST_RELATIVE:
        return seconds
    moment = clock.now() // 10**6 + seconds + 60
    return moment if moment < 2**31 else 0


def _wrap(record: Record, ttl: float | None) -> bytes:
    """Return the record's value. It starts with its exact end, since the server's is coarse."""
    return (0 if ttl is None else clock.now() + round(ttl * 1e6)).to_bytes(8) + pack(record)


def _unwrap(task_ids: Iterable[str], values: Iterable[bytes]) -> list[Record]:
    """Return the records that have not ended. A value too short to hold an end is unreadable."""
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
    def call(client: _PooledClient, *args: Any, **keywords: Any) -> Any:
        return client.pool.use(methodcaller(method, *args, **keywords))

    return call


class _PooledClient:
    """Pools one server's connections. ``PooledClient`` is slower, and an interruption breaks it."""

    def __init__(self, address: Any, timeout: float, options: Mapping[str, Any]) -> None:
        options = {"connect_timeout": timeout, "timeout": timeout, "no_delay": True, **options}
        self.pool = Pool(
            lambda: _TimedClient(address, **options).connected(), methodcaller("close"), timeout
        )
        self.close = self.pool.close

    add, cas, gets, get_many = map(_on_a_connection, ["add", "cas", "gets", "get_many"])
    delete, stats, version = map(_on_a_connection, ["delete", "stats", "version"])


class _Servers:
    """Knows a backend's servers, and makes each attempt at reading or writing one."""

    def __init__(
        self, backend: Backend, ready_clients: Sequence[Any], shard: Callable[[str], int | None]
    ) -> None:
        url = backend.url
        if url.username or url.password:
            raise ConfigurationError("pymemcache cannot log in; remove the user and password")
        self._options = driver_options(
            backend, ["socket_keepalive", "tls_context", "socket_module"]
        )
        if any(isinstance(each, Client | HashClient) for each in ready_clients):
            raise ConfigurationError(
                "pass a PooledClient for each server. Client is not safe for threads, and "
                "HashClient reports a dead server's keys as missing."
            )
        self._backend = backend
        #: The backend's hook, which a subclass may have replaced.
        self._shard = shard
        self._ready_clients = ready_clients
        self._addresses: list[Any] = (
            [each.server for each in ready_clients]
            or [(host, port or 11211) for host, port in url.hosts]
            or ["/" + url.path.lstrip("/") if url.path else ("localhost", 11211)]
        )
        self._names = [
            (address if isinstance(address, str) else "{}:{}".format(*address)).encode()
            for address in self._addresses
        ]
        self._prefix = key_prefix(backend.settings.namespace, "task")
        #: The keys that we have written and expect to write again. They probably exist.
        self._unfinished: dict[bytes, bool] = {}
        self._pid = os.getpid()
        self._clients = PerProcess(self._connect)

    def _connect(self) -> Sequence[Any]:
        if not self._ready_clients:
            timeout = self._backend.settings.attempt_timeout
            return [_PooledClient(address, timeout, self._options) for address in self._addresses]
        if os.getpid() != self._pid:
            for client in self._ready_clients:
                client.close()  # only this child's copies of the sockets
        return self._ready_clients

    def close(self) -> None:
        """Close this process's connections, unless they are a ready client's."""
        if not self._ready_clients:
            for client in self._clients.peek() or ():
                client.close()

    def _key(self, task_id: str) -> bytes:
        key = self._prefix + task_id.encode("utf-8", "surrogatepass")
        return key if _PLAIN_KEY(key) else b"rb#" + hashlib.sha256(key).hexdigest().encode()

    def choose(self, task_id: str) -> int | None:
        """Return the index of the id's server, or None if there is only one.

        This is rendezvous hashing, so the order of the servers does not matter.
        """
        if len(self._names) == 1:
            return None
        key = utf8(task_id)
        scores = [
            hashlib.blake2b(name + b" " + key, digest_size=8).digest() for name in self._names
        ]
        return scores.index(max(scores))

    def _begin(self, task_id: str) -> Any:
        """Start an attempt, and return the client for this id."""
        deadline.start(self._backend.settings.attempt_timeout)
        return self._clients.get()[self._shard(task_id) or 0]

    def write(self, change: Change) -> bool:
        """Decide here, and write only if the value is still the one that was read."""
        task_id = change.record.task_id
        client, key = self._begin(task_id), self._key(task_id)
        small = len(change.record.payload) <= _LARGEST_BLIND_ADD
        guess_absent = not self._unfinished.pop(key, False) and change.create and small
        if change.record.state not in change.never:
            if len(self._unfinished) >= _MOST_UNFINISHED:
                self._unfinished.clear()
            self._unfinished[key] = True
        while True:
            value, version = (None, None) if guess_absent else client.gets(key)
            guess_absent = False
            stored = _unwrap([task_id], [value]) if value else None
            record = change.apply(stored[0] if stored else None)
            if record is None:
                return False
            # A tombstone needs no exact end, and so does not depend on this machine's clock.
            data = _wrap(record, None if change.deletes else change.ttl)
            lifetime = _server_lifetime(change.ttl)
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

    def read(self, task_ids: Sequence[str]) -> list[Record]:
        """Return the live records among these ids, which are all of one server."""
        keys = dict(zip(map(self._key, task_ids), task_ids, strict=True))
        values = self._begin(task_ids[0]).get_many(keys)
        return _unwrap(map(keys.__getitem__, values), values.values())

    def delete(self, task_id: str) -> None:
        """Remove the record, if there is one."""
        self._begin(task_id).delete(self._key(task_id), noreply=False)

    def time(self, task_id: str) -> tuple[int, int] | None:
        """Return the bounds of the time on the id's server."""
        try:
            seconds = self._begin(task_id).stats().get(b"time")
        except MemcacheError:
            return None  # a proxy may not pass this command on
        # It is a sum of whole seconds, and is brought up to date once a second.
        return seconds and ((seconds - 1) * 10**6, (seconds + 3) * 10**6)

    def ping(self) -> None:
        """Make one round trip to every server."""
        deadline.start(self._backend.settings.attempt_timeout)
        for client in self._clients.get():
            client.version()


class MemcachedBackend(Backend):
    """Keeps records in Memcached. ``client`` is a ``PooledClient``, or one for each server."""

    store_name = "memcached"
    # A full server says "ERROR Too many open connections", of which pymemcache reads one word.
    connection_errors = (OSError, MemcacheUnexpectedCloseError, MemcacheUnknownCommandError)
    # Each write is its own exchange, so each has its own attempt and a known outcome.
    _write_batch = 1
    _whole_records = _tombstones = True

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: Any = None,
        **settings: Unpack[BackendOptions],
    ) -> None:
        super().__init__(url, **settings)
        self._shareable = client is None
        ready_clients = [] if client is None else client if isinstance(client, list) else [client]
        self._rb_servers = _Servers(self, ready_clients, self._shard)

    def _close(self) -> None:
        self._rb_servers.close()

    def _may_have_landed(self, exc: Exception) -> bool:
        rejected = isinstance(exc, MemcacheUnknownCommandError)
        return not (unsent(exc) or rejected) and super()._may_have_landed(exc)

    def on_connection_error(self, exc: Exception) -> None:
        # The pool has dropped the connection that failed. After a restart its idle ones are
        # dead too, and each would cost an attempt.
        self._close()

    def _shard(self, task_id: str) -> int | None:
        return self._rb_servers.choose(task_id)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        return list(map(self._rb_servers.write, changes))

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return self._rb_servers.read(task_ids)

    def _delete(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self._rb_servers.delete(task_id)

    def _server_time(self, task_id: str) -> tuple[int, int] | None:
        return self._rb_servers.time(task_id)

    def _ping(self) -> None:
        self._rb_servers.ping()

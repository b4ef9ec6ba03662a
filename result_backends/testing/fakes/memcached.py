"""A Memcached client with its server inside, including gets, cas and the server's limits."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Iterable

from pymemcache.client.base import check_key_helper
from pymemcache.exceptions import MemcacheServerError

_ITEM_SIZE = 2**20
_ITEM_OVERHEAD = 59
_LONGEST_RELATIVE = 30 * 86400


class _Client:
    server = ("fake", 11211)

    def __init__(self) -> None:
        self._items: dict[bytes, tuple[bytes, bytes, float]] = {}
        self._versions = itertools.count(1)
        self._lock = threading.Lock()

    def gets(self, key: bytes) -> tuple[bytes | None, bytes | None]:
        value, version, end = self._items.get(check_key_helper(key, False), (None, None, 0))
        return (value, version) if end > time.time() else (None, None)

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        return {key: value for key in keys if (value := self.gets(key)[0]) is not None}

    def add(self, key: bytes, value: bytes, expire: int, noreply: bool) -> bool:
        return bool(self.cas(key, value, None, expire, noreply))

    def cas(
        self, key: bytes, value: bytes, cas: bytes | None, expire: int, noreply: bool
    ) -> bool | None:
        if len(key) + len(value) + _ITEM_OVERHEAD > _ITEM_SIZE:
            raise MemcacheServerError(b"object too large for cache")
        with self._lock:
            version = self.gets(key)[1]
            if version != cas:
                return None if version is None else False
            # The server's clock ticks in whole seconds, and a long lifetime is a Unix time.
            start = math.floor(time.time()) if expire <= _LONGEST_RELATIVE else 0
            end = math.inf if expire == 0 else start + expire if expire < 2**31 else 0
            self._items[key] = value, b"%d" % next(self._versions), end
            return True

    def delete(self, key: bytes, noreply: bool) -> bool:
        with self._lock:
            return self._items.pop(key, None) is not None

    def stats(self, which: bytes = b"") -> dict[bytes, int]:
        return {b"item_size_max": _ITEM_SIZE} if which else {b"time": int(time.time())}

    def version(self) -> bytes:
        return b"fake"

    def close(self) -> None:
        pass


def client() -> _Client:
    """Return a client of a new, empty server."""
    return _Client()

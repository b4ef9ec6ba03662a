"""The half of ``Backend`` that faces a store: what a subclass implements or may override."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from result_backends import urls
from result_backends.codec.exceptions import printed
from result_backends.errors import ConfigurationError, UnsupportedOperation
from result_backends.records import Change, Query, Record
from result_backends.settings import Reader, read_settings, split_query

_SECRET_WORDS = ("password", "passwd", "secret", "token", "key", "credential")


class Subscription(Protocol):
    """A store's push channel, used from one thread."""

    def add(self, task_ids: Sequence[str]) -> None: ...

    def remove(self, task_ids: Sequence[str]) -> None: ...

    def poll(self, timeout: float) -> list[str]:
        """Ids that were written, or whose subscription has just taken effect."""

    def close(self) -> None: ...


class Store(ABC):
    """Settings, primitives and error classification.

    Each primitive is one attempt: it raises the driver's errors as they are, never retries, and
    ends within ``settings.attempt_timeout``. It may be called from many threads at once.
    """

    #: The name in ``TaskMeta.source``, events and messages.
    store_name: str = "custom"
    #: The errors that mean a broken connection.
    connection_errors: tuple[type[BaseException], ...] = ()

    #: Settings that only this store has, each with the function that checks its value.
    _store_settings: ClassVar[Mapping[str, Reader]] = {}
    #: The most ids in one ``_read``, and the most changes in one ``_write``.
    _read_batch = 1000
    _write_batch = 500
    #: Whether another process that opens the same URL finds the same records.
    _shareable = True

    def __init__(self, url: str | urls.URL | None = None, **settings: Any) -> None:
        self._given_url = None if url is None else urls.parse(url)
        self._given_settings = settings
        from_query, rest = split_query(
            self._given_url or urls.URL(self.store_name), self._store_settings
        )
        self.settings = read_settings({**from_query, **settings}, self._store_settings)
        #: Where to connect. Its query holds only what is meant for the driver.
        self.url = replace(rest, password=self.settings.password or rest.password)

    @abstractmethod
    def _write(self, changes: Sequence[Change]) -> Sequence[bool]:
        """Apply each change atomically, and say which were accepted. The ids are distinct."""

    @abstractmethod
    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """The live records among these distinct ids, in any order."""

    @abstractmethod
    def _delete(self, task_ids: Sequence[str]) -> None:
        """Remove these records, if there are any."""

    # Listing. A store without indexes implements _scan; one with them, _list and _count.

    def _scan(self, cursor: Any) -> tuple[Iterable[Record], Any]:
        """Some live records (payloads may be empty) and the next cursor. None starts and ends."""
        raise self._lacks("list its records")

    def _list(self, query: Query) -> Sequence[Record]:
        raise self._lacks("list its records")

    def _count(self) -> Mapping[str, int]:
        """Live records by state."""
        raise self._lacks("count its records")

    def _purge(self, limit: int) -> int:
        """Remove up to ``limit`` expired records, and say how many. Some servers need no help."""
        return 0

    def _count_expired(self) -> int:
        """How many records ``_purge`` would find."""
        return 0

    # Push.

    def _subscribe(self) -> Subscription:
        raise self._lacks("push changes")

    # Groups: sets of members, each with a payload. Groups and members are named by hex digests.

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        """Add a member unless it is there. Returns the number of members, or more."""
        raise self._lacks("keep groups")

    def _group_count(self, group: str) -> int:
        raise self._lacks("keep groups")

    def _group_read(self, group: str, cursor: Any) -> tuple[Mapping[str, bytes], Any]:
        """Some members' payloads and the next cursor. None starts and ends."""
        raise self._lacks("keep groups")

    def _group_drop(self, group: str) -> None:
        raise self._lacks("keep groups")

    # Connections and their errors.

    def _shard(self, task_id: str) -> Hashable:
        """Ids of different shards never share a batch, so one dead server fails only its own."""
        return None

    def _ping(self) -> None:
        """One real round trip to every server."""
        list(self._read(["result-backends-health"]))

    def _close(self) -> None:  # noqa: B027
        """Close this process's connections. A later call opens new ones."""

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Whether the fault is transient, so that the same attempt may succeed later."""
        return False

    def retry_after(self, exc: Exception) -> float | None:
        """The seconds that the server asked us to wait, which win over a shorter backoff."""
        return None

    def on_connection_error(self, exc: Exception) -> None:  # noqa: B027
        """Drop whatever is broken, so that the next attempt starts afresh."""

    def _is_connection_error(self, exc: Exception) -> bool:
        # Drivers raise a bad certificate as a connection error, but it will not pass.
        return isinstance(exc, self.connection_errors) and "CERTIFICATE_VERIFY_FAILED" not in str(
            exc
        )

    def _may_have_landed(self, exc: Exception) -> bool:
        """False only where a write that failed with ``exc`` certainly changed nothing."""
        return not any(isinstance(e, ConnectionRefusedError) for e in (exc, exc.__context__))

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    # Helpers.

    @property
    def capabilities(self) -> frozenset[str]:
        """Which of ``"listing"``, ``"push"`` and ``"groups"`` this store has."""
        needs = {"_scan": "listing", "_list": "listing", "_subscribe": "push"}
        needs["_group_add"] = "groups"
        return frozenset(name for hook, name in needs.items() if self._overrides(hook))

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Store, hook)

    def _lacks(self, what: str) -> UnsupportedOperation:
        return UnsupportedOperation(
            f"the {self.store_name} store cannot {what}. Redis, MongoDB and SQL stores can."
        )

    def _driver_options(self, known: Iterable[str]) -> dict[str, Any]:
        """The rest of the query, then ``driver_options``; each name must be among ``known``."""
        options = {name.lower(): value for name, value in self.url.query}
        options.update(self.settings.driver_options)
        known = sorted(known)
        for name in options:
            if name not in known:
                hint = f" Its driver takes: {', '.join(known)}." if known else ""
                raise ConfigurationError(
                    f"the {self.store_name} store has no option {name!r}.{hint}"
                )
        return options

    def _secrets(self) -> list[str]:
        def search(options: Mapping[str, Any]) -> Iterable[Any]:
            for name, value in options.items():
                if isinstance(value, Mapping):
                    yield from search(value)
                elif any(word in str(name).lower() for word in _SECRET_WORDS):
                    yield value

        found = [self.url.password, *search(self.settings.driver_options)]
        found += search(self.settings.store)
        return [secret for secret in found if secret and isinstance(secret, str)]

    def _describe(self, exc: BaseException) -> str:
        """An error as one printable line without passwords."""
        line = " ".join(urls.redact(printed(str, exc), self._secrets()).split())[:600]
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        return f"{type(exc).__name__}: {line}" if line else type(exc).__name__

    def as_uri(self) -> str:
        """The URL, without its password."""
        return (self._given_url or self.url).render()

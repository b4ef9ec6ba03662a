"""The methods of ``Backend`` that a store implements or overrides, with their defaults."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, Unpack

from result_backends._engine.engine import Engine
from result_backends._engine.store import Extras, Subscription
from result_backends._model import Change, Query, Record
from result_backends._runtime import clock
from result_backends.errors import UnsupportedOperation
from result_backends.settings import Reader, RetryOptions, Settings
from result_backends.urls import URL

T = TypeVar("T")


class Hooks(ABC):
    """The private names here are the only ones that a subclass cannot use for itself.

    So this list never grows: a new name could be one that somebody's store already uses.

    Each hook that does I/O is one attempt. It raises the driver's errors as they are, never
    retries, ends within ``settings.attempt_timeout``, and may run on many threads at once.
    """

    #: The name in ``TaskMeta.source``, events and messages.
    store_name: str = "custom"
    #: The errors that mean a broken connection. They are retried.
    connection_errors: tuple[type[BaseException], ...] = ()
    #: Where to connect. Its query holds only what is meant for the driver.
    url: URL

    #: Settings that only this store has, each with the function that checks its value.
    _store_settings: ClassVar[Mapping[str, Reader]] = {}
    #: The most ids in one ``_read``, and the most changes in one ``_write``.
    _read_batch = 1000
    _write_batch = 500
    #: Whether another process that opens the same URL finds the same records.
    _shareable = True

    # These are spelt so that they cannot clash with a subclass's own attributes.
    __engine__: Engine
    __extras__ = Extras(leases=False, tags=False)

    @property
    def settings(self) -> Settings:
        """The checked settings."""
        return self.__engine__.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.__engine__.configure(settings)

    @property
    @abstractmethod
    def capabilities(self) -> frozenset[str]: ...

    @abstractmethod
    def as_uri(self) -> str: ...

    # Records.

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
        raise _lacks(self, "list its records")

    def _list(self, query: Query) -> Sequence[Record]:
        """The first ``query.limit`` live records that match, newest first."""
        raise _lacks(self, "list its records")

    def _count(self) -> Mapping[str, int]:
        """Live records by state."""
        raise _lacks(self, "count its records")

    def _purge(self, limit: int) -> int:
        """Remove up to ``limit`` expired records, and say how many. Some servers need no help."""
        return 0

    def _count_expired(self) -> int:
        """How many records ``_purge`` would find."""
        return 0

    # Push.

    def _subscribe(self) -> Subscription:
        """A channel that names each id as it is written."""
        raise _lacks(self, "push changes")

    # Groups: sets of members, each with a payload. Groups and members are named by hex digests.

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        """Add a member unless it is there. Returns the number of members, or more."""
        raise _lacks(self, "keep groups")

    def _group_count(self, group: str) -> int:
        """The exact number of members."""
        raise _lacks(self, "keep groups")

    def _group_read(self, group: str, cursor: Any) -> tuple[Mapping[str, bytes], Any]:
        """Some members' payloads and the next cursor. None starts and ends."""
        raise _lacks(self, "keep groups")

    def _group_drop(self, group: str) -> None:
        """Remove the group and its members."""
        raise _lacks(self, "keep groups")

    # Connections.

    def _shard(self, task_id: str) -> Hashable:
        """Which server holds this id, or None for every id if there is only one.

        Ids of different shards never share a batch, so one dead server fails only its own.
        """
        return None

    def _ping(self) -> None:
        """One real round trip to every server."""
        list(self._read(["result-backends-health"]))

    def _close(self) -> None:  # noqa: B027
        """Close this process's connections. A later call opens new ones."""

    # Errors and retries.

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Whether the same attempt may succeed later. By default, true of connection errors."""
        return self._is_connection_error(exc)

    def retry_after(self, exc: Exception) -> float | None:
        """The seconds that the server asked us to wait, which win over a shorter backoff."""
        return None

    def on_connection_error(self, exc: Exception) -> None:  # noqa: B027
        """Drop whatever is broken, so that the next attempt starts afresh."""

    def _is_connection_error(self, exc: Exception) -> bool:
        """For drivers whose classes alone do not tell."""
        # Drivers raise a bad certificate as a connection error, but a retry cannot mend it.
        bad_certificate = "CERTIFICATE_VERIFY_FAILED"
        return isinstance(exc, self.connection_errors) and bad_certificate not in str(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        """False only where a write that failed with ``exc`` certainly changed nothing."""
        return not any(isinstance(e, ConnectionRefusedError) for e in (exc, exc.__context__))

    def ensure(
        self, fun: Callable[..., T], args: Sequence[Any] = (), **policy: Unpack[RetryOptions]
    ) -> T:
        """Call ``fun(*args)``, and retry it on the errors that this store calls transient.

        ``policy`` overrides any retry setting, such as ``max_retries``, for this call. Returns
        what ``fun`` returns. On giving up, raises the function's own error.
        """
        return self.__engine__.ensure(fun, args, policy)

    def _sleep(self, seconds: float) -> None:
        """The pause before a retry."""
        clock.sleep(seconds)


def _lacks(store: Hooks, what: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"the {store.store_name} store cannot {what}. Redis, MongoDB and SQL stores can."
    )

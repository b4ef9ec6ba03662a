"""The methods of ``Backend`` that a store implements or overrides, with their defaults."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, Unpack

from result_backends._engine.engine import Engine
from result_backends._engine.store import Journal, Schema, Subscription
from result_backends._model import Change, Query, Record
from result_backends._model.search import Finder
from result_backends._runtime import clock
from result_backends.errors import lacks
from result_backends.settings import Reader, RetryOptions, Settings
from result_backends.urls import URL

T = TypeVar("T")

#: Each of these does the work of the hooks after it, without calling them.
_SHORTCUTS = {
    "_read_heads": {"_read"},
    "_open_finder": {"_list", "_scan", "_count"},
    "_workflow": {"_list", "_scan"},
    "_tombstones": {"_delete"},
}


class Hooks(ABC):
    """Lists what a store implements. docs/writing-a-store.md explains it for users.

    Each hook that does I/O is one attempt. It raises the driver's errors as they are, never
    retries, ends within ``settings.attempt_timeout``, and may run on many threads at once.

    The library's other attributes start with ``rb_`` or ``_rb_``, so that a subclass is free to
    have an ``_engine`` or a ``_client`` of its own.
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
    #: Whether the store keeps every field of a record, which gives it tags and leases.
    _whole_records = False
    #: Whether ``forget`` writes a tombstone in place of calling ``_delete``.
    _tombstones = False

    #: Every call goes through this. It is for the library's own adapters and commands.
    rb_engine: Engine

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Turn off each shortcut that would go around a hook which this class overrides."""
        super().__init_subclass__(**keywords)
        for shortcut, hooks in _SHORTCUTS.items():
            nearest = next(c for c in cls.__mro__ if vars(c).keys() & {shortcut, *hooks})
            if shortcut not in vars(nearest):
                setattr(cls, shortcut, vars(Hooks)[shortcut])

    @property
    def settings(self) -> Settings:
        """The checked settings."""
        return self.rb_engine.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.rb_engine.configure(settings)

    @property
    @abstractmethod
    def capabilities(self) -> frozenset[str]: ...

    @abstractmethod
    def as_uri(self) -> str: ...

    # Records.

    @abstractmethod
    def _write(self, changes: Sequence[Change]) -> Sequence[bool]:
        """Apply each change atomically, and return which were accepted. The ids are distinct."""

    @abstractmethod
    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """Return the live records among these distinct ids, in any order."""

    def _read_heads(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """Read as ``_read`` does, but with ``OMITTED`` in place of any large payload."""
        return self._read(task_ids)

    @abstractmethod
    def _delete(self, task_ids: Sequence[str]) -> None:
        """Remove these records, if there are any."""

    # Listing. A store without indexes implements _scan; one with them, _list and _count.

    def _scan(self, cursor: Any) -> tuple[Iterable[Record], Any]:
        """Return some live records and the next cursor. None starts and ends the scan.

        The payloads may be left empty.
        """
        raise lacks(self.store_name, "list its records")

    def _list(self, query: Query) -> Sequence[Record]:
        """Return the first ``query.limit`` live records that match, newest first."""
        raise lacks(self.store_name, "list its records")

    def _count(self) -> Mapping[str, int]:
        """Count the live records in each state."""
        raise lacks(self.store_name, "count its records")

    def _workflow(self, root_id: str) -> Sequence[str] | None:
        """Return at least the ids of the records with this ``root_id``, or None to list all."""
        return None

    # Expiry, for a server that does not remove records by itself.

    def _purge(self, limit: int) -> int:
        """Remove up to ``limit`` expired records, and return how many."""
        return 0

    def _count_expired(self) -> int:
        """Count the records that ``_purge`` would find."""
        return 0

    # Push.

    def _subscribe(self) -> Subscription:
        """Open a channel that names each id as it is written."""
        raise lacks(self.store_name, "push changes")

    # Groups are sets of members, each with a payload. Groups and members are named by hex digests.

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        """Add a member unless it is there. Return the number of members, or more."""
        raise lacks(self.store_name, "keep groups")

    def _group_count(self, group: str) -> int:
        """Return the exact number of members."""
        raise lacks(self.store_name, "keep groups")

    def _group_read(self, group: str, cursor: Any) -> tuple[Mapping[str, bytes], Any]:
        """Return some members' payloads and the next cursor. None starts and ends the reading."""
        raise lacks(self.store_name, "keep groups")

    def _group_drop(self, group: str) -> None:
        """Remove the group and its members."""
        raise lacks(self.store_name, "keep groups")

    # Larger parts. Each is asked for once, when it is first needed, and does no I/O then.

    def _open_journal(self) -> Journal | None:
        """Return the store's journals. Its ``_write`` must then add each change's ``entry``."""
        return None

    def _open_finder(self) -> Finder | None:
        """Return what runs searches on the server, with every filter."""
        return None

    def _open_schema(self) -> Schema | None:
        """Return what ``migrate`` runs."""
        return None

    # Connections.

    def _shard(self, task_id: str) -> Hashable:
        """Return which server holds this id, or None for every id if there is only one.

        Ids of different shards never share a batch, so one dead server fails only its own.
        """
        return None

    def _server_time(self, task_id: str) -> tuple[int, int] | None:
        """Return the earliest and the latest that the clock of this id's server may have shown.

        They are microseconds since 1970 UTC. Return None if the server does not tell its time.
        """
        return None

    def _ping(self) -> None:
        """Make one real round trip to every server."""
        list(self._read(["result-backends-health"]))

    def _server_risks(self, as_cache: bool) -> Sequence[str]:
        """Return a sentence for each server setting that can lose results, naming what to set.

        With ``as_cache`` the store is a hot tier, which may lose copies but must bring none back.
        """
        return []

    def _close(self) -> None:  # noqa: B027
        """Close this process's connections. A later call opens new ones."""

    # Errors and retries.

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Return whether the same attempt may succeed later, as after a connection error."""
        return self._is_connection_error(exc)

    def retry_after(self, exc: Exception) -> float | None:
        """Return the seconds that the server asked us to wait, which win over a shorter backoff."""
        return None

    def on_connection_error(self, exc: Exception) -> None:  # noqa: B027
        """Drop whatever is broken, so that the next attempt starts afresh."""

    def _is_connection_error(self, exc: Exception) -> bool:
        """Return whether ``exc`` means a broken connection. Override it if types do not tell."""
        # Drivers raise a bad certificate as a connection error, but a retry cannot mend it.
        bad_certificate = "CERTIFICATE_VERIFY_FAILED"
        return isinstance(exc, self.connection_errors) and bad_certificate not in str(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        """Return False only if a write that failed with ``exc`` certainly changed nothing."""
        return not any(isinstance(e, ConnectionRefusedError) for e in (exc, exc.__context__))

    def ensure(
        self, fun: Callable[..., T], args: Sequence[Any] = (), **policy: Unpack[RetryOptions]
    ) -> T:
        """Call ``fun(*args)``, and retry it on the errors that this store calls transient.

        ``policy`` overrides any retry setting, such as ``max_retries``, for this call. Returns
        what ``fun`` returns. On giving up, raises the function's own error.
        """
        return self.rb_engine.ensure(fun, args, policy)

    def _sleep(self, seconds: float) -> None:
        """Pause before a retry."""
        clock.sleep(seconds)

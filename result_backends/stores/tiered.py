"""A hot tier in front of a durable one. The durable tier decides; the hot tier holds copies."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Self

from result_backends import upkeep
from result_backends.backend import Backend
from result_backends.batches import read_batches, write_batches
from result_backends.errors import ConfigurationError, ResultTooLarge
from result_backends.events import logger
from result_backends.meta import Duration, Health
from result_backends.process import PerProcess, spawn
from result_backends.records import (
    LONGEST_ID,
    UNREADABLE,
    Change,
    Query,
    Record,
    internal_id,
    new_record,
    time_to_live,
)
from result_backends.schemes import store_class
from result_backends.settings import canonical, overridden_by_query
from result_backends.store import Subscription
from result_backends.urls import URL

__all__ = ["TieredBackend"]

#: Seconds that a record which is not final stays hot, and so the most that it can be stale.
_BRIEF = 3.0
#: Seconds that a forgotten id takes no copies. A copy is dropped once it is half this old.
_TOMBSTONE = 10.0
_FORGOTTEN = " forgotten"
#: Marks an error of the hot tier's. Only forget lets one out.
_FROM_HOT = "_from_hot_tier"
#: Seconds between looks at a hot tier that has failed.
_PROBE_EVERY = 1.0
#: In a URL, a hot tier's own defaults; callers should never wait long for a cache.
_HOT_DEFAULTS = {"expires": 3600, "attempt_timeout": 0.5}
_HOT_SETTINGS = {*_HOT_DEFAULTS, "namespace", "create_schema"}
_CONNECTION_SETTINGS = {
    "attempt_timeout",
    "create_schema",
    "driver_options",
    "namespace",
    "password",
}


def _tombstone(record_id: str) -> Change:
    return Change(new_record(record_id, _FORGOTTEN, b"", _TOMBSTONE), _TOMBSTONE, verbatim=True)


def _try_out(hot: Backend) -> None:
    """A hot tier that is full or read-only answers a ping, and yet takes no copies."""
    hot._ping()
    hot._write([_tombstone(internal_id("probe", ""))])


class _Breaker:
    """Keeps callers away from a failing hot tier, and looks for its return on another thread."""

    def __init__(self, hot: Backend) -> None:
        self._hot = hot
        self._probing = threading.Lock()
        self._probe_at: float | None = None
        #: Until then the tier may hold a record whose successor this process failed to copy.
        self.stale_until = 0.0

    def works(self) -> bool:
        probe_at = self._probe_at
        if probe_at is not None and probe_at <= monotonic() and self._probing.acquire(False):
            spawn("probe", self._probe)
        return probe_at is None

    def failed(self, exc: Exception) -> None:
        if self._probe_at is None:
            logger.warning("skipping the hot tier until it answers: %s", self._hot._describe(exc))
        self._probe_at = monotonic() + _PROBE_EVERY

    def _probe(self) -> None:
        try:
            if upkeep.check_health(self._hot, 3 * self._hot.settings.attempt_timeout, _try_out)():
                # A server that was paused has only now applied the copies that we gave up on.
                self.stale_until = monotonic() + _BRIEF
                self._probe_at = None
                logger.info("the hot tier answers again")
            else:
                self._probe_at = monotonic() + _PROBE_EVERY
        finally:
            self._probing.release()


class TieredBackend(Backend):
    """Reads come from ``hot`` where they can, and ``durable`` holds the truth.

    Its settings are the durable tier's, with any keywords on top. Of the hot tier's, ``expires``
    is how long it keeps a final record.
    """

    store_name = "tiered"

    def __init__(self, hot: Backend, durable: Backend, **settings: Any) -> None:
        if not (isinstance(hot, Backend) and isinstance(durable, Backend)):
            raise ConfigurationError("TieredBackend takes two backends; for URLs use from_url")
        if isinstance(hot, TieredBackend) or isinstance(durable, TieredBackend):
            raise ConfigurationError("a tier cannot itself have tiers; the most is hot;durable")
        if same_store(hot, durable):
            raise ConfigurationError("the hot and the durable tier are the same store")
        names = set(map(canonical, settings))
        if misplaced := names & _CONNECTION_SETTINGS:
            raise ConfigurationError(f"give {min(misplaced)} to the tier that it is meant for")
        super().__init__(None, **settings)
        self.settings = replace(durable.settings, **{n: getattr(self.settings, n) for n in names})
        self._codec = self.settings.codec()
        self.hot, self.durable = hot, durable
        self._read_batch, self._write_batch = durable._read_batch, durable._write_batch
        self._shareable = hot._shareable and durable._shareable
        self._breaker = PerProcess(partial(_Breaker, hot))

    @classmethod
    def _from_urls(cls, hot: URL, durable: URL, settings: Mapping[str, Any]) -> Self:
        """Keywords go to the durable tier, but for those that only the hot store knows."""
        hot_class, durable_class = store_class(hot.scheme), store_class(durable.scheme)
        own = set(hot_class._store_settings) - set(durable_class._store_settings)
        back = durable_class(durable, **{k: v for k, v in settings.items() if k not in own})
        inherited = {name: getattr(back.settings, name) for name in ("namespace", "create_schema")}
        defaults = overridden_by_query({**_HOT_DEFAULTS, **inherited}, hot)
        front = hot_class(hot, **defaults, **{k: v for k, v in settings.items() if k in own})
        for name, _ in hot.query:
            if hasattr(back.settings, canonical(name)) and canonical(name) not in _HOT_SETTINGS:
                raise ConfigurationError(f"{name} belongs in the durable tier's part of the URL")
        return cls(front, back)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.hot, self.durable, **self._given_settings), ()

    def as_uri(self) -> str:
        return f"{self.hot.as_uri()};{self.durable.as_uri()}"

    def health(self, timeout: Duration = 2.0) -> Health:
        """Degraded if only the hot tier fails, since reads and writes still work."""
        checks = (
            upkeep.check_health(self.hot, timeout, _try_out),
            upkeep.check_health(self, timeout),
        )
        hot, durable = (check() for check in checks)
        tiers = hot, replace(durable, store=self.durable.store_name)
        report = partial(
            Health, store="tiered", latency=max(hot.latency, durable.latency), tiers=tiers
        )
        if not durable:
            return report("unhealthy", cause=f"durable tier: {durable.cause}")
        return report("healthy") if hot else report("degraded", cause=f"hot tier: {hot.cause}")

    def _write(self, changes: Sequence[Change]) -> Sequence[bool]:
        accepted = self.durable._write(changes)
        # Read back, because the stored record keeps fields of the one before it. After a refusal
        # that mends a stale copy, or makes the one that a lost reply skipped.
        task_ids = _of_tasks(change.record.task_id for change in changes)
        breaker, started = self._breaker.get(), monotonic()
        try:
            copied = not task_ids or (
                breaker.works() and self._copy(self.durable._read(task_ids), started)
            )
        except self.settings.pass_through:
            raise
        except Exception:
            copied = False  # the write stands
        if not copied:
            breaker.stale_until = monotonic() + _BRIEF
        return accepted

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        breaker, records = self._breaker.get(), []
        if works := breaker.works() and breaker.stale_until <= monotonic():
            try:
                for batch in read_batches(self.hot, _of_tasks(task_ids)):
                    records += [
                        record._replace(source=self.hot.store_name)
                        for record in self.hot._read(batch)
                        if record.state not in (_FORGOTTEN, UNREADABLE)
                    ]
            except self.settings.pass_through:
                raise
            except Exception as exc:
                breaker.failed(exc)
                works = False
        hits = {record.task_id for record in records}
        if misses := [task_id for task_id in task_ids if task_id not in hits]:
            started = monotonic()
            found = self._read_for_certain(misses)
            if works:
                self._copy(found, started)
            records += found
        return records

    def _read_for_certain(self, task_ids: Sequence[str]) -> list[Record]:
        return self._from_durable(self.durable._read(task_ids))

    def _from_durable(self, records: Iterable[Record]) -> list[Record]:
        return [record._replace(source=self.durable.store_name) for record in records]

    def _copy(self, records: Iterable[Record], read_at: float) -> bool:
        """Copy records to the hot tier, over older ones only. Returns whether it was reached."""
        changes = [change for record in records if (change := self._copy_of(record, read_at))]
        try:
            for indexes in write_batches(self.hot, changes):
                if monotonic() - read_at > _TOMBSTONE / 2:
                    return False  # a forget since then may have left no trace
                batch = [changes[index] for index in indexes]
                try:
                    self.hot._write(batch)
                except ResultTooLarge:
                    task_ids = [change.record.task_id for change in batch]
                    stale = [r.task_id for r in self.hot._read(task_ids) if r.state != _FORGOTTEN]
                    if stale:
                        self.hot._delete(stale)
        except self.settings.pass_through:
            raise
        except Exception as exc:
            self._breaker.get().failed(exc)
            return False
        return True

    def _copy_of(self, record: Record, read_at: float) -> Change | None:
        if len(record.task_id) > LONGEST_ID or record.state == UNREADABLE:
            return None
        final = record.state in self.settings.final_states
        fresh = None if final else read_at + _BRIEF - monotonic()
        limits = self.hot.settings.expires, time_to_live(record), fresh
        ttl = min((limit for limit in limits if limit is not None), default=None)
        # One that is about to end must still displace the copy before it.
        ttl = None if ttl is None else max(ttl, 0.001)
        never = frozenset({_FORGOTTEN})
        return Change(record, ttl, never, before=record.updated_at, verbatim=True)

    def _delete(self, task_ids: Sequence[str]) -> None:
        # Before, so that nothing is deleted if the hot tier would go on serving it. After, so
        # that the tombstone outlasts every reader, however long the deletion took.
        self._bury(task_ids)
        self.durable._delete(task_ids)
        self._bury(task_ids)

    def _bury(self, task_ids: Sequence[str]) -> None:
        changes = list(map(_tombstone, _of_tasks(task_ids)))
        try:
            for indexes in write_batches(self.hot, changes):
                self.hot._write([changes[index] for index in indexes])
        except Exception as exc:
            vars(exc)[_FROM_HOT] = True
            raise

    def _overrides(self, hook: str) -> bool:
        if hook == "_subscribe":
            return self.hot._overrides(hook) or self.durable._overrides(hook)
        return super()._overrides(hook) and (hook == "_sleep" or self.durable._overrides(hook))

    def _subscribe(self) -> Subscription:
        return (self.hot if self.hot._overrides("_subscribe") else self.durable)._subscribe()

    def _close(self) -> None:
        self.hot.close()
        self.durable.close()

    def _secrets(self) -> list[str]:
        return self.hot._secrets() + self.durable._secrets()

    # Each tier judges its own errors; one driver's rules misread another's.

    def _origin(self, exc: BaseException) -> Backend:
        return self.hot if _FROM_HOT in vars(exc) else self.durable

    def _describe(self, exc: BaseException) -> str:
        return ("hot tier: " if self._origin(exc) is self.hot else "") + super()._describe(exc)

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return self._origin(exc).exception_safe_to_retry(exc)

    def _is_connection_error(self, exc: Exception) -> bool:
        return self._origin(exc)._is_connection_error(exc)

    def on_connection_error(self, exc: Exception) -> None:
        self._origin(exc).on_connection_error(exc)

    def retry_after(self, exc: Exception) -> float | None:
        return self._origin(exc).retry_after(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        return self._origin(exc)._may_have_landed(exc)

    # The rest is the durable tier's.

    def _shard(self, task_id: str) -> Hashable:
        return self.durable._shard(task_id)

    def _ping(self) -> None:
        self.durable._ping()

    def _scan(self, cursor: Any) -> tuple[Iterable[Record], Any]:
        return self.durable._scan(cursor)

    def _list(self, query: Query) -> list[Record]:
        return self._from_durable(self.durable._list(query))

    def _count(self) -> Mapping[str, int]:
        return self.durable._count()

    def _purge(self, limit: int) -> int:
        return self.durable._purge(limit)

    def _count_expired(self) -> int:
        return self.durable._count_expired()

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        return self.durable._group_add(group, member, payload, ttl)

    def _group_count(self, group: str) -> int:
        return self.durable._group_count(group)

    def _group_read(self, group: str, cursor: Any) -> tuple[Mapping[str, bytes], Any]:
        return self.durable._group_read(group, cursor)

    def _group_drop(self, group: str) -> None:
        self.durable._group_drop(group)


def _of_tasks(task_ids: Iterable[str]) -> list[str]:
    """Without the ids of the library's own records, which are never cached."""
    return [task_id for task_id in task_ids if len(task_id) <= LONGEST_ID]


def same_store(one: Backend, other: Backend) -> bool:
    """Whether two backends plainly hold the same records. Two spellings of a host may pass."""
    return one is other or _place(one) == _place(other)


def _place(backend: Backend) -> object:
    url = backend.url
    named = backend._shareable or (url.scheme == "memory" and (url.hosts or url.path))
    if backend._given_url is None or not named:
        return id(backend)
    return url.scheme, url.hosts, url.path, backend.settings.namespace

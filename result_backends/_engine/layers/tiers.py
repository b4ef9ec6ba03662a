"""A hot store in front of a durable one. The durable one decides; the hot one holds copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from result_backends._engine.batches import read_batches, write_batches
from result_backends._engine.describing import describe
from result_backends._engine.health import start_check
from result_backends._engine.layers.breaker import Breaker
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import Fault, Store, Subscription
from result_backends._model import (
    FAILURE,
    FORGOTTEN,
    OMITTED,
    REVOKED,
    UNREADABLE,
    Change,
    Query,
    Record,
    internal_id,
    is_internal_id,
    new_record,
    run_start,
    time_to_live,
)
from result_backends._model.search import Found, Search
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends.errors import ResultTooLarge
from result_backends.events import logger
from result_backends.meta import Duration, Health
from result_backends.settings import Settings

#: Seconds that a record which is not final stays hot, and so the most that it can be stale.
_BRIEF = 3.0
#: Seconds that a forgotten id takes no copies. A copy is dropped once it is half this old.
_TOMBSTONE = 10.0
#: Marks an error of the hot tier's. Only a deletion lets one out.
_FROM_HOT = "_from_hot_tier"

_Read = Callable[[Sequence[str]], Iterable[Record]]


def _needs_no_facts(record: Record) -> bool:
    return not record.tags and run_start(record) == record.started_at


class Tiers(Layer):
    """``inner`` is the durable tier. ``settings`` returns the pair's."""

    def __init__(
        self, hot: Store, hot_settings: Settings, durable: Store, settings: Callable[[], Settings]
    ) -> None:
        super().__init__(durable)
        self.traits = replace(
            durable.traits,
            name="tiered",
            push=hot.traits.push or durable.traits.push,
            shareable=hot.traits.shareable and durable.traits.shareable,
            secrets=hot.traits.secrets + durable.traits.secrets,
        )
        self._hot = hot
        self._hot_settings = hot_settings
        self._settings = settings
        self._breaker = PerProcess(partial(Breaker, self._probe))
        #: Until then the hot tier may hold a record whose successor this process failed to copy.
        self._stale_until = 0.0

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        removed = [change.record.task_id for change in changes if change.deletes]
        self._write_tombstones(removed)  # before and after, as in ``delete``
        accepted = self.inner.write(changes)
        self._write_tombstones(removed)
        # The copy is read back, because a stored record keeps fields of the one before it. That
        # is done after a refusal too, in case the hot copy is stale or a lost reply skipped it.
        task_ids = _cacheable(change.record.task_id for change in changes)
        started = clock.monotonic()
        try:
            copied = not task_ids or (
                self._breaker.get().works() and self._copy(self.inner.read(task_ids), started)
            )
        except self._settings().pass_through:
            raise
        except Exception:
            copied = False  # the write itself has succeeded
        if not copied:
            self._stale_until = clock.monotonic() + _BRIEF
        return accepted

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Sequence[Record]:
        return self._fetch(self._hot.read, self.inner.read, task_ids, fresh)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Sequence[Record]:
        return self._fetch(self._hot.heads, self.inner.heads, task_ids, fresh)

    def _fetch(
        self, hot: _Read, durable: _Read, task_ids: Sequence[str], fresh: bool
    ) -> Sequence[Record]:
        if fresh:
            return self._read_past_hot(durable, task_ids)
        hits = self._read_hot(hot, task_ids)
        if hits is None:
            return self._from_durable(durable(task_ids))
        found = {record.task_id for record in hits}
        if not (misses := [task_id for task_id in task_ids if task_id not in found]):
            return hits
        started = clock.monotonic()
        records = self._from_durable(durable(misses))
        self._copy(records, started)
        return [*hits, *records]

    def _read_past_hot(self, durable: _Read, task_ids: Sequence[str]) -> Sequence[Record]:
        """Renews the copies that are behind, so that the next read does not step back."""
        started = clock.monotonic()
        records = self._from_durable(durable(task_ids))
        cached = {r.task_id: r.token for r in self._read_hot(self._hot.heads, task_ids) or ()}
        self._copy([r for r in records if cached.get(r.task_id, r.token) != r.token], started)
        return records

    def _read_hot(self, read: _Read, task_ids: Sequence[str]) -> Sequence[Record] | None:
        """The hot tier's copies, or None if it cannot be relied on now."""
        if not self._breaker.get().works() or self._stale_until > clock.monotonic():
            return None
        try:
            return [
                record._replace(source=self._hot.traits.name)
                for batch in read_batches(self._hot, _cacheable(task_ids))
                for record in read(batch)
                if record.state not in (FORGOTTEN, UNREADABLE)
            ]
        except self._settings().pass_through:
            raise
        except Exception as exc:
            self._hot_failed(exc)
            return None

    def _from_durable(self, records: Iterable[Record]) -> Sequence[Record]:
        return [record._replace(source=self.inner.traits.name) for record in records]

    def _copy(self, records: Iterable[Record], read_at: float) -> bool:
        """Copy records to the hot tier, over older ones only. Returns whether it was reached."""
        hot, changes, unfit = self._hot, [], []
        for record in records:
            if not (hot.traits.tags or _needs_no_facts(record)):
                unfit.append(record.task_id)
            elif change := self._copy_of(record, read_at):
                changes.append(change)
        try:
            self._drop_copies(unfit)
            for indexes in write_batches(hot, changes):
                if clock.monotonic() - read_at > _TOMBSTONE / 2:
                    return False  # the tombstone of a forget since then may already have expired
                batch = [changes[index] for index in indexes]
                try:
                    hot.write(batch)
                except ResultTooLarge:
                    self._drop_copies([change.record.task_id for change in batch])
        except self._settings().pass_through:
            raise
        except Exception as exc:
            self._hot_failed(exc)
            return False
        return True

    def _drop_copies(self, task_ids: Sequence[str]) -> None:
        """Of records that the hot tier cannot hold, or it would serve their earlier states."""
        for batch in read_batches(self._hot, task_ids):
            if stale := [r.task_id for r in self._hot.read(batch) if r.state != FORGOTTEN]:
                self._hot.delete(stale)

    def _copy_of(self, record: Record, read_at: float) -> Change | None:
        if (
            is_internal_id(record.task_id)
            or record.state == UNREADABLE
            or record.payload == OMITTED
        ):
            return None
        # A task system's workers run a failed or revoked task again, whatever is final here.
        final = record.state in self._settings().final_states - {FAILURE, REVOKED}
        brief = None if final else read_at + _BRIEF - clock.monotonic()
        limits = self._hot_settings.expires, time_to_live(record), brief
        ttl = min((limit for limit in limits if limit is not None), default=None)
        # A copy that is about to expire must still replace the copy before it.
        ttl = None if ttl is None else max(ttl, 0.001)
        never = frozenset({FORGOTTEN})
        return Change(record, ttl, never, before=record.updated_at, verbatim=True)

    def delete(self, task_ids: Sequence[str]) -> None:
        # Tombstones go first, so that nothing is deleted if the hot tier would go on serving it.
        # They go again afterwards, so that they outlast every reader however long that took.
        self._write_tombstones(task_ids)
        self.inner.delete(task_ids)
        self._write_tombstones(task_ids)

    def _write_tombstones(self, task_ids: Sequence[str]) -> None:
        changes = [_tombstone(task_id) for task_id in _cacheable(task_ids)]
        try:
            for indexes in write_batches(self._hot, changes):
                self._hot.write([changes[index] for index in indexes])
        except Exception as exc:
            vars(exc)[_FROM_HOT] = True
            raise

    def list(self, query: Query) -> Sequence[Record]:
        return self._from_durable(self.inner.list(query))

    def find(self, search: Search, heads: bool) -> Found:
        records, below = self.inner.find(search, heads)
        return Found(self._from_durable(records), below)

    def subscribe(self) -> Subscription:
        # Other machines' writers never reach a hot tier that is a local file.
        local = self._hot.traits.name == "sqlite" and self.inner.traits.push
        return (self._hot if self._hot.traits.push and not local else self.inner).subscribe()

    def close(self) -> None:
        self._hot.close()
        self.inner.close()

    def uri(self) -> str:
        return f"{self._hot.uri()};{self.inner.uri()}"

    # Each tier judges its own errors, because one driver's rules misread another's.

    def _origin(self, error: BaseException) -> Store:
        return self._hot if _FROM_HOT in vars(error) else self.inner

    def classify(self, error: Exception) -> Fault:
        return self._origin(error).classify(error)

    def reset(self, error: Exception) -> None:
        self._origin(error).reset(error)

    def describe(self, error: BaseException) -> str:
        tier = "hot tier: " if self._origin(error) is self._hot else ""
        return tier + describe(error, self.traits.secrets, self._settings().namespace)

    # The hot tier's health.

    def health(self, timeout: Duration, pair: Store) -> Health:
        """Degraded if only the hot tier fails. The durable one is pinged through ``pair``."""
        checks = (
            start_check(self._hot, timeout, self._try_hot, risks=self._hot.cache_risks),
            start_check(pair, timeout, risks=pair.risks),
        )
        hot, durable = (check() for check in checks)
        tiers = hot, replace(durable, store=self.inner.traits.name)
        latency = max(hot.latency, durable.latency)
        warnings = *durable.warnings, *(f"hot tier: {warning}" for warning in hot.warnings)
        report = partial(Health, store="tiered", latency=latency, tiers=tiers, warnings=warnings)
        if not durable:
            return report("unhealthy", cause=f"durable tier: {durable.cause}")
        return report("healthy") if hot else report("degraded", cause=f"hot tier: {hot.cause}")

    def _try_hot(self) -> None:
        """A hot tier that is full or read-only answers a ping, and yet takes no copies."""
        self._hot.ping()
        self._hot.write([_tombstone(internal_id("probe", ""))])

    def _hot_failed(self, error: Exception) -> None:
        if self._breaker.get().trip():
            logger.warning("skipping the hot tier until it answers: %s", self._hot.describe(error))

    def _probe(self) -> bool:
        if not start_check(self._hot, 3 * self._hot_settings.attempt_timeout, self._try_hot)():
            return False
        # A server that was paused has only now applied the copies that we gave up on.
        self._stale_until = clock.monotonic() + _BRIEF
        logger.info("the hot tier answers again")
        return True


def _tombstone(record_id: str) -> Change:
    return Change(new_record(record_id, FORGOTTEN, b"", _TOMBSTONE), _TOMBSTONE, verbatim=True)


def _cacheable(task_ids: Iterable[str]) -> list[str]:
    """The library's own records are never cached."""
    return [task_id for task_id in task_ids if not is_internal_id(task_id)]

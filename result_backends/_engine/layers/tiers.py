"""A hot store in front of a durable one. The durable one decides; the hot one holds copies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from result_backends._engine import changes as build
from result_backends._engine.batches import read_batches, write_batches
from result_backends._engine.describing import describe
from result_backends._engine.health import start_check
from result_backends._engine.layers.breaker import Breaker
from result_backends._engine.layers.layer import Layer, converting
from result_backends._engine.store import DeleteCall, Fault, Store
from result_backends._model import (
    FAILURE,
    FIRST_OPTIONAL,
    FORGOTTEN,
    NO_OPTIONAL_FIELDS,
    OMITTED,
    REVOKED,
    UNREADABLE,
    Change,
    Record,
    internal_id,
    is_internal_id,
    run_start,
    time_to_live,
)
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends.errors import BackendError, ResultTooLarge
from result_backends.events import logger
from result_backends.meta import Duration, Health
from result_backends.settings import Settings

#: Seconds that a record which is not final stays hot, and so the most that it can be stale.
_BRIEF = 3.0
#: Seconds that a tombstone refuses copies. A read that is half this old is not copied.
_TOMBSTONE = 10.0

_Read = Callable[[Sequence[str]], Iterable[Record]]


class HotTierFault(Exception):
    """Tells the hot tier's error from the durable one's, whose rules would misread it.

    Only a deletion raises it, since every other call can do without the hot tier.
    """

    def __init__(self, error: Exception, description: str) -> None:
        super().__init__(f"hot tier: {description}")
        self.error = error


class Tiers(Layer):
    """Caches the durable tier, which is ``inner``. ``settings`` returns the pair's settings.

    Wherever a copy is out of date and the record cannot take its place, a tombstone does. That
    sends readers to the durable tier, and keeps a slow one from bringing the old copy back.
    """

    def __init__(
        self, hot: Store, hot_settings: Settings, durable: Store, settings: Callable[[], Settings]
    ) -> None:
        super().__init__(durable)
        self.traits = replace(
            durable.traits,
            name="tiered",
            shareable=hot.traits.shareable and durable.traits.shareable,
            secrets=hot.traits.secrets + durable.traits.secrets,
        )
        self.search = converting(durable.search, self._from_durable, self._from_durable)
        self.journal, self.groups, self.expiry = durable.journal, durable.groups, durable.expiry
        # Other machines' writers never reach a hot tier that is a local file.
        is_local = hot.traits.name == "sqlite"
        self.push = (durable.push or hot.push) if is_local else (hot.push or durable.push)
        self._hot = hot
        self._hot_settings = hot_settings
        self._settings = settings
        self._breaker = PerProcess(partial(Breaker, self._probe))
        #: Until then the hot tier may hold a record whose successor this process failed to copy.
        self._stale_until = 0.0

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        deleted = [change.record.task_id for change in changes if change.deletes]
        self._mark_deleted(deleted)  # before and after, as in ``delete``
        accepted = self.inner.write(changes)
        self._mark_deleted(deleted)
        # A refused write is copied too, in case the copy is stale or a lost reply skipped it.
        task_ids = _cacheable(change.record.task_id for change in changes if not change.deletes)
        if task_ids and not self._copy_written(task_ids):
            self._stale_until = clock.monotonic() + _BRIEF
        return accepted

    def _copy_written(self, task_ids: Sequence[str]) -> bool:
        """Read records back and copy them, since each keeps fields of the one before it."""
        started = clock.monotonic()
        try:
            works = self._breaker.get().works()
            return works and self._copy([*self.inner.read(task_ids)], started, task_ids)
        except self._settings().pass_through:
            raise
        except Exception:
            return False  # the write itself has succeeded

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
        """Read the durable tier, and renew stale copies so that no later read steps back."""
        copies = self._read_hot(self._hot.heads, task_ids) or ()
        started = clock.monotonic()
        records = self._from_durable(durable(task_ids))
        tokens = {record.task_id: record.token for record in records}
        if stale := {copy.task_id for copy in copies if copy.token != tokens.get(copy.task_id)}:
            self._copy([record for record in records if record.task_id in stale], started, stale)
        return records

    def _read_hot(self, read: _Read, task_ids: Sequence[str]) -> Sequence[Record] | None:
        """Return the hot tier's copies, or None if it cannot be relied on now."""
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

    def _copy(self, records: Sequence[Record], read_at: float, stale: Collection[str] = ()) -> bool:
        """Copy records to the hot tier, and return whether it was reached.

        ``stale`` holds the ids whose present copies must go, whether or not they get new ones.
        """
        copies = [self._copy_of(record, read_at) for record in records if self._fits(record)]
        uncopied = set(stale)
        try:
            for indexes in write_batches(self._hot, copies):
                if clock.monotonic() - read_at > _TOMBSTONE / 2:
                    return False  # the tombstone of a forget since then may already have expired
                batch = [copies[index] for index in indexes]
                with suppress(ResultTooLarge):
                    self._hot.write(batch)
                    uncopied.difference_update(change.record.task_id for change in batch)
            self._write_tombstones(uncopied)
        except self._settings().pass_through:
            raise
        except Exception as exc:
            self._hot_failed(exc)
            return False
        return True

    def _fits(self, record: Record) -> bool:
        """Return whether a copy would say all that the record does, and outlast slow readers."""
        if is_internal_id(record.task_id) or record.state == UNREADABLE:
            return False
        ttl = time_to_live(record)
        if record.payload == OMITTED or (ttl is not None and ttl < _BRIEF):
            return False
        return self._hot.traits.whole_records or _is_plain(record)

    def _copy_of(self, record: Record, read_at: float) -> Change:
        # A task system's workers run a failed or revoked task again, whatever is final here.
        final = record.state in self._settings().final_states - {FAILURE, REVOKED}
        brief = None if final else read_at + _BRIEF - clock.monotonic()
        limits = self._hot_settings.expires, time_to_live(record), brief
        ttl = min((limit for limit in limits if limit is not None), default=None)
        # A copy that is about to expire must still replace the copy before it.
        return build.caching(record, None if ttl is None else max(ttl, build.AT_ONCE))

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        # Tombstones go first, so that nothing is deleted if the hot tier would go on serving it.
        # They go again afterwards, so that they outlast every reader however long that took.
        self._mark_deleted(task_ids)
        self.inner.delete(task_ids, call)
        self._mark_deleted(task_ids)

    def _mark_deleted(self, task_ids: Sequence[str]) -> None:
        try:
            self._write_tombstones(_cacheable(task_ids))
        except BackendError:
            raise
        except self._settings().pass_through:
            raise
        except Exception as exc:
            cause = describe(exc, self.traits.secrets, self._hot_settings.namespace)
            raise HotTierFault(exc, cause) from exc

    def _write_tombstones(self, task_ids: Collection[str]) -> None:
        if task_ids:
            tombstones = [build.tombstone(task_id, _TOMBSTONE) for task_id in task_ids]
            for indexes in write_batches(self._hot, tombstones):
                self._hot.write([tombstones[index] for index in indexes])

    def close(self) -> None:
        self._hot.close()
        self.inner.close()

    def uri(self) -> str:
        return f"{self._hot.uri()};{self.inner.uri()}"

    # Each tier judges its own errors, because one driver's rules misread another's.

    def classify(self, error: Exception) -> Fault:
        if isinstance(error, HotTierFault):
            return self._hot.classify(error.error)
        return self.inner.classify(error)

    def reset(self, error: Exception) -> None:
        if isinstance(error, HotTierFault):
            self._hot.reset(error.error)
        else:
            self.inner.reset(error)

    def describe(self, error: BaseException) -> str:
        if isinstance(error, HotTierFault):
            return str(error)
        return describe(error, self.traits.secrets, self._settings().namespace)

    # The hot tier's health.

    def health(self, timeout: Duration, pair: Store) -> Health:
        """Check both tiers, the durable one through ``pair``."""
        checks = (
            start_check(self._hot, timeout, self._try_hot, risks=partial(self._hot.risks, True)),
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
        """Ping the hot tier and write to it, since a full or read-only one answers a ping."""
        self._hot.ping()
        self._write_tombstones([internal_id("probe", "")])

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


def _is_plain(record: Record) -> bool:
    """Return whether the record reads the same without its optional fields."""
    # The payload names the error, and only writers look at the past and the store's times.
    unread = "error_type", "run_started_at", "past", "first_made_at", "made_at"
    rest = record._replace(**dict.fromkeys(unread))  # type: ignore[arg-type]
    return rest[FIRST_OPTIONAL:] == NO_OPTIONAL_FIELDS and run_start(record) == record.started_at


def _cacheable(task_ids: Iterable[str]) -> list[str]:
    """Return the ids of tasks, since the library's own records are never cached."""
    return [task_id for task_id in task_ids if not is_internal_id(task_id)]

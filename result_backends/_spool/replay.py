"""Moving a folder's entries into their store. Doing it twice changes nothing."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from result_backends._engine import changes, lifetimes
from result_backends._engine.batches import read_batches
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions, Need
from result_backends._engine.requests import REFUSED, WriteResult, Writes
from result_backends._engine.store import Skew
from result_backends._model import (
    DELETED,
    FAILURE,
    Change,
    Record,
    first_write_time,
    internal_id,
    time_to_live,
)
from result_backends._model.lifetimes import for_name, lasting
from result_backends._runtime import clock
from result_backends._spool.entries import Damaged, EntryFile, SpooledOutcome
from result_backends._spool.folder import Folder
from result_backends._spool.forgetting import announced
from result_backends._spool.order import UNCHECKED, Evidence, why_too_late
from result_backends.codec.fields import error_type_of
from result_backends.errors import BackendError, EncodeError
from result_backends.events import logger

#: A few retries let a batch shrink on a slow link.
_OPTIONS = CallOptions({"max_retries": 4}, need=Need.OUTCOME)
_ONE_ATTEMPT = CallOptions({"max_retries": 0})
_BATCH_ENTRIES = 500
_BATCH_BYTES = 4 * 2**20
_PROBE_TTL = 10.0
#: An entry is left to the next pass if its record changes under it this many times.
_MOST_CONFLICTS = 5

_DOUBTFUL = (
    "kept back the spooled %s of %r: %s, unless a machine's clock is wrong by less than the store "
    "can show. If %s is the task's result, deliver it with: "
    "result-backends spool --drain --doubtful"
)

_Batch = dict[EntryFile, SpooledOutcome]


class Replay:
    """Makes one pass over a folder. Its methods raise ``BackendError`` while the store is down."""

    def __init__(self, engine: Engine, folder: Folder) -> None:
        self._engine = engine.using(_OPTIONS)
        # Observers hear of the pass as a whole.
        self._engine.configure(replace(engine.given_settings, on_event=()))
        self._folder = folder
        self._down: dict[Hashable, BackendError] = {}
        #: How many entries were "stored", "refused", "doubtful", "expired", "damaged" or "left".
        self.counts: Counter[str] = Counter()

    def probe(self) -> None:
        """Make a small write, since a store that is read-only or full still answers a ping."""
        change = changes.internal(internal_id("probe", "spool"), " probe", b"", _PROBE_TTL)
        self._engine.using(_ONE_ATTEMPT).write_many([change], "replay")

    def batches(self) -> Iterator[None]:
        """Deliver the entries, the oldest first, and yield between batches."""
        batch: _Batch = {}
        size = 0
        for file in self._folder.entries():
            if outcome := self._read(file):
                batch[file] = outcome
                size += file.size
            if len(batch) == _BATCH_ENTRIES or size > _BATCH_BYTES:
                self._deliver_by_shard(batch)
                batch, size = {}, 0
                yield
        self._deliver_by_shard(batch)
        self._folder.remove_abandoned()
        for error in self._down.values():
            raise error

    def _read(self, file: EntryFile) -> SpooledOutcome | None:
        try:
            return self._folder.read(file)
        except FileNotFoundError:  # it has been delivered or forgotten
            return None
        except (Damaged, OSError) as exc:
            if isinstance(exc, OSError) and exc.errno not in (errno.EIO, errno.EACCES):
                raise  # no fault of this file's, such as a lack of descriptors
            self._folder.set_aside(file)
            logger.error("set %s aside: %s", self._folder.path / file.name, exc)
            self.counts["damaged"] += 1
            return None

    def _deliver_by_shard(self, batch: _Batch) -> None:
        """Deliver a batch so that a server that is down holds back only its own ids."""
        store = self._engine.store
        parts: dict[Hashable, _Batch] = {}
        for file, outcome in batch.items():
            parts.setdefault(store.shard(outcome.record.task_id), {})[file] = outcome
        for shard in parts.keys() - self._down.keys():
            try:
                for part in _with_distinct_tasks(parts[shard]):
                    self._deliver(part)
            except BackendError as error:
                if not store.traits.sharded:
                    raise
                self._down[shard] = error

    def _deliver(self, batch: _Batch) -> None:
        """Deliver entries of distinct tasks, so that one which is rejected holds back no other."""
        try:
            for _ in range(_MOST_CONFLICTS):
                if not (batch := self._try(batch)):
                    return
            self.counts["left"] += len(batch)
        except BackendError as error:
            if error.transient and self._engine.store.traits.sharded:
                raise
            self.probe()  # raises if it is the store that fails
            items = list(batch.items())
            if len(items) == 1:
                self._handle_rejected(*items[0], error)
            else:
                self._deliver(dict(items[: len(items) // 2]))
                self._deliver(dict(items[len(items) // 2 :]))

    def _try(self, batch: _Batch) -> _Batch:
        """Judge and store entries of one shard. Return those whose record has changed."""
        engine = self._engine
        batch = {file: outcome for file, outcome in batch.items() if self._folder.has(file)}
        task_ids = [outcome.record.task_id for outcome in batch.values()]
        heads = engine.read_many(task_ids, "replay", heads=True, fresh=True)
        for absent in read_batches(engine.store, [i for i in task_ids if i not in heads]):
            heads |= {t.task_id: t for t in engine.run("replay", engine.store.tombstones, absent)}
        skew = engine.run("replay", engine.store.skew, task_ids[0]) if task_ids else None
        due = {
            file: change
            for file, outcome in batch.items()
            if (change := self._judge(file, outcome, heads.get(outcome.record.task_id), skew))
        }
        results = engine.finish(_EntryWrites(engine, self._folder, due))
        for file in compress(due, results):
            self._remove(file, "stored")
        return {file: batch[file] for file, stored in zip(due, results, strict=True) if not stored}

    def _judge(
        self, file: EntryFile, outcome: SpooledOutcome, head: Record | None, skew: Skew | None
    ) -> Change | None:
        """Return the change that stores an entry over exactly that record, or drop the entry."""
        record = _with_its_end(outcome, head, skew.behind if skew else 0)
        ttl = time_to_live(record)
        change = changes.late(self._engine, record, ttl, outcome.never)
        if skew and not (self._folder.is_local or record.made_at):
            skew = UNCHECKED
        evidence = Evidence(skew, outcome.tried_for, self._engine.store.traits.tombstones)
        if ttl is not None and ttl <= 0:
            self._remove(file, "expired")
        elif head and record.token in (head.token, head.first_token):  # it has landed before
            self._remove(file, "stored")
        elif reason := why_too_late(change, head, evidence._replace(trusts_clocks=False)):
            logger.warning("dropped the spooled %s of %r: %s", record.state, record.task_id, reason)
            self._remove(file, "refused")
        elif not file.doubtful_until and (reason := why_too_late(change, head, evidence)):
            path = self._folder.mark_doubtful(file, record)
            logger.warning(_DOUBTFUL, record.state, record.task_id, reason, path)
            self.counts["doubtful"] += 1
        else:
            return changes.late_over(change, head)
        return None

    def _remove(self, file: EntryFile, fate: str) -> None:
        self._folder.remove(file)
        self.counts[fate] += 1

    def _handle_rejected(
        self, file: EntryFile, outcome: SpooledOutcome, error: BackendError
    ) -> None:
        record = outcome.record
        if isinstance(error, EncodeError):
            # It is too large for this store. Its writer has gone on, so its waiters are told why.
            payload = self._engine.codec.encode(record.task_id, error, None, None)
            if len(payload) < len(record.payload):
                error_type = error_type_of(error)
                failure = record._replace(state=FAILURE, payload=payload, error_type=error_type)
                self._deliver({file: outcome._replace(record=failure)})
                return
        self.counts["left"] += 1


class _EntryWrites(Writes):
    """Sends entries straight to the store, but for those that are forgotten before an attempt."""

    def __init__(self, engine: Engine, folder: Folder, due: Mapping[EntryFile, Change]) -> None:
        super().__init__(engine, "replay", list(due.values()))
        self._folder = folder
        self._files = {change.record.task_id: file for file, change in due.items()}

    def _store(self, changes: Sequence[Change]) -> list[WriteResult]:
        task_ids = [change.record.task_id for change in changes]
        with announced(self._folder, task_ids):
            waits = [self._folder.has(self._files[task_id]) for task_id in task_ids]
            results = iter(super()._store(list(compress(changes, waits))) if any(waits) else ())
        return [next(results) if still_waits else REFUSED for still_waits in waits]


def _with_its_end(outcome: SpooledOutcome, head: Record | None, behind: int) -> Record:
    """Return an entry's record, with the end that it is to have in the place of this head.

    An outcome that has expired while its task's record has not gets its lifetime anew. Without it
    that task would seem to run for as long as the record lasts, and a sweep would fail it.
    """
    record = outcome.record
    if outcome.by_name:
        record = lasting(record, for_name(outcome.by_name, head))
    if head is None or head.state == DELETED or record.expires_at is None:
        return record
    if first_write_time(head) - behind < record.expires_at <= clock.now():
        return changes.with_lifetime(record, lifetimes.stored(record))
    return record


def _with_distinct_tasks(batch: _Batch) -> list[_Batch]:
    """Split a batch into each task's first entry, each task's second, and so on."""
    parts: dict[int, _Batch] = {}
    seen: Counter[str] = Counter()
    for file, outcome in batch.items():
        seen[outcome.record.task_id] += 1
        parts.setdefault(seen[outcome.record.task_id], {})[file] = outcome
    return list(parts.values())


def summary(counts: Mapping[str, int]) -> str:
    """Return a pass's counts in words."""
    return ", ".join(f"{count:,} {fate}" for fate, count in counts.items())

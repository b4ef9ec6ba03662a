"""Moving a folder's entries into their store. Doing it twice changes nothing."""

from __future__ import annotations

import errno
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from result_backends._engine import changes as build
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions, Need
from result_backends._engine.requests import Writes
from result_backends._model import (
    FAILURE,
    PENDING,
    REVOKED,
    SUCCESS,
    Change,
    internal_id,
    time_to_live,
)
from result_backends._spool.entries import Damaged
from result_backends._spool.folder import Entry, Folder
from result_backends.codec.fields import error_type_of
from result_backends.errors import BackendError, EncodeError
from result_backends.events import logger

_BATCH_ENTRIES = 500
_BATCH_BYTES = 4 * 2**20
_PROBE_TTL = 10.0


class Replay:
    """One pass. Its methods raise ``BackendError`` while the store is down."""

    def __init__(self, engine: Engine, folder: Folder) -> None:
        # Observers hear of the pass as a whole. A few retries let a batch shrink on a slow link.
        self._engine = engine.using(CallOptions({"max_retries": 4}, need=Need.OUTCOME))
        self._engine.configure(replace(engine.given_settings, on_event=()))
        self._folder = folder
        self._down: dict[Hashable, BackendError] = {}
        #: How many were "stored", "refused", "expired", "damaged" or "left".
        self.tally: Counter[str] = Counter()

    def summary(self) -> str:
        return ", ".join(f"{count:,} {what}" for what, count in self.tally.items())

    def probe(self) -> None:
        """A small write, since a store that is read-only or full still answers a ping."""
        change = build.internal(internal_id("probe", "spool"), " probe", b"", _PROBE_TTL)
        _write(self._engine.using(CallOptions({"max_retries": 0})), [change])

    def batches(self) -> Iterator[None]:
        """Deliver the entries, the oldest first. Yields between batches."""
        batch: list[tuple[Entry, Change]] = []
        size = 0
        for entry in self._folder.entries():
            if change := self._read(entry):
                batch.append((entry, change))
                size += entry.size
            if len(batch) == _BATCH_ENTRIES or size > _BATCH_BYTES:
                self._deliver_by_shard(batch)
                batch, size = [], 0
                yield
        self._deliver_by_shard(batch)
        self._folder.remove_abandoned()
        for error in self._down.values():
            raise error

    def _read(self, entry: Entry) -> Change | None:
        try:
            record, never = self._folder.read(entry)
        except FileNotFoundError:  # another process has delivered it
            return None
        except (Damaged, OSError) as exc:
            if isinstance(exc, OSError) and exc.errno not in (errno.EIO, errno.EACCES):
                raise  # no fault of this file's, such as a lack of descriptors
            self._folder.set_aside(entry)
            logger.error("set %s aside: %s", self._folder.path / entry.name, exc)
            self.tally["damaged"] += 1
            return None
        change = build.late(self._engine, record, time_to_live(record), never)
        if change.ttl is None or change.ttl > 0:
            return change
        self._folder.remove(entry)
        self.tally["expired"] += 1
        return None

    def _deliver_by_shard(self, batch: Sequence[tuple[Entry, Change]]) -> None:
        """Of a store's several servers, one that is down holds back only its own ids."""
        store = self._engine.store
        parts: dict[Hashable, list[tuple[Entry, Change]]] = {}
        for entry, change in batch:
            parts.setdefault(store.shard(change.record.task_id), []).append((entry, change))
        for shard in parts.keys() - self._down.keys():
            try:
                self._deliver(parts[shard])
            except BackendError as error:
                if not store.traits.sharded:
                    raise
                self._down[shard] = error

    def _deliver(self, batch: Sequence[tuple[Entry, Change]]) -> None:
        try:
            accepted = self._store([change for _, change in batch])
        except BackendError as error:
            if error.transient and self._engine.store.traits.sharded:
                raise
            self.probe()  # raises if it is the store that fails
            if len(batch) == 1:
                self._handle_rejected(*batch[0], error)
            else:
                # One entry may be at fault, and must not hold back the others.
                self._deliver(batch[: len(batch) // 2])
                self._deliver(batch[len(batch) // 2 :])
            return
        for (entry, _), stored in zip(batch, accepted, strict=True):
            self._folder.remove(entry)
            self.tally["stored" if stored else "refused"] += 1

    def _handle_rejected(self, entry: Entry, change: Change, error: BackendError) -> None:
        record = change.record
        if isinstance(error, EncodeError):
            # Too large for this store. Its writer has gone on, so its waiters are told why.
            payload = self._engine.codec.encode(record.task_id, error, None, None)
            if len(payload) < len(record.payload):
                failure = record._replace(
                    state=FAILURE, payload=payload, error_type=error_type_of(error)
                )
                self._deliver([(entry, change._replace(record=failure))])
                return
        self.tally["left"] += 1

    def _store(self, changes: Sequence[Change]) -> list[bool]:
        """An outcome gives way to a later write, which is a rerun, but not to PENDING.

        A SUCCESS that is final needs no rerun, and so gives way only to the guard.
        """
        guarded = [
            c
            if c.record.state == SUCCESS and SUCCESS in c.never
            else c._replace(before=c.record.updated_at)
            for c in changes
        ]
        accepted = _write(self._engine, guarded)
        late = [i for i, ok in enumerate(accepted) if not ok and guarded[i].before is not None]
        again = self._over_what_is_no_rerun([changes[index] for index in late])
        for index, ok in zip(late, _write(self._engine, again), strict=True):
            accepted[index] = ok
        return accepted

    def _over_what_is_no_rerun(self, changes: Sequence[Change]) -> list[Change]:
        """That is PENDING, and for a final REVOKED whatever a task that had started wrote later."""
        cancels = [c.record for c in changes if c.record.state == REVOKED and REVOKED in c.never]
        task_ids = list({record.task_id: None for record in cancels})
        heads = self._engine.read_many(task_ids, "replay", heads=True, fresh=True)
        running = {
            record.token: head.state
            for record in cancels
            if (head := heads.get(record.task_id))
            and (head.started_at or math.inf) < record.updated_at
        }
        return [
            c._replace(only=frozenset({PENDING, running.get(c.record.token, PENDING)}))
            for c in changes
        ]


def _write(engine: Engine, changes: Sequence[Change]) -> list[bool]:
    """Straight to the store, and never back into the spool."""
    return list(map(bool, engine.finish(Writes(engine, "replay", changes))))

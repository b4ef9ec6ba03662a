"""Cutting bulk calls into the batches that a store takes."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence

from result_backends._engine.store import Store
from result_backends._model import Change

#: A batch of writes closes at this size, so that it fits a packet and an attempt.
_BATCH_BYTES = 4 * 2**20


def _by_shard(store: Store, task_ids: Sequence[str]) -> Iterable[Sequence[int]]:
    if not store.traits.sharded:
        return [range(len(task_ids))]
    shards: dict[Hashable, list[int]] = {}
    for index, task_id in enumerate(task_ids):
        shards.setdefault(store.shard(task_id), []).append(index)
    return shards.values()


def read_batches(store: Store, task_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    most = store.traits.read_batch
    for indexes in _by_shard(store, task_ids):
        ids = task_ids if len(indexes) == len(task_ids) else [task_ids[i] for i in indexes]
        for start in range(0, len(ids), most):
            yield ids[start : start + most]


def write_batches(store: Store, changes: Sequence[Change]) -> Iterator[list[int]]:
    """Indexes into ``changes``. A repeated id starts a new batch, which keeps its order."""
    most = store.traits.write_batch
    for indexes in _by_shard(store, [change.record.task_id for change in changes]):
        batch: dict[str, int] = {}
        size = 0
        for index in indexes:
            record = changes[index].record
            size += len(record.payload)
            if batch and (record.task_id in batch or len(batch) == most or size > _BATCH_BYTES):
                yield list(batch.values())
                batch, size = {}, len(record.payload)
            batch[record.task_id] = index
        if batch:
            yield list(batch.values())


class BatchSize:
    """Decides how much of a batch to send: less after a timeout, and more after a quick answer."""

    def __init__(self, attempt_timeout: float) -> None:
        self.most = sys.maxsize
        self._attempt_timeout = attempt_timeout

    def failed(self, count: int, seconds: float, error: Exception) -> bool:
        """Returns whether the size has shrunk."""
        # By name too, since a ready client has a timeout of its own.
        timed_out = seconds > self._attempt_timeout / 2 or "Timeout" in type(error).__name__
        if shrinks := timed_out and count > 1:
            self.most = max(1, count // 4)
        return shrinks

    def succeeded(self, count: int, seconds: float) -> None:
        if count >= self.most and seconds < self._attempt_timeout / 4:
            self.most *= 2

"""Deleting a task by writing a tombstone in its place, which refuses its late writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from result_backends._engine import changes
from result_backends._engine.batches import read_batches, write_batches
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import DeleteCall, Journal, JournalRange, Store, StoredEntry
from result_backends._model import DELETED, Change, NewEntry, NewStep, Record, is_internal_id
from result_backends._model.past import token_mark
from result_backends.settings import Settings

#: A record that changes under this many tries is then replaced with no guard.
_MOST_TRIES = 5
_STATE = itemgetter(Record._fields.index("state"))


def _without_tombstones(records: Iterable[Record]) -> Iterable[Record]:
    if type(records) is list:
        has_any = DELETED in map(_STATE, records)
        return [record for record in records if record.state != DELETED] if has_any else records
    # Any other iterable may raise part of the way, and what came before that is of use.
    return (record for record in records if record.state != DELETED)


class Tombstones(Layer):
    """Writes tombstones, and hides them from reads. ``settings`` gives the present settings.

    No delete returns without its tombstones, since any task may have an outcome in a spool.
    """

    def __init__(self, inner: Store, settings: Callable[[], Settings]) -> None:
        super().__init__(inner)
        self._settings = settings

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _without_tombstones(self.inner.read(task_ids, fresh))

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _without_tombstones(self.inner.heads(task_ids, fresh))

    @cached_property
    def journal(self) -> Journal | None:
        return _LiveJournal(journal) if (journal := self.inner.journal) else None

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        tasks = [each for each in task_ids if self.traits.tombstones and not is_internal_id(each)]
        left = tasks
        for tries in range(_MOST_TRIES + 1):
            batches = read_batches(self, left)
            left = [k for batch in batches for k in self._replace(batch, call, tries < _MOST_TRIES)]
        replaced = set(tasks)
        if rest := [each for each in task_ids if each not in replaced]:
            self.inner.delete(rest, call)

    def _replace(self, task_ids: Sequence[str], call: DeleteCall, guarded: bool) -> list[str]:
        """Write a tombstone over each record as it is read, and return the ids that have changed.

        The guard keeps a copy of this write that arrives late from deleting a newer record.
        """
        heads = {head.task_id: head for head in self.heads(task_ids, True)}
        # A record with this call's token in its past was made after an earlier attempt had landed.
        newer = {k for k, head in heads.items() if token_mark(call.token) in (head.past or "")}
        heads = {task_id: head for task_id, head in heads.items() if task_id not in newer}
        task_ids = [each for each in task_ids if each not in newer]
        if call.on_replacing:
            call.on_replacing(heads.values())
        deletions = [
            changes.refusing(
                changes.deleting(each, heads.get(each), lasts=True, token=call.token),
                call.unanswered.get(each, ()),
            )
            for each in task_ids
        ]
        try:
            return self._send(deletions if guarded else list(map(changes.over_any, deletions)))
        except self._settings().pass_through:
            raise
        except Exception as exc:
            fault = self.classify(exc)
            if fault.transient or fault.broken or not self._make_room(heads, call):
                raise
        return self._send([changes.if_unchanged(deletion, None) for deletion in deletions])

    def _make_room(self, heads: Mapping[str, Record], call: DeleteCall) -> bool:
        """Delete the unchanged records, as even a full store can. Return whether there were any."""
        now = self.heads(list(heads), True) if heads else ()
        if unchanged := [head.task_id for head in now if head.token == heads[head.task_id].token]:
            self.inner.delete(unchanged, call)
        return bool(unchanged)

    def _send(self, deletions: Sequence[Change]) -> list[str]:
        """Write these tombstones, and return the ids of those that are refused."""
        refused = []
        for indexes in write_batches(self, deletions):
            batch = [deletions[index] for index in indexes]
            answers = zip(batch, self.write(batch), strict=True)
            refused += [deletion.record.task_id for deletion, accepted in answers if not accepted]
        return refused


@dataclass(frozen=True)
class _LiveJournal:
    """Leaves tombstones out of a journal's ranges."""

    inner: Journal

    def ranges(self, task_ids: Sequence[str]) -> Sequence[JournalRange]:
        return [span for span in self.inner.ranges(task_ids) if span.record.state != DELETED]

    def append(self, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool) -> bool:
        return self.inner.append(task_id, entry, if_run, is_retry)

    def entries(self, record: Record, after: int, last: int) -> Sequence[StoredEntry]:
        return self.inner.entries(record, after, last)

    def restore(self, record: Record, entries: Sequence[StoredEntry], limit: int) -> None:
        self.inner.restore(record, entries, limit)

    def remove(self, record: Record, entries: Sequence[StoredEntry]) -> None:
        self.inner.remove(record, entries)

    def add_step(self, record: Record, step: NewStep) -> bytes | None:
        return self.inner.add_step(record, step)

    def find_step(self, record: Record, key: int) -> tuple[bool, bytes | None]:
        return self.inner.find_step(record, key)

    def steps(self, record: Record, cursor: Any, most: int) -> tuple[Mapping[int, bytes], Any]:
        return self.inner.steps(record, cursor, most)

    def remove_steps(self, record: Record, keys: Sequence[int]) -> None:
        self.inner.remove_steps(record, keys)

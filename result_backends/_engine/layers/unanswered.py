"""Naming this process's unanswered writes in a task's tombstone, so that none lands after it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from result_backends._engine import changes as build
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import DeleteCall, Store
from result_backends._model import Change, is_internal_id
from result_backends._runtime.recent import put_newest

_MOST_TASKS = 10_000
#: A tombstone names this many of its task's writes, the newest, since a past has little room.
_MOST_WRITES = 4


class Unanswered(Layer):
    """Remembers the writes that are on their way, or have failed and may yet land.

    No record shows such a write, so only its sender can tell a delete of it. This takes no lock.
    """

    def __init__(self, inner: Store) -> None:
        super().__init__(inner)
        self._on_their_way: dict[object, Sequence[Change]] = {}
        #: The tokens of each task's failed writes, the newest first.
        self._failed: OrderedDict[str, list[int]] = OrderedDict()

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        if changes and changes[0].deletes and all(change.deletes for change in changes):
            tokens = self._of(change.record.task_id for change in changes)
            return self.inner.write([build.refusing(c, tokens[c.record.task_id]) for c in changes])
        self._on_their_way[key := object()] = changes
        try:
            return self.inner.write(changes)
        except BaseException as exc:
            if not (isinstance(exc, Exception) and self._was_turned_away(exc)):
                self._remember(changes)
            raise
        finally:
            del self._on_their_way[key]

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        theirs = call.unanswered  # a pair of tiers has its own
        tokens = {key: theirs.get(key) or own for key, own in self._of(task_ids).items()}
        self.inner.delete(task_ids, call._replace(unanswered=tokens))

    def _was_turned_away(self, error: Exception) -> bool:
        """Return whether the write is known not to land, so that an outage takes up no room."""
        fault = self.classify(error)
        return (fault.transient or fault.broken) and not fault.outcome_unknown

    def _remember(self, changes: Sequence[Change]) -> None:
        for record in (c.record for c in changes if not is_internal_id(c.record.task_id)):
            tokens = [record.token, *self._failed.get(record.task_id, ())]
            put_newest(self._failed, record.task_id, _newest(tokens), _MOST_TASKS)

    def _of(self, task_ids: Iterable[str]) -> dict[str, list[int]]:
        # A write that fails meanwhile is remembered before it leaves here, so these go first.
        sent: dict[str, list[int]] = {task_id: [] for task_id in task_ids}
        for batch in self._on_their_way.copy().values():
            for record in (c.record for c in batch if c.record.task_id in sent):
                sent[record.task_id].insert(0, record.token)
        return {key: _newest([*own, *self._failed.get(key, ())]) for key, own in sent.items()}


def _newest(tokens: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(tokens))[:_MOST_WRITES]

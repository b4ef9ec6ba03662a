"""Naming this process's unanswered writes in a task's tombstone, so that none lands after it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from result_backends._engine import changes as build
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import Store
from result_backends._model import Change, is_internal_id

_MOST_TASKS = 10_000
#: A tombstone names this many of its task's writes, the newest, since a past has little room.
_MOST_WRITES = 4


class Unanswered(Layer):
    """Remembers the writes that are on their way, or have failed and may yet land.

    No record shows such a write, so only its sender can tell a delete of it. This takes no lock.
    """

    def __init__(self, inner: Store) -> None:
        super().__init__(inner)
        self._on_their_way: dict[int, Sequence[Change]] = {}
        #: The tokens of each task's failed writes, the newest first.
        self._failed: OrderedDict[str, list[int]] = OrderedDict()

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        if changes and changes[0].deletes:
            return self.inner.write(self._naming_them(changes))
        key = id(changes)
        self._on_their_way[key] = changes
        try:
            return self.inner.write(changes)
        except BaseException as exc:
            if not isinstance(exc, Exception) or self.classify(exc).outcome_unknown:
                self._remember(changes)
            raise
        finally:
            self._on_their_way.pop(key, None)

    def _remember(self, changes: Sequence[Change]) -> None:
        for record in (c.record for c in changes if not is_internal_id(c.record.task_id)):
            tokens = [record.token, *self._failed.get(record.task_id, ())]
            self._failed[record.task_id] = _newest(tokens)
            with suppress(KeyError):  # another thread has just removed the oldest
                self._failed.move_to_end(record.task_id)
                if len(self._failed) > _MOST_TASKS:
                    self._failed.popitem(last=False)

    def _naming_them(self, changes: Sequence[Change]) -> list[Change]:
        # A write that fails meanwhile is remembered before it leaves here, so these go first.
        sent: dict[str, list[int]] = {c.record.task_id: [] for c in changes if c.deletes}
        for batch in self._on_their_way.copy().values():
            for record in (c.record for c in batch if c.record.task_id in sent):
                sent[record.task_id].insert(0, record.token)
        tokens = {key: _newest([*own, *self._failed.get(key, ())]) for key, own in sent.items()}
        return [build.refusing(c, tokens[c.record.task_id]) if c.deletes else c for c in changes]


def _newest(tokens: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(tokens))[:_MOST_WRITES]

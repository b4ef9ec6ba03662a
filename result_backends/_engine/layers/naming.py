"""Giving a write that has no name the lifetime of the name that its record keeps."""

from __future__ import annotations

from collections.abc import Sequence

from result_backends._engine import changes as build
from result_backends._engine.batches import read_batches
from result_backends._engine.layers.layer import Layer
from result_backends._model import UNREADABLE, Change, Record

#: A write whose record changes under this many tries then goes by the last name that was read.
_MOST_TRIES = 3


class Naming(Layer):
    """Reads the head before each write that has a ``Change.by_name``, within the same attempt.

    The write is then taken only over that head, so that no name can come in between.
    """

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        if not any(change.by_name for change in changes):
            return self.inner.write(changes)
        accepted, left = [False] * len(changes), dict(enumerate(changes))
        for tries in range(_MOST_TRIES + 1):
            heads = self._heads([c.record.task_id for c in left.values() if _needs_name(c)])
            batch, guarded = list[Change](), set[int]()
            for index, change in left.items():
                head = heads.get(change.record.task_id)
                sent = build.named(change, head)
                if tries < _MOST_TRIES and _may_race(change, head):
                    sent = build.while_unchanged(sent, head)
                    guarded.add(index)
                batch.append(sent)
            for index, is_accepted in zip(left, self.inner.write(batch), strict=True):
                accepted[index] = is_accepted
            if not (left := {i: c for i, c in left.items() if i in guarded and not accepted[i]}):
                break
        return accepted

    def _heads(self, task_ids: Sequence[str]) -> dict[str, Record]:
        batches = read_batches(self.inner, task_ids)
        return {head.task_id: head for batch in batches for head in self.inner.heads(batch, True)}


def _needs_name(change: Change) -> bool:
    """Return whether the change goes by a name, and can land on a record that has one."""
    return change.by_name is not None and change.only != frozenset()


def _may_race(change: Change, head: Record | None) -> bool:
    """Return whether the change is due to be accepted, and would be over a later record too."""
    is_damaged = head is not None and head.state == UNREADABLE
    is_unguarded = _needs_name(change) and change.if_token is None
    return is_unguarded and not is_damaged and change.apply(head) is not None

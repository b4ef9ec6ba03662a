"""Giving a write its time by the store's clock, where this machine's clock disagrees with that."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import monotonic

from result_backends._engine import changes as build
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import Skew, Store
from result_backends._model import Change, is_internal_id
from result_backends._runtime import clock, deadline

#: Microseconds for which one comparison of the clocks is used.
_GOOD_FOR = 60_000_000
#: Seconds that a write is given even if the comparison has used up its attempt.
_LEAST_TIME = 0.1


class Timing(Layer):
    """Compares the clocks before a task's write, at most once a minute for each server.

    A spool needs these times, to tell whether another machine's write came before its own.
    """

    def __init__(self, inner: Store) -> None:
        super().__init__(inner)
        #: For each shard: when the clocks were last compared, and the last answer.
        self._known: dict[Hashable, tuple[int, Skew | None]] = {}
        #: A write that is made between these times needs nothing more, as on most machines.
        self._agrees_from = self._agrees_until = 0

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        if not changes or self._agrees_from <= changes[0].record.updated_at < self._agrees_until:
            return self.inner.write(changes)
        before, started = deadline.current(), monotonic()
        changes = list(map(self._timed, changes))
        if (asking := deadline.current()) is before:
            return self.inner.write(changes)
        # Asking for the time and writing are one attempt, and so share its time.
        usual = deadline.limit.set(max(asking.timeout - (monotonic() - started), _LEAST_TIME))
        try:
            return self.inner.write(changes)
        finally:
            deadline.limit.reset(usual)

    def _timed(self, change: Change) -> Change:
        task_id = change.record.task_id
        if is_internal_id(task_id) or (change.verbatim and not change.deletes):
            return change
        skew = self.skew(task_id)
        return build.timed(change, skew.behind) if skew and skew.behind else change

    def skew(self, task_id: str, may_ask: bool = True) -> Skew | None:
        shard, now = self.shard(task_id), clock.now()
        compared_at, skew = self._known.get(shard, (0, None))
        if may_ask and not compared_at <= now < compared_at + _GOOD_FOR:
            skew = self.inner.skew(task_id) or skew
            self._known[shard] = now, skew
            agrees = shard is None and not (skew and skew.behind)
            self._agrees_from, self._agrees_until = now, now + _GOOD_FOR * agrees
        return skew

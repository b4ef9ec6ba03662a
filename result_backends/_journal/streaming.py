"""Following a journal as it grows.

A stream is a wait on a view of the store in which each new entry looks like a write. So it shares a
thread with other streams, is woken by push, and outlasts an outage, as any wait does.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from result_backends._engine import notes
from result_backends._engine.engine import Engine
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import Stored, Tip
from result_backends._journal.journal import Reader, require_journal
from result_backends._model import UNREADABLE, Record, TaskId, check_id, new_record
from result_backends._waiting.waiting import Wait, readings
from result_backends._waiting.watcher import Watcher
from result_backends.errors import BackendError
from result_backends.meta import Duration, Entry, TaskMeta, parts_of

#: The least and the most seconds that one try at a page may take. An awaiting caller may have gone.
_PAGE_SECONDS = 0.25, 5.0


def _as_record(tip: Tip) -> Record:
    numbers = b"%d %d %d" % (tip.first, tip.last, tip.record.token)
    return tip.record._replace(payload=numbers, token=tip.last << 64 | tip.record.token)


def _as_tip(record: Record) -> Tip:
    first, last, token = map(int, record.payload.split())
    return Tip(record._replace(token=token), first, last)


class _Tips(Layer):
    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        tips = self.inner.tips(task_ids)
        return [tip.record if tip.record.state == UNREADABLE else _as_record(tip) for tip in tips]


class Streams:
    """What one process's streams share."""

    def __init__(self, engine: Engine) -> None:
        self.engine = Engine(_Tips(engine.store), engine.hooks, engine.settings)
        self.engine.outage = engine.outage

    def close(self) -> None:
        if watcher := self.engine.service(Watcher).pop():
            watcher.close()


class _TipWait(Wait):
    __slots__ = ()
    eager = True

    def must_exist(self) -> None:
        """Make it news that there is no record."""
        self._seen = {task_id: new_record(task_id, "", b"", None) for task_id in self.task_ids}


class Stream:
    """For each reading of ``wait``, call ``see``, and then ``fetch`` while ``is_behind``."""

    def __init__(
        self, engine: Engine, task_id: TaskId, after: int | None, timeout: Duration | None
    ) -> None:
        self._task_id = check_id(task_id)
        if after is not None and type(after) is not int:
            raise TypeError(f"after is an entry's seq, an integer, not {type(after).__name__}")
        if after is not None and after < 0:
            raise ValueError(f"after is an entry's seq, and not negative: {after}")
        require_journal(engine)
        self._engine = engine
        self._reader = Reader("stream", after or 0)
        self.tip: Tip | None = None
        self.wait = _TipWait(engine.service(Streams).get().engine, [self._task_id], timeout, True)
        if after:
            self.wait.must_exist()

    def see(self, reading: TaskMeta) -> bool:
        """Returns False if the record is gone."""
        record, before = parts_of(reading)[1], self.tip
        if record is None or (before and before.record.first_token != record.first_token):
            return False
        self.tip = _as_tip(record)
        return True

    def is_behind(self) -> bool:
        return self.tip is not None and self._reader.after < self.tip.last

    def fetch_stored(self) -> list[Stored]:
        """The next entries. None while the store is down, for as long as the timeout allows."""
        least, most = _PAGE_SECONDS
        seconds = most if (left := self.wait.time_left()) is None else max(least, min(left, most))
        patient = {"always_retry": True, "max_retries": None, "call_timeout": seconds}
        try:
            return self._reader.page(self._engine.hurrying(patient), self.tip) if self.tip else []
        except BackendError as exc:
            if not exc.transient:
                raise
            if self.wait.time_left() == 0:
                self.wait.pending.add(self._task_id)
                raise self.wait.timed_out() from exc
            return []

    def fetch(self) -> list[Entry]:
        codec = self._engine.codec
        return [notes.entry(self._task_id, stored, codec) for stored in self.fetch_stored()]


def entries(stream: Stream) -> Generator[Entry, None, None]:
    with closing(readings(stream.wait)) as tips:
        for tip in tips:
            if not stream.see(tip):
                return
            while stream.is_behind():
                yield from stream.fetch()

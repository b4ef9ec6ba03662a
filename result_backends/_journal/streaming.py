"""Following a journal as it grows.

A stream is a wait on a view of the store in which each new entry looks like a write. So it shares a
thread with other streams, is woken by push, and outlasts an outage, as any wait does.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from result_backends._engine import entries as journal_entries
from result_backends._engine.engine import Engine
from result_backends._engine.layers.layer import Layer
from result_backends._engine.options import CallOptions
from result_backends._engine.store import JournalRange, StoredEntry
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import UNREADABLE, Record, TaskId, check_id, new_record
from result_backends._waiting.waiting import Wait, readings
from result_backends._waiting.watcher import Watcher
from result_backends.errors import BackendError
from result_backends.meta import Duration, Entry, TaskMeta, parts_of

#: The least and the most seconds that one try at a page may take. An awaiting caller may have gone.
_PAGE_SECONDS = 0.25, 5.0


def _as_record(span: JournalRange) -> Record:
    numbers = b"%d %d %d" % (span.first, span.last, span.record.token)
    return span.record._replace(payload=numbers, token=span.last << 64 | span.record.token)


def _as_range(record: Record) -> JournalRange:
    first, last, token = map(int, record.payload.split())
    return JournalRange(record._replace(token=token), first, last)


class _Ranges(Layer):
    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        ranges = self.journal.ranges(task_ids) if self.journal else ()
        return [
            span.record if span.record.state == UNREADABLE else _as_record(span) for span in ranges
        ]


class Streams:
    """Holds what one process's streams share."""

    def __init__(self, engine: Engine) -> None:
        self.engine = Engine(_Ranges(engine.store), engine.hooks, engine.settings)
        self.engine.outage = engine.outage

    def close(self) -> None:
        if watcher := self.engine.service(Watcher).pop():
            watcher.close()


class _RangeWait(Wait):
    __slots__ = ()
    eager = True

    def must_exist(self) -> None:
        """Make it news that there is no record."""
        self._seen = {task_id: new_record(task_id, "", b"", None) for task_id in self.task_ids}


class Stream:
    """Follows one journal.

    For each reading of ``wait``, call ``see``, and then ``fetch`` while ``is_behind``.
    """

    def __init__(
        self, engine: Engine, task_id: TaskId, after: int | None, timeout: Duration | None
    ) -> None:
        self._task_id = check_id(task_id)
        if after is not None and type(after) is not int:
            raise TypeError(f"after is an entry's seq, an integer, not {type(after).__name__}")
        if after is not None and after < 0:
            raise ValueError(f"after is an entry's seq, and not negative: {after}")
        journal_of(engine)
        self._engine = engine
        self._reader = Reader("stream", after or 0)
        self.span: JournalRange | None = None
        self.wait = _RangeWait(engine.service(Streams).get().engine, [self._task_id], timeout, True)
        if after:
            self.wait.must_exist()

    def see(self, reading: TaskMeta) -> bool:
        """Take note of a reading, and return False if the record is gone."""
        record, before = parts_of(reading)[1], self.span
        if record is None or (before and before.record.first_token != record.first_token):
            return False
        self.span = _as_range(record)
        return True

    def is_behind(self) -> bool:
        return self.span is not None and self._reader.after < self.span.last

    def fetch_stored(self) -> list[StoredEntry]:
        """Return the next entries, or none while the store is down and the timeout allows."""
        least, most = _PAGE_SECONDS
        seconds = most if (left := self.wait.time_left()) is None else max(least, min(left, most))
        patient = CallOptions({"always_retry": True, "max_retries": None}, seconds)
        try:
            return self._reader.page(self._engine.using(patient), self.span) if self.span else []
        except BackendError as exc:
            if not exc.transient:
                raise
            if self.wait.time_left() == 0:
                self.wait.pending.add(self._task_id)
                raise self.wait.timed_out() from exc
            return []

    def fetch(self) -> list[Entry]:
        codec = self._engine.codec
        return [
            journal_entries.decode(self._task_id, stored, codec) for stored in self.fetch_stored()
        ]


def entries(stream: Stream) -> Generator[Entry, None, None]:
    with closing(readings(stream.wait)) as seen:
        for reading in seen:
            if not stream.see(reading):
                return
            while stream.is_behind():
                yield from stream.fetch()

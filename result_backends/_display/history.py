"""``History``: what a page shows of a task's journal."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from result_backends._display.steps import StepList
from result_backends._display.tracebacks import Traceback
from result_backends._display.values import Text, has_value, line_of, text_of
from result_backends._engine import entries
from result_backends._engine.engine import Engine
from result_backends._engine.store import StoredEntry
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import FAILURE, OMITTED, PENDING, RETRY, STARTED, Record
from result_backends.errors import ConfigurationError
from result_backends.meta import TaskMeta, decoded, parts_of

_LAST_ITEMS = 500
#: So many of the last states are shown, and so many of the last errors with their tracebacks.
_LAST_STATES, _LAST_ERRORS = 200, 100
_ERROR_STATES = RETRY, FAILURE


class TimelinePoint(NamedTuple):
    """Describes one point on a task's timeline."""

    at: datetime
    state: str
    attempt: int | None = None
    worker: str | None = None
    note: str = ""
    #: The place of its entry in the journal, or 0 if only the record tells of it.
    seq: int = 0
    #: These are given for an attempt's error, unless the record itself still holds that.
    error: Text | None = None
    traceback: Traceback | None = None


class OutputLine(NamedTuple):
    seq: int
    at: datetime
    text: str


class History:
    """Reads a task's whole journal for its attempts, and decodes only what a page shows."""

    def __init__(self, engine: Engine, meta: TaskMeta) -> None:
        self._engine, self._task_id = engine, meta.task_id
        self.has_journal = engine.store.journal is not None
        #: Why the journal cannot be read.
        self.problem: str | None = None
        #: Whether the journal no longer reaches back to the first attempt.
        self.has_lost_its_start = False
        self.output: list[OutputLine] = []
        self.steps: StepList | None = None
        #: How many items come before ``output``.
        self.earlier_output = 0
        #: How many early states and errors ``timeline`` and ``errors`` leave out.
        self.earlier_states = self.earlier_errors = 0
        points: list[TimelinePoint] = []
        try:
            if self.has_journal and (record := parts_of(meta)[1]):
                points = self._points(list(self._read()), record)
        except ConfigurationError as exc:  # this user has no right to its table
            self.problem = str(exc)
        self.has_states = bool(points)
        self.timeline = _timeline(meta, points)
        self.errors = [point for point in points if point.error]

    def _stored(self) -> Iterator[StoredEntry]:
        engine = self._engine
        for span in engine.run("history", journal_of(engine).ranges, [self._task_id]):
            self.steps = StepList(engine, span.record) if span.has_steps else None
            yield from Reader("history").rest(engine, span)

    def _read(self) -> Iterator[tuple[StoredEntry, str | None]]:
        """Fill in the output, and yield each error, and the first and last of a run of progress."""
        items = deque[StoredEntry](maxlen=_LAST_ITEMS)
        kind, latest, count = None, None, 0
        for n, stored in enumerate(self._stored()):
            fields = entries.unpack(self._task_id, stored)
            self.has_lost_its_start |= n == 0 and stored.seq > 1 and fields.attempt != 1
            if fields.kind == "item":
                items.append(stored)
                count += 1
            elif (fields.state, fields.attempt) == kind and fields.state not in _ERROR_STATES:
                latest = stored, fields.state
            else:
                yield from filter(None, [latest, (stored, fields.state)])
                kind, latest = (fields.state, fields.attempt), None
        if latest:
            yield latest
        shown = (entries.decode(self._task_id, each, self._engine.codec) for each in items)
        self.output = [OutputLine(entry.seq, entry.at, line_of(entry.value)) for entry in shown]
        self.earlier_output = count - len(items)

    def _points(
        self, states: list[tuple[StoredEntry, str | None]], record: Record
    ) -> list[TimelinePoint]:
        """Return the last states. An error that the record itself holds is not given again."""
        errors = [
            e.seq for e, state in states if state in _ERROR_STATES and e.token != record.token
        ]
        whole, cut = errors[-_LAST_ERRORS:], max(0, len(states) - _LAST_STATES)
        shown = [each for each in states[:cut] if each[0].seq in whole] + states[cut:]
        self.earlier_states, self.earlier_errors = (
            len(states) - len(shown),
            len(errors) - len(whole),
        )
        return [self._point(stored, record, stored.seq in whole) for stored, _ in shown]

    def _point(self, stored: StoredEntry, record: Record, with_error: bool) -> TimelinePoint:
        entry = entries.decode(self._task_id, stored, self._engine.codec)
        state, value, traceback = entry.state or "", entry.value, None
        if (payload := entries.unpack(self._task_id, stored).payload) not in (b"", OMITTED):
            # As a task of its own, so that it is masked as the record was.
            then = self._engine.meta(self._task_id, record._replace(state=state, payload=payload))
            task = decoded(then)
            value = task["result"] if has_value(then, task["result"]) else task["decode_error"]
            traceback = task["traceback"]
        point = TimelinePoint(
            entry.at, state, entry.attempt, entry.worker, line_of(value), entry.seq
        )
        if not with_error or (value is None and not traceback):
            return point
        error = text_of("" if value is None else value)
        return point._replace(error=error, traceback=Traceback(traceback) if traceback else None)


def _timeline(meta: TaskMeta, journal: list[TimelinePoint]) -> list[TimelinePoint]:
    """Return the journal's states, and the record's own times where the journal lacks them."""
    points = list(journal)
    own = [
        (meta.updated_at, meta.status, meta.attempt, meta.worker),
        (meta.run_started_at, STARTED, meta.attempt, meta.worker),
        (meta.started_at, STARTED, None, None),
        (meta.created_at, PENDING, None, None),
    ]
    for at, state, attempt, worker in own:
        if at and all(point.at != at for point in points):
            points.append(TimelinePoint(at, state, attempt, worker))
    merged: list[TimelinePoint] = []
    for point in sorted(points, key=lambda point: point.at):
        last = merged[-1] if merged else None
        is_alike = last and (last.state, last.attempt) == (point.state, point.attempt)
        if last and is_alike and not (last.error or point.error):  # progress
            merged[-1] = last._replace(note=point.note or last.note)
        else:
            merged.append(point)
    return merged

"""``WorkflowView``: a workflow as rows, each with its place on a timeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from result_backends._display.values import Text, text_of
from result_backends._display.words import span
from result_backends._engine import entries
from result_backends._engine.engine import Engine
from result_backends._journal.journal import Reader
from result_backends._model import (
    ENDED_STATES,
    FAILURE,
    PENDING,
    RETRY,
    Record,
    run_start,
)
from result_backends._model.unsent import first_queued_at, never_ran
from result_backends._runtime import clock
from result_backends._workflows import reading, tree, turns
from result_backends.errors import ConfigurationError
from result_backends.meta import Entry, TaskMeta, decoded, time_of

#: Where more tasks than this have one name and state, only the first few get a row of their own.
_FOLD_OVER, _UNFOLDED = 12, 3
_MOST_ROWS, _DEEPEST = 300, 8
#: So many tasks' earlier attempts are looked up, each among the last so many entries.
_MOST_JOURNALS, _LAST_ENTRIES = 50, 50


class Bar(NamedTuple):
    """Holds where a time lies on the timeline, in percent of its whole."""

    start: float
    end: float


@dataclass
class Row:
    """Describes one task, or with no ``meta`` the tasks of a fold. Times are in microseconds."""

    name: str | None
    state: str
    depth: int
    starts_branch: bool
    meta: TaskMeta | None
    never_ran: bool = False
    was_retried: bool = False
    count: int = 1
    #: When it began to wait and to run, and when that ended or now. None is not known, or to come.
    queued_at: int | None = None
    started_at: int | None = None
    ended_at: int | None = None
    #: When each earlier attempt failed.
    failed_at: list[int] = field(default_factory=list)
    wait_bar: Bar | None = None
    run_bar: Bar | None = None
    marks: list[float] = field(default_factory=list)

    @property
    def waited(self) -> float | None:
        end = self.started_at or self.ended_at
        return None if self.queued_at is None or end is None else max(0, end - self.queued_at) / 1e6

    @property
    def ran(self) -> float | None:
        if self.started_at is None or self.ended_at is None:
            return None
        return max(0, self.ended_at - self.started_at) / 1e6

    @property
    def key(self) -> str:
        """Return what tells this row from the others, from one reading to the next."""
        return self.meta.task_id if self.meta else str(_kind(self))

    @property
    def words(self) -> str:
        """Return in words what its bars show."""
        if self.never_ran and self.state != PENDING:
            return "never ran"
        if self.queued_at is None and self.started_at is None:
            return "" if self.state in ENDED_STATES else "waits for its turn"
        if self.meta is None:
            return "" if self.ran is None else f"ran within {span(self.ran)}"
        times = {"queued": self.waited, "ran": self.ran}
        parts = [
            f"{word} {span(seconds)}" for word, seconds in times.items() if seconds is not None
        ]
        if (attempt := self.meta.attempt or 1) > 1:
            parts.append(f"attempt {attempt}")
        return ", ".join(parts)

    @property
    def branches(self) -> str:
        """Return the lines that a terminal shows before its name."""
        return "| " * (self.depth - self.starts_branch) + "+ " * self.starts_branch

    def take_in(self, other: Row) -> None:
        """Make this fold stand for another task too."""
        self.count += 1
        self.queued_at = min(filter(None, [self.queued_at, other.queued_at]), default=None)
        self.started_at = min(filter(None, [self.started_at, other.started_at]), default=None)
        self.ended_at = max(filter(None, [self.ended_at, other.ended_at]), default=None)


class WorkflowView:
    """Reads a workflow. With ``folds``, it has a bounded number of rows however large it is."""

    def __init__(self, engine: Engine, task_id: str, folds: bool = True) -> None:
        self._engine = engine
        self.root_id, records = reading.records(engine, task_id)
        self.status, self.size = reading.status_of(records), len(records)
        self.name = records[0].name if records else None
        self.counts = Counter(record.state for record in records).most_common()
        self.is_over = all(record.state in ENDED_STATES for record in records)
        failure = reading.first_failure(records)
        self.first_failure = failure and self._whole(failure)
        #: How many tasks have failed by themselves, and so are what a resume sends.
        self.failures = sum(each.state == FAILURE and not never_ran(each) for each in records)
        self._now = clock.now()
        by_id = {record.task_id: record for record in records}
        pending = [record for record in records if record.state == PENDING]
        self._sent_at = turns.sendings(engine, "workflow", pending, by_id)
        nodes = tree.nodes(records, partial(turns.is_in_chord, engine))
        rows = [self._row(node, by_id.get(node.record.parent_id or "")) for node in nodes]
        self.rows = _folded(rows, task_id) if folds else rows
        #: How many tasks no row stands for.
        self.left_out = sum(row.count for row in self.rows[_MOST_ROWS:]) if folds else 0
        del self.rows[_MOST_ROWS if folds else len(rows) :]
        self._add_attempts()
        first = min((record.created_at for record in records), default=0)
        last = max((row.ended_at or first for row in rows), default=first)
        self.began_at, self.seconds = time_of(first), max(0, last - first) / 1e6
        for row in self.rows:
            _place(row, first, max(1, last - first))

    @cached_property
    def error(self) -> Text:
        """Return the first failure's error."""
        task = decoded(self.first_failure) if self.first_failure else {}
        return text_of(
            task.get("decode_error") or "" if task.get("result") is None else task["result"]
        )

    def _whole(self, head: Record) -> TaskMeta:
        return self._engine.meta(head.task_id, self._engine.read_whole(head, "workflow") or head)

    def _row(self, node: tree.Node, parent: Record | None) -> Row:
        record = node.record
        meta = self._engine.meta(record.task_id, record)
        row = Row(record.name, record.state, min(node.depth, _DEEPEST), node.starts_branch, meta)
        row.never_ran, row.was_retried = never_ran(record), _has_earlier_attempts(meta)
        row.queued_at = self._queued_at(record, parent, row.was_retried)
        if row.queued_at and record.state == PENDING:
            due_at = turns.due_at(self._engine, record, row.queued_at)
            row.queued_at = due_at if due_at == row.queued_at or due_at < self._now else None
        if record.state not in (PENDING, RETRY) and not row.never_ran:
            row.started_at = run_start(record)
        if row.queued_at or row.started_at:
            row.ended_at = record.updated_at if record.state in ENDED_STATES else self._now
        return row

    def _queued_at(self, record: Record, parent: Record | None, was_retried: bool) -> int | None:
        """Return when a task's present attempt entered its queue, if the records tell that."""
        start = run_start(record)
        if record.state == PENDING or never_ran(record):
            return self._sent_at.get(record.task_id)
        if record.state == RETRY:
            return record.updated_at  # it waits for its next attempt
        sent_at = None if was_retried else first_queued_at(record, parent)
        return sent_at and min(sent_at, start or sent_at)

    def _add_attempts(self) -> None:
        """Note when earlier attempts failed. The wait that is shown is the last attempt's."""
        engine, journal = self._engine, self._engine.store.journal
        retried = (row for row in self.rows if row.meta and row.was_retried)
        rows = {row.meta.task_id: row for row in islice(retried, _MOST_JOURNALS) if row.meta}
        if journal is None or not rows:
            return
        with suppress(ConfigurationError):  # this user has no right to the journals
            for found in engine.run("history", journal.ranges, list(rows)):
                row, task_id = rows[found.record.task_id], found.record.task_id
                stored = Reader("history", max(0, found.last - _LAST_ENTRIES)).rest(engine, found)
                _note_attempts(
                    row, (entries.decode(task_id, each, engine.codec) for each in stored)
                )


def _note_attempts(row: Row, journal: Iterable[Entry]) -> None:
    """Note the earlier failures, and the start of the last wait if an entry marks that."""
    queued_at = None
    for entry in journal:
        at = round(entry.at.timestamp() * 1e6)
        if entry.state in (PENDING, RETRY, FAILURE) and at <= (row.started_at or at):
            row.failed_at += [at] * (entry.state != PENDING)
            # A failure may have lain there for any time before it was retried.
            queued_at = at if row.failed_at and entry.state != FAILURE else None
        elif entry.state in (PENDING, RETRY):  # it was stored after the attempt had begun
            queued_at = None
    if row.started_at:
        row.queued_at = queued_at


def _has_earlier_attempts(meta: TaskMeta) -> bool:
    is_waiting = meta.status in (PENDING, RETRY) and meta.started_at is not None
    return is_waiting or (meta.attempt or 1) > 1 or meta.started_at != meta.run_started_at


def _folded(rows: list[Row], asked_for: str) -> list[Row]:
    """Return the rows with one in the place of most of each large set of like tasks."""
    sizes, seen = Counter(map(_kind, rows)), Counter[object]()
    folds: dict[object, Row] = {}

    def kept(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            seen[kind := _kind(row)] += 1
            is_asked_for = row.meta and row.meta.task_id == asked_for
            if sizes[kind] <= _FOLD_OVER or seen[kind] <= _UNFOLDED or is_asked_for:
                yield row
            elif kind in folds:
                folds[kind].take_in(row)
            else:
                row.meta, folds[kind] = None, row
                yield row

    return list(kept(rows))


def _kind(row: Row) -> object:
    return row.name, row.state, row.never_ran, row.was_retried


def _place(row: Row, first: int, whole: int) -> None:
    def percent(at: int) -> float:
        return round(min(100.0, max(0.0, 100 * (at - first) / whole)), 2)

    def bar(start: int | None, end: int | None) -> Bar | None:
        return (
            None if start is None or end is None else Bar(percent(start), percent(max(start, end)))
        )

    row.wait_bar = bar(row.queued_at, row.started_at or row.ended_at)
    row.run_bar = bar(row.started_at, row.ended_at)
    row.marks = list(map(percent, row.failed_at))

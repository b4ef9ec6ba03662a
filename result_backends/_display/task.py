"""``TaskView``: all that a page shows of one task."""

from __future__ import annotations

import pprint
import reprlib
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from result_backends._display.tracebacks import parts_of_traceback
from result_backends._display.values import has_value, run_time, shown
from result_backends._engine import entries as journal_entries
from result_backends._engine.engine import Engine
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import PENDING, STARTED, SUCCESS
from result_backends._runs import messages
from result_backends.codec.masking import MASKED_ARGS, masked_arguments
from result_backends.codec.printing import abridge, printed
from result_backends.codec.sizes import size_over
from result_backends.errors import ConfigurationError
from result_backends.meta import Entry, TaskMeta, decoded, parts_of

#: The most characters that are shown of a value, and of one entry of the journal.
_LONGEST, _LONGEST_ENTRY = 20_000, 500
_LAST_ENTRIES = 500
#: Keys of ``extra`` that have a place of their own, or are bookkeeping.
_NOT_LISTED = {"args", "kwargs", "worker", "queue", "attempt", "retries", "rerun", "children"}
_NOT_LISTED |= {MASKED_ARGS}

_outline = reprlib.Repr()
_outline.maxlevel, _outline.maxstring, _outline.maxother = 3, 200, 1000
_outline.maxdict = _outline.maxlist = _outline.maxtuple = _outline.maxset = 30


class Text(NamedTuple):
    text: str
    abridged: bool


class TimelinePoint(NamedTuple):
    """Describes one point on a task's timeline."""

    at: datetime
    state: str
    attempt: int | None = None
    worker: str | None = None
    note: str = ""


def text_of(value: Any) -> Text:
    if isinstance(value, BaseException):
        text = shown(value)
    elif isinstance(value, str):
        text = value
    elif size_over(value, _LONGEST, repr):
        start = value[: _LONGEST // 4] if isinstance(value, bytes) else value
        return Text(abridge(printed(_outline.repr, start), _LONGEST), True)
    else:
        text = printed(lambda each: pprint.pformat(each, width=88, sort_dicts=False), value)
    return Text(abridge(text, _LONGEST), len(text) > _LONGEST)


def share_done(progress: Any) -> float | None:
    """Return a task's progress from 0 to 1, if it has one of the usual forms."""
    if isinstance(progress, Mapping):
        done = next((progress[key] for key in ("done", "current") if key in progress), None)
        pair = (
            (progress["percent"], 100) if "percent" in progress else (done, progress.get("total"))
        )
    else:
        pair = (progress if type(progress) is float else None), 1
    part, whole = (each if isinstance(each, int | float) else -1 for each in pair)
    return part / whole if 0 <= part <= whole and 0 < whole <= sys.float_info.max else None


def _line(value: Any) -> str:
    if isinstance(value, str):
        return abridge(value, _LONGEST_ENTRY).removesuffix("\n")
    return "" if value is None else shown(value, brief=True)


class TaskView:
    def __init__(self, engine: Engine, meta: TaskMeta, needs_trust: bool) -> None:
        #: Whether the backend would read it, in a format that can run code.
        self.needs_trust = needs_trust
        self.meta, task = meta, decoded(meta)
        value, extra = task["result"], task["extra"] or {}
        record = parts_of(meta)[1]
        if record and record.run and "args" not in extra and not meta.ready:
            message = messages.read(engine, record.run.id)
            extra = {**masked_arguments(message.extra), **extra} if message else extra
        self.decode_error: str | None = task["decode_error"]
        if needs_trust:
            self.decode_error = (
                "It is in a format that can run code when it is read, such as pickle"
            )
        is_shown = has_value(meta, value) or (meta.status == SUCCESS and not self.decode_error)
        self.result = text_of(value) if is_shown else None
        self.is_error = isinstance(value, BaseException)
        self.share = None if meta.ready else share_done(value)
        self.traceback = parts_of_traceback(abridge(task["traceback"] or "", 5 * _LONGEST))
        self.arguments = {key: text_of(extra[key]) for key in ("args", "kwargs") if key in extra}
        others = [(str(k), v) for k, v in extra.items() if k not in _NOT_LISTED]
        self.extra = {key: _line(item) for key, item in others[:50]}
        self.run_time = run_time(meta)
        self.has_journal = engine.store.journal is not None
        self.journal_error: str | None = None
        try:
            entries = _last_entries(engine, meta.task_id) if self.has_journal else []
        except ConfigurationError as exc:  # this user has no right to its table
            entries, self.journal_error = [], str(exc)
        #: How many older entries there are, or were.
        self.earlier = entries[0].seq - 1 if entries else 0
        self.output = [(entry.at, _line(entry.value)) for entry in entries if entry.kind == "item"]
        states = [entry for entry in entries if entry.kind == "state"]
        self.timeline, self.has_history = _timeline(meta, states), bool(states or self.earlier)


def _last_entries(engine: Engine, task_id: str) -> list[Entry]:
    def brief(entry: Entry) -> Entry:  # at once, since each may hold a megabyte
        return entry._replace(value=_line(entry.value))

    return [
        brief(journal_entries.decode(task_id, stored, engine.codec))
        for span in engine.run("history", journal_of(engine).ranges, [task_id])
        for stored in Reader("history", max(0, span.last - _LAST_ENTRIES)).rest(engine, span)
    ]


def _timeline(meta: TaskMeta, entries: list[Entry]) -> list[TimelinePoint]:
    """Return the journal's states, and the record's own times where the journal lacks them."""
    steps = [TimelinePoint(e.at, e.state or "", e.attempt, e.worker, e.value) for e in entries]
    own = [
        (meta.updated_at, meta.status, meta.attempt, meta.worker),
        (meta.run_started_at, STARTED, meta.attempt, meta.worker),
        (meta.started_at, STARTED, None, None),
        (meta.created_at, PENDING, None, None),
    ]
    for at, state, attempt, worker in own:
        if at and all(step.at != at for step in steps):
            steps.append(TimelinePoint(at, state, attempt, worker))
    merged: list[TimelinePoint] = []
    for step in sorted(steps, key=lambda step: step.at):
        last = merged[-1] if merged else None
        if last and (last.state, last.attempt) == (step.state, step.attempt):  # progress
            merged[-1] = last._replace(note=step.note or last.note)
        else:
            merged.append(step)
    return merged

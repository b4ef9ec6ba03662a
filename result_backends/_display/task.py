"""``TaskView``: all that a page shows of one task."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from result_backends._display.history import History
from result_backends._display.tracebacks import Traceback
from result_backends._display.values import has_value, line_of, run_time, text_of
from result_backends._display.words import percent
from result_backends._engine.engine import Engine
from result_backends._model import SUCCESS
from result_backends._runs import messages
from result_backends.codec.masking import MASKED_ARGS, masked_arguments
from result_backends.meta import TaskMeta, decoded, parts_of

#: Keys of ``extra`` that have a place of their own, or are bookkeeping.
_NOT_LISTED = {"args", "kwargs", "worker", "queue", "attempt", "retries", "rerun", "children"}
_NOT_LISTED |= {MASKED_ARGS}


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
        self.percent = None if self.share is None else percent(self.share, 1)
        self.traceback = Traceback(task["traceback"]) if task["traceback"] else None
        self.arguments = {key: text_of(extra[key]) for key in ("args", "kwargs") if key in extra}
        others = [(str(k), v) for k, v in extra.items() if k not in _NOT_LISTED]
        self.extra = {key: line_of(item) for key, item in others[:50]}
        self.has_workflow = engine.store.search is not None
        self.run_time = run_time(meta)
        self.history = History(engine, meta)

"""One caller's wait: what it has seen, what is left, and when its time is up."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from typing import cast

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._model import READY_STATES, UNREADABLE, Record
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._waiting.watcher import Watcher
from result_backends.errors import WaitTimeout
from result_backends.meta import Duration, TaskMeta

#: However short its timeout, a wait allows this long for its first reading, so that a result
#: that is already there is found. A timeout of 0 asks for just that reading, and allows longer.
_TIME_FOR_FIRST_READ = 0.25
_TIME_FOR_ONLY_READ = 2.0
_UNTRACED = nullcontext()
_ENDS_A_WAIT = READY_STATES | {UNREADABLE}

#: A reading, a fatal error, or None to have the caller look at the time again.
News = tuple[str, Record | None] | Exception | None


def _follows(record: Record | None, seen: Record | None) -> bool:
    """Return whether it is a later write than ``seen``, and not a cache's earlier one."""
    if record is None or seen is None:
        return record is not seen
    older = record.first_token == seen.first_token and record.updated_at < seen.updated_at
    return record.token != seen.token and not (older and record.source != seen.source)


class Wait:
    """``wants``, ``see`` and ``read_failed`` run on the watcher's threads, as ``Waiter`` says."""

    __slots__ = (
        *("_deadline", "_first_read_deadline", "_last_error", "_not_yet_read", "_seen"),
        *("_timeout", "engine", "pending", "post", "task_ids"),
    )
    eager = False

    def __init__(
        self, engine: Engine, task_ids: Sequence[str], timeout: Duration | None, follow: bool
    ) -> None:
        if isinstance(timeout, int | float) and timeout < 0:
            timeout = 0  # callers pass the time left to a deadline, which may have passed
        try:
            self._timeout = parsing.optional_duration(timeout)
        except ValueError as exc:
            raise ValueError(f"bad value for timeout: {exc}") from None
        now = monotonic()
        self._deadline = now + (self._timeout or 0)
        self.engine = engine
        self.task_ids = task_ids
        self.pending = set(task_ids)
        self._seen: dict[str, Record | None] | None = {} if follow else None
        self._last_error: Exception | None = None
        self.post: Callable[[News], None]

    def traced(self) -> AbstractContextManager[object]:
        tracing = self.engine.tracing
        return _UNTRACED if tracing is None else tracing.span("wait")

    def begin(self) -> None:
        """Start the time for the first read. An iterator may be started long after it is made."""
        allowed = _TIME_FOR_FIRST_READ if self._timeout else _TIME_FOR_ONLY_READ
        self._first_read_deadline = max(self._deadline, monotonic() + allowed)
        self._not_yet_read = (
            set(self.task_ids) if self._first_read_deadline > self._deadline else None
        )

    def wants(self, task_id: str, record: Record | None) -> bool:
        if record is not None and record.state in _ENDS_A_WAIT:
            return True
        return self._seen is not None and _follows(record, self._seen.get(task_id))

    def see(self, task_id: str, record: Record | None) -> bool:
        self._last_error = None
        done = record is not None and record.state in _ENDS_A_WAIT
        # Or a caller who is slower than the updates would never come to the timeout.
        news = done or (self.wants(task_id, record) and self.time_left() != 0)
        if news and self._seen is not None:
            self._seen[task_id] = record and record._replace(payload=b"")
        if news:
            self.post((task_id, record))
        if self._not_yet_read:
            self._not_yet_read.discard(task_id)
            if not self._not_yet_read:
                self.post(None)
        return done

    def read_failed(self, error: Exception, fatal: bool) -> None:
        self._last_error = error
        self._not_yet_read = None
        self.post(error if fatal else None)

    def time_left(self) -> float | None:
        if self._timeout is None:
            return None
        left = (self._first_read_deadline if self._not_yet_read else self._deadline) - monotonic()
        return min(max(0.0, left), threading.TIMEOUT_MAX / 2)

    def take(self, news: News) -> TaskMeta | None:
        if news is None:
            return None
        if isinstance(news, Exception):
            # Other waiters raise the same error, each on its own stack.
            raise copy.copy(news) from news.__cause__
        task_id, record = news
        meta = self.engine.meta(task_id, record)
        if meta.status == UNREADABLE:
            meta.result  # noqa: B018 (raises DecodeError if the record is damaged)
        if meta.status in _ENDS_A_WAIT:
            self.pending.discard(task_id)
        return meta

    def timed_out(self) -> WaitTimeout:
        task_ids = tuple(task_id for task_id in self.task_ids if task_id in self.pending)
        others = f" and {len(task_ids) - 1} more" if len(task_ids) > 1 else ""
        message = f"{task_ids[0]!r}{others} not ready after {self._timeout:g} s"
        if (cause := self._last_error) is not None:
            message += f"; the last read failed: {self.engine.store.describe(cause)}"
        error = WaitTimeout(message)
        error.task_ids = task_ids
        error.__cause__ = cause
        return error


def readings(wait: Wait) -> Generator[TaskMeta, None, None]:
    """Block for a wait's readings."""
    return cast("Generator[TaskMeta, None, None]", readings_and_ticks(wait, None))


def readings_and_ticks(
    wait: Wait, next_tick: Callable[[], float] | None
) -> Generator[TaskMeta | None, None, None]:
    """``readings``, with a None whenever the time that ``next_tick`` gives has come."""
    if not wait.pending:
        return
    inbox: Inbox[News] = Inbox()
    wait.post = inbox.put
    watcher = wait.engine.service(Watcher).get()
    try:
        with wait.traced():
            watcher.add(wait)
            while wait.pending:
                left = wait.time_left()
                tick = max(0.0, next_tick() - monotonic()) if next_tick else None
                pause = min((t for t in (left, tick) if t is not None), default=None)
                try:
                    news = inbox.get(timeout=pause)
                except Empty:
                    if left == 0:
                        raise wait.timed_out()  # noqa: B904 (it carries its own cause)
                    if tick is not None:
                        yield None
                else:
                    if (meta := wait.take(news)) is not None:
                        yield meta
    finally:
        if wait.pending:
            watcher.remove(wait)

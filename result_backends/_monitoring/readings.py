"""Asking a store one question again and again, for only a small share of the time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from result_backends._runtime import clock
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError
from result_backends.events import logger

T = TypeVar("T")

#: A reader rests for this many times as long as it has read, and so reads 5% of the time at most.
REST = 19
#: The fewest seconds of a rest, and the most after a failure, which may have been a long silence.
SHORTEST_REST, _LONGEST_AFTER_FAILURE = 1.0, 300.0
#: Seconds by which the next reading may be late before the last one is too old to show.
_GRACE = 300.0


class Reading(NamedTuple, Generic[T]):
    """Holds one answer. Its times are seconds, by ``clock.monotonic``."""

    #: It is None if the store failed.
    value: T | None
    started_at: float
    took: float


class Reader(Generic[T]):
    """Takes one reading at a time, on a thread, and only when somebody wants one."""

    def __init__(self, name: str, read: Callable[[], T], rest: float = REST) -> None:
        self._name, self._read, self._rest = name, read, rest
        self._lock = threading.Lock()
        self._last: Reading[T] | None = None
        self._due_at = -math.inf
        #: When the reading that is under way began, or None if there is none.
        self.busy_since: float | None = None

    def refresh(self) -> None:
        """Begin a reading, unless one is under way or the reader is resting."""
        with self._lock:
            if self.busy_since is None and (now := clock.monotonic()) >= self._due_at:
                spawn(self._name, lambda: self._take(now))
                self.busy_since = now

    def last(self) -> Reading[T] | None:
        """Return the latest reading, unless there is none or the next is long overdue."""
        with self._lock:
            last, due_at = self._last, self._due_at
        return last if last and clock.monotonic() < due_at + 2 * last.took + _GRACE else None

    def _take(self, started_at: float) -> None:
        value = None
        try:
            value = self._read()
        except (BackendError, OSError) as exc:
            logger.warning("cannot read the figures of the %s: %s", self._name, exc)
        except Exception:
            logger.exception("cannot read the figures of the %s", self._name)
        took = clock.monotonic() - started_at
        rest = max(SHORTEST_REST, self._rest * took)
        rest = min(rest, _LONGEST_AFTER_FAILURE) if value is None else rest
        with self._lock:
            self._last, self.busy_since = Reading(value, started_at, took), None
            self._due_at = started_at + took + rest

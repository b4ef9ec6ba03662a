"""The one retry loop, in its blocking and its awaited form."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from result_backends._runtime import clock

T = TypeVar("T")


class Attempts(ABC):
    """The course of one call: counts its failures and decides what follows each."""

    failures = 0
    #: The limits, which ``pause`` may set as late as the first failure.
    max_retries: float = math.inf
    timeout: float | None = None
    #: When the call began, by ``monotonic``.
    started: float
    #: When the next attempt is due, and whether the time limit makes it the last.
    wake_at = 0.0
    out_of_time = False

    @abstractmethod
    def pause(self, exc: Exception) -> float | None:
        """Seconds to wait after ``exc``, limits aside, or None if it is not to be retried."""

    @abstractmethod
    def report(self, exc: Exception, delay: float | None) -> None:
        """Hear of a retry that follows in ``delay`` seconds, or of giving up (None)."""

    def next_delay(self, exc: Exception) -> float | None:
        """Count a failure. Returns the seconds until the next attempt, or None to give up."""
        self.failures += 1
        delay = self.pause(exc)
        if self.failures > self.max_retries or self.out_of_time:
            delay = None
        if delay is not None and self.timeout is not None:
            left = self.started + self.timeout - clock.monotonic()
            if delay >= left:
                # Cut the last sleep to fit, so that the whole budget is used.
                self.out_of_time = True
                delay = left if left > 0 else None
        self.report(exc, delay)
        self.wake_at = clock.monotonic() + (delay or 0)
        return delay

    def woke(self) -> None:
        """Count a sleep against the timeout even if a test has skipped it."""
        self.started -= max(0.0, self.wake_at - clock.monotonic())


def retry_over_time(
    fun: Callable[..., T], args: Sequence[Any], attempts: Attempts, sleep: Callable[[float], object]
) -> T:
    """Call ``fun(*args)`` until it returns or ``attempts`` gives up, which re-raises."""
    while True:
        try:
            return fun(*args)
        except Exception as exc:
            delay = attempts.next_delay(exc)
            if delay is None:
                raise
        sleep(delay)
        attempts.woke()


async def retry_over_time_async(
    fun: Callable[..., Awaitable[T]],
    args: Sequence[Any],
    attempts: Attempts,
    sleep: Callable[[float], Awaitable[object]],
) -> T:
    while True:
        try:
            return await fun(*args)
        except Exception as exc:
            delay = attempts.next_delay(exc)
            if delay is None:
                raise
        await sleep(delay)
        attempts.woke()

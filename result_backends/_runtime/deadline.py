"""One deadline for all the steps of an attempt, which moves on while the attempt makes progress.

A driver's timeouts each bound one step, so a connect, a login and a reply that comes in pieces
add up without limit. A fixed deadline would mistake a slow transfer for a silent server.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from time import monotonic

#: This many bytes, sent or received, count as progress. A trickle of fewer is as good as silence.
STRIDE = 4096


class Progress:
    """When one thread's attempts last made progress, for whoever awaits them on another."""

    at = -math.inf


progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
#: Seconds that replace a longer ``attempt_timeout``, for a caller in a hurry.
hurry = ContextVar("hurry", default=math.inf)


class Deadline:
    """``start`` makes one. Outside any attempt, there is one that never ends."""

    timeout = end = math.inf
    extended = False
    progress: Progress | None = None

    def left(self) -> float:
        return self.end - monotonic()

    def extend(self) -> None:
        """The attempt has made progress, so it gets its whole time again."""
        now = monotonic()
        self.end, self.extended = now + self.timeout, True
        if self.progress is not None:
            self.progress.at = now


_current = ContextVar("deadline", default=Deadline())  # noqa: B039 (it never ends)
#: This thread's latest attempt.
current = _current.get


def start(timeout: float) -> Deadline:
    """Begin this thread's next attempt."""
    deadline, shorter = Deadline(), hurry.get()
    deadline.timeout = timeout if timeout < shorter else shorter
    deadline.end = monotonic() + deadline.timeout
    deadline.progress = progress.get()
    _current.set(deadline)
    return deadline


def left() -> float:
    return current().end - monotonic()

"""One deadline for all the steps of an attempt, which moves on while the attempt makes progress.

A driver's timeouts each bound one step, so a connect, a login and a reply that comes in pieces
add up without limit. A fixed deadline would mistake a slow transfer for a silent server.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

#: This many bytes, sent or received, count as progress. A trickle of fewer is as good as silence.
STRIDE = 4096


class Progress:
    """Tells whoever awaits a thread's attempts when they last made progress."""

    at = -math.inf


progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
#: Seconds that replace a longer ``attempt_timeout``, in an attempt of a call with a deadline.
limit = ContextVar("limit", default=math.inf)


class Queued(NamedTuple):
    """Says how much of its time an awaited call has spent waiting for a thread."""

    asked_at: float
    #: It is set if the time ran out first, so that the call fails without trying the store.
    overdue: Exception | None


#: The first ``Call`` that is made takes the entry out, so that later ones start their own clocks.
queued: ContextVar[list[Queued] | None] = ContextVar("queued", default=None)


class Deadline:
    """Holds the end of one attempt. Outside any attempt, there is one that never ends."""

    timeout = end = math.inf
    extended = False
    progress: Progress | None = None

    def left(self) -> float:
        return self.end - monotonic()

    def extend(self) -> None:
        """Give the attempt its whole time again, since it has made progress."""
        now = monotonic()
        self.end, self.extended = now + self.timeout, True
        if self.progress is not None:
            self.progress.at = now


_current = ContextVar("deadline", default=Deadline())  # noqa: B039 (it never ends)
#: This thread's latest attempt.
current = _current.get


def start(timeout: float) -> Deadline:
    """Begin this thread's next attempt."""
    deadline, shorter = Deadline(), limit.get()
    deadline.timeout = timeout if timeout < shorter else shorter
    deadline.end = monotonic() + deadline.timeout
    deadline.progress = progress.get()
    _current.set(deadline)
    return deadline


def left() -> float:
    return current().end - monotonic()

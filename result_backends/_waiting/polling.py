"""The ids that the watcher has yet to read from one server, and when it may."""

from __future__ import annotations

from itertools import islice
from time import monotonic

from result_backends._engine.batches import BatchSize
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._engine.requests import Reads
from result_backends.retry.backoff import Exponential

RECOVERY = Exponential(0.01, 1.0)
#: A wait outlasts any outage; the waiter's own timeout is its only limit.
_POLICY = CallOptions(
    {"always_retry": True, "max_retries": None, "call_timeout": None, "backoff": RECOVERY}
)
#: Another read may start beside one that has lasted this many seconds, up to so many in all.
_OVERTAKE_AFTER, _MOST_READS = 0.1, 4


class ReadQueue:
    """Holds the ids that are due on one server. Only the watcher's thread uses it."""

    def __init__(self, engine: Engine, one_by_one: bool) -> None:
        self._engine = engine
        self._largest_batch = 1 if one_by_one else engine.store.traits.read_batch
        #: The ids that are due, the oldest first.
        self.task_ids: dict[str, None] = {}
        #: When each read that is under way began.
        self.reads: list[float] = []
        self._size = BatchSize(engine.settings.attempt_timeout)
        self._failing: Reads | None = None
        self._resume_at = 0.0

    def next_read_at(self) -> float | None:
        """Return when a read may begin, or None if that takes a new id or the end of a read."""
        if not self.task_ids or len(self.reads) >= (1 if self._failing else _MOST_READS):
            return None
        return max(self._resume_at, self.reads[-1] + _OVERTAKE_AFTER if self.reads else 0.0)

    def begin(self, started: float) -> list[str]:
        batch = list(islice(self.task_ids, min(self._size.most, self._largest_batch)))
        for task_id in batch:
            del self.task_ids[task_id]
        self.reads.append(started)
        return batch

    def succeeded(self, started: float, batch: list[str]) -> None:
        self.reads.remove(started)
        self._size.succeeded(len(batch), monotonic() - started)
        self._failing, self._resume_at = None, 0.0
        self._engine.outage.answered()

    def failed(self, started: float, batch: list[str], error: Exception) -> BaseException | None:
        """Count a failure. Return the error for the waiters, unless the read is tried again."""
        self.reads.remove(started)
        self._size.failed(len(batch), monotonic() - started, error)
        call = self._failing or Reads(self._engine.using(_POLICY), "wait", ())
        call.batch = batch[:1]
        if (delay := call.next_delay(error)) is None:
            self._failing = None
            return call.failure(error)
        self._failing, self._resume_at = call, monotonic() + delay
        return None

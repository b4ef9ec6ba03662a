"""One call to a store: which failures it retries, whom it tells, and the error it ends in."""

from __future__ import annotations

from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

from result_backends import events
from result_backends._config import parsing
from result_backends._core.store import Store
from result_backends.errors import BackendError
from result_backends.retry.loop import Attempts
from result_backends.settings import Settings


class Queued(NamedTuple):
    """How an awaited call fared while it waited for a thread."""

    asked_at: float
    #: Set if its time ran out first, so that it fails without trying the store.
    overdue: Overdue | None


#: The first ``Call`` that is made takes the entry out, so that later ones start their own clocks.
queued: ContextVar[list[Queued] | None] = ContextVar("queued", default=None)


class Overdue(TimeoutError):
    """An awaited call ran out of time behind other calls, or behind its own attempt."""

    def __init__(self, message: str = "the store did not answer in time") -> None:
        super().__init__(message)


class Call(Attempts):
    #: A failure from before the retry loop, which counts as its first attempt.
    first_failure: Exception | None = None
    #: Whether the last failure may pass.
    transient = False
    #: Whether a write that failed may have been applied.
    in_doubt = False

    def __init__(self, store: Store, settings: Settings, operation: str) -> None:
        self.store = store
        self.settings = settings
        self.operation = operation
        if waited := queued.get():
            self.started, self.first_failure = waited.pop()
        else:
            self.started = monotonic()

    def pause(self, exc: Exception) -> float | None:
        if not self.is_drivers(exc):
            return None
        if isinstance(exc, Overdue):
            self.transient = self.in_doubt = True
            return None
        store, settings = self.store, self.settings
        fault = store.classify(exc)
        self.transient = fault.transient or fault.broken
        self.in_doubt = self.in_doubt or fault.outcome_unknown
        if fault.broken:
            try:
                store.reset(exc)
            except Exception as problem:
                events.logger.warning("on_connection_error failed: %s", store.describe(problem))
        if not (fault.transient if settings.always_retry else fault.broken):
            return None
        backoff, self.max_retries = settings.schedule()
        self.timeout = settings.call_timeout
        return max(parsing.duration(backoff(self.failures)), fault.retry_after or 0.0)

    def is_drivers(self, exc: BaseException) -> bool:
        """False for our own errors, and for those that must pass through."""
        return not isinstance(exc, (BackendError, *self.settings.pass_through))

    def report(self, exc: Exception, delay: float | None) -> None:
        if self.is_drivers(exc):
            event = self._event("give_up" if delay is None else "retry", exc, delay=delay)
            events.emit((events.log, *self.settings.on_event), event)

    def finished(self, exc: BaseException | None = None, **outcome: Any) -> None:
        if self.settings.on_event:
            events.emit(self.settings.on_event, self._event("call", exc, **outcome))

    def _event(self, kind: Any, exc: BaseException | None, **rest: Any) -> events.Event:
        return events.Event(
            kind=kind,
            store=self.store.traits.name,
            operation=self.operation,
            attempt=self.failures + (exc is None),
            duration=monotonic() - self.started,
            error=exc,
            cause=None if exc is None else self.store.describe(exc),
            **rest,
        )

    def failure(self, exc: Exception) -> Exception:
        """End the call. Returns what to raise, which wraps ``exc`` if that is the driver's."""
        self.finished(exc)
        if not self.is_drivers(exc):
            return exc
        tries = f"{self.failures} attempt{'' if self.failures == 1 else 's'}"
        error = self.error(f"{self.store.describe(exc)} ({self.store.uri()}, {tries})")
        error.__cause__ = exc
        error.attempts = self.failures
        error.transient = self.transient
        return error

    def error(self, reason: str) -> BackendError:
        return BackendError(f"{self.operation} failed: {reason}")

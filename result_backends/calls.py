"""One call to a store: which failures it retries, whom it tells, and the error it ends in."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any

from result_backends import events, parsing
from result_backends.errors import BackendError, BackendStoreError
from result_backends.retry.loop import Attempts
from result_backends.store import Store

#: When the caller asked, if it then had to wait for a thread. The first call takes it out.
asked_at: ContextVar[list[float] | None] = ContextVar("asked_at", default=None)


class Overdue(TimeoutError):
    """An awaited call ran out of time behind other calls, or behind its own attempt."""


class Call(Attempts):
    transient = False
    #: Whether a write that failed may have been applied.
    in_doubt = False

    def __init__(self, store: Store, operation: str, policy: Mapping[str, Any] | None = None):
        self.store = store
        self.operation = operation
        self.settings = settings = store.settings.overridden(policy) if policy else store.settings
        self.max_retries = settings.max_retries
        self.timeout = settings.call_timeout
        asked = asked_at.get()
        self.started = asked.pop() if asked else monotonic()

    def pause(self, exc: Exception) -> float | None:
        store = self.store
        if not self.wraps(exc):
            return None
        if isinstance(exc, Overdue):
            self.transient = self.in_doubt = True
            return None
        safe, broken = store.exception_safe_to_retry(exc), store._is_connection_error(exc)
        self.transient = safe or broken
        self.in_doubt = self.in_doubt or store._may_have_landed(exc)
        if broken:
            try:
                store.on_connection_error(exc)
            except Exception as problem:
                events.logger.warning("on_connection_error failed: %s", store._describe(problem))
        if not (safe if self.settings.always_retry else broken):
            return None
        backoff, self.max_retries = self.settings.schedule()
        return max(parsing.duration(backoff(self.failures)), store.retry_after(exc) or 0.0)

    def wraps(self, exc: BaseException) -> bool:
        """Whether ``exc`` is the driver's, as opposed to ours or one that must pass through."""
        return not isinstance(exc, (BackendError, *self.settings.pass_through))

    def report(self, exc: Exception, delay: float | None) -> None:
        if self.wraps(exc):
            event = self._event("give_up" if delay is None else "retry", exc, delay=delay)
            events.emit((events.log, *self.settings.on_event), event)

    def finished(self, exc: BaseException | None = None, **outcome: Any) -> None:
        if self.settings.on_event:
            events.emit(self.settings.on_event, self._event("call", exc, **outcome))

    def _event(self, kind: Any, exc: BaseException | None, **rest: Any) -> events.Event:
        return events.Event(
            kind=kind,
            store=self.store.store_name,
            operation=self.operation,
            attempt=self.failures + (exc is None),
            duration=monotonic() - self.started,
            error=exc,
            cause=None if exc is None else self.store._describe(exc),
            **rest,
        )

    def failure(
        self, exc: Exception, cls: type[BackendError] = BackendError, *subject: str
    ) -> Exception:
        """End the call. Returns what to raise: ``cls(*subject)`` around a driver's error."""
        self.finished(exc)
        if not self.wraps(exc):
            return exc
        tries = f"{self.failures} attempt{'' if self.failures == 1 else 's'}"
        reason = f"{self.store._describe(exc)} ({self.store.as_uri()}, {tries})"
        error = cls(*subject, reason) if subject else cls(f"{self.operation} failed: {reason}")
        error.__cause__ = exc
        error.attempts = self.failures
        error.transient = self.transient
        if isinstance(error, BackendStoreError):
            error.outcome_unknown = self.in_doubt
        return error

"""One call to a store: which failures it retries, whom it tells, and the error it ends in."""

from __future__ import annotations

import logging
import math
import random
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from result_backends import events
from result_backends._config import parsing
from result_backends._engine.forgotten import Forgotten
from result_backends._engine.options import BRIEFLY, CallOptions, Need
from result_backends._engine.outage import Outage, log_failure
from result_backends._engine.store import Store
from result_backends._runtime import clock, deadline
from result_backends.errors import BackendError, ConfigurationError
from result_backends.retry.loop import Attempts
from result_backends.settings import Settings

#: A call that sleeps in backoff looks this often, in seconds, at whether the store is back.
_NAP = 0.25, 0.75
#: Seconds between the attempts of an essential call that the settings would have given up.
_UNTIL_MENDED = 1.0
_LONGEST_CHAIN = 20
_random = random.SystemRandom()  # leaves the application's seeded sequence alone


class Overdue(TimeoutError):
    """An awaited call ran out of time behind other calls, or behind its own attempt."""

    def __init__(self, message: str = "the store did not answer in time") -> None:
        super().__init__(message)


class CallContext(Protocol):
    """Lists what a call needs of its engine."""

    store: Store
    settings: Settings
    outage: Outage
    forgotten: Forgotten
    options: CallOptions
    tracing: Any


class Call(Attempts):
    """Follows one call through its failures, and decides what comes after each."""

    #: A failure from before the retry loop, which counts as its first attempt.
    first_failure: Exception | None = None
    #: Whether the last failure may pass.
    transient = False
    #: Whether a write that failed may have been applied.
    in_doubt = False
    #: Attempts that came before their time, since another call had succeeded. No limit counts them.
    _early_attempts = 0
    _woke_early = False
    _retry_after = 0.0
    _outages_ended = 0

    def __init__(self, engine: CallContext, operation: str) -> None:
        self.store = engine.store
        self.settings = engine.settings
        self.outage = engine.outage
        #: Seconds that bound each attempt, if the options give a deadline.
        self.attempt_limit = engine.settings.attempt_timeout if engine.options.deadline else None
        self.need = engine.options.need
        self._tracing = engine.tracing
        self.operation = operation
        #: What the caller was handling, if anything, and so no part of this call's errors.
        self._handling = sys.exception()
        if waited := deadline.queued.get():
            self.started, self.first_failure = waited.pop()
        else:
            self.started = clock.monotonic()
        #: ``started`` moves on when the call makes progress; this does not.
        self.began = self.started
        #: Unlike ``began``, this is not moved back by a sleep that a test has skipped.
        self.asked_at = self.started

    def pause(self, exc: Exception) -> float | None:
        if not self.is_stores_fault(exc):
            return None
        if isinstance(exc, Overdue):
            self.transient = self.in_doubt = True
            return None
        store, settings = self.store, self.settings
        fault = store.classify(exc)
        self.transient = fault.transient or fault.broken
        self.in_doubt = self.in_doubt or fault.outcome_unknown
        if fault.broken:
            self._reset(exc)
        if not (fault.transient if settings.always_retry else fault.broken):
            self.max_retries, self.timeout = math.inf, None
            return _UNTIL_MENDED if self.need is Need.ESSENTIAL else None
        backoff, retries = settings.schedule()
        if self._woke_early:
            self._early_attempts += 1
            delay = max(0.0, self.wake_at - clock.monotonic())
        else:
            delay = parsing.duration(backoff(self.failures - self._early_attempts))
        self.max_retries, self.timeout = retries + self._early_attempts, self.time_to_retry()
        if self.need is Need.ESSENTIAL and self.failures > self.max_retries:
            self.max_retries, delay = math.inf, max(delay, _UNTIL_MENDED)
        self._retry_after, self._woke_early = fault.retry_after or 0.0, False
        self._outages_ended = self.outage.ended
        return max(delay, self._retry_after)

    def time_to_retry(self) -> float | None:
        """Return the ``call_timeout`` that holds for this call."""
        seconds = self.settings.call_timeout
        if self.need is Need.OPTIONAL:
            return BRIEFLY if seconds is None else min(seconds, BRIEFLY)
        return None if self.need is Need.ESSENTIAL else seconds

    def gives_up_at(self) -> float | None:
        """Return when an awaiting caller stops waiting for a thread, or for an attempt."""
        seconds, attempt = self.time_to_retry(), self.attempt_limit or self.settings.attempt_timeout
        return None if seconds is None else self.started + seconds + attempt

    def _reset(self, exc: Exception) -> None:
        try:
            self.store.reset(exc)
        except self.settings.pass_through:
            raise
        except Exception as problem:
            events.logger.warning("on_connection_error failed: %s", self.store.describe(problem))

    def naps(self, seconds: float) -> Iterator[float]:
        """Cut a sleep into naps, which stop once another call has succeeded.

        Their random lengths keep the sleepers from all coming back at one moment.
        """
        nap = max(self._retry_after, _random.uniform(*_NAP))
        while nap < seconds:
            yield nap
            if self.outage.ended != self._outages_ended:
                self._woke_early, self.out_of_time = True, False
                return
            seconds, nap = seconds - nap, _random.uniform(*_NAP)
        yield seconds

    def woke(self) -> None:
        if not self._woke_early:
            self.began -= max(0.0, self.wake_at - clock.monotonic())
            super().woke()

    def start_afresh(self) -> None:
        """Give the rest of the work all of the time and the retries, since a part is done."""
        self.started = clock.monotonic()
        self.failures = self._early_attempts = 0
        self.out_of_time = self._woke_early = False

    def _interruption(self, exc: BaseException) -> BaseException | None:
        """Find an exception that must pass through, even if a driver has wrapped it."""
        link: BaseException | None = exc
        for _ in range(_LONGEST_CHAIN):
            if link is None or link is self._handling:
                break
            if isinstance(link, (KeyboardInterrupt, SystemExit, *self.settings.pass_through)):
                return link
            link = link.__context__
        return exc if isinstance(exc, self.settings.pass_through) else None

    def is_drivers(self, exc: BaseException) -> bool:
        """Return whether this is neither our own error, nor one that must pass through."""
        return not isinstance(exc, BackendError) and self._interruption(exc) is None

    def is_stores_fault(self, exc: BaseException) -> bool:
        """Return whether the store has failed. For a worker, a missing table counts too."""
        return self.is_drivers(exc) or bool(self.need and isinstance(exc, ConfigurationError))

    def report(self, exc: Exception, delay: float | None) -> None:
        if self.is_stores_fault(exc):
            event = self._event("give_up" if delay is None else "retry", exc, delay=delay)
            if self.transient or self.need:
                self.outage.failed(event, permanent=not self.transient)
            else:
                log_failure(event, logging.INFO)
            if self._tracing:
                self._tracing.failed(event)
            events.emit(self.settings.on_event, event, self.settings.pass_through)

    def succeeded(self) -> None:
        """End any outage, since ``ensure`` has got its result."""
        if self.failures:
            self.outage.answered()

    def finished(self, exc: BaseException | None = None, **outcome: Any) -> None:
        if self.settings.on_event:
            event = self._event("call", exc, **outcome)
            events.emit(self.settings.on_event, event, self.settings.pass_through)

    def _event(self, kind: Any, exc: BaseException | None, **rest: Any) -> events.Event:
        return events.Event(
            kind=kind,
            store=self.store.traits.name,
            operation=self.operation,
            attempt=self.failures + (exc is None),
            duration=clock.monotonic() - self.began,
            error=exc,
            cause=None if exc is None else self.store.describe(exc),
            **rest,
        )

    def failure(self, exc: Exception) -> BaseException:
        """End the call, and return what to raise, which wraps ``exc`` if that is the driver's."""
        self.finished(exc)
        if not self.is_drivers(exc):
            return self._interruption(exc) or exc
        tries = f"{self.failures} attempt{'' if self.failures == 1 else 's'}"
        error = self.error(f"{self.store.describe(exc)} ({self.store.uri()}, {tries})")
        error.__cause__ = exc
        error.attempts = self.failures
        error.transient = self.transient
        return error

    def error(self, reason: str) -> BackendError:
        return BackendError(f"{self.operation} failed: {reason}")

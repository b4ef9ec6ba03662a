"""OpenTelemetry: a client span for each call. Only the setting ``tracing`` imports this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from result_backends._core.store import Store
from result_backends._runtime import threads
from result_backends.errors import missing_driver
from result_backends.events import Event

try:
    from opentelemetry import context, trace
except ModuleNotFoundError:
    raise missing_driver("opentelemetry-api", "opentelemetry") from None

#: The span of the call in progress, which its steps share.
_current: ContextVar[trace.Span | None] = ContextVar("span", default=None)


def _leave_out_of_traces() -> None:
    """Under a parent that is not sampled, a driver's own spans for polls and the like are not."""
    unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=False))
    context.attach(trace.set_span_in_context(unsampled))


class Tracing:
    """``provider`` is a ``TracerProvider``, or True for the global one."""

    def __init__(self, provider: Any, store: Store) -> None:
        given = None if provider is True else provider
        self._tracer = trace.get_tracer("result_backends", tracer_provider=given)
        self._store = store
        threads.on_start.add(_leave_out_of_traces)

    @contextmanager
    def call(self, operation: str) -> Iterator[None]:
        if _current.get() is not None:
            yield
            return
        with self.span(operation) as span, trace.use_span(span, False, False, False):
            token = _current.set(span)
            try:
                yield
            finally:
                _current.reset(token)

    @contextmanager
    def span(self, operation: str) -> Iterator[trace.Span]:
        """It is not made the current span, so a generator may yield within it."""
        name = self._store.traits.name
        attributes = {"db.system.name": name, "db.operation.name": operation}
        span = self._tracer.start_span(
            f"{operation} {name}", kind=trace.SpanKind.CLIENT, attributes=attributes
        )
        try:
            yield span
        except Exception as exc:
            # Not record_exception, whose traceback quotes the driver's error with any password.
            span.set_attribute("error.type", type(exc).__name__)
            span.set_status(trace.StatusCode.ERROR, self._store.describe(exc))
            raise
        finally:
            span.end()

    def failed(self, event: Event) -> None:
        if span := _current.get():
            facts = {"attempt": event.attempt, "delay": event.delay, "cause": event.cause}
            span.add_event(event.kind, {k: v for k, v in facts.items() if v is not None})

"""OpenTelemetry: a client span for each call. Only the setting ``tracing`` imports this."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from result_backends._engine.store import Store
from result_backends._runtime import threads
from result_backends.errors import missing_driver
from result_backends.events import Event

try:
    from opentelemetry import trace
except ModuleNotFoundError:
    raise missing_driver("opentelemetry-api", "opentelemetry") from None

#: The span of the call in progress, which its steps share.
_current: ContextVar[trace.Span | None] = ContextVar("span", default=None)
#: A ratio sampler takes the trace ids below a bound, so this has the greatest.
_UNSAMPLED = trace.NonRecordingSpan(trace.SpanContext(2**128 - 1, 1, is_remote=False))


@contextmanager
def _left_out_of_traces() -> Iterator[None]:
    """Keep a helper thread's polls and the like out of traces, whatever the sampler.

    OpenTelemetry's instrumentations are switched off here. For any other, the parent is unsampled.
    """
    utils = sys.modules.get("opentelemetry.instrumentation.utils")
    with trace.use_span(_UNSAMPLED), getattr(utils, "suppress_instrumentation", nullcontext)():
        yield


class Tracing:
    """``provider`` is a ``TracerProvider``, or True for the global one."""

    def __init__(self, provider: Any, store: Store) -> None:
        given = None if provider is True else provider
        self._tracer = trace.get_tracer("result_backends", tracer_provider=given)
        self._store = store
        threads.contexts.add(_left_out_of_traces)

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
        """Open a span that is not the current one, so that a generator may yield within it."""
        if trace.get_current_span() is _UNSAMPLED:
            yield _UNSAMPLED
            return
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

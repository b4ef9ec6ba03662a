"""Prometheus metrics, as an ``on_event`` observer."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary

from result_backends._model import STATES
from result_backends._monitoring.labels import OTHER
from result_backends.errors import missing_driver
from result_backends.events import Event

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ModuleNotFoundError:
    raise missing_driver("prometheus-client", "prometheus") from None

__all__ = ["PrometheusObserver"]

# From a read of a local Redis to a call that spends the default call_timeout.
_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30)


class _Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"result_backends_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            # Each process of a machine reports the same spool.
            name = f"result_backends_{name}"
            return Gauge(
                name, meaning, ["store"], registry=registry, multiprocess_mode="mostrecent"
            )

        call = "store", "operation"
        self.calls = counter("calls", "Finished calls.", *call, "outcome")
        self.retries = counter("retries", "Failed attempts that were retried.", *call)
        self.give_ups = counter("give_ups", "Failed attempts that were not retried.", *call)
        self.refusals = counter("refusals", "Writes that a guard refused.", *call)
        self.writes = counter("writes", "Writes that gave a task that state.", "store", "state")
        self.hits = counter("hits", "Records read, by the store that held them.", "store", "source")
        self.spooled = counter("spooled", "Writes that went to the spool.", "store")
        self.backlog = gauge("backlog", "Results that wait in the spool.")
        self.backlog_age = gauge("backlog_age_seconds", "How long the oldest of those has waited.")
        self.seconds = Histogram(
            "result_backends_call_seconds",
            "How long calls took, retries included.",
            call,
            buckets=_BUCKETS,
            registry=registry,
        )


# A registry takes each name once, however many observers there are.
_registered: WeakKeyDictionary[CollectorRegistry, _Metrics] = WeakKeyDictionary()
_lock = threading.Lock()


class PrometheusObserver:
    """Pass one as ``on_event``. Observers of one registry add to the same metrics."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        if not isinstance(registry, CollectorRegistry):
            raise TypeError(
                f"expected a CollectorRegistry, not {type(registry).__name__}. As a setting, "
                "write on_event=PrometheusObserver(), with the parentheses."
            )
        self._registry = registry
        with _lock:
            if registry not in _registered:
                _registered[registry] = _Metrics(registry)
            self._metrics = _registered[registry]

    def __call__(self, event: Event) -> None:
        metrics, call = self._metrics, (event.store, event.operation)
        if event.kind == "retry":
            metrics.retries.labels(*call).inc()
        elif event.kind == "give_up":
            metrics.give_ups.labels(*call).inc()
        else:
            metrics.calls.labels(*call, "ok" if event.error is None else "error").inc()
            metrics.seconds.labels(*call).observe(event.duration)
            if event.refused:
                metrics.refusals.labels(*call).inc(event.refused)
            for state, count in event.states.items():
                metrics.writes.labels(event.store, state if state in STATES else OTHER).inc(count)
            for source, count in event.sources.items():
                metrics.hits.labels(event.store, source).inc(count)
            if event.backlog is not None:
                metrics.spooled.labels(event.store).inc(event.spooled)
                metrics.backlog.labels(event.store).set(event.backlog)
                metrics.backlog_age.labels(event.store).set(event.backlog_age or 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it afresh, so that in another process it counts in that one's registry."""
        if self._registry is not REGISTRY:
            raise TypeError("only an observer of the default registry can go to another process")
        return PrometheusObserver, ()

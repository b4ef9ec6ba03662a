"""Asking a store whether it answers, without waiting long for one that does not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from result_backends._config import parsing
from result_backends._engine.store import Store
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.events import logger
from result_backends.meta import Duration, Health


def start_check(
    store: Store,
    timeout: Duration,
    trial: Callable[[], object] | None = None,
    *,
    risks: Callable[[], Sequence[str]] = tuple,
) -> Callable[[], Health]:
    """Start a ping, or ``trial``, on another thread. Returns a function that awaits the report.

    If the server answers, ``risks`` gives the report's warnings. A server that will not say how it
    is set up, or not in time, is healthy all the same.
    """
    try:
        seconds = min(parsing.positive_duration(timeout), threading.TIMEOUT_MAX / 2)
    except ValueError as exc:
        raise ValueError(f"bad value for timeout: {exc}") from None
    started = monotonic()
    outcome: Inbox[Health] = Inbox()
    warnings: Inbox[tuple[str, ...]] = Inbox()

    def report(cause: str | None) -> Health:
        latency = monotonic() - started
        return Health("unhealthy" if cause else "healthy", store.traits.name, latency, cause)

    def check() -> None:
        try:
            _try_reconnecting_once(store, trial or store.ping)
        except Exception as exc:
            outcome.put(report(store.describe(exc)))
        else:
            outcome.put(report(None))
            warnings.put(_asking(store, risks))

    def time_left() -> float:
        return max(0.0, started + seconds - monotonic())

    def result() -> Health:
        try:
            health = outcome.get(time_left())
        except Empty:
            return report(f"no answer within {seconds:g} s")
        with suppress(Empty):
            return replace(health, warnings=warnings.get(time_left())) if health else health
        return health

    spawn("health", check)
    return result


def _asking(store: Store, risks: Callable[[], Sequence[str]]) -> tuple[str, ...]:
    try:
        return tuple(risks())
    except Exception as exc:
        logger.debug("cannot read the server's settings: %s", store.describe(exc))
        return ()


def _try_reconnecting_once(store: Store, trial: Callable[[], object]) -> None:
    try:
        trial()
    except Exception as exc:
        fault = store.classify(exc)
        if not fault.broken:
            raise
        store.reset(exc)
        if not fault.outcome_unknown:
            raise
        # It failed on an open connection, which may merely have died while idle.
        trial()

"""Making a backend fail on purpose, without waiting for its backoff."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

from result_backends._engine.store import Fault
from result_backends._kit import sync_of
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, engine_of

#: The store's methods that each value of ``on`` covers.
_METHODS = {
    "write": ["write", "group_add", "append", "restore"],
    "read": ["read", "drafts", "heads", "group_count", "group_read", "tips", "entries"],
    "delete": ["delete", "group_drop"],
    "upkeep": ["scan", "list", "find", "tally", "count", "purge", "ping"],
}


class InjectedFault(ConnectionError):
    """Counts as a transient connection error on every store."""


@dataclass
class Failures:
    """What happened inside an ``inject_failures`` block."""

    #: Attempts that the block covered, and how many of them it failed.
    attempts: int = 0
    failed: int = 0
    #: The seconds that the backend would have slept before each retry.
    sleeps: list[float] = field(default_factory=list)


@contextmanager
def inject_failures(
    backend: Backend | AsyncBackend,
    times: int | None = 1,
    *,
    after: int = 0,
    error: Exception | None = None,
    on: Literal["write", "read", "delete", "upkeep"] | None = None,
    lose_reply: bool = False,
) -> Iterator[Failures]:
    """Let ``after`` attempts pass, then fail ``times`` (None: all), of one kind or of any.

    The default error is transient; the store judges any other as it would a real one. With
    ``lose_reply`` the attempt takes effect before it fails. Sleeps are recorded and skipped,
    but count against ``call_timeout``.
    """
    if on is not None and on not in _METHODS:
        raise ValueError(f"on is one of {', '.join(_METHODS)}, not {on!r}")
    engine = engine_of(sync_of(backend))
    store = engine.store
    seen, lock, inside = Failures(), threading.Lock(), threading.local()

    def failing(primitive: Callable[..., Any]) -> Callable[..., Any]:
        def attempt(*args: Any) -> Any:
            if getattr(inside, "attempt", False):  # a hook is using its own backend
                return primitive(*args)
            with lock:
                seen.attempts += 1
                fails = seen.attempts > after and (times is None or seen.failed < times)
                seen.failed += fails
            inside.attempt = True
            try:
                result = primitive(*args) if lose_reply or not fails else None
            finally:
                inside.attempt = False
            if fails:
                raise error or InjectedFault("injected fault")
            return result

        return attempt

    def classify(exc: Exception, real: Callable[[Exception], Fault] = store.classify) -> Fault:
        return Fault(True, True, True) if isinstance(exc, InjectedFault) else real(exc)

    names = _METHODS[on] if on else [name for group in _METHODS.values() for name in group]
    if store.traits.listing is None:
        names = [name for name in names if name != "scan"]  # it must go on saying so
    changes: dict[str, Any] = {name: failing(getattr(store, name)) for name in names}
    with (
        patch.multiple(store, classify=classify, **changes),
        patch.object(engine.hooks, "own_sleep", lambda: seen.sleeps.append),
    ):
        yield seen

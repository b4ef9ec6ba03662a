"""Making a backend fail on purpose, without waiting for its backoff."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

from result_backends._engine.store import Fault
from result_backends.aio.backend import AsyncBackend, sync_of
from result_backends.backend import Backend

#: The methods of a store and of its parts that each value of ``on`` covers.
_METHODS = {
    "write": {"write", "add", "append", "restore", "add_step"},
    "read": {"read", "heads", "tombstones", "size", "ranges", "entries", "steps", "find_step"},
    "delete": {"delete", "drop", "remove_steps"},
    "upkeep": {"scan", "list", "find", "tally", "count_by_state", "purge", "ping"},
}
_PARTS = "search", "journal", "groups", "expiry"


class _FailingPart:
    """Stands in for a part of a store, and passes the methods in ``names`` through ``wrap``."""

    def __init__(self, part: object, names: set[str], wrap: Callable[[Any], Any]) -> None:
        self._part, self._names, self._wrap = part, names, wrap

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._part, name)
        if found is not None and name == "finder":
            return _FailingPart(found, self._names, self._wrap)
        return self._wrap(found) if found is not None and name in self._names else found


class InjectedFault(ConnectionError):
    """Counts as a transient connection error on every store."""


@dataclass
class Failures:
    """Tells what happened inside an ``inject_failures`` block."""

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
    engine = sync_of(backend).rb_engine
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

    names = _METHODS[on] if on else set.union(*_METHODS.values())
    changes: dict[str, Any] = {n: failing(getattr(store, n)) for n in names if hasattr(store, n)}
    for name in _PARTS:
        if part := getattr(store, name):
            changes[name] = _FailingPart(part, names, failing)
    with (
        patch.multiple(store, classify=classify, **changes),
        patch.object(engine.hooks, "own_sleep", lambda: seen.sleeps.append),
    ):
        yield seen

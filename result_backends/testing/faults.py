"""Making a backend fail on purpose, without waiting for its backoff."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend

_PRIMITIVES = {
    "write": ["_write", "_group_add"],
    "read": ["_read", "_group_count", "_group_read"],
    "delete": ["_delete", "_group_drop"],
    "upkeep": ["_scan", "_list", "_count", "_purge", "_ping"],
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
    if on is not None and on not in _PRIMITIVES:
        raise ValueError(f"on is one of {', '.join(_PRIMITIVES)}, not {on!r}")
    target = backend.sync if isinstance(backend, AsyncBackend) else backend
    seen, lock, inside = Failures(), threading.Lock(), threading.local()

    def failing(primitive: Callable[..., Any]) -> Callable[..., Any]:
        def attempt(*args: Any) -> Any:
            if getattr(inside, "attempt", False):  # one primitive built on another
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

    def accepting(judge: Callable[[Exception], bool]) -> Callable[[Exception], bool]:
        return lambda exc: isinstance(exc, InjectedFault) or judge(exc)

    names = _PRIMITIVES[on] if on else [name for group in _PRIMITIVES.values() for name in group]
    changes: dict[str, Any] = {
        name: failing(getattr(target, name))
        for name in names
        if name == "_ping" or target._overrides(name)
    }
    for judge in "exception_safe_to_retry", "_is_connection_error", "_may_have_landed":
        changes[judge] = accepting(getattr(target, judge))
    changes["_sleep"] = seen.sleeps.append
    with ExitStack() as patches:
        for name, replacement in changes.items():
            patches.enter_context(patch.object(target, name, replacement))
        yield seen

"""``RetryPolicy``: the backends' retry loop, for the user's own functions."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from time import monotonic
from typing import Any, ParamSpec, TypeVar, cast

from result_backends._config import parsing
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.retry.backoff import Backoff, Exponential, Seconds, parse_backoff
from result_backends.retry.loop import Attempts, retry_over_time, retry_over_time_async

P = ParamSpec("P")
T = TypeVar("T")

Errors = type[Exception] | Iterable[type[Exception]] | Callable[[Any], object] | None
_Matcher = tuple[type[Exception], ...] | Callable[[Any], object]

_BACKOFF = Exponential(1, 60)


class RetryPolicy:
    """Says which failures of a function to retry, how often and how far apart.

    ``tries`` counts the first run, and ``budget`` is the time after which no further try starts;
    None lifts either limit. ``retry_on`` and ``give_up_on`` take exception classes or a
    predicate, and ``give_up_on`` wins. On giving up, ``failed`` is called with the last error,
    which is then raised as it is.

    A policy keeps no state, so one can serve many threads and coroutines.
    """

    def __init__(
        self,
        tries: int | None = 3,
        *,
        backoff: Backoff | Seconds | Iterable[Seconds] = _BACKOFF,
        budget: Seconds | None = None,
        retry_on: Errors = Exception,
        give_up_on: Errors = None,
        failed: Callable[[Exception], object] | None = None,
    ) -> None:
        self._tries = _read("tries", _tries, tries)
        self._backoff = _read("backoff", parse_backoff, backoff)
        self._budget = _read("budget", parsing.optional_duration, budget)
        self._retry_on = _read("retry_on", _matcher, retry_on)
        self._give_up_on = _read("give_up_on", _matcher, give_up_on)
        if not (failed is None or callable(failed)):
            raise ConfigurationError(f"RetryPolicy failed: expected a function, got {failed!r}")
        self._failed = failed

    def call(self, fun: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return what ``fun`` returns, retrying it. On giving up, raise its last error."""
        return self.tries_of(fun).run(partial(fun, *args, **kwargs), time.sleep)

    async def call_async(
        self, fun: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """``call`` for a function that returns an awaitable. Cancelling ends it at once."""
        return await self.tries_of(fun).run_async(partial(fun, *args, **kwargs), asyncio.sleep)

    def __call__(self, fun: Callable[P, T]) -> Callable[P, T]:
        """Decorate a function or a coroutine function."""
        check_function(fun)

        def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
            return self.call(fun, *args, **kwargs)

        async def awaited(*args: P.args, **kwargs: P.kwargs) -> Any:
            return await self.call_async(cast("Any", fun), *args, **kwargs)

        return cast("Callable[P, T]", wraps(fun)(awaited if is_async(fun) else blocking))

    def tries_of(self, fun: Callable[..., object]) -> Tries:
        """The state of one run of ``fun``, for ``Tracker``, which does its own sleeping."""
        return Tries(fun, self._tries - 1, self._budget, self._delay_after, self._failed)

    def _delay_after(self, exc: Exception, failures: int) -> float | None:
        if _matches(self._retry_on, exc) and not _matches(self._give_up_on, exc):
            return parsing.duration(self._backoff(failures))
        return None

    def __repr__(self) -> str:
        return f"<RetryPolicy tries={self._tries} backoff={self._backoff} budget={self._budget}>"


class Tries(Attempts):
    """One run of a function under a policy."""

    #: The failure that the coming sleep follows.
    error: Exception | None = None

    def __init__(
        self,
        fun: Callable[..., object],
        max_retries: float,
        budget: float | None,
        delay_after: Callable[[Exception, int], float | None],
        failed: Callable[[Exception], object] | None,
    ) -> None:
        check_function(fun)
        self.max_retries, self.timeout, self.started = max_retries, budget, monotonic()
        self._delay_after = delay_after
        self._failed = failed
        self._gave_up = False
        self.name = name_of(fun)

    def pause(self, exc: Exception) -> float | None:
        if self.failures > self.max_retries:
            return None  # a user's backoff may have no delay for the last failure
        with self._logging_errors_of("retry_on, give_up_on or backoff"):
            return self._delay_after(exc, self.failures)
        return None

    def report(self, exc: Exception, delay: float | None) -> None:
        self._gave_up = delay is None
        self.error = None if self._gave_up else exc
        if delay is not None:
            # Not the error's message, which may hold a password that we cannot know of.
            logger.warning(
                "%s: attempt %d failed, retrying in %.3f s: %s",
                *(self.name, self.failures, delay, type(exc).__name__),
            )

    def check_blocking(self) -> None:
        if is_async(self._failed):
            raise TypeError(f"the failed hook is a coroutine function, but {self.name} is not")

    def run(self, attempt: Callable[[], T], sleep: Callable[[float], object]) -> T:
        self.check_blocking()
        try:
            result = retry_over_time(attempt, (), self, sleep)
        except Exception as exc:
            with self._logging_errors_of("the failed hook"):
                self._call_failed_hook(exc)
            raise
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                f"{self.name} returned a coroutine, which has not run. "
                "Use call_async or run_async, and await it."
            )
        return result

    async def run_async(
        self, attempt: Callable[[], Awaitable[T]], sleep: Callable[[float], Awaitable[object]]
    ) -> T:
        try:
            return await retry_over_time_async(lambda: settled(attempt()), (), self, sleep)
        except Exception as exc:
            with self._logging_errors_of("the failed hook"):
                await settled(self._call_failed_hook(exc))
            raise

    def _call_failed_hook(self, exc: Exception) -> object:
        failed = self._failed
        return failed(exc) if failed is not None and self._gave_up else None

    @contextmanager
    def _logging_errors_of(self, part: str) -> Iterator[None]:
        """A fault in the policy's own functions must not hide the error that they were given."""
        try:
            yield
        except Exception:
            logger.exception("%s: giving up, and %s raised an error too", self.name, part)


async def settled(value: Awaitable[T] | T) -> T:
    return await value if inspect.isawaitable(value) else value


def check_function(fun: object) -> None:
    if inspect.iscoroutine(fun):
        fun.close()
        raise TypeError(
            f"pass the function {fun.__qualname__} and its arguments; a coroutine can run only once"
        )
    if not callable(fun):
        raise TypeError(f"expected a function, got {type(fun).__name__}")
    if inspect.isgeneratorfunction(fun) or inspect.isasyncgenfunction(fun):
        raise TypeError(
            f"{name_of(fun)} is a generator, whose body runs after the call. "
            "Pass the function that consumes it."
        )


def is_async(fun: object) -> bool:
    fun = _innermost(fun)
    return inspect.iscoroutinefunction(fun) or inspect.iscoroutinefunction(type(fun).__call__)


def name_of(fun: object) -> str:
    fun = _innermost(fun)
    named: Any = fun if hasattr(fun, "__qualname__") else type(fun)
    module = getattr(named, "__module__", None)
    # A spawned process has another name for the main module.
    prefix = "" if module in (None, "__main__", "__mp_main__") else f"{module}."
    return f"{prefix}{named.__qualname__}"


def _innermost(fun: object) -> object:
    return _innermost(fun.func) if isinstance(fun, partial) else fun


def _read(name: str, read: Callable[[Any], T], value: Any) -> T:
    try:
        return read(value)
    except ValueError as exc:
        raise ConfigurationError(f"RetryPolicy {name}: {exc}") from None


def _tries(value: Any) -> float:
    if callable(value):
        raise ValueError("got a function; to decorate it, write @RetryPolicy() with parentheses")
    tries = parsing.limit(value)
    if tries < 1:
        raise ValueError("the first run counts, so the least is 1; None means no limit")
    return tries


def _matcher(value: Any) -> _Matcher:
    if is_async(value):
        raise ValueError("a predicate is a plain function, not a coroutine function")
    if inspect.isclass(value) or not callable(value):
        # A union such as OSError | KeyError keeps its members in __args__.
        members = () if value is None else getattr(value, "__args__", value)
        classes = tuple(members) if isinstance(members, Iterable) else (members,)
        if not all(inspect.isclass(cls) and issubclass(cls, Exception) for cls in classes):
            raise ValueError(f"expected subclasses of Exception or a predicate, got {value!r}")
        return classes
    return cast("_Matcher", value)


def _matches(matcher: _Matcher, exc: Exception) -> bool:
    return isinstance(exc, matcher) if isinstance(matcher, tuple) else bool(matcher(exc))

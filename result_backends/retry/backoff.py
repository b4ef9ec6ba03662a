"""Backoff curves: callables from a retry's number, counted from 1, to seconds."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from result_backends._config import parsing
from result_backends.errors import ConfigurationError

Backoff = Callable[[int], float]
Seconds = float | timedelta | str

# Workers that seed the global generator alike, or inherit it, must still spread out.
_random = random.SystemRandom()
_LARGEST_EXPONENT = 100
#: By a field's annotation.
_READERS: dict[str, Callable[[Any], Any]] = {
    "float": parsing.duration,
    "float | None": lambda value: None if value is None else parsing.duration(value),
    "int": parsing.count,
    "bool": parsing.flag,
}


@dataclass(frozen=True)
class Curve(ABC):
    """A backoff that can also tell the range which it draws from."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if read := _READERS.get(str(field.type)):
                object.__setattr__(self, field.name, self._read(field.name, read))

    def _read(self, name: str, read: Callable[[Any], Any]) -> Any:
        try:
            return read(getattr(self, name))
        except ValueError as exc:
            raise ConfigurationError(f"{type(self).__name__} {name}: {exc}") from None

    def __call__(self, retry: int) -> float:
        return _random.uniform(*self.bounds(retry))

    def bounds(self, retry: int) -> tuple[float, float]:
        """The least and the greatest delay, in seconds, after failure number ``retry``."""
        if retry < 1:
            raise ValueError(
                f"failures are counted from 1, got {retry}. "
                "In a Celery task, pass self.request.retries + 1."
            )
        return self._bounds(retry)

    @abstractmethod
    def _bounds(self, retry: int) -> tuple[float, float]: ...


@dataclass(frozen=True)
class Exponential(Curve):
    """Up to ``min(maximum, base * 2**(n-1))`` seconds; exactly that without ``jitter``.

    ``maximum`` defaults to 1,000 times ``base``.
    """

    base: float = 0.01
    maximum: float | None = None
    jitter: bool = True

    def _bounds(self, retry: int) -> tuple[float, float]:
        maximum = 1000 * self.base if self.maximum is None else self.maximum
        top = min(maximum, self.base * 2.0 ** min(retry - 1, _LARGEST_EXPONENT))
        return 0.0 if self.jitter else top, top


@dataclass(frozen=True)
class Linear(Curve):
    """``start`` seconds, then ``step`` more each time, up to ``maximum`` (default: 30 steps)."""

    start: float = 0.0
    step: float = 1.0
    maximum: float | None = None

    def _bounds(self, retry: int) -> tuple[float, float]:
        maximum = self.start + 30 * self.step if self.maximum is None else self.maximum
        delay = min(maximum, self.start + self.step * (retry - 1))
        return delay, delay


@dataclass(frozen=True, init=False)
class Schedule(Curve):
    """Failure n waits the n-th entry, and the last entry repeats."""

    delays: tuple[float, ...]

    def __init__(self, delays: Iterable[Seconds]) -> None:
        object.__setattr__(self, "delays", delays)
        object.__setattr__(self, "delays", self._read("delays", _durations))

    def _bounds(self, retry: int) -> tuple[float, float]:
        delay = self.delays[min(retry, len(self.delays)) - 1]
        return delay, delay


def _durations(value: Any) -> tuple[float, ...]:
    entries = parsing.words(value) if isinstance(value, str) else value
    delays = tuple(map(parsing.duration, entries)) if isinstance(entries, Iterable) else ()
    if not delays:
        raise ValueError("expected a list of one or more delays, such as [60, 120, 300]")
    return delays


@dataclass(frozen=True)
class ObanBackoff(Curve):
    """Oban's default: ``15 + 2**n`` seconds and up to 10% more, in whole seconds.

    With ``max_attempts`` over 20 the same curve is stretched over that many attempts. The
    exponent stops at 20, which is 12 days.
    """

    max_attempts: int = 20

    def __call__(self, retry: int) -> float:
        least, _ = self.bounds(retry)
        return least + int(least * 0.1 * _random.random())

    def _bounds(self, retry: int) -> tuple[float, float]:
        if self.max_attempts > 20:
            retry = int(retry / self.max_attempts * 20 + 0.5)  # Elixir rounds halves up
        least = 15 + 2 ** min(retry, 20)
        return least, least + least // 10


@dataclass(frozen=True)
class Polynomial(Curve):
    """``n**power + base`` seconds and up to ``jitter`` more, never over ``maximum``."""

    power: int = 4
    base: float = 15.0
    jitter: float = 30.0
    maximum: float = 86400.0

    def _bounds(self, retry: int) -> tuple[float, float]:
        least = min(retry ** min(self.power, _LARGEST_EXPONENT), self.maximum) + self.base
        return min(least, self.maximum), min(least + self.jitter, self.maximum)


CURVES: dict[str, Callable[..., Curve]] = {
    "exponential": Exponential,
    "linear": Linear,
    "oban": ObanBackoff,
    "polynomial": Polynomial,
}


def parse_backoff(value: Any) -> Backoff:
    """A backoff from a callable, a curve's class or name, or a list of delays."""
    if isinstance(value, type) and value in CURVES.values():
        value = value()
    if hasattr(value, "call_async"):  # a RetryPolicy, which would pass for a function below
        raise ValueError("expected a curve such as Schedule([1, 5]), not a RetryPolicy")
    if callable(value) and not isinstance(value, type):
        backoff: Backoff = value
        return backoff
    if isinstance(value, str) and value.strip()[:1].isalpha():
        name = value.strip().lower().removesuffix("backoff").rstrip("_- ")
        if name not in CURVES:
            raise ValueError(
                f"expected {', '.join(CURVES)} or delays such as 60,120,300, got {value!r}."
                + parsing.suggestion(name, CURVES)
            )
        return CURVES[name]()
    return Schedule(_durations([value] if isinstance(value, int | float | timedelta) else value))

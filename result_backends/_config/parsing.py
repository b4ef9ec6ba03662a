"""Readers for the values of settings and arguments, which may arrive as text."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

_UNBOUNDED = frozenset({"none", "null", "never", "inf", "infinity"})
_FLAGS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_SECONDS = {
    unit: seconds
    for units, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    ]
    for unit in units.split()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in [("", 1024), ("ib", 1024), ("b", 1000)]
}
_AMOUNT = r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*"


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """`` Did you mean 'x'?``, or nothing where no known name is close."""
    close = difflib.get_close_matches(name.lower(), list(known), 1, cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def flag(value: Any) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"expected true or false, got {value!r}") from None


def number(value: Any) -> float:
    """A finite number that is not negative."""
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not 0 <= parsed < math.inf:
        raise ValueError(f"expected a number that is not negative, got {value!r}")
    return parsed


def count(value: Any) -> int:
    parsed = number(value)
    if not parsed.is_integer():
        raise ValueError(f"expected a whole number, got {value!r}")
    return int(parsed)


def _unbounded(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _UNBOUNDED
    return value is None or value == math.inf


def limit(value: Any) -> float:
    """A count, or infinity for None."""
    return math.inf if _unbounded(value) else count(value)


def duration(value: Any) -> float:
    """Seconds from a number, a timedelta, or text such as ``90``, ``30m`` or ``1h30m``."""
    try:
        if isinstance(value, timedelta):
            return number(value.total_seconds())
        if isinstance(value, str) and re.fullmatch(r"(\s*[\d.]+\s*[a-z]+)+\s*", value.lower()):
            parts = re.findall(r"([\d.]+)\s*([a-z]+)", value.lower())
            return number(sum(float(amount) * _SECONDS[unit] for amount, unit in parts))
        return number(value)
    except (KeyError, ValueError):
        raise ValueError(
            f"expected a duration that is not negative, such as 90, '30m' or a timedelta, "
            f"got {value!r}"
        ) from None


def optional_duration(value: Any) -> float | None:
    return None if _unbounded(value) else duration(value)


def positive_duration(value: Any) -> float:
    seconds = duration(value)
    if not seconds:
        raise ValueError("expected more than 0 seconds")
    return seconds


def lifetime(value: Any) -> float | None:
    """Seconds to live, or None for ever."""
    seconds = optional_duration(value) or None
    if seconds is not None and seconds > 1000 * 365 * 86400:
        raise ValueError(f"{value!r} is over 1,000 years; use None to keep a record for ever")
    return seconds


def size(value: Any) -> int:
    """Bytes from a number or text such as ``16MiB``."""
    match = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not match or match[2] not in _BYTES or float(match[1]) * _BYTES[match[2]] < 1:
        raise ValueError(f"expected a size such as 65536 or '16MiB', got {value!r}")
    return int(float(match[1]) * _BYTES[match[2]])


def text(value: Any) -> str:
    if not isinstance(value, str):
        # The value is left out because it may be a password.
        raise ValueError(f"expected a string, got {type(value).__name__}")
    return value


def words(value: Any) -> list[str]:
    """Strings from a collection, or from text with commas."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    if not isinstance(value, Iterable):
        raise ValueError(f"expected a list of strings, got {value!r}")
    return [text(word).strip() for word in value]


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a dict, got {type(value).__name__}; pass it as a keyword")
    return dict(value)

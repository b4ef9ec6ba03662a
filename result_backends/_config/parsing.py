"""Readers for the values of settings and arguments, which may arrive as text."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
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
    for suffix, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
#: A bare number below this, which is about three years, is an age in seconds.
_EARLIEST_UNIX_TIME = 1e8
_AMOUNT = r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*([a-z]*)"
#: No duration or time is longer, so no more than this is ever parsed.
_LONGEST_TEXT = 200
_TIME_OF_DAY = re.compile(r"(\d{1,2}):(\d\d(?::\d\d)?)\s*([ap]m)?")
_QUOTER = reprlib.Repr()
_QUOTER.maxstring = _QUOTER.maxother = _LONGEST_TEXT


def quoted(value: Any) -> str:
    """Return a value as a message shows it, cut short if it is long."""
    return _QUOTER.repr(value)


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_TEXT


def closest(name: str, known: Iterable[str], cutoff: float) -> list[str]:
    """The known name that is most like this one, if any is close."""
    import difflib  # only a mistake needs it

    return difflib.get_close_matches(name.lower(), list(known), 1, cutoff)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """`` Did you mean 'x'?``, or nothing where no known name is close."""
    close = closest(name, known, cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def flag(value: Any) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"expected true or false, got {quoted(value)}") from None


def number(value: Any) -> float:
    """A finite number that is not negative."""
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not 0 <= parsed < math.inf:
        raise ValueError(f"expected a number that is not negative, got {quoted(value)}")
    return parsed


def count(value: Any) -> int:
    parsed = number(value)
    if not parsed.is_integer():
        raise ValueError(f"expected a whole number, got {quoted(value)}")
    return int(parsed)


def _unbounded(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _UNBOUNDED
    return value is None or value == math.inf


def limit(value: Any) -> float:
    """A count, or infinity for None."""
    return math.inf if _unbounded(value) else count(value)


def _in_units(text: str) -> str:
    """ISO 8601's ``P1DT2H``, and a clock's ``1 day, 2:00:00``, as ``1d2h``."""
    text = text.strip().lower()
    if iso := re.fullmatch(r"p((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?", text):
        return iso[1] + (iso[2] or "")
    if span := re.fullmatch(r"(?:(\d+) (?:days?, )?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", text):
        return "{}d{}h{}m{}s".format(*span.groups("0"))
    return text


def refuse_months(value: Any) -> None:
    """Raise ``ValueError`` for text such as ``1M``, which may mean a month or a minute.

    Beside hours or seconds, as in ``1H30M``, and in ISO 8601's ``PT1M``, it can only be minutes.
    """
    if _is_short_text(value) and "M" in value and re.match(r"\s*[\d.]+\s*[A-Za-z]", value):
        units = re.findall(r"[A-Za-z]+", value)
        if "M" in units and not any(_SECONDS.get(unit.lower()) in (1, 3600) for unit in units):
            raise ValueError(
                f"the M in {quoted(value)} could mean months or minutes. "
                "Write m for minutes, or days such as 30d for a month"
            )


def duration(value: Any) -> float:
    """Seconds from a number, a timedelta, or text such as ``90``, ``1h30m`` or ``PT1H``."""
    refuse_months(value)
    try:
        if isinstance(value, timedelta):
            return number(value.total_seconds())
        text = _in_units(value) if _is_short_text(value) else ""
        if text and re.fullmatch(r"(\s*[\d.]+\s*[a-z]+)+\s*", text):
            parts = re.findall(r"([\d.]+)\s*([a-z]+)", text)
            return number(sum(float(amount) * _SECONDS[unit] for amount, unit in parts))
        return number(value)
    except (KeyError, ValueError):
        raise ValueError(
            f"expected a duration that is not negative, such as 90, '30m' or a timedelta, "
            f"got {quoted(value)}"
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
        raise ValueError(f"{quoted(value)} is over 1,000 years; use None to keep a record for ever")
    return seconds


def _time_of_day(value: Any) -> time | None:
    """Return the time that text such as ``9:00``, ``17:00:30`` or ``5:00 pm`` gives, if any."""
    match = _TIME_OF_DAY.fullmatch(value.strip().lower()) if _is_short_text(value) else None
    if not match or (match[3] and not 1 <= int(match[1]) <= 12):
        return None
    hour = int(match[1]) % 12 + 12 * (match[3] == "pm") if match[3] else int(match[1])
    with suppress(ValueError):
        return time.fromisoformat(f"{hour:02}:{match[2]}")
    return None


def _on_the_calendar(value: Any, now: datetime) -> Any:
    """Return the time that text names by the calendar or the clock, or else the value as it is.

    What names no zone is in that of ``now``. A time of day is the latest one that has passed.
    """
    text = value.strip().lower() if _is_short_text(value) else ""
    if typed := _time_of_day(text):
        today = datetime.combine(now.date(), typed, now.tzinfo)
        return today - timedelta(today > now)
    if (days_ago := {"today": 0, "yesterday": 1}.get(text)) is not None:
        return datetime.combine(now.date() - timedelta(days_ago), time(), now.tzinfo)
    with suppress(ValueError):
        if text[10:11] in (" ", "t") and (typed := _time_of_day(text[11:])):
            return datetime.combine(date.fromisoformat(text[:10]), typed, now.tzinfo)
        if not re.fullmatch(r"\d{9,}(\.\d*)?", text):  # as a Unix time is
            exact = datetime.fromisoformat(text.upper())
            return exact if exact.tzinfo else exact.replace(tzinfo=now.tzinfo)
    return value


def time_range(since: Any, until: Any, now: datetime) -> tuple[Any, Any]:
    """Return a range's ends, with a datetime for each that is a day or a time of day.

    Those are in the zone of ``now``. A time of day ends the range today, or if the range's start
    has one too, at the next such time.
    """
    start, zone = _on_the_calendar(since, now), now.tzinfo
    if (last := _time_of_day(until)) is None:
        return start, _on_the_calendar(until, now)
    if isinstance(start, datetime) and ":" in str(since):
        with suppress(OverflowError):
            begins = moment(start).astimezone(zone)
            end = datetime.combine(begins.date(), last, zone)
            return start, end + timedelta(end <= begins)
    return start, datetime.combine(now.date(), last, zone)


def moment(value: Any) -> datetime:
    """Return the time for a date, a time of day, a Unix time, or an age such as ``30m``.

    What names no zone is UTC.
    """
    refuse_months(value)
    now = datetime.now(UTC)
    if _is_short_text(value):
        value = value.strip().lower().removesuffix("ago").strip()
        value = now if value == "now" else _on_the_calendar(value, now)
    if isinstance(value, date):
        exact = value if isinstance(value, datetime) else datetime.combine(value, time())
        return exact if exact.utcoffset() is not None else exact.replace(tzinfo=UTC)
    with suppress(ValueError, OverflowError, OSError):
        if (seconds := number(value)) >= _EARLIEST_UNIX_TIME:
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
    with suppress(ValueError):
        if ":" not in str(value) or isinstance(value, timedelta):  # 25:00:00 is a mistyped time
            return now - timedelta(seconds=min(duration(value), now.timestamp()))
    raise ValueError(
        "expected an age such as 30m, or a time such as 9:00 or 2026-03-01T12:00, "
        f"got {quoted(value)}"
    )


def size(value: Any) -> int:
    """Bytes from a number or text such as ``16MiB``."""
    match = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not match or match[2] not in _BYTES or float(match[1]) * _BYTES[match[2]] < 1:
        raise ValueError(f"expected a size such as 65536 or '16MiB', got {quoted(value)}")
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
        raise ValueError(f"expected a list of strings, got {quoted(value)}")
    return [text(word).strip() for word in value]


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a dict, got {type(value).__name__}; pass it as a keyword")
    return dict(value)

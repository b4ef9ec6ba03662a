"""Numbers, durations and other people's text, in words."""

from __future__ import annotations

import math

from result_backends._model import STATES


def printable(text: str) -> str:
    """Return the text on one line, with whatever a terminal might act on as a Python escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float, places: int = 0) -> str:
    """Return a share as a percentage. It is rounded down, so that 100% means all."""
    # The error of floats is rounded off first, since 100 * 0.57 is a little under 57.
    all_steps = 100 * 10**places
    steps = min(math.floor(round(part / whole * all_steps, 9)), all_steps - (part < whole))
    return f"{steps / 10**places:g}%"


def span(seconds: float) -> str:
    """Return a duration in its two largest units, in a form that options accept."""
    if 0 < seconds < 0.9995:
        return f"{round(seconds * 1000, 3):.3g}ms"
    if seconds < 59.95:
        return f"{max(seconds, 0):.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    (large, unit), (small, small_unit) = parts[0 if days else 1 if hours else 2 :][:2]
    return f"{large}{unit}{small:02d}{small_unit}" if small else f"{large}{unit}"


DONE = {"retry": "Retried", "cancel": "Cancelled", "forget": "Forgot"}


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?")))


def state_class(state: str) -> str:
    """Return the class that the style sheet has for a state."""
    return state.lower() if state in STATES else "custom"

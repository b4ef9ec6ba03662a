"""An exception's traceback as text."""

from __future__ import annotations

import traceback
from contextlib import suppress

from result_backends.codec.printing import is_too_large_to_print, sketched

_MOST_LINKED = 5000


def format_traceback(exc: object, given: str | None) -> str | None:
    if given is not None or not isinstance(exc, BaseException) or exc.__traceback__ is None:
        return given
    # Something that is read from it, such as __notes__, may raise. A time limit is none of these.
    with suppress(AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        if _is_modest(exc):
            return "".join(traceback.format_exception(exc))
    frames = "".join(traceback.format_tb(exc.__traceback__))
    summary = f"{type(exc).__qualname__}: {sketched(str, exc)}"
    return f"Traceback (most recent call last):\n{frames}{summary}\n"


def _is_modest(exc: BaseException) -> bool:
    """Python visits a cause once, but a group's member as often as groups hold it."""
    todo, seen = [exc], {id(exc)}
    for _ in range(_MOST_LINKED):
        if not todo:
            return True
        error = todo.pop()
        if is_too_large_to_print(str, error):
            return False
        for link in error.__cause__, error.__context__:
            if link is not None and id(link) not in seen:
                seen.add(id(link))
                todo.append(link)
        if isinstance(error, BaseExceptionGroup):
            todo += error.exceptions[:_MOST_LINKED]
    return False

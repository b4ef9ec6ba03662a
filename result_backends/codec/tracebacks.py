"""An exception's traceback as text."""

from __future__ import annotations

import traceback


def format_traceback(exc: object, given: str | None) -> str | None:
    if given is None and isinstance(exc, BaseException) and exc.__traceback__ is not None:
        return "".join(traceback.format_exception(exc))
    return given

"""Stored values and tasks, as text."""

from __future__ import annotations

import json
import reprlib
from typing import Any

from result_backends.codec.error_data import outline
from result_backends.codec.jsonable import jsonable
from result_backends.codec.printing import printed
from result_backends.meta import TaskMeta

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = _brief.maxlist = _brief.maxtuple = _brief.maxset = _brief.maxfrozenset = 20
_brief.maxlevel = 3


def shown(value: Any, *, brief: bool = False) -> str:
    if isinstance(value, BaseException):
        error = outline(value)
        text = error["type"] + (f": {error['message']}" if error["message"] else "")
    else:
        text = printed(_brief.repr if brief else repr, value)
        if text.startswith("<unprintable"):  # too deep, or an integer too long
            text = json.dumps(jsonable(value), ensure_ascii=False)
    return f"{text[:197]}..." if brief and len(text) > 200 else text


def run_time(meta: TaskMeta) -> float | None:
    """Seconds from the first STARTED to the ready state, where both were stored."""
    if meta.started_at is None or meta.date_done is None:
        return None
    return (meta.date_done - meta.started_at).total_seconds()

"""Stored values and tasks, as JSON and as text."""

from __future__ import annotations

import base64
import json
import math
import reprlib
from datetime import date, time, timedelta
from typing import Any

from result_backends.codec.exceptions import outline, printed
from result_backends.errors import DecodeError
from result_backends.meta import TaskMeta

#: Python's own JSON reader and writer go no further than this by much.
_DEEPEST = 200
_LONGEST_INTEGER_BITS = 14_000

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = _brief.maxlist = _brief.maxtuple = _brief.maxset = _brief.maxfrozenset = 20
_brief.maxlevel = 3


def jsonable(value: Any, depth: int = 0) -> Any:
    """The nearest thing to ``value`` that strict JSON can hold."""
    if depth > _DEEPEST:
        return "..."
    match value:
        case None | bool() | str():
            return value
        case int():
            return value if value.bit_length() <= _LONGEST_INTEGER_BITS else hex(value)
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case dict():
            return {_key(key): jsonable(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [jsonable(item, depth + 1) for item in value]
        case set() | frozenset():
            return sorted((jsonable(item, depth + 1) for item in value), key=repr)
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case BaseException():
            return {key: outline(value)[key] for key in ("type", "module", "message")}
    return printed(str, value)


def _key(key: Any) -> str:
    plain = jsonable(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def decoded(meta: TaskMeta) -> dict[str, Any]:
    """``to_dict``. What this process cannot decode is None, and ``decode_error`` says why."""
    fields: dict[str, Any] = {}
    problem = None
    for name in TaskMeta._FIELDS:
        try:
            fields[name] = meta[name]
        except DecodeError as exc:
            fields[name], problem = None, problem or str(exc)
    return {**fields, "decode_error": problem}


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

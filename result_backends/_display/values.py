"""Stored values and tasks, as text."""

from __future__ import annotations

import json
import pprint
import reprlib
from typing import Any, NamedTuple

from result_backends._model import FAILURE, OMITTED
from result_backends._model.unsent import failed_unsent
from result_backends.codec.jsonable import jsonable
from result_backends.codec.masking import masked_outline
from result_backends.codec.printing import abridge, printed
from result_backends.codec.sizes import size_over
from result_backends.errors import DecodeError
from result_backends.meta import TaskMeta, decoded, parts_of

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = _brief.maxlist = _brief.maxtuple = _brief.maxset = _brief.maxfrozenset = 20
_brief.maxlevel = 3
_outline = reprlib.Repr()
_outline.maxlevel, _outline.maxstring, _outline.maxother = 3, 200, 1000
_outline.maxdict = _outline.maxlist = _outline.maxtuple = _outline.maxset = 30

#: The most characters that a page shows of a value, and of one line of output.
_LONGEST, _LONGEST_LINE = 20_000, 500


class Text(NamedTuple):
    text: str
    abridged: bool


def shown(value: Any, *, brief: bool = False) -> str:
    if isinstance(value, BaseException):
        error = masked_outline(value)
        text = error["type"] + (f": {error['message']}" if error["message"] else "")
    elif brief and isinstance(value, bytes):
        text = repr(value[:200])
    else:
        text = printed(_brief.repr if brief else repr, value)
        if text.startswith("<unprintable"):  # too deep, or an integer too long
            text = json.dumps(jsonable(value), ensure_ascii=False)
    return f"{text[:197]}..." if brief and len(text) > 200 else text


def text_of(value: Any) -> Text:
    """Return as much of a value as a page has room for."""
    if isinstance(value, BaseException):
        text = shown(value)
    elif isinstance(value, str):
        text = value
    elif size_over(value, _LONGEST, repr):
        start = value[: _LONGEST // 4] if isinstance(value, bytes) else value
        outline = printed(_outline.repr, start)  # which cannot tell how much it leaves out
        return Text(outline[:_LONGEST] + "..." * (len(outline) > _LONGEST), True)
    else:
        text = printed(lambda each: pprint.pformat(each, width=88, sort_dicts=False), value)
    return Text(abridge(text, _LONGEST), len(text) > _LONGEST)


def line_of(value: Any) -> str:
    """Return a value as one line of output, which is empty for None."""
    if isinstance(value, str):
        return abridge(value.removesuffix("\n"), _LONGEST_LINE)
    return "" if value is None else shown(value, brief=True)


def has_value(meta: TaskMeta, value: Any) -> bool:
    """Return whether a task's result is more than the empty progress that a start has."""
    return value is not None and (meta.ready or type(value) is not dict or bool(value))


def summary(meta: TaskMeta) -> str:
    """Return a task's result in one short line, which is empty if it has none."""
    if (record := parts_of(meta)[1]) and record.payload == OMITTED:
        return f"{record.error_type} (large)" if record.error_type else "(large)"
    task = decoded(meta)
    if has_value(meta, task["result"]):
        return shown(task["result"], brief=True)
    return "(cannot decode)" if task["decode_error"] else ""


def has_failed_unsent(meta: TaskMeta) -> bool:
    """Return whether a task is a step that failed without running."""
    record = parts_of(meta)[1]
    return record is not None and failed_unsent(record)


def run_time(meta: TaskMeta) -> float | None:
    """Return the seconds from the last start to the ready state, where both were stored."""
    if meta.run_started_at is None or meta.date_done is None:
        return None
    return max(0.0, (meta.date_done - meta.run_started_at).total_seconds())


def download(meta: TaskMeta) -> tuple[bytes, dict[str, str]]:
    """Return a task's whole result as a file, and the headers to send it with."""
    try:
        value = meta.result
    except DecodeError as exc:
        raise ValueError(str(exc)) from None
    if meta.status == FAILURE:
        value = decoded(meta)["result"]
    if isinstance(value, bytes):
        data, suffix = value, "bin"
    elif isinstance(value, str):
        data, suffix = value.encode(errors="backslashreplace"), "txt"
    else:
        data, suffix = json.dumps(jsonable(value)).encode(), "json"
    return data, {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f'attachment; filename="result.{suffix}"',
        "Cache-Control": "no-store",
    }

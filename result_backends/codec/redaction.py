"""The ``redact`` hook, applied to each part of a record before it is encoded."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from typing import Any

from result_backends.codec.error_data import NAMED_PARTS, as_plain
from result_backends.codec.printing import PassThrough
from result_backends.errors import EncodeError
from result_backends.events import logger

#: Gets the name of a part and its value, and returns what to store.
Redact = Callable[[str, Any], Any]

_WITHHELD = "<withheld, as redact failed>"


class _ReturnedNone(Exception):
    pass


def _how(exc: Exception) -> str:
    """Name an error without its message, which may quote the value."""
    if isinstance(exc, _ReturnedNone):
        return "returned None, and not the value or something in its place"
    frame = traceback.extract_tb(exc.__traceback__)[-1]
    return f"raised {type(exc).__name__} at {frame.filename}:{frame.lineno}"


class Redactor:
    """Nothing gets past a hook that raises."""

    def __init__(self, redact: Redact, pass_through: PassThrough) -> None:
        self._redact = redact
        self._pass_through = pass_through

    def _call(self, name: str, value: Any) -> Any:
        clean = self._redact(name, value)
        if clean is None and value is not None:
            raise _ReturnedNone  # a missing return would otherwise erase every result
        return clean

    def result(self, task_id: str, value: Any) -> Any:
        try:
            return self._call("result", value)
        except self._pass_through:
            raise
        except Exception as exc:
            how = _how(exc)
        raise EncodeError(f"cannot encode the result of {task_id!r}: redact {how}")

    def _part(self, name: str, value: Any) -> Any:
        try:
            return self._call(name, value)
        except self._pass_through:
            raise
        except Exception as exc:
            logger.error("redact %s, so %r is withheld", _how(exc), name)
            return _WITHHELD

    def text(self, name: str, text: str) -> str:
        return str(self._part(name, text) or "")

    def extra(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._part(f"extra.{key}", value) for key, value in extra.items()}

    def error(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of an exception's data."""
        clean = {**data, "message": self.text("error.message", data["message"])}
        if "reprs" in data:
            clean["reprs"] = [self.text("error.args", text) for text in data["reprs"]]
        for key in data.keys() & {"args", "init"}:
            clean[key] = [self._field("error.args", *field) for field in data[key]]
        if data["args"] == [["value", data["message"]]] and clean["message"] != data["message"]:
            clean["args"] = [["value", clean["message"]]]  # the same text
        for key in data.keys() & {"attributes", "more", "fixed", "calls"}:
            clean[key] = {n: self._field(f"error.{n}", *field) for n, field in data[key].items()}
        return clean

    def _field(self, name: str, kind: str, value: Any) -> list[Any]:
        match kind:
            case "value":
                value = self._part(name, value)
            case "repr" | "path":
                value = self.text(name, value)
            case "error":
                value = self.error(value)
            case "list" | "tuple":
                value = list(map(self.error, value))
            case "subclass":
                parts = [[key, self._field(f"{name}.{key}", *field)] for key, field in value[3]]
                value = [*value[:2], self._field(name, *value[2]), parts]
            case _ if kind == "items" or kind in NAMED_PARTS:
                return self._in_parts(name, kind, value)
        return [kind, value]

    def _in_parts(self, name: str, kind: str, value: Any) -> list[Any]:
        whole = as_plain(kind, value)
        if (clean := self._part(name, whole)) != whole:
            return ["value", clean]
        match kind:
            case "items":
                value = [value[0], [self._field(name, *field) for field in value[1]]]
            case _:
                value = [[key, self._field(f"{name}.{key}", *field)] for key, field in value]
        return [kind, value]

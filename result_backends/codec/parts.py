"""The readable parts of objects that exceptions often hold, recognised by their shape.

Nothing here does I/O.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

from result_backends.codec.stand_ins import Response

COLLECTIONS = list, tuple, set, frozenset, deque
_MOST_ITEMS = 10_000
_LONGEST_BODY = 64 * 1024


def text_of(value: Any) -> str | None:
    """Return the text of a URL object, or of a lazy string such as Django's translations."""
    kind = type(value)
    is_text = kind.__name__ == "URL" or (hasattr(kind, "casefold") and hasattr(kind, "format"))
    return str(value) if is_text else None


def plural_message(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the ``message`` of a Django validator's error, if only ``params`` give it a text."""
    message, params = attributes.get("message"), attributes.get("params")
    if params and not isinstance(message, str) and text_of(message) == "":
        return {"message": str(message % params).replace("%", "%%")}
    return {}


def named_parts(value: Any, name: object) -> tuple[str, dict[Any, Any]] | None:
    """The kind of stand-in, and what it holds. ``name`` is that of the attribute."""
    if isinstance(value, SimpleNamespace):  # as our own stand-ins are, when they are stored again
        return "response" if isinstance(value, Response) else "object", _by_name(
            vars(value).items()
        )
    if isinstance(value, Mapping) or "email.message" in {c.__module__ for c in type(value).__mro__}:
        pairs = islice(value.items(), _MOST_ITEMS)
        return "headers" if name in ("headers", "hdrs") else "dict", _by_name(pairs)
    if hasattr(value, "headers") and not isinstance(value, tuple):
        if isinstance(status := getattr(value, "status_code", getattr(value, "status", None)), int):
            return "response", _response(value, status)
        if hasattr(value, "method"):
            return "object", {"method": value.method, "url": str(value.url)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    else:
        return None
    return "object", _by_name((name, getattr(value, name)) for name in names)


def _response(value: Any, status: int) -> dict[str, Any]:
    # Where clients keep a body that they have read. Their public names would read one that is not.
    bodies = (vars(value).get(name) for name in ("_content", "_body"))
    body = next((body for body in bodies if isinstance(body, bytes)), b"")
    return {
        "status_code": status,
        "reason": getattr(value, "reason", None) or getattr(value, "reason_phrase", None),
        "url": str(getattr(value, "url", None) or ""),
        "headers": value.headers,
        "text": body[:_LONGEST_BODY].decode(errors="replace"),
    }


def _by_name(pairs: Any) -> dict[Any, Any]:
    return {int(name) if isinstance(name, int) else str(name): item for name, item in pairs}

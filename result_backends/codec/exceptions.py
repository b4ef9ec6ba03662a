"""Exceptions as plain data.

Rebuilding one imports nothing and runs no constructor of the user's: many real exceptions take
other arguments than they keep in ``args``, so calling the class garbles or breaks them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from result_backends.errors import RemoteError

_DEEPEST = 8


class _Repr(str):
    """An unstorable argument. It prints as the original did, so the message stays the same."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def printed(show: Callable[[Any], str], value: Any) -> str:
    """``str`` or ``repr`` that cannot fail."""
    try:
        return str.__str__(show(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _builtin_base(cls: type) -> Any:
    return next(
        base
        for base in cls.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def outline(exc: BaseException, message: str | None = None) -> dict[str, Any]:
    """An exception's class and message, with the message as its only argument."""
    if isinstance(exc, RemoteError):
        module, name, shown = exc.module, exc.name, exc.message
    else:
        module, name, shown = str(type(exc).__module__), type(exc).__qualname__, printed(str, exc)
    shown = shown if message is None else message
    return {"module": module, "type": name, "message": shown, "args": [["value", shown]]}


def describe(exc: BaseException, storable: Callable[[Any], bool], depth: int = 0) -> dict[str, Any]:
    data = outline(exc)
    if isinstance(exc, RemoteError):
        return data

    def field(value: Any) -> list[Any]:
        errors = value if isinstance(value, list | tuple) else [value]
        if not errors or not all(isinstance(item, BaseException) for item in errors):
            if storable(value):
                return ["value", value]
        elif depth < _DEEPEST:
            nested = [describe(item, storable, depth + 1) for item in errors]
            if errors is not value:
                return ["error", nested[0]]
            return ["list" if isinstance(value, list) else "tuple", nested]
        return ["repr", printed(repr, value)]

    # A built-in keeps some arguments outside args, such as OSError's filename.
    _, arguments, *state = _builtin_base(type(exc)).__reduce__(exc)
    if isinstance(exc, BaseExceptionGroup):
        arguments = exc.message, list(exc.exceptions)
    attributes = dict(state[0] or {}) if state else {}
    attributes.update(
        (name, getattr(exc, name)) for name in _slots(type(exc)) if hasattr(exc, name)
    )
    data["args"] = [field(value) for value in exc.args]
    if any(type(value) not in (str, int, float, type(None)) for value in exc.args):
        alone = len(exc.args) == 1 and not isinstance(exc, KeyError)
        data["reprs"] = [printed(str if alone else repr, value) for value in exc.args]
    if arguments is not exc.args:
        data["init"] = [field(value) for value in arguments]
    fields = {name: field(value) for name, value in attributes.items() if isinstance(name, str)}
    data["attributes"] = {name: item for name, item in fields.items() if item[0] != "repr"}
    return data


def rebuild(data: dict[str, Any]) -> Exception:
    try:
        exc = _instantiate(data)
        if exc is not None and printed(str, exc) != data["message"] and "reprs" in data:
            # An argument came back as its base type, or a set in another order.
            exc.args = tuple(map(_Repr, data["reprs"]))
        if exc is not None and printed(str, exc) == data["message"]:
            return exc
    except Exception:
        pass  # the class has changed, or keeps its state where data cannot reach
    return RemoteError(data["type"], data["message"], data["module"])


def loaded_class(module: str, name: str) -> type[Exception] | None:
    """The exception class of that name, if its module is loaded."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, through which a module can import lazily.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _instantiate(data: dict[str, Any]) -> Exception | None:
    cls = loaded_class(data["module"], data["type"])
    if cls is None:
        return None
    args = [_read_field(*item) for item in data["args"]]
    arguments = [_read_field(*item) for item in data["init"]] if "init" in data else args
    base = _builtin_base(cls)
    exc: Exception = base.__new__(cls, *arguments)
    base.__init__(exc, *arguments)
    object.__setattr__(exc, "args", tuple(args))
    members = _slots(cls) | {
        name: member
        for parent in base.__mro__
        for name, member in vars(parent).items()
        if isinstance(member, MemberDescriptorType)
    }
    for name, item in data.get("attributes", {}).items():
        if name in members:
            members[name].__set__(exc, _read_field(*item))
        else:
            vars(exc)[name] = _read_field(*item)
    return exc


def _read_field(kind: str, value: Any) -> Any:
    if kind == "value":
        return value
    if kind == "repr":
        return _Repr(value)
    if kind == "error":
        return rebuild(value)
    return {"list": list, "tuple": tuple}[kind](map(rebuild, value))

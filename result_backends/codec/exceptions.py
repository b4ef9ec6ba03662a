"""Exceptions as plain data.

Rebuilding one imports nothing and runs no constructor of the user's: many real exceptions take
other arguments than they keep in ``args``, so calling the class garbles or breaks them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import MemberDescriptorType
from typing import Any

from result_backends.codec.printing import PassThrough, is_too_large_to_print, printed, sketched
from result_backends.errors import RemoteError

_DEEPEST = 8
#: The least that an exception, and each of its arguments and attributes, take besides their data.
_OUTLINE_BYTES, _FIELD_BYTES = 40, 6


class _Repr(str):
    """An unstorable argument. It prints as the original did, so the message stays the same."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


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


def outline(
    exc: BaseException, message: str | None = None, pass_through: PassThrough = ()
) -> dict[str, Any]:
    """An exception's class and message, with the message as its only argument."""
    if isinstance(exc, RemoteError):
        module, name = exc.module, exc.name
        message = exc.message if message is None else message
    else:
        module, name = str(type(exc).__module__), type(exc).__qualname__
        message = sketched(str, exc, pass_through) if message is None else message
    return {"module": module, "type": name, "message": message, "args": [["value", message]]}


class NoRoom(Exception):
    """The description would be larger than a failure may be."""


class Describer:
    """Describes one failure. Its work is bounded by ``room``, the bytes that the result may take.

    ``stored_size(value, most)`` is None for a value that cannot be stored, and may stop counting
    above ``most``.
    """

    def __init__(
        self, stored_size: Callable[[Any, int], int | None], room: int, pass_through: PassThrough
    ) -> None:
        self._stored_size = stored_size
        self._room = room
        self._pass_through = pass_through
        #: The ids of the exception that is being described, and of those that hold it.
        self._path: list[int] = []

    def describe(self, exc: BaseException, message: str | None = None) -> dict[str, Any]:
        if message is None and not isinstance(exc, RemoteError):
            message = self._text(str, exc)
        data = outline(exc, message)
        self._spend(_OUTLINE_BYTES)
        if not isinstance(exc, RemoteError):
            self._path.append(id(exc))
            data |= self._contents(exc)
            self._path.pop()
        return data

    def _contents(self, exc: BaseException) -> dict[str, Any]:
        # A built-in keeps some arguments outside args, such as OSError's filename.
        _, arguments, *state = _builtin_base(type(exc)).__reduce__(exc)
        if isinstance(exc, BaseExceptionGroup):
            arguments = exc.message, list(exc.exceptions)
        attributes = dict(state[0] or {}) if state else {}
        attributes.update(
            (name, getattr(exc, name)) for name in _slots(type(exc)) if hasattr(exc, name)
        )
        data: dict[str, Any] = {"args": [self._argument(value) for value in exc.args]}
        if any(type(value) not in (str, int, float, type(None)) for value in exc.args):
            alone = len(exc.args) == 1 and not isinstance(exc, KeyError)
            data["reprs"] = [self._text(str if alone else repr, value) for value in exc.args]
        if arguments is not exc.args:
            data["init"] = [self._argument(value) for value in arguments]
        fields = {name: self._field(item) for name, item in attributes.items() if type(name) is str}
        return data | {"attributes": {name: field for name, field in fields.items() if field}}

    def _argument(self, value: Any) -> list[Any]:
        return self._field(value) or ["repr", self._text(repr, value)]

    def _field(self, value: Any) -> list[Any] | None:
        self._spend(_FIELD_BYTES)  # even for one that is left out, which takes time too
        errors = value if isinstance(value, list | tuple) else [value]
        if not errors or not all(isinstance(item, BaseException) for item in errors):
            size = self._stored_size(value, self._room)
            self._spend(size or 0)
            return None if size is None else ["value", value]
        if len(self._path) > _DEEPEST or any(id(item) in self._path for item in errors):
            return None
        nested = [self.describe(item) for item in errors]
        if errors is not value:
            return ["error", nested[0]]
        return ["list" if isinstance(value, list) else "tuple", nested]

    def _text(self, show: Callable[[Any], str], value: Any) -> str:
        def whole(value: Any) -> str:
            if is_too_large_to_print(show, value):
                self._room = -1
                return ""
            return show(value)

        text = printed(whole, value, self._pass_through)
        self._spend(len(text))
        return text

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise NoRoom


def rebuild(data: dict[str, Any], pass_through: PassThrough = ()) -> Exception:
    try:
        exc = _instantiate(data, pass_through)
        shown = partial(sketched, str, exc, pass_through)
        if exc is not None and shown() != data["message"] and "reprs" in data:
            # An argument came back as its base type, or a set in another order.
            exc.args = tuple(map(_Repr, data["reprs"]))
        if exc is not None and shown() == data["message"]:
            return exc
    except pass_through:
        raise
    except Exception:
        pass  # the class has changed, or keeps its state where data cannot reach
    return RemoteError(str(data["type"]), str(data["message"]), str(data["module"]))


def loaded_class(module: str, name: str) -> type[Exception] | None:
    """The exception class of that name, if its module is loaded."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, through which a module can import lazily.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _instantiate(data: dict[str, Any], pass_through: PassThrough) -> Exception | None:
    cls = loaded_class(data["module"], data["type"])
    if cls is None:
        return None
    read = partial(_read_field, pass_through)
    args = [read(*item) for item in data["args"]]
    arguments = [read(*item) for item in data["init"]] if "init" in data else args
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
            members[name].__set__(exc, read(*item))
        else:
            vars(exc)[name] = read(*item)
    return exc if _is_safe_to_print(exc) else None


def _is_safe_to_print(exc: Exception) -> bool:
    """To print these, CPython reads ``object[start]`` unchecked, and can crash."""
    if not isinstance(exc, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        return True
    text = bytes if isinstance(exc, UnicodeDecodeError) else str
    return isinstance(exc.object, text) and exc.start >= 0


def _read_field(pass_through: PassThrough, kind: str, value: Any) -> Any:
    if kind == "value":
        return value
    if kind == "repr":
        return _Repr(value)
    if kind == "error":
        return rebuild(value, pass_through)
    return {"list": list, "tuple": tuple}[kind](rebuild(item, pass_through) for item in value)

"""Rebuilding an exception from its stored data.

This imports nothing and runs no constructor of the user's: many real exceptions take other
arguments than they keep in ``args``, so calling the class garbles or breaks them.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from result_backends.codec import stand_ins, subclasses
from result_backends.codec.printing import PassThrough, sketched
from result_backends.errors import RemoteError
from result_backends.urls import MASK

_COLLECTIONS: dict[str, Callable[[Iterable[Any]], Any]] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)
}
_NAMED_PARTS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "headers": stand_ins.Headers,
    "object": lambda parts: SimpleNamespace(**parts),
    "response": lambda parts: stand_ins.Response(**parts),
}


class _Repr(str):
    """An unstorable argument. It prints as the original did, so the message stays the same."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def builtin_base(cls: type) -> Any:
    return next(
        base
        for base in cls.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def slots(cls: type) -> dict[str, MemberDescriptorType]:
    return _members(base for base in cls.__mro__ if "__slots__" in vars(base))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object has in its ``__dict__`` and its slots, past any ``__getattr__``."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name, member in slots(type(value)).items():
        with suppress(AttributeError):
            found[name] = member.__get__(value)
    return found


def _members(classes: Iterable[type]) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for cls in classes
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType)
    }


def _loaded(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, through which a module can import lazily.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def loaded_class(module: str, name: str) -> type[Exception] | None:
    """The exception class of that name, if its module is loaded."""
    found = _loaded(module, name)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def rebuild(data: dict[str, Any], pass_through: PassThrough = ()) -> Exception:
    return _Rebuilder(pass_through).error(data)


class _Rebuilder:
    def __init__(self, pass_through: PassThrough) -> None:
        self._pass_through = pass_through
        #: The exception that is being rebuilt, after those that hold it.
        self._path: list[Exception | None] = []

    def error(self, data: dict[str, Any]) -> Exception:
        """Itself if that prints the same, or else the nearest stand-in."""
        cls = loaded_class(data["module"], data["type"])
        args = self._try(self._fields, data.get("args", ())) or []
        arguments = self._try(self._fields, data["init"]) if "init" in data else args
        exc: Exception | None = self._try(_allocate, cls, args, arguments) if cls else None
        self._path.append(exc)
        fields = {**data.get("attributes", {}), **data.get("more", {}), **data.get("fixed", {})}
        attributes = self._try(self._named, fields.items()) or {}
        answers = self._try(self._named, data.get("calls", {}).items()) or {}
        self._path.pop()
        if exc is not None and "fixed" not in data and self._try(self._fill, exc, attributes, data):
            return exc
        for base in [cls] if cls else (loaded_class(*name) for name in data.get("bases", ())):
            like: Exception | None = self._try(_stand_in, base, data, args, attributes)
            if like is not None:
                return like
        remote = RemoteError(str(data["type"]), str(data["message"]), str(data["module"]))
        methods = {name: partial(stand_ins.answer, value) for name, value in answers.items()}
        vars(remote).update({**attributes, **methods, **vars(remote), stand_ins.DATA: data})
        return remote

    def _try(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except self._pass_through:
            raise
        except Exception:
            return None  # the class has changed, or keeps its state where data cannot reach

    def _fill(self, exc: Exception, attributes: dict[str, Any], data: dict[str, Any]) -> bool:
        """Returns whether it now prints what the original did."""
        _set_attributes(exc, attributes)
        if not _is_safe_to_print(exc):
            return False
        shown = partial(sketched, str, exc, self._pass_through)
        if data.get("masked") and _differ_only_in_masks(shown(), data["message"]):
            return True
        if shown() != data["message"] and "reprs" in data:
            # An argument came back as its base type, or a set in another order.
            exc.args = tuple(map(_Repr, data["reprs"]))
        return bool(shown() == data["message"])

    def _fields(self, fields: Iterable[Any]) -> list[Any]:
        return [self._field(*field) for field in fields]

    def _named(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        return {name: self._field(*field) for name, field in pairs}

    def _field(self, kind: str, value: Any) -> Any:
        match kind:
            case "value":
                return value
            case "repr":
                return _Repr(value)
            case "error":
                return self.error(value)
            case "list" | "tuple":
                return _COLLECTIONS[kind](map(self.error, value))
            case "holder":
                return self._path[-1 - value]
            case "items":
                return _COLLECTIONS[value[0]](self._fields(value[1]))
            case "path":
                return Path(value)
            case "enum":
                module, name, member, *plain = value
                found = _loaded(module, name)
                is_enum = isinstance(found, type) and issubclass(found, Enum)
                members = found.__members__ if is_enum else {}
                return members.get(member, plain[0] if plain else member)
            case "subclass":
                module, name, field, attributes = value
                base = self._field(*field)
                made = self._try(_subclassed, _loaded(module, name), base, self._named(attributes))
                return base if made is None else made
        return _NAMED_PARTS[kind](self._named(value))


def _subclassed(cls: type, value: Any, attributes: dict[str, Any]) -> Any:
    made = subclasses.instance(cls, value)
    _set_attributes(made, attributes)
    return made


def _allocate(cls: type[Exception], args: list[Any], arguments: list[Any] | None) -> Exception:
    """Make an instance without calling its class.

    With ``arguments`` of None, not even the built-in base is initialised.
    """
    news = (vars(base).get("__new__") for base in cls.__mro__)
    in_c = next(new for new in news if isinstance(new, BuiltinFunctionType))
    exc: Exception = in_c(cls, *arguments or ())
    if arguments is not None:
        builtin_base(cls).__init__(exc, *arguments)
    object.__setattr__(exc, "args", tuple(args))
    return exc


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    members = slots(type(target))
    if isinstance(target, BaseException):
        members |= _members(builtin_base(type(target)).__mro__)
    for name, value in attributes.items():
        if name in members:
            members[name].__set__(target, value)
        else:
            vars(target)[name] = value


def _stand_in(
    base: Any, data: dict[str, Any], args: list[Any], attributes: dict[str, Any]
) -> Exception:
    cls = stand_ins.subclass(base, data["module"], data["type"], tuple(data.get("fixed", ())))
    exc = _allocate(cls, args, None)
    if isinstance(exc, OSError) and len(args) > 1:
        exc.errno, exc.strerror = args[:2]
    vars(exc).update(name=data["type"], module=data["module"], message=data["message"])
    _set_attributes(exc, {**attributes, stand_ins.DATA: data})
    return exc


def _differ_only_in_masks(first: str, second: str) -> bool:
    """Return whether one text is the other with parts masked, as where a class quotes a part."""

    def covers(masked: str, text: str) -> bool:
        *pieces, last = (piece.strip("'\"") for piece in masked.split(MASK))
        text, at = text.strip("'\""), 0
        for piece in pieces:
            if (at := text.find(piece, at)) < 0:
                return False
            at += len(piece)
        return bool(pieces) and text.startswith(pieces[0]) and text.endswith(last, at)

    return covers(first, second) or covers(second, first)


def _is_safe_to_print(exc: Exception) -> bool:
    """Return whether printing it is safe.

    For a Unicode error, CPython reads ``object[start]`` unchecked, and can crash.
    """
    if not isinstance(exc, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        return True
    text = bytes if isinstance(exc, UnicodeDecodeError) else str
    return isinstance(exc.object, text) and exc.start >= 0

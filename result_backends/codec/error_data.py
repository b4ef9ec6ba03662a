"""Turning an exception into plain data, in bounded time.

docs/storage-format.md describes that data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from result_backends.codec import parts, stand_ins, subclasses
from result_backends.codec.exceptions import attributes_of, builtin_base, slots
from result_backends.codec.parts import COLLECTIONS
from result_backends.codec.printing import PassThrough, is_too_large_to_print, printed, sketched
from result_backends.codec.secret_texts import holds_secrets
from result_backends.codec.values import is_registered
from result_backends.errors import RemoteError

#: How deep exceptions are followed into each other, and a value into its parts.
_DEEPEST, _DEEPEST_PART = 8, 24
#: The least that an exception, and each of its arguments and attributes, take besides their data.
_OUTLINE_BYTES, _FIELD_BYTES = 40, 6

_SCALARS = {str, bytes, int, float, bool, type(None)}

Field = list[Any]
#: The kinds of field that hold pairs of a name and a field.
NAMED_PARTS = "dict", "headers", "object", "response"


def as_plain(kind: str, value: Any) -> Any:
    """Return a field that is stored in parts as one value."""
    if kind == "items":
        return [as_plain(*field) for field in value[1]]
    if kind in NAMED_PARTS:
        return {key: as_plain(*field) for key, field in value}
    if kind == "subclass":
        return as_plain(*value[2])
    return value if kind in ("value", "repr", "path") else f"<{kind}>"


def outline(
    exc: BaseException, message: str | None = None, pass_through: PassThrough = ()
) -> dict[str, Any]:
    """An exception's class and message, with the message as its only argument."""
    if stored := vars(exc).get(stand_ins.DATA):
        module, name, shown = stored["module"], stored["type"], str(stored["message"])
    elif isinstance(exc, RemoteError) and "module" in vars(exc):
        module, name, shown = exc.module, exc.name, exc.message
    else:
        module, name = str(type(exc).__module__), type(exc).__qualname__
        shown = sketched(str, exc, pass_through) if message is None else message
    shown = shown if message is None else message
    return {"module": module, "type": name, "message": shown, "args": [["value", shown]]}


class NoRoom(Exception):
    """The description would be larger than a failure may be."""


class Describer:
    """Describes one failure. Its work is bounded by ``room``, the bytes that the result may take.

    ``stored_size(value, most)`` is None for a value that cannot be stored, and may stop counting
    above ``most``. Unless it is ``thorough``, such attributes are simply left out.
    """

    def __init__(
        self,
        stored_size: Callable[[Any, int], int | None],
        room: int,
        pass_through: PassThrough,
        thorough: bool,
    ) -> None:
        self._stored_size = stored_size
        self._room = room
        self._pass_through = pass_through
        self._thorough = thorough
        #: The ids of the exception that is being described, after those that hold it.
        self._path: list[int] = []

    def describe(self, exc: BaseException, message: str | None = None) -> dict[str, Any]:
        self._spend(_OUTLINE_BYTES)
        if isinstance(exc, RemoteError):
            data: dict[str, Any] = vars(exc).get(stand_ins.DATA) or outline(exc)
            self._spend(self._stored_size(data, self._room) or 0)
            return data
        data = outline(exc, self._text(str, exc) if message is None else message)
        self._path.append(id(exc))
        data |= self._contents(exc, data["message"])
        self._path.pop()
        return data

    def _contents(self, exc: BaseException, message: str) -> dict[str, Any]:
        # A built-in keeps some arguments outside args, such as OSError's filename.
        _, arguments, *state = builtin_base(type(exc)).__reduce__(exc)
        if isinstance(exc, BaseExceptionGroup):
            arguments = exc.message, list(exc.exceptions)
        attributes = dict(state[0] or {}) if state else {}
        attributes.update(
            (name, getattr(exc, name)) for name in slots(type(exc)) if hasattr(exc, name)
        )
        data: dict[str, Any] = {"args": [self._argument(value, message) for value in exc.args]}
        if any(type(value) not in (str, int, float, type(None)) for value in exc.args):
            alone = len(exc.args) == 1 and not isinstance(exc, KeyError)
            data["reprs"] = [self._shown(str if alone else repr, arg, message) for arg in exc.args]
        if arguments is not exc.args:
            data["init"] = [self._argument(value, message) for value in arguments]
        attributes |= self._quietly(partial(parts.plural_message, attributes)) or {}
        fields = {name: self._field(item) for name, item in attributes.items() if type(name) is str}
        data["attributes"] = {name: field for name, field in fields.items() if field}
        if self._thorough:
            left_out = {name: attributes[name] for name, field in fields.items() if not field}
            data |= {key: found for key, found in self._further(exc, left_out).items() if found}
        return data

    def _further(self, exc: BaseException, left_out: dict[str, Any]) -> dict[str, Any]:
        """Return the error's optional keys: its bases, and what no plain attribute can hold."""
        cls = type(exc)
        own = [base for base in cls.__mro__ if base.__module__ != "builtins"]
        in_c = [
            name
            for base in own
            if "__slots__" not in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType | GetSetDescriptorType) and name[0] != "_"
        ]
        if left_out and any("__reduce__" in vars(base) for base in own):
            left_out |= self._quietly(partial(_as_pickled, exc, left_out)) or {}
        # An extension type that cannot be rebuilt, as Pydantic's, may list its faults.
        lists_errors = in_c and callable(getattr(cls, "errors", None))
        fixed = {name: self._quietly(partial(getattr, exc, name)) for name in in_c}
        calls = {"errors": self._quietly(getattr(exc, "errors"))} if lists_errors else {}  # noqa: B009
        return {
            "more": dict(self._named(left_out.items(), 0)),
            "fixed": dict(self._named(fixed.items(), 0)),
            "calls": dict(self._named(calls.items(), 0)),
            "bases": [[b.__module__, b.__qualname__] for b in own[1:] if issubclass(b, Exception)],
        }

    def _quietly(self, ask: Callable[[], Any]) -> Any:
        try:
            return ask()
        except self._pass_through:
            raise
        except NoRoom:
            raise
        except Exception:
            return None

    def _argument(self, value: Any, message: str) -> Field:
        field = self._field(value)
        if not field and self._thorough and self._is_storable(value):
            field = self._any_field(value, 0)
        return field or ["repr", self._shown(repr, value, message)]

    def _is_storable(self, value: Any) -> bool:
        return self._stored_size(value, self._room) is not None

    def _needs_parts(self, value: Any, depth: int) -> bool:
        """Return whether storing a value whole would lose attributes, or hide a credential."""
        keeps_types = self._thorough and depth <= _DEEPEST_PART
        todo, seen, opaque = [value], set(), []
        while todo:
            item = todo.pop()
            if type(item) in _SCALARS or id(item) in seen:
                continue
            seen.add(id(item))
            if keeps_types and (isinstance(item, Enum) or _has_attributes(item)):
                return True
            is_collection = isinstance(item, (dict, *COLLECTIONS))
            if is_collection:
                todo += item.values() if isinstance(item, dict) else item
            if not is_collection or hasattr(type(item), "_fields"):
                opaque.append(item)
        # Masking sees no names in a named tuple, or in what pickle or register_type writes.
        return bool(opaque) and holds_secrets(opaque, self._pass_through)

    def _shown(self, show: Callable[[Any], str], value: Any, message: str) -> str:
        """A request's text may quote its credentials, so it is kept only if the message has it."""
        text = self._text(show, value)
        is_request = self._quietly(lambda: hasattr(value, "headers"))
        return f"<{type(value).__name__}>" if is_request and text not in message else text

    def _field(self, value: Any, depth: int = 0) -> Field | None:
        self._spend(_FIELD_BYTES)  # even for one that is left out, which takes time too
        if type(value) is stand_ins.Headers:
            return None  # it would come back as a plain dict
        errors = value if isinstance(value, list | tuple) else [value]
        if not errors or not all(isinstance(item, BaseException) for item in errors):
            size = self._stored_size(value, self._room)
            if size is None or (size <= self._room and self._needs_parts(value, depth)):
                return None
            self._spend(size)
            return ["value", value]
        if len(self._path) > _DEEPEST or any(id(item) in self._path for item in errors):
            return None
        nested = [self.describe(item) for item in errors]
        if errors is not value:
            return ["error", nested[0]]
        return ["list" if isinstance(value, list) else "tuple", nested]

    def _named(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[tuple[Any, Field]]:
        fields = ((name, self._any_field(item, depth, name)) for name, item in pairs)
        return [(name, field) for name, field in fields if field and type(name) in (str, int)]

    def _any_field(self, value: Any, depth: int, name: object = None) -> Field | None:
        """``_field``, or else as much of the value as its kind allows."""
        if id(value) in self._path:
            return ["holder", self._path[::-1].index(id(value))]
        # Collections go part by part, even if storable, so that headers come back as such.
        by_parts = isinstance(value, dict | list | tuple) and depth <= _DEEPEST_PART
        self._spend(_FIELD_BYTES)
        field = None if by_parts else self._field(value, depth)
        if field or depth > _DEEPEST_PART or isinstance(value, BaseException):
            return field
        found: Field | None = self._quietly(partial(self._by_kind, value, depth + 1, name))
        return found or (["repr", self._text(repr, value)] if depth and name is None else None)

    def _by_kind(self, value: Any, depth: int, name: object) -> Field | None:
        if isinstance(value, Enum):
            plain = [subclasses.plain_value(value)] if isinstance(value, str | int | float) else []
            return ["enum", [type(value).__module__, type(value).__qualname__, value.name, *plain]]
        if _has_attributes(value):
            return self._subclass(value, depth, name)
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if (text := parts.text_of(value)) is not None:
            return self._field(text)
        if named := parts.named_parts(value, name):
            return [named[0], self._pairs(named[1], depth)]
        for kind in COLLECTIONS:
            if isinstance(value, kind):
                items = [self._any_field(item, depth) or ["value", None] for item in value]
                return ["items", [kind.__name__, items]]
        if self._is_storable(value):  # but for a credential in it
            return ["object", self._pairs(attributes_of(value), depth)]
        return None

    def _subclass(self, value: Any, depth: int, name: object) -> Field | None:
        """Describe it as its plain type if an attribute is lost, which its methods could miss."""
        plain = self._any_field(subclasses.plain_value(value), depth - 1, name)
        attributes = attributes_of(value)
        pairs = self._pairs(attributes, depth)
        if not plain or len(pairs) < len(attributes):
            return plain
        return ["subclass", [type(value).__module__, type(value).__qualname__, plain, pairs]]

    def _pairs(self, named: dict[Any, Any], depth: int) -> list[Any]:
        return [list(pair) for pair in self._named(named.items(), depth)]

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


def _has_attributes(value: Any) -> bool:
    """Return whether it is of a subclass of a plain type, and holds more than that type does."""
    kind = type(value)
    return bool(subclasses.plain_base(kind) and not is_registered(kind) and attributes_of(value))


def _as_pickled(exc: BaseException, names: Iterable[str]) -> dict[str, Any]:
    """A class that pickles itself may have a plainer form for what cannot be stored."""
    state: Any = exc.__reduce__()[2]
    return {name: state[name] for name in names if name in state}

"""A digest of a call's arguments that is the same in every process and release, for ``once``."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from result_backends.codec import plain, values
from result_backends.codec.printing import printed

#: A whole number below this is written as an integer, whatever its type.
_LARGE = 10**30


def fingerprint(task_id: str, call: inspect.BoundArguments) -> str:
    """Return text that is equal for equal arguments. Raises ``TypeError`` if it cannot tell.

    An argument that has its default is left out, so that a function may gain such a parameter.
    """
    digests, parts = _Digests(), {}
    for name, value, default in _arguments(call):
        if value is default or name.startswith("_") or (name == "self" and not _is_value(value)):
            continue
        try:
            parts[name] = digests.of(value)
        except (TypeError, RecursionError) as exc:
            raise TypeError(
                f"cannot compare the argument {name!r} of {task_id!r} with another call's "
                f"({printed(str, exc)}). To leave it out, name the parameter _{name}."
            ) from None
        with suppress(TypeError, RecursionError):
            if parts[name] == digests.of(default):
                del parts[name]
    return _hash(task_id, (digests.of(name) + parts[name] for name in sorted(parts))).hex()


def _is_value(instance: object) -> bool:
    """Return whether this stands for a value or a row, and is no service whose state changes."""
    kind: Any = type(instance)
    is_frozen = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return is_frozen or _row_identity(instance) is not None


def _arguments(call: inspect.BoundArguments) -> Iterator[tuple[str, Any, Any]]:
    """Yield each argument's name, value and default."""
    for name, value in call.arguments.items():
        parameter = call.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from ((key, item, parameter.empty) for key, item in value.items())
        else:
            yield (
                name,
                value,
                () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default,
            )


def _hash(kind: str, parts: Iterable[bytes] = ()) -> bytes:
    start = kind.encode(errors="surrogatepass") + b"\n"
    return hashlib.blake2b(start + b"".join(parts), digest_size=16).digest()


class _Digests:
    """Walks values, each part once however often it is shared."""

    def __init__(self) -> None:
        #: By ``id``, with the value itself, so that no other gets that id.
        self._known: dict[int, tuple[bytes, object]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, str):
            return _hash("text", [str.encode(value, errors="surrogatepass")])
        if value is None or isinstance(value, bool):
            return _hash(str(value))
        if isinstance(value, int | float | Decimal | numbers.Integral):
            return _hash(f"number {_number(value)}")
        if isinstance(value, bytes | bytearray | memoryview):
            return _hash("bytes", [bytes(value)])
        if id(value) not in self._known:
            self._known[id(value)] = _hash("itself"), value
            self._known[id(value)] = self._of_object(value), value
        return self._known[id(value)][0]

    def _of_object(self, value: Any) -> bytes:
        if isinstance(value, Mapping):
            return _hash("map", sorted(self.of(key) + self.of(item) for key, item in _items(value)))
        if isinstance(value, Set):
            return _hash("set", sorted(map(self.of, value)))
        if isinstance(value, Sequence) and not isinstance(value, range):
            return _hash("list", map(self.of, value))
        if isinstance(value, PurePath):
            return self.of(value.as_posix())
        if isinstance(value, datetime) and value.tzinfo:
            return _hash(f"moment {value.astimezone(UTC)}")
        if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            return _hash("named", [self.of(_name_and_owner(value))])
        return _hash(value.__class__.__qualname__, [self.of(_contents(value))])


def _number(value: Any) -> str:
    """Return text that is the same for 5, 5.0 and Decimal("5.00")."""
    exact = int(value) if isinstance(value, int | numbers.Integral) else Decimal(str(value))
    if isinstance(exact, Decimal) and not exact.is_finite():
        return str(exact)
    if -_LARGE < exact < _LARGE and exact == int(exact):
        return str(int(exact))
    sign, digits, _ = (exact := Decimal(exact)).as_tuple()
    return f"{sign} {bytes(digits).rstrip(bytes(1)).hex()} {exact.adjusted()}"


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a mapping's items. Those of a web framework's form or query hide repeated keys."""
    if hasattr(type(value), "getlist"):
        return ((key, value.getlist(key)) for key in dict.fromkeys(value))
    items: Iterable[tuple[Any, Any]] = value.items()
    return items


def _name_and_owner(named: Any) -> list[Any]:
    name = getattr(named, "__qualname__", named.__name__)
    if "<" in name and inspect.isroutine(named):
        raise TypeError(f"{name} has no name of its own")
    module = getattr(named, "__module__", None) if inspect.isroutine(named) else None
    return [module, name, getattr(named, "__self__", None)]


def _contents(value: Any) -> Any:
    """Return what an object is compared by."""
    if isinstance(value, enum.Enum):
        return value.value
    if (identity := _row_identity(value)) is not None:
        return identity
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    if (fields := plain.fields_of(value)) is not None:
        return fields
    if plain.is_secret(value):
        return value.get_secret_value()
    with suppress(TypeError, ValueError):
        return values.dumps(value)
    reduced: str | tuple[Any, ...] = value.__reduce_ex__(4)  # which is what pickle would keep
    if isinstance(reduced, str):
        return reduced
    _, arguments, state, items, pairs, *_ = [*reduced, None, None, None]
    if isinstance(state, dict):
        state = {key: item for key, item in state.items() if not _is_cached(type(value), key)}
    arguments = [each for each in arguments if each is not type(value)]  # which may be moved
    return [arguments, state or None, list(items or ()), list(pairs or ())]


def _is_cached(kind: type, name: object) -> bool:
    return type(getattr(kind, str(name), None)).__name__ == "cached_property"


def _row_identity(value: Any) -> Any:
    """Return the primary key of a saved Django or SQLAlchemy row, whose fields may change."""
    if (django := sys.modules.get("django.db.models")) and isinstance(value, django.Model):
        return value.pk
    if alchemy := sys.modules.get("sqlalchemy.orm") and sys.modules["sqlalchemy"]:
        return getattr(alchemy.inspect(value, raiseerr=False), "identity", None)
    return None

"""A digest of a call's arguments that is the same in every process, for ``once``."""

from __future__ import annotations

import enum
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from result_backends.codec import plain, values
from result_backends.codec.printing import printed

#: These stand for who is called, and not for what is asked.
_RECEIVERS = "self", "cls"


def fingerprint(task_id: str, arguments: Mapping[str, Any]) -> str:
    """Return text that is equal for equal arguments. Raises ``TypeError`` if it cannot tell."""
    digests, parts = _Digests(), []
    for name in sorted(arguments):
        if name in _RECEIVERS or name.startswith("_"):
            continue
        try:
            parts.append(digests.of([name, arguments[name]]))
        except (TypeError, RecursionError) as exc:
            raise TypeError(
                f"cannot compare the argument {name!r} of {task_id!r} with another call's "
                f"({printed(str, exc)}). To leave it out, name the parameter _{name}."
            ) from None
    return _hash(task_id, parts).hex()


def _hash(kind: str, parts: Iterable[bytes]) -> bytes:
    hasher = hashlib.blake2b(kind.encode(errors="surrogatepass") + b"\n", digest_size=16)
    for part in parts:
        hasher.update(part)
    return hasher.digest()


class _Digests:
    """Walks values, each part once however often it is shared."""

    def __init__(self) -> None:
        #: By ``id``, with the value itself, so that no other gets that id.
        self._known: dict[int, tuple[bytes, object]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, enum.Enum):
            return self.of(value.value)
        if value is None or isinstance(value, bool):
            return _hash(str(value), ())
        if isinstance(value, str):
            return _hash("text", [str.encode(value, errors="surrogatepass")])
        if isinstance(value, bytes | bytearray | memoryview):
            return _hash("bytes", [bytes(value)])
        if isinstance(value, numbers.Integral | float | Decimal):
            return _hash(f"number {_number(value)}", ())
        if id(value) not in self._known:
            self._known[id(value)] = b"itself", value
            self._known[id(value)] = self._of_object(value), value
        return self._known[id(value)][0]

    def _of_object(self, value: Any) -> bytes:
        if isinstance(value, Mapping):
            return _hash("map", sorted(self.of(k) + self.of(item) for k, item in value.items()))
        if isinstance(value, Set):
            return _hash("set", sorted(map(self.of, value)))
        if isinstance(value, Sequence) and not isinstance(value, range):
            return _hash("list", map(self.of, value))
        if isinstance(value, PurePath):
            return self.of(value.as_posix())
        if isinstance(value, datetime) and value.tzinfo:
            return _hash(f"moment {value.astimezone(UTC)}", ())
        if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            return _hash(f"named {getattr(value, '__qualname__', value.__name__)}", ())
        return _hash(value.__class__.__qualname__, [self.of(_contents(value))])


def _contents(value: Any) -> Any:
    """Return what an object is compared by."""
    if (identity := _row_identity(value)) is not None:
        return identity
    if (fields := plain.fields_of(value)) is not None:
        return fields
    if plain.is_secret(value):
        return value.get_secret_value()
    with suppress(TypeError, ValueError):
        return values.dumps(value)
    if isinstance(state := value.__reduce_ex__(4), str):  # which is what pickle would keep
        return state
    return [*state[1:3], *(list(items or ()) for items in state[3:5])]


def _row_identity(value: Any) -> Any:
    """Return the primary key of a saved Django or SQLAlchemy row, whose fields may change."""
    if (django := sys.modules.get("django.db.models")) and isinstance(value, django.Model):
        return value.pk
    if alchemy := sys.modules.get("sqlalchemy.orm") and sys.modules["sqlalchemy"]:
        return getattr(alchemy.inspect(value, raiseerr=False), "identity", None)
    return None


def _number(value: Any) -> str:
    """Return text that is the same for 5, 5.0 and Decimal("5.00")."""
    exact = Decimal(int(value) if isinstance(value, numbers.Integral) else str(value))
    if not exact.is_finite() or not exact:
        return str(exact) if exact.is_nan() or exact else "0"
    sign, digits, _ = exact.as_tuple()
    return f"{sign} {bytes(digits).rstrip(bytes(1)).hex()} {exact.adjusted()}"

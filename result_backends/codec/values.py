"""The default serializer: msgpack, with extension types for what it lacks.

A scalar is one extension value. A container is an array whose first item is an extension value
that names its type; nesting one msgpack document in another would use 40 kB of C stack a level.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from msgpack import ExtType, Packer, unpackb

from result_backends.codec import arrays, plain
from result_backends.errors import ConfigurationError

T = TypeVar("T")

# These numbers are part of the storage format.
_CONTAINER, _REGISTERED, _INT, _DATETIME, _DATE, _TIME, _TIMEDELTA, _DECIMAL, _UUID = range(1, 10)

_CONTAINERS: dict[bytes, Any] = {b"t": tuple, b"s": set, b"f": frozenset}
_CONTAINER_TAGS = [(kind, ExtType(_CONTAINER, tag)) for tag, kind in _CONTAINERS.items()]
# Each makes the exact base type, whatever a subclass such as an enum overrides.
_BASES: list[tuple[type, Callable[[Any], Any]]] = [
    (dict, lambda value: dict(value.items())),
    (list, list),
    (str, str.__str__),
    (float, float.__float__),
    (bytes, lambda value: bytes(memoryview(value))),
    (bytearray, lambda value: bytes(memoryview(value))),
]

_encoders: dict[type, tuple[ExtType, Callable[[Any], Any]]] = {}
_decoders: dict[str, Callable[[Any], Any]] = {}

#: Turns a value of an unknown type into a storable one, or raises TypeError.
Fallback = Callable[[Any], Any]


def register_type(
    cls: type[T], name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Teach the default serializer a type, in every process that writes or reads it.

    ``encode`` returns any storable value, and ``decode`` gets that value back. ``name`` is
    stored with it, so keep it stable.
    """
    if not (isinstance(cls, type) and isinstance(name, str) and name):
        raise ConfigurationError("register_type takes a class, then the name to store it under")
    if not (callable(encode) and callable(decode)):
        raise ConfigurationError(f"register_type needs two functions for {name!r}")
    tag = ExtType(_REGISTERED, name.encode())
    for other, (taken, _) in _encoders.items():
        # By name, so that a reloaded module may register its class again.
        if taken == tag and repr(other) != repr(cls):
            raise ConfigurationError(f"{name!r} already names {other.__qualname__}")
    _encoders[cls] = tag, encode
    _decoders[name] = decode


def is_registered(kind: type) -> bool:
    return not _encoders.keys().isdisjoint(kind.__mro__)


def _simplify(fallback: Fallback | None, hashable: set[type], value: Any) -> Any:
    """Notes in ``hashable`` the types that could be keys, and that it makes dicts or lists of."""
    for cls in type(value).__mro__:
        if cls in _encoders:
            tag, encode = _encoders[cls]
            return [tag, encode(value)]
    for kind, tag in _CONTAINER_TAGS:
        if isinstance(value, kind):
            return [tag, *value]
    if isinstance(value, int):
        number = int.__index__(value)
        if -(2**63) <= number < 2**64:
            return number
        return ExtType(_INT, number.to_bytes(number.bit_length() // 8 + 1, signed=True))
    if isinstance(value, datetime):
        if value != value:  # pandas.NaT, which would come back as a day in the year 1
            raise TypeError(f"{value!r} is not a time. Store None in its place")
        return ExtType(_DATETIME, _clock_text(datetime.isoformat(value), value))
    if isinstance(value, date):
        return ExtType(_DATE, date.isoformat(value).encode())
    if isinstance(value, time):
        return ExtType(_TIME, _clock_text(time.isoformat(value), value))
    if isinstance(value, timedelta):
        return ExtType(_TIMEDELTA, b"%d %d %d" % (value.days, value.seconds, value.microseconds))
    if isinstance(value, Decimal):
        return ExtType(_DECIMAL, Decimal.__str__(value).encode())
    if isinstance(value, UUID):
        return ExtType(_UUID, value.bytes)
    for kind, convert in _BASES:
        if isinstance(value, kind):
            if kind in (dict, list) and isinstance(value, Hashable):
                hashable.add(type(value))
            return convert(value)
    parts = _stand_in(value, fallback)
    if isinstance(value, Hashable) and isinstance(parts[0], dict | list):
        hashable.add(type(value))
    # Tagged, because msgpack asks about each value once and this one may need more.
    return [ExtType(_CONTAINER, b"="), *parts]


def _stand_in(value: Any, fallback: Fallback | None) -> Sequence[Any]:
    if fallback is not None:
        with suppress(TypeError):
            return [fallback(value)]
    parts = arrays.split(value) if plain.converting.get() else None
    return parts or [plain.as_data(value)]


def _clock_text(iso: str, value: datetime | time) -> bytes:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return f"{iso} {value.fold} {zone or ''}".encode()


def _read_clock(cls: type[datetime] | type[time], data: bytes) -> datetime | time:
    iso, fold, key = data.decode().split(" ", 2)
    value = cls.fromisoformat(iso)
    zone: tzinfo | None = value.tzinfo
    if zone is not None and (fraction := iso[-16:]).startswith(("+00:00:00.", "-00:00:00.")):
        # fromisoformat reads an offset of under a second as UTC.
        zone = timezone(timedelta(microseconds=int(fraction[0] + fraction[10:])))
    if key:
        with suppress(KeyError):  # without that zone's data, the stored offset serves
            zone = ZoneInfo(key)
    return value.replace(tzinfo=zone, fold=int(fold))


_SCALARS: dict[int, Callable[[bytes], Any]] = {
    _INT: partial(int.from_bytes, signed=True),
    _DATETIME: partial(_read_clock, datetime),
    _DATE: lambda data: date.fromisoformat(data.decode()),
    _TIME: partial(_read_clock, time),
    _TIMEDELTA: lambda data: timedelta(*map(int, data.split())),
    _DECIMAL: lambda data: Decimal(data.decode()),
    _UUID: lambda data: UUID(bytes=data),
}


class _Tag(NamedTuple):
    build: Callable[[list[Any]], Any]


class _HasContainers(Exception):
    """Ends the quick reading, which does not look at arrays."""


def _read_scalar(code: int, data: bytes) -> Any:
    if code not in _SCALARS:
        raise _HasContainers
    return _SCALARS[code](data)


def _stood_for(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else arrays.join(items[0], items[1])


def _read_extension(lenient: bool, code: int, data: bytes) -> Any:
    if code == _CONTAINER:
        return _Tag(_stood_for if data == b"=" else _CONTAINERS[data])
    if code == _REGISTERED:
        name = data.decode()
        if name not in _decoders and lenient:
            return _Tag(lambda items: items[0])
        if name not in _decoders:
            raise LookupError(f"it holds a {name!r}; call register_type() for it in this process")
        return _Tag(lambda items: _decoders[name](items[0]))
    if code not in _SCALARS:
        raise ValueError(f"unknown msgpack extension type {code}")
    return _SCALARS[code](data)


def _read_array(items: list[Any]) -> Any:
    return items[0].build(items[1:]) if items and type(items[0]) is _Tag else items


#: Idle packers, by their fallback. Making one costs more than packing a small value.
_packers: defaultdict[Fallback | None, list[tuple[Packer, set[type]]]] = defaultdict(list)
#: A packer keeps its buffer, so one that has written more bytes than this is let go.
_SMALL = 16_384


def dumps(value: Any, fallback: Fallback | None = None) -> bytes:
    idle = _packers[fallback]
    try:
        packer, hashable = idle.pop()
    except IndexError:
        hashable = set()
        packer = Packer(
            default=partial(_simplify, fallback, hashable),
            strict_types=True,
            unicode_errors="surrogatepass",
            buf_size=1024,
        )
    try:
        # In a list, which is then cut off, as msgpack writes one level deeper than it reads.
        data: bytes = packer.pack([value])[1:]
    except ValueError as exc:
        if "recursion limit" in str(exc):
            raise RecursionError from exc
        raise
    if hashable:
        _check_keys(data, hashable)
        hashable.clear()
    if len(data) <= _SMALL:
        idle.append((packer, hashable))
    return data


def _outline_extension(code: int, data: bytes) -> _Tag | None:
    """Builds containers alone. None stands for the rest, so that no decoder of a user's runs."""
    if code == _CONTAINER and data == b"=":
        return _Tag(lambda items: items[0] if len(items) == 1 else None)
    if code == _CONTAINER:
        return _Tag(_CONTAINERS[data])
    return _Tag(lambda items: None) if code == _REGISTERED else None


def _check_keys(data: bytes, converted: set[type]) -> None:
    """msgpack does not tell where a value stands, so only reading shows a dict among the keys."""
    try:
        _unpack(data, _outline_extension)
    except TypeError:
        names = ", ".join(sorted(kind.__qualname__ for kind in converted))
        raise TypeError(
            f"a set's item or a dict's key would come back as a dict or a list ({names}). "
            "Use a list, or teach that type to register_type()"
        ) from None


def loads(data: bytes, lenient: bool = False) -> Any:
    try:
        return unpackb(data, ext_hook=_read_scalar, strict_map_key=False)
    except (_HasContainers, UnicodeDecodeError):  # the second is a lone surrogate
        pass
    return _unpack(data, partial(_read_extension, lenient))


def _unpack(data: bytes, read_extension: Callable[[int, bytes], Any]) -> Any:
    return unpackb(
        data,
        ext_hook=read_extension,
        list_hook=_read_array,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )

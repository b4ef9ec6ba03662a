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

from msgpack import ExtType, Packer, unpackb

from result_backends.codec import arrays, instances, plain, zones
from result_backends.errors import ConfigurationError

T = TypeVar("T")

# These numbers are part of the storage format.
_CONTAINER, _REGISTERED, _INT, _DATETIME, _DATE, _TIME, _TIMEDELTA, _DECIMAL, _UUID = range(1, 10)

_CONTAINERS: dict[bytes, Any] = {b"t": tuple, b"s": set, b"f": frozenset}
_CONTAINER_TAGS = [(kind, ExtType(_CONTAINER, tag)) for tag, kind in _CONTAINERS.items()]
_STANDS_FOR = ExtType(_CONTAINER, b"=")
_OWN_TYPES = {*_CONTAINERS.values(), int, datetime, date, time, timedelta, Decimal, UUID}
_BUILT_IN_EQUALITY = {kind.__eq__ for kind in (*_OWN_TYPES, list, str, float, bytes)}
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
#: Makes a value of the data that stands for it, and of the hint or label that follows, if any.
Join = Callable[[Any, list[Any] | None], Any]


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
    """Notes in ``hashable`` the types that could be keys, and that come back as something else."""
    kind = type(value)
    for cls in kind.__mro__:
        if cls in _encoders:
            tag, encode = _encoders[cls]
            return [tag, encode(value)]
    if (simple := _as_built_in(value)) is None:
        parts = _stand_in(value, fallback)
    elif kind in _OWN_TYPES or _equals_its_base(value, simple):
        if isinstance(value, dict | list) and isinstance(value, Hashable):
            hashable.add(kind)
        return simple
    elif not (parts := (plain.converting.get() and arrays.split(value)) or ()):
        raise TypeError(
            f"a {kind.__qualname__} does not equal the built-in value that it would come back "
            "as. Convert it, or teach it to register_type()"
        )
    if isinstance(value, Hashable) and not _is_array(parts) and kind is not instances.Labelled:
        hashable.add(kind)
    # Tagged, because msgpack asks about each value once and this one may need more.
    return [_STANDS_FOR, *parts]


def _as_built_in(value: Any) -> Any:
    """Return what to pack for a value of one of the format's types or a subclass, else None."""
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
            return convert(value)
    return None


def _equals_its_base(value: Any, simple: Any) -> bool:
    """Return whether an instance of a subclass equals what would be read from its packed form."""
    if not isinstance(value, dict) and type(value).__eq__ in _BUILT_IN_EQUALITY:
        return True  # whereas a dict's items() need not be all that it holds
    if isinstance(simple, ExtType):
        simple = _SCALARS[simple.code](simple.data)
        if isinstance(value, datetime):  # == is False across zones in a repeated hour
            is_same_key = not value.fold or hash(value) == hash(simple)
            return is_same_key and bool(value.replace(tzinfo=None) == simple.replace(tzinfo=None))
    elif isinstance(value, tuple | set | frozenset):
        simple = _CONTAINERS[simple[0].data](simple[1:])
    return bool(value == simple or (isinstance(simple, float) and simple != simple))


def _stand_in(value: Any, fallback: Fallback | None) -> Sequence[Any]:
    if fallback is not None and type(value) is not instances.Labelled:
        with suppress(TypeError):
            return [fallback(value)]
    if not plain.converting.get() or plain.is_lazy_text(value):
        return [plain.as_data(value)]
    if type(value) is not instances.Labelled:
        if parts := arrays.split(value):
            return parts
        value = instances.labelled(value)
    return [value.data, list(value.label)]


def _clock_text(iso: str, value: datetime | time) -> bytes:
    zone = value.tzinfo
    if zone is None or type(zone) is timezone:
        return f"{iso} {value.fold} ".encode()
    name = zones.name_of(zone)
    if not name and isinstance(value, datetime) and _is_ambiguous(value):
        raise TypeError(
            f"{iso} is in an hour that {zone!r} repeats or skips, and that zone has no name to "
            "store. Give astimezone() a ZoneInfo or UTC"
        )
    return f"{iso} {value.fold} {name or ''}".encode()


def _is_ambiguous(value: datetime) -> bool:
    """Return whether its offset depends on ``fold``. Such a time equals none in another zone."""
    clock = datetime.combine(value.date(), value.timetz())  # a subclass has its own replace()
    return clock.replace(fold=0).utcoffset() != clock.replace(fold=1).utcoffset()


def _read_clock(cls: type[datetime] | type[time], data: bytes) -> datetime | time:
    iso, fold, key = data.decode().split(" ", 2)
    value = cls.fromisoformat(iso)
    zone: tzinfo | None = value.tzinfo
    if zone is not None and (fraction := iso[-16:]).startswith(("+00:00:00.", "-00:00:00.")):
        # fromisoformat reads an offset of under a second as UTC.
        zone = timezone(timedelta(microseconds=int(fraction[0] + fraction[10:])))
    if key:
        zone = zones.named(key) or zone  # without that zone's data, the stored offset serves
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


def _stood_for(lenient: bool, join: Join | None, items: list[Any]) -> Any:
    data, hint = items[0], items[1] if len(items) > 1 else None
    return join(data, hint) if join else arrays.join(data, hint, lenient)


def _read_extension(lenient: bool, join: Join | None, code: int, data: bytes) -> Any:
    if code == _CONTAINER and data == b"=":
        return _Tag(partial(_stood_for, lenient, join))
    if code == _CONTAINER:
        return _Tag(_CONTAINERS[data])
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


def _outline_extension(code: int, data: bytes) -> Any:
    """Builds containers alone, so that no decoder of a user's runs."""
    if code == _CONTAINER and data == b"=":
        return _Tag(lambda items: object() if _is_array(items) else items[0])
    if code == _CONTAINER:
        return _Tag(partial(_without_loss, _CONTAINERS[data]))
    return _Tag(lambda items: object()) if code == _REGISTERED else _SCALARS[code](data)


def _is_array(parts: Sequence[Any]) -> bool:
    """Return whether these stand for a value of NumPy's or pandas', which comes back as itself."""
    return len(parts) > 1 and parts[1][0] not in instances.CONTENTS


def _without_loss(kind: Any, items: list[Any]) -> Any:
    collection = kind(items)
    if len(collection) < len(items):
        raise KeyError
    return collection


def _check_keys(data: bytes, converted: set[type]) -> None:
    """msgpack does not tell where a value stands, so only reading shows which are keys."""
    try:
        _unpack(data, _outline_extension, object_pairs_hook=partial(_without_loss, dict))
    except (TypeError, KeyError) as exc:
        names = ", ".join(sorted(kind.__qualname__ for kind in converted))
        what = "a dict or a list" if isinstance(exc, TypeError) else "another that it has already"
        raise TypeError(
            f"a set's item or a dict's key would come back as {what} ({names}). "
            "Use a list, or teach that type to register_type()"
        ) from None


def loads(data: bytes, lenient: bool = False, join: Join | None = None) -> Any:
    try:
        return unpackb(data, ext_hook=_read_scalar, strict_map_key=False)
    except (_HasContainers, UnicodeDecodeError):  # the second is a lone surrogate
        pass
    return _unpack(data, partial(_read_extension, lenient, join))


def _unpack(data: bytes, read_extension: Callable[[int, bytes], Any], **hooks: Any) -> Any:
    return unpackb(
        data,
        ext_hook=read_extension,
        list_hook=_read_array,
        strict_map_key=False,
        unicode_errors="surrogatepass",
        **hooks,
    )

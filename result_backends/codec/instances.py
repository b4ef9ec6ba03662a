"""Dataclasses, models, enums and paths, each as plain data and a label that names its class.

``result`` passes over the labels. With them, ``unwrap`` can tell whether it has the same value.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import re
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from result_backends.codec import plain
from result_backends.codec.equality import same, state_of

#: What the data is: the instance's fields as they are; some other form that its class reads; less
#: than it held; or a secret's mask. These words are part of the storage format.
Content = Literal["fields", "form", "part", "mask"]
CONTENTS = get_args(Content)
#: A name in an annotation, without its module. Versions of Python spell a union differently.
_TYPE_NAME = re.compile(r"\b(?!(?:class|Optional|Union|None|NoneType)\b)[^\W\d]\w*+(?!\.)")


class Label(NamedTuple):
    content: Content
    class_name: str
    #: A checksum of the module's name, to tell classes of one name apart.
    module: int
    #: A checksum of the fields' types, to tell whether the class has changed since.
    types: int


@dataclasses.dataclass(frozen=True, slots=True)
class Labelled:
    """Data that stands for an instance. Without a label, its writer did not say of what class."""

    data: Any
    label: Label | None


def label_of(kind: type, content: Content) -> Label:
    return Label(content, kind.__name__, _checksum(kind.__module__), _checksum_of_types(kind))


def has_same_types(kind: type, label: Label) -> bool:
    """Return whether a class annotates its fields as the labelled one did."""
    return _checksum_of_types(kind) == label.types


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode()) & 0xFFFF


@lru_cache(256)
def _checksum_of_types(kind: Any) -> int:
    # Pydantic makes a class of its own for Page[int], and takes it for a Page.
    kind = getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind
    if dataclasses.is_dataclass(kind):
        types = {field.name: field.type for field in dataclasses.fields(kind)}
    elif hasattr(kind, "__attrs_attrs__"):
        types = {field.name: field.type for field in kind.__attrs_attrs__}
    else:
        fields = getattr(kind, "__pydantic_fields__", {})
        types = {name: field.annotation for name, field in fields.items()}
    names = [(name, sorted(_TYPE_NAME.findall(repr(types[name])))) for name in sorted(types)]
    return _checksum(repr(names)) if names else 0


def labelled(value: Any) -> Labelled:
    """Convert one level of a value. Raises ``TypeError`` for a type that has no plain form."""
    data = plain.as_data(value)
    content: Content
    if plain.is_model(value):
        with suppress(_NotItsFields):
            return _labelled_fields(value, data)
        content = "form" if _is_read_back(value, data) else "part"
    elif plain.is_secret(value):
        content = "mask" if data else "form"
    else:
        has_fields = isinstance(data, dict) and not isinstance(value, enum.Enum)
        content = "fields" if has_fields else "form"
    return Labelled(data, label_of(type(value), content))


def whole_data(value: Any) -> Any:
    """Convert one level of a value for a format without labels, which can admit to no loss."""
    data = plain.as_data(value)
    if plain.is_model(value):
        try:
            _labelled_fields(value, data)
        except _NotItsFields:
            if not _is_read_back(value, data):
                raise not_whole(value) from None
    return data


def not_whole(value: Any) -> ValueError:
    return ValueError(
        f"a {type(value).__name__} would not come back equal from its plain data. Return that "
        "data in its place, or choose another serializer"
    )


class _NotItsFields(Exception):
    """A model's dump has left out or changed something that the model holds."""


def _labelled_fields(value: Any, dump: Any) -> Labelled:
    """Label an instance in a model's dump, which has made dicts of them all."""
    fields = state_of(value)
    if getattr(value, "__pydantic_root_model__", False) and not plain.private_of(value):
        return Labelled(_with_labels(value.root, dump), label_of(type(value), "form"))
    return Labelled(_with_labels(fields, dump), label_of(type(value), "fields"))


def _with_labels(value: Any, dump: Any) -> Any:
    if value is dump:
        return dump
    if isinstance(value, dict) and isinstance(dump, dict) and value.keys() == dump.keys():
        return {key: _with_labels(value[key], item) for key, item in dump.items()}
    for kind in list, tuple:
        if isinstance(value, kind) and isinstance(dump, kind) and len(value) == len(dump):
            return kind(map(_with_labels, value, dump))
    if plain.fields_of(value) is not None:
        return _labelled_fields(value, dump)
    if not same(value, dump):
        raise _NotItsFields
    return dump


def _is_read_back(model: Any, dump: Any) -> bool:
    """Return whether its class makes an equal model of that dump, hidden state included."""
    for options in {"by_name": True, "by_alias": False}, {}:
        # Its validators may raise anything, and may change what they are given.
        with suppress(Exception):
            if same(type(model).model_validate(copy.deepcopy(dump), **options), model):
                return True
    return False

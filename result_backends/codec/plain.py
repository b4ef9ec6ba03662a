"""Dataclasses, models, enums and paths as plain data. No library is imported to recognise them."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

#: False while asking whether a value would come back as it is, which these would not.
converting = ContextVar("converting", default=True)
#: The modules of the URLs, addresses and secrets that a model's fields hold.
_AS_TEXT = "pydantic", "pydantic_core", "ipaddress"


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump")


def is_secret(value: Any) -> bool:
    """Return whether it is one of Pydantic's secrets, which print as a mask."""
    return hasattr(type(value), "get_secret_value")


def is_lazy_text(value: Any) -> bool:
    """Return whether it is a string that Django makes on demand, such as a translation."""
    django = sys.modules.get("django.utils.functional")
    return bool(django and isinstance(value, django.Promise) and hasattr(type(value), "casefold"))


def private_of(value: Any) -> Mapping[str, Any]:
    """Return a Pydantic model's private attributes."""
    return getattr(value, "__pydantic_private__", None) or {}


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """Return what an instance of a dataclass, an attrs class or a Pydantic model holds."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if (attributes := getattr(kind, "__attrs_attrs__", None)) is not None:
        return {field.name: getattr(value, field.name) for field in attributes}
    if not is_model(value):
        return None
    declared = kind.model_fields  # vars() has its cached properties too
    fields = {name: item for name, item in vars(value).items() if name in declared}
    return fields | (value.model_extra or {})


def left_out_of_init(value: Any) -> list[str]:
    """Return the names of an instance's fields that have ``init=False``."""
    fields: Any = getattr(type(value), "__attrs_attrs__", ())
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
    return [field.name for field in fields if not field.init]


def as_data(value: Any) -> Any:
    """One level of it. Raises ``TypeError`` for a value of any other kind."""
    kind = type(value)
    if converting.get():
        if isinstance(value, enum.Enum):
            return value.value
        if is_model(value):
            overridden = not kind.model_dump.__module__.startswith("pydantic.")
            return value.model_dump(round_trip=True, **({} if overridden else {"by_alias": False}))
        if isinstance(value, PurePath) or is_lazy_text(value):
            return str(value)
        if (fields := fields_of(value)) is not None:
            return fields
        prints = any("__str__" in vars(base) for base in kind.__mro__[:-1])
        if prints and kind.__module__.partition(".")[0] in _AS_TEXT:
            return str(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    raise TypeError(
        f"the type {name} is not storable. Convert it, teach it to "
        "register_type(), or choose another serializer"
    )

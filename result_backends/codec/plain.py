"""Dataclasses, models, enums and paths as plain data. No library is imported to recognise them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

#: False while asking whether a value would come back as it is, which these would not.
converting = ContextVar("converting", default=True)
#: The modules of the URLs, addresses and secrets that a model's fields hold.
_AS_TEXT = "pydantic", "pydantic_core", "ipaddress"


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump")


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """What an instance of a dataclass, an attrs class or a Pydantic model holds."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if (attributes := getattr(kind, "__attrs_attrs__", None)) is not None:
        return {field.name: getattr(value, field.name) for field in attributes}
    return vars(value) if _is_model(value) else None


def as_data(value: Any) -> Any:
    """One level of it. Raises ``TypeError`` for a value of any other kind."""
    kind = type(value)
    if converting.get():
        if isinstance(value, enum.Enum):
            return value.value
        if _is_model(value):
            overridden = not kind.model_dump.__module__.startswith("pydantic.")
            return value.model_dump(round_trip=True, **({} if overridden else {"by_alias": False}))
        if isinstance(value, PurePath):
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

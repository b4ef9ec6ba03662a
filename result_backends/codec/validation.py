"""Stored data as an instance of any annotation, through Pydantic."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from result_backends.errors import missing_driver

try:
    from pydantic import (
        AfterValidator,
        BaseModel,
        ConfigDict,
        RootModel,
        TypeAdapter,
        ValidationError,
    )
except ModuleNotFoundError:
    raise missing_driver("pydantic", "validation") from None

__all__ = ["MODEL_BASES", "ValidationError", "field_types", "problems_in", "validator_for"]

MODEL_BASES = BaseModel, RootModel


def problems_in(exc: ValidationError) -> str:
    """Describe what did not fit, without the inputs, which may be large or secret."""
    problems = exc.errors(include_input=False)[:5]
    return "; ".join(f"{_place(each['loc'][1:])}: {each['msg']}" for each in problems)


def _place(path: tuple[int | str, ...]) -> str:
    """Return an error's path as text.

    It leaves out our validator, by which Pydantic names an attrs member of a union.
    """
    return ".".join(str(part) for part in path if "_attrs_instance" not in str(part)) or "the value"


def validator_for(kind: Any) -> Callable[[Any], Any]:
    """Return a function that validates data into that annotation."""
    try:
        hash(kind)
    except TypeError:
        validate = _validator.__wrapped__(kind)
    else:
        validate = _validator(kind, repr(kind))  # int | str equals str | int, but differs
    return lambda value: validate((value,))[0]


@lru_cache(256)
def _validator(kind: Any, spelling: str = "") -> Callable[[Any], Any]:
    # In a tuple, since Pydantic takes no settings beside a class that could have its own.
    wrapped: Any = types.GenericAlias(tuple, (_for_pydantic(kind),))
    adapter = TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))
    either = partial(adapter.validate_python, by_name=True)

    def by_name_first(value: Any) -> Any:
        with suppress(ValidationError):
            return either(value, by_alias=False)
        return either(value)

    return by_name_first if _aliases_clash(adapter.core_schema) else either


def _aliases_clash(schema: Any) -> bool:
    """Return whether a field's alias is another's name.

    Models are stored by name, so that must win.
    """
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_aliases_clash, schema))
    if (kind := schema.get("type")) in ("model-fields", "dataclass-args"):
        fields = schema["fields"]
        named = fields if kind == "model-fields" else {field["name"]: field for field in fields}
        for name, field in named.items():
            if any(key != name and key in named for key in _keys(field.get("validation_alias"))):
                return True
    return _aliases_clash(list(schema.values()))


def _keys(alias: Any) -> list[Any]:
    """An alias may be a path, or a choice of paths."""
    return [key for part in alias for key in _keys(part)] if isinstance(alias, list) else [alias]


def _is_attrs(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__attrs_attrs__")


def _for_pydantic(kind: Any, rivals: tuple[Any, ...] = ()) -> Any:
    """Return the type with a validator for each attrs class, which Pydantic does not know."""
    if _is_attrs(kind):
        return Annotated[Any, AfterValidator(partial(_attrs_instance, kind, rivals))]
    origin, given = get_origin(kind), get_args(kind)
    is_union = origin in (Union, types.UnionType)
    rivals = tuple(filter(_is_attrs, given)) if is_union else ()
    arguments = tuple(_for_pydantic(each, rivals) for each in given)
    if all(map(operator.is_, arguments, given)):
        return kind
    return reduce(operator.or_, arguments) if is_union else origin[arguments]


@lru_cache(256)
def field_types(kind: Any) -> dict[str, Any]:
    """Return a class's annotations by name, with those that attrs has from ``field(type=)``."""
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        return {name: field.annotation for name, field in fields.items()}
    hints = get_type_hints(kind, include_extras=True)
    for base in kind.__mro__:  # a type in quotes is looked up where its field was written
        own = [f for f in vars(base).get("__attrs_attrs__", ()) if f.init and not f.inherited]
        given = {f.name: f.type for f in own if f.type and f.name not in hints}
        holder = types.SimpleNamespace(__annotations__=given)
        module = getattr(sys.modules.get(base.__module__), "__dict__", {})
        hints |= get_type_hints(holder, module, include_extras=True)
    return hints


def _attrs_instance(kind: Any, rivals: tuple[Any, ...], data: Any) -> Any:
    """Among the ``rivals`` in a union, a class that has just the stored fields wins."""
    if isinstance(data, kind):
        return data
    if not isinstance(data, dict):
        raise ValueError(f"expected the fields of {kind.__name__}")
    fitting = [each for each in rivals if data.keys() == {f.name for f in each.__attrs_attrs__}]
    if fitting and kind not in fitting:
        raise ValueError(f"these are the fields of {fitting[0].__name__}")
    hints, fields = field_types(kind), {}
    for field in kind.__attrs_attrs__:
        if field.init and field.name in data:
            try:
                fields[field.alias] = validator_for(hints.get(field.name, Any))(data[field.name])
            except ValidationError as exc:
                raise ValueError(f"{field.name}: {exc.errors()[0]['msg']}") from None
    try:
        return kind(**fields)
    except TypeError as exc:
        raise ValueError(str(exc)) from None

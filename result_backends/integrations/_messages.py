"""Deciding whether a task's arguments may be stored. docs/secrets.md has the rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from result_backends.codec.credentials import is_credential
from result_backends.codec.masking import MASKED_ARGS, Masker
from result_backends.codec.secret_texts import holds_secrets

_BY_PLACE = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def _names_of(function: Callable[..., Any] | None, count: int) -> list[str]:
    """Return the name of the parameter for each of so many positional arguments, or else ""."""
    names, rest = list[str](), ""
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values() if function else ():
            if parameter.kind in _BY_PLACE:
                names.append(parameter.name)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
    if hasattr(function, "__wrapped__"):  # a decorator may pass arguments of its own before these
        for name in filter(is_credential, names):
            return [name] * count
    return (names + [rest] * count)[:count]


def named_arguments(
    function: Callable[..., Any] | None, args: Sequence[Any] | None, kwargs: Any
) -> list[Any]:
    """Return the arguments as dicts, in which each stands under its parameter's name."""
    args = args or ()
    by_place = zip(_names_of(function, len(args)), args, strict=True)
    return [*({name: value} for name, value in by_place), kwargs or {}]


def masked_places(
    function: Callable[..., Any] | None, args: Sequence[Any] | None
) -> dict[str, Any]:
    """Return the item of ``extra`` that tells a page which positional arguments to mask."""
    places = [
        n for n, name in enumerate(_names_of(function, len(args or ()))) if is_credential(name)
    ]
    return {MASKED_ARGS: places} if places else {}


def has_credential(
    function: Callable[..., Any] | None,
    args: Sequence[Any] | None,
    kwargs: Any,
    headers: Mapping[str, Any] | None,
) -> bool:
    """Return whether a parameter, a key at any depth or a header is named like a credential."""
    parts = [*named_arguments(function, args, kwargs), dict(headers or {})]
    try:
        return holds_secrets(parts, ()) or Masker([], ()).value(parts) is not parts
    except RecursionError:
        return True


def kept_arguments(
    function: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    headers: Mapping[str, Any],
) -> dict[str, Any] | None:
    """Return the arguments as a failure's ``extra`` keeps them, or None if they may be private."""
    if (function is None and args) or has_credential(function, args, kwargs, headers):
        return None
    return {"args": list(args), "kwargs": dict(kwargs)}

"""The task id of a call under ``once``, which is made of its function's name and its key."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import UUID

from result_backends._model import LONGEST_ID, check_text
from result_backends.retry.policy import name_of


def dotted_name(fun: Callable[..., object]) -> str:
    """Return a function's dotted name. That of a script's is the same as if it were imported."""
    name, module = name_of(fun), inspect.getmodule(fun)
    if module is None or module.__name__ not in ("__main__", "__mp_main__"):
        return name
    script = module.__spec__.name if module.__spec__ else Path(getattr(module, "__file__", "")).stem
    return f"{script}.{name}" if script else name


def caller_of(
    key: Callable[..., object], of_fun: inspect.Signature
) -> Callable[[inspect.BoundArguments], object]:
    """Return what gives ``key`` its arguments: by name if it has only the function's names."""
    own: list[inspect.Parameter] = []
    with suppress(ValueError):  # a built-in has no signature
        own += inspect.signature(key).parameters.values()
    names = [each.name for each in own if each.kind is not each.VAR_KEYWORD]
    takes_more = len(names) < len(own)
    by_place = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL
    if not own or set(names) - set(of_fun.parameters) or any(p.kind in by_place for p in own):
        return partial(_by_place, key)

    def by_name(call: inspect.BoundArguments) -> object:
        given = {**call.arguments, **call.kwargs}
        return key(**(given if takes_more else {name: given[name] for name in names}))

    return by_name


def _by_place(key: Callable[..., object], call: inspect.BoundArguments) -> object:
    try:
        return key(*call.args, **call.kwargs)
    except TypeError as exc:
        exc.add_note(f"key takes some of {', '.join(call.arguments)} by name, or else all of them")
        raise


def task_id_of(name: str, key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | int | UUID):
        raise TypeError(
            f"the key of {name} is a string, an integer or a UUID, not {type(key).__name__}"
        )
    text = str.__str__(key) if isinstance(key, str) else str(key)
    if not text.strip():
        raise ValueError(f"the key of {name} is blank, so unrelated calls would share it")
    return f"{name}:{check_text(f'the key of {name}', text, LONGEST_ID - len(name) - 1)}"

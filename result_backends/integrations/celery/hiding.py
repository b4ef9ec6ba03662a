"""Arguments that a sender hid with ``argsrepr`` or ``kwargsrepr`` stay out of the store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from celery.utils.saferepr import saferepr

from result_backends.meta import DEFAULT

#: A message's header that holds what to show in place of ``args``, ``kwargs`` or both.
HEADER = "rb_shown"
_OPENING = {"args": ("(", "["), "kwargs": ("{",)}


def mark(app: Any, body: Any, headers: dict[str, Any]) -> None:
    """Celery fills both reprs for every task, so only a sender can tell whether a user gave one."""
    if not isinstance(body, tuple):
        return  # protocol 1, which has neither
    levels = app.conf.get("task_repr_maxlevels", DEFAULT)  # since Celery 5.7
    keywords = {} if levels is DEFAULT else {"maxlevels": levels}
    sizes = app.amqp.argsrepr_maxsize, app.amqp.kwargsrepr_maxsize
    for name, value, size in zip(_OPENING, body, sizes, strict=False):
        shown = headers.get(f"{name}repr")
        if value and shown is not None and shown != saferepr(value, size, **keywords):
            headers[HEADER] = {**(headers.get(HEADER) or {}), name: shown}


def stand_ins(request: Any) -> dict[str, Any]:
    """What to store in place of the request's ``args`` and ``kwargs``, where they are hidden."""
    found = dict(getattr(request, HEADER, None) or {})
    # For a task that was never sent, Celery makes a request out of its signature.
    options = getattr(request, "options", None)
    for name, opening in _OPENING.items():
        if isinstance(options, Mapping) and options.get(f"{name}repr") is not None:
            found.setdefault(name, options[f"{name}repr"])
        # From a sender without this library, only text that Celery cannot have made is known.
        elif (shown := getattr(request, f"{name}repr", None)) and not str(shown).startswith(
            opening
        ):
            found.setdefault(name, shown)
    return {name: found[name] for name in _OPENING if name in found}


def without_arguments(signature: Mapping[str, Any]) -> dict[str, Any]:
    """Enough of a signature to fail it, with its errbacks and all that would follow it."""
    options = {name: value for name, value in signature["options"].items() if name != "link"}
    if options.get("chain"):
        options["chain"] = list(map(without_arguments, options["chain"]))
    inner = signature["kwargs"] if signature.get("subtask_type") else {}
    kwargs = {
        name: without_arguments(part)
        if isinstance(part, Mapping)
        else [*map(without_arguments, part)]
        for name, part in inner.items()
        if name in ("tasks", "header", "body") and part is not None
    }
    return {**signature, "args": (), "kwargs": kwargs, "options": options}

"""Arguments that a sender hid with ``argsrepr`` or ``kwargsrepr`` stay out of the store."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from celery.utils.functional import maybe_list
from celery.utils.saferepr import saferepr

from result_backends.codec.jsonable import jsonable
from result_backends.meta import DEFAULT

#: A message's header that holds what to show in place of ``args``, ``kwargs`` or both.
HEADER = "rb_shown"
_OPENING = {"args": ("(", "["), "kwargs": ("{",)}
_IDS = "task_id", "root_id", "parent_id", "group_id", "group_index", "reply_to"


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


def texts_shown(request: Any) -> dict[str, Any]:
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


def enough_to_fail(signature: Mapping[str, Any], redacted: Callable[[str, Any], Any]) -> Any:
    """A signature with its errbacks and all that would follow it, and none of its arguments."""

    def each(given: Any) -> Any:
        if isinstance(given, Mapping):
            return enough_to_fail(given, redacted)
        return [enough_to_fail(part, redacted) for part in given]

    given, inner = (
        signature["options"],
        signature["kwargs"] if signature.get("subtask_type") else {},
    )
    options = {name: given[name] for name in _IDS if name in given}
    options |= {name: each(given[name]) for name in ("chain", "chord") if given.get(name)}
    errbacks = maybe_list(given.get("link_error")) or ()
    options["link_error"] = [errback for errback in errbacks if _is_public(errback, redacted)]
    kwargs = {name: each(inner[name]) for name in ("tasks", "header", "body") if inner.get(name)}
    return {**signature, "args": (), "kwargs": kwargs, "options": options}


def _is_public(errback: Mapping[str, Any], redacted: Callable[[str, Any], Any]) -> bool:
    """An errback is stored with its arguments or not at all, as it could not run without them."""
    return not any(
        errback["options"].get(f"{name}repr") is not None
        or jsonable(redacted(name, errback[name])) != jsonable(errback[name])
        for name in _OPENING
        if errback[name]
    )

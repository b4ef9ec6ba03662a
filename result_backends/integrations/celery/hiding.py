"""Arguments that a sender hid with ``argsrepr`` or ``kwargsrepr`` stay out of the store."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from celery import current_app, signals
from celery.utils.functional import maybe_list
from celery.utils.saferepr import saferepr

from result_backends.codec.jsonable import jsonable
from result_backends.codec.masking import MASKED_ARGS
from result_backends.codec.secret_texts import holds_secrets
from result_backends.integrations._messages import masked_places, named_arguments
from result_backends.integrations.celery import lineage, signatures
from result_backends.integrations.celery.steps import task_named
from result_backends.urls import MASK

#: A message's header that holds what to show in place of ``args``, ``kwargs``, both or neither.
HEADER = "rb_shown"
#: An option that marks a signature which has lost its arguments, and so must never be sent.
STRIPPED = "rb_stripped"
_PARTS = "args", "kwargs"
_FEW, _PLAIN = 20, frozenset({str, int, float, bool, type(None)})
_IDS = "task_id", "root_id", "parent_id", "group_id", "group_index", "reply_to"
#: How an object prints, which may reach the worker as other data.
_OBJECT = re.compile(r"<\w|\w\(")
#: What may print differently once a value has been through a serializer.
_INCIDENTAL = re.compile(r"tzinfo=[^)]{0,200}\)| at 0x\w+|\b(?:None|True|False|null|true|false)\b")
_ISO_TIME = re.compile(r"'\d{4}-\d\d-\d\d(?:T[\d:.+Z-]{0,30})?'")
_WORD = re.compile(r"""[^\s'"\\,:()\[\]{}]+""")


def _celerys_text(app: Any, name: str, value: Any) -> str:
    """Return the text that Celery gives a message whose sender gave none."""
    levels = app.conf.get("task_repr_maxlevels", 3)  # since Celery 5.7
    return str(saferepr(value, getattr(app.amqp, f"{name}repr_maxsize"), levels))


def mark(app: Any, body: Any, headers: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Say in a message what its sender hid. Celery fills both reprs, whether it did or not."""
    # In protocol 1 the body is a dict, and only the sender's options have the reprs.
    values, texts = (body, headers) if isinstance(body, tuple) else (map(body.get, _PARTS), options)
    for name, value in zip(_PARTS, values, strict=False):
        shown = texts.get(f"{name}repr")
        if not value or shown is None or _is_whole(shown, value):
            continue
        if shown != _celerys_text(app, name, value):
            headers[HEADER] = {**(headers.get(HEADER) or {}), name: shown}
        elif _OBJECT.search(shown):
            headers.setdefault(HEADER, {})  # a worker could not tell that nothing is hidden


def _is_whole(shown: str, value: Any) -> bool:
    """Return whether a text is the repr of a few plain values, as most are. This is quick."""
    items = value.values() if type(value) is dict else value
    is_plain = len(value) <= _FEW and _PLAIN.issuperset(map(type, items))
    return is_plain and "..." not in shown and shown == repr(value) and not _OBJECT.search(shown)


def texts_shown(request: Any) -> dict[str, Any]:
    """Return what to store in place of a request's ``args`` and ``kwargs``, where hidden."""
    marked = getattr(request, HEADER, None)
    found = dict(marked or {})
    # For a task that was never sent, Celery makes a request out of its signature.
    is_eager = getattr(request, "is_eager", False)
    options = _eager_options(request.id) if is_eager else getattr(request, "options", None)
    for name in _PARTS:
        if isinstance(options, Mapping) and options.get(f"{name}repr") is not None:
            found.setdefault(name, options[f"{name}repr"])
        elif marked is None and (shown := getattr(request, f"{name}repr", None)):
            value = getattr(request, name, None)
            if value and _leaves_out(str(shown), name, value):
                found[name] = shown
    return {name: found[name] for name in _PARTS if name in found}


def _leaves_out(shown: str, name: str, value: Any) -> bool:
    """Return whether a text lacks some of a value that Celery's own text would have shown.

    This is for a sender without this library. It goes by words, since a tuple arrives as a list.
    """
    expected = _celerys_text(current_app, name, value)
    if shown == expected:
        return False
    if MASK in shown and MASK not in expected:
        return True
    if "..." in shown:  # Celery may have cut it, and not quite where it would cut this value
        end = getattr(current_app.amqp, f"{name}repr_maxsize") * 3 // 4
    else:
        expected = saferepr(value, 2 * len(shown) + len(expected), maxlevels=0)
        end = len(expected)
    if "datetime." in shown:  # which older senders turn into text
        expected = _ISO_TIME.sub("", expected)
    return not _words(_INCIDENTAL.sub("", expected), end) <= _words(shown, len(shown))


def _words(text: str, end: int) -> Counter[str]:
    """Count the words that start before ``end``, each by its start, as the last may be cut."""
    found = _WORD.finditer(text.replace("...", "   "))
    return Counter(word[0][:100] for word in found if word.start() < end)


def _eager_options(task_id: str) -> dict[str, Any]:
    """Return the options of the calls to ``Task.apply`` that are running this task.

    Celery passes them on to nothing, so they are read from the stack. A retry is a further call.
    """
    options, frame = dict[str, Any](), inspect.currentframe()
    while frame := frame and frame.f_back:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("celery.app.task", "apply") and frame.f_locals["task_id"] == task_id:
            options = frame.f_locals["options"] | options
    return options


def _before_running(task: Any, **_: Any) -> None:
    """Settle what is hidden before the task can change its arguments, and tell its retries."""
    request = task.request
    shown = texts_shown(request)
    setattr(request, HEADER, shown)
    if shown:
        request.headers = {**(request.headers or {}), HEADER: shown}


def connect() -> None:
    """Look at each task as it starts. This costs a little, so only ``result_extended`` asks."""
    signals.task_prerun.connect(_before_running)


def arguments_by_name(task: Any, request: Any) -> list[Any]:
    """Return a task's arguments as ``named_arguments`` does, and those of the task that it maps."""
    found = named_arguments(task.run, request.args, request.kwargs)
    if task.name not in ("celery.map", "celery.starmap"):
        return found
    given = {name: value for part in found for name, value in part.items()}
    calls = [[each] if task.name == "celery.map" else each for each in given.get("it") or ()]
    calls = [call for call in calls if isinstance(call, list | tuple)]
    mapped = task_named(task.app, (given.get("task") or {}).get("task", ""))
    places = masked_places(mapped and mapped.run, max(calls, key=len, default=()))
    secrets = (call[n] for call in calls for n in places.get(MASKED_ARGS, ()) if n < len(call))
    return [*({"password": secret} for secret in secrets), *found]


def enough_to_fail(
    app: Any, signature: Mapping[str, Any], redacted: Callable[[str, Any], Any]
) -> Any:
    """Return a signature with its errbacks and all that would follow it, but no arguments."""

    def each(given: Any) -> Any:
        if isinstance(given, Mapping):
            return enough_to_fail(app, given, redacted)
        return [enough_to_fail(app, part, redacted) for part in given]

    given, inner = (
        signature["options"],
        signature["kwargs"] if signature.get("subtask_type") else {},
    )
    options = {name: given[name] for name in _IDS if name in given}
    options |= {name: each(given[name]) for name in ("chain", "chord") if given.get(name)}
    options["link_error"] = public_errbacks(app, given.get("link_error"), redacted)
    options[STRIPPED] = True
    if lineage.OPTION in given:  # without its tags, which ``redact`` has not seen
        options[lineage.OPTION] = list(lineage.of_callback(signature)._replace(tags=[]))
    kwargs = {name: each(inner[name]) for name in ("tasks", "header", "body") if inner.get(name)}
    return {**signature, "args": (), "kwargs": kwargs, "options": options}


def public_errbacks(app: Any, given: Any, redacted: Callable[[str, Any], Any]) -> list[Any]:
    """Return the errbacks that may be stored with their arguments, without which none can run."""
    errbacks = signatures.copied(maybe_list(given) or ())
    return [errback for errback in errbacks if _is_public(app, errback, redacted)]


def _is_public(app: Any, errback: Mapping[str, Any], redacted: Callable[[str, Any], Any]) -> bool:
    parts = (part for _, part in signatures.each_in({"link_error": errback}))
    return not holds_secrets([errback], ()) and not any(
        passes_credential(app, part, "link_error") or is_withheld(part, redacted) for part in parts
    )


def passes_credential(app: Any, signature: Mapping[str, Any], option: str) -> bool:
    """Return whether a signature under that option may give a credential by position."""
    # Celery puts one argument before a signature's own, or three before an errback's.
    task, args = task_named(app, signature["task"]), signature["args"]
    before = [None] * (3 if option == "link_error" else 1)
    return bool(task and args and masked_places(task.run, [*before, *args]))


def is_withheld(signature: Mapping[str, Any], redacted: Callable[[str, Any], Any]) -> bool:
    """Return whether a signature has arguments that its sender hid, or that ``redact`` changes."""
    own = signatures.own_parts(signature)
    for name in _PARTS:
        # A chain, a group or a chord passes its options on to its tasks.
        is_hidden = own["options"].get(f"{name}repr") is not None
        if is_hidden and (own.get(name) or own.get("subtask_type")):
            return True
        if own.get(name) and jsonable(redacted(name, own[name])) != jsonable(own[name]):
            return True
    return False

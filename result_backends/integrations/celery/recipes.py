"""Recipes: what a worker stores with a failure, so that the task can be sent again as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec

from celery import states
from celery.app.task import Context
from celery.utils.functional import maybe_list

from result_backends._runs.messages import Message, failure_lifetime
from result_backends._runtime.process import this_process
from result_backends.codec.masking import SEQUEL
from result_backends.codec.payload import Codec
from result_backends.errors import BackendError
from result_backends.integrations._messages import has_credential
from result_backends.integrations.celery import deliveries, hiding, lineage, sequels, signatures
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import ignores_result
from result_backends.integrations.celery.steps import task_named
from result_backends.integrations.celery.translation import name_of

_P = ParamSpec("_P")

#: The key of ``extra`` that holds the recipe.
KEY = "rerun"

#: The option of a callback that fails though no member has. It holds their values, or None.
UNSENT_VALUES = "rb_values"

#: The option of a rerun's first sequel that holds what the task had returned, as a list of one.
_RETURNED = "rb_returned"

#: The beginnings of headers that tell of one delivery or one trace, and not of the task.
_PASSING_HEADERS = (
    *("traceparent", "tracestate", "baggage", "sentry-", "x-datadog-", "dd_meta", "b3", "x-b3-"),
    *("elastic-apm-", "newrelic", "x-death", "x-first-death", "x-last-death", "x-delivery-count"),
    *("redelivered", deliveries.PLACE, deliveries.SENT, hiding.HEADER),
)
_HAS_CREDENTIAL = (
    "its arguments were not stored, as one may be a credential. To store such, set "
    "result_extended = True"
)
_IS_UNKNOWN = (
    "its worker had no task of that name, so its arguments were not stored. To store such, set "
    "result_extended = True"
)
_SEQUEL_HAS_CREDENTIAL = (
    "what follows it was not stored, as an argument there may be a credential. To store such, set "
    "result_extended = True"
)
TOO_LARGE = {KEY: "its arguments could not be stored"}
_OPTIONS = {"root_id": "root_id", "parent_id": "parent_id", "group_id": "group"} | {
    name: name for name in ("group_index", "shadow", "expires")
}
_SEQUELS = {"chain": "chain", "chord": "chord", "link": "callbacks", "link_error": "errbacks"}


class Returned(NamedTuple):
    """Holds what a task has returned. If it fails after that, its rerun only sends the value on."""

    value: Any
    #: It may not if its result is ignored, or if its code has changed what is to follow it.
    may_be_kept: bool
    #: The chain that Celery has yet to go on with.
    chain: list[Any]


def _or_why_not(make: Callable[_P, dict[str, Any]]) -> Callable[_P, dict[str, Any]]:
    """Keep a message that is too deep or malformed from costing its task the outcome."""

    @wraps(make)
    def guarded(*args: _P.args, **keywords: _P.kwargs) -> dict[str, Any]:
        try:
            return make(*args, **keywords)
        except (AttributeError, LookupError, RecursionError, TypeError) as exc:
            return {KEY: f"its message could not be stored ({type(exc).__name__})"}

    return guarded


@_or_why_not
def message(app: Any, setup: Setup, task: Any, request: Any) -> dict[str, Any]:
    """Return what a failure keeps of its message without ``result_extended``: all, or why not."""
    if setup.extended is False:
        return {KEY: "its arguments were not stored, as result_extended is False"}
    if not setup.tracking:
        return {KEY: "its arguments were not stored, as tracking is off"}
    if hiding.texts_shown(request):
        return {KEY: "its sender hid its arguments"}
    stamps = {name: (request.stamps or {}).get(name) for name in request.stamped_headers or ()}
    headers = {**(request.headers or {}), **stamps}
    if task is None and request.args:
        return {KEY: _IS_UNKNOWN}
    is_unnamed = _has_unnamed_arguments(task, request.args, request.kwargs)
    if is_unnamed or has_credential(task and task.run, request.args, request.kwargs, headers):
        return {KEY: _HAS_CREDENTIAL}
    own = {"args": list(request.args or ()), "kwargs": request.kwargs or {}}
    if _follows_with_credential(app, sequel := _sequel_of(request)):
        return {**own, KEY: _SEQUEL_HAS_CREDENTIAL}
    stamped = {**stamps, "stamped_headers": list(stamps)}
    return own | recipe(request, stamped, setup.engine.codec, sequel)


def _has_unnamed_arguments(task: Any, args: Any, kwargs: Any) -> bool:
    """Return whether arguments have no names by which to tell a credential."""
    if task is None:
        return bool(args)
    # Celery's own tasks, such as starmap, carry other tasks' arguments.
    return task.name.startswith("celery.") and bool(args or set(kwargs or ()) - {"index"})


def _sequel_of(request: Any) -> dict[str, Any]:
    """Return the signatures that are to follow a task, as options of ``apply_async``."""
    found = {option: getattr(request, name, None) for option, name in _SEQUELS.items()}
    return {option: signatures.copied(each) for option, each in found.items() if each}


def _follows_with_credential(app: Any, sequel: Mapping[str, Any]) -> bool:
    for option, each in signatures.each_in(sequel):
        holds_tasks = each.get("subtask_type") in ("chain", "group", "chord")
        task, kwargs = task_named(app, each["task"]), None if holds_tasks else each["kwargs"]
        if _has_unnamed_arguments(task, each["args"], kwargs):
            return True
        if hiding.passes_credential(app, each, option):
            return True
        if has_credential(None, (), signatures.own_parts(each), None):
            return True
    return False


def _first_task_of(callback: Any) -> Any:
    """Return the signature that sending a callback begins with, holding all that follows it."""
    if callback.subtask_type != "chain":
        return callback
    rest = dict(callback.options)
    before = [rest.pop(name, None) for name in ("root_id", "parent_id", "link_error")]
    after = [rest.pop(name, None) for name in ("task_id", "group_id", "chord")]
    index = rest.pop("group_index", None)
    steps, _ = callback.prepare_steps(
        callback.args, {}, callback.tasks, *before, callback.app, *after, group_index=index
    )
    if link := rest.pop("link", None):
        steps[0].extend_list_option("link", link)
    first = steps.pop()
    return first.set(**{**rest, "chain": [*(rest.get("chain") or ()), *steps]})


@_or_why_not
def for_callback(app: Any, setup: Setup, callback: Any, values: list[Any] | None) -> dict[str, Any]:
    """Return what a chord's callback keeps of the message that was not sent: all, or why not."""
    if values is None:
        return {KEY: "its chord has failed with no failed member"}
    inherited, callback = lineage.of_callback(callback), _first_task_of(callback)
    if callback.subtask_type:
        return {KEY: "it is one of a group, of which the broker may have taken a part"}
    options = callback.options
    sent = deliveries.Sent(inherited.workflow_at or 0, "", inherited.workflow_at or 0)
    route = {name: options.get(name) for name in ("exchange", "routing_key", "priority")}
    if not route["exchange"]:
        route["routing_key"] = getattr(options.get("queue"), "name", options.get("queue"))
    headers = {**(options.get("headers") or {}), deliveries.SENT: sent.to_text()}
    request = Context(
        {name: options.get(name) for name in (*_OPTIONS.values(), "chain", "chord")},
        **{_SEQUELS[name]: maybe_list(options.get(name)) for name in ("link", "link_error")},
        args=list(callback.args if callback.immutable else [values, *callback.args]),
        kwargs=callback.kwargs,
        options=options,
        group=options.get("group_id"),
        headers=headers | ({"tags": list(inherited.tags)} if inherited.tags else {}),
        stamped_headers=options.get("stamped_headers"),
        stamps=options,
        timelimit=(options.get("time_limit"), options.get("soft_time_limit")),
        hostname=this_process(),
        delivery_info=route,
    )
    return message(app, setup, task_named(app, callback.task), request)


def for_sweep(backend: Any, task: Any, request: Any) -> Message:
    """Return what it takes to fail a running task in its worker's place."""
    setup = backend.rb_setup
    redacted = setup.engine.codec.redacted
    extra = backend.rb_extra_for(request, states.FAILURE)
    if KEY not in extra:
        extra |= message(backend.app, setup, task, request)
    strip = partial(hiding.enough_to_fail, backend.app, redacted=redacted)
    then = {name: request.get(name) for name in ("task", "root_id", "group", "group_index")}
    then["ignore_result"] = ignores_result(task, request)
    then["stores_errors"] = task.store_errors_even_if_ignored
    then["sent_at"] = deliveries.sent_of(request).at
    then[lineage.OPTION] = list(lineage.of_request(request)._replace(tags=[]))
    then["chain"] = list(map(strip, request.chain or ()))
    then["chord"] = request.chord and strip(request.chord)
    then["errbacks"] = hiding.public_errbacks(backend.app, request.errbacks, redacted)
    return Message(
        {key: redacted(key, item) for key, item in extra.items()},
        then,
        failure_lifetime(setup.engine, name_of(request), setup.failure_expires),
    )


@_or_why_not
def recipe(
    request: Any, extra: Mapping[str, Any], codec: Codec, sequel: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the items of ``extra`` with which to send the task again, or why it cannot be."""
    if getattr(request, "is_eager", False) or not (
        getattr(request, "hostname", None) and getattr(request, "delivery_info", None)
    ):
        return {KEY: "no worker ran it"}
    items: dict[str, Any] = {KEY: _options_of(request, extra)}
    if sequel := _sequel_of(request) if sequel is None else sequel:
        if any(hiding.is_withheld(each, codec.redacted) for _, each in signatures.each_in(sequel)):
            return {KEY: "the arguments of what follows it are hidden or redacted"}
        sent, delivery = deliveries.sent_of(request), deliveries.delivery_of(request)
        items[SEQUEL] = {"options": sequel, "sent_at": sent.at, "workflow_at": sent.workflow_at}
        items[SEQUEL]["series"] = delivery.sent_series if delivery else 0
    whole = {"args": list(request.args or ()), "kwargs": request.kwargs, **items}
    if hiding.texts_shown(request) or not _comes_back(whole, codec):
        return {KEY: "its arguments are hidden, redacted or not stored whole"}
    if sequel and (returned := getattr(request, "rb_returned", None)):
        items[SEQUEL]["returned"] = kept = _as_stored(returned, codec)
        if not (kept and _comes_back(items, codec)):
            return {KEY: "it had finished, and its value could not be kept for what follows it"}
    return items


def _as_stored(returned: Returned, codec: Codec) -> list[Any]:
    """Return a value as its SUCCESS would have had it, or nothing if that is not all of it."""
    with suppress(BackendError, ValueError):  # an array cannot say whether it is equal
        whole, shown = (
            each.result("", each.encode("", returned.value, None, None))
            for each in (codec.unredacted(), codec)
        )
        return [whole] if returned.may_be_kept and whole == shown else []
    return []


def put_returned(request: Any, returned: Sequence[Any]) -> None:
    """Give a rerun's message what its task had returned. No header could hold every value."""
    next(iter(sequels.of(request).values()))["options"][_RETURNED] = returned


def take_returned(request: Any) -> Sequence[Any]:
    """Take what ``put_returned`` has put out of a message that has arrived."""
    first = next(iter(sequels.of(request).values()), None)
    return first["options"].pop(_RETURNED, ()) if first else ()


def _options_of(request: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
    def given(name: str) -> Any:
        return getattr(request, name, None)

    delivery, (hard, soft) = request.delivery_info, given("timelimit") or (None, None)
    stamps = {name: extra.get(name) for name in extra.get("stamped_headers") or ()}
    headers = {
        name: value
        for name, value in (given("headers") or {}).items()
        if not str(name).startswith(_PASSING_HEADERS)
    }
    options = {option: given(name) for option, name in _OPTIONS.items()}
    options |= {name: given(name) or None for name in ("ignore_result", "replaced_task_nesting")}
    options |= {"time_limit": hard, "soft_time_limit": soft, "priority": delivery.get("priority")}
    options |= {**stamps, "stamped_headers": list(stamps) or None, "headers": headers or None}
    if delivery.get("exchange"):
        options |= {name: delivery.get(name) for name in ("exchange", "routing_key")}
    else:
        options["queue"] = delivery.get("routing_key")
    return {name: value for name, value in options.items() if value is not None}


def _comes_back(extra: dict[str, Any], codec: Codec) -> bool:
    try:
        return bool(codec.details("", codec.encode("", None, None, extra))[1] == extra)
    except (BackendError, ValueError):  # an array cannot say whether it is equal
        return False

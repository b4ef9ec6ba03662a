"""Recipes: what a worker stores with a failure, so that the task can be sent again as it was."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery import states

from result_backends._runs.messages import Message
from result_backends.codec.payload import Codec
from result_backends.errors import BackendError
from result_backends.integrations._messages import has_credential
from result_backends.integrations.celery import deliveries, hiding
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import ignores_result
from result_backends.meta import DEFAULT

#: The key of ``extra`` that holds the recipe.
KEY = "rerun"

#: ``_schema_name`` is the tenant, from tenant-schemas-celery.
_KEPT_HEADERS = frozenset({"tags", "periodic_task_name", "_schema_name"})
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
TOO_LARGE = {KEY: "its arguments could not be stored"}
_OPTIONS = {"root_id": "root_id", "parent_id": "parent_id", "group_id": "group"} | {
    name: name for name in ("group_index", "shadow", "expires")
}


def message(setup: Setup, task: Any, request: Any) -> dict[str, Any]:
    """Return what a failure keeps of its message without ``result_extended``: all, or why not."""
    if setup.extended is False:
        return {KEY: "its arguments were not stored, as result_extended is False"}
    if not setup.tracking:
        return {KEY: "its arguments were not stored, as tracking is off"}
    if hiding.texts_shown(request):
        return {KEY: "its sender hid its arguments"}
    stamps = {name: (request.stamps or {}).get(name) for name in request.stamped_headers or ()}
    headers = {**(request.headers or {}), **stamps}
    # Celery's own tasks, such as starmap, carry other tasks' arguments under no name.
    is_known = task is not None and not task.name.startswith("celery.")
    if not is_known or has_credential(task.run, request.args, request.kwargs, headers):
        return {KEY: _HAS_CREDENTIAL}
    stamped = {**stamps, "stamped_headers": list(stamps)}
    options = recipe(request, stamped, setup.engine.codec)
    return {"args": list(request.args or ()), "kwargs": request.kwargs or {}, KEY: options}


def for_sweep(backend: Any, task: Any, request: Any) -> Message:
    """Return what it takes to fail a running task in its worker's place."""
    setup = backend.rb_setup
    redacted = setup.engine.codec.redacted
    extra = backend.rb_extra_for(request, states.FAILURE)
    if KEY not in extra:
        extra |= message(setup, task, request)
    strip = partial(hiding.enough_to_fail, backend.app, redacted=redacted)
    then = {name: request.get(name) for name in ("task", "root_id", "group", "group_index")}
    then["ignore_result"] = ignores_result(task, request)
    then["stores_errors"] = task.store_errors_even_if_ignored
    delivery = deliveries.delivery_of(request)
    then["sent_at"] = delivery.sent_at if delivery else 0
    then["workflow_at"] = delivery.workflow_at if delivery else 0
    then["chain"] = list(map(strip, request.chain or ()))
    then["chord"] = request.chord and strip(request.chord)
    then["errbacks"] = hiding.public_errbacks(backend.app, request.errbacks, redacted)
    expires = setup.failure_expires
    return Message(
        {key: redacted(key, item) for key, item in extra.items()},
        then,
        [] if expires is DEFAULT else [expires],
    )


def recipe(request: Any, extra: Mapping[str, Any], codec: Codec) -> dict[str, Any] | str:
    """Return the options with which to send the task again, or the reason why it cannot be."""

    def given(name: str) -> Any:
        return getattr(request, name, None)

    headers, delivery = given("headers") or {}, given("delivery_info") or {}
    if given("chord") or given("chain"):
        return f"it ran in a {'chord' if given('chord') else 'chain'}, which would not go on"
    if given("is_eager") or not (given("hostname") and delivery):
        return "no worker ran it"
    if given("callbacks") or given("errbacks"):
        return "it has a callback or an errback, which is not stored"
    for name, value in headers.items():
        if value and name not in _KEPT_HEADERS and not str(name).startswith(_PASSING_HEADERS):
            return f"it has the header {name!r}, which is not stored"
    hard, soft = given("timelimit") or (None, None)
    stamps = {name: extra.get(name) for name in extra.get("stamped_headers") or ()}
    options = {option: given(name) for option, name in _OPTIONS.items()}
    options |= {"time_limit": hard, "soft_time_limit": soft, "priority": delivery.get("priority")}
    options |= {"headers": {name: headers[name] for name in _KEPT_HEADERS & headers.keys()} or None}
    options |= {**stamps, "stamped_headers": list(stamps) or None}
    if delivery.get("exchange"):
        options |= {name: delivery.get(name) for name in ("exchange", "routing_key")}
    else:
        options["queue"] = delivery.get("routing_key")
    options = {name: value for name, value in options.items() if value is not None}
    whole = {"args": list(request.args or ()), "kwargs": request.kwargs, KEY: options}
    if hiding.texts_shown(request) or not _comes_back(whole, codec):
        return "its arguments are hidden, redacted or not stored whole"
    return options


def _comes_back(extra: dict[str, Any], codec: Codec) -> bool:
    try:
        return bool(codec.details("", codec.encode("", None, None, extra))[1] == extra)
    except (BackendError, ValueError):  # an array cannot say whether it is equal
        return False

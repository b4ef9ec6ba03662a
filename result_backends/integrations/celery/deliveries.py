"""Deliveries: what a message says of its sending, and what a worker adds when it arrives.

The worker's main process names the run when the message arrives, so that it and the child that
runs the task write under the same run id. A message that a run sends under its own id, as a retry
does, carries the next place in a header.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from celery.app.task import Context

from result_backends._model import Record, new_token
from result_backends._model.order import Place
from result_backends.integrations.celery.workers import in_worker

#: The headers of a message that hold its ``Place`` and its ``Sent``.
PLACE, SENT = "rb_place", "rb_sent"
#: The keys of a request's ``properties`` that hold its ``Delivery``, and its arguments where the
#: task cannot change them. Unlike headers, these are not copied into a message made from it.
_DELIVERY, ARGUMENTS = "rb_delivery", "rb_arguments"

#: The flags of a sending: it or a later step may have a PENDING; an operator has sent it again;
#: the step before it was cancelled.
RECORDED, RERUN, AFTER_CANCELLED = "p", "r", "c"
_SENT_TEXT = re.compile(
    r"([0-9]{1,17}):([a-z]{0,20})"
    r"(?::([0-9]{1,17})(?::([0-9]{1,9}):([0-9]{1,19}):([0-9]{1,19}):(.{0,255}))?)?",
    re.DOTALL,
)

#: The received messages that the main process itself sends again if their child dies, by task id.
retried_when_lost: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Sent(NamedTuple):
    """Says when a task was sent, and how. Its retries say the same."""

    #: By the store's clock as far as the sender knew that, or 0 if the sender did not say.
    at: int = 0
    flags: str = ""
    #: When its chain or chord was sent, in the same way. All the steps have this time, which
    #: therefore tells one sending of a workflow from another with the same ids.
    workflow_at: int = 0
    #: For an operator's rerun: the attempt that had failed, and the token of that failure.
    attempts_before: int = 0
    rerun_of: int = 0
    #: The key of the sequel that it belongs to. For a rerun: the series of the failed message.
    follows: int = 0
    #: The root of its workflow, where that is not the one that Celery names.
    root_id: str = ""

    def to_text(self) -> str:
        if self.attempts_before or self.rerun_of or self.follows or self.root_id:
            return ":".join(map(str, self))
        own = f"{self.at}:{self.flags}"
        return own if self.workflow_at == self.at else f"{own}:{self.workflow_at}"

    @classmethod
    def from_text(cls, text: object) -> Sent:
        if not (isinstance(text, str) and (match := _SENT_TEXT.fullmatch(text))):
            return cls()
        at, flags, workflow_at, attempts, token, follows, root_id = match.groups("")
        numbers = int(attempts or 0), int(token or 0), int(follows or 0)
        return cls(int(at), flags, int(workflow_at or at), *numbers, root_id)

    @classmethod
    def in_headers(cls, headers: Mapping[str, Any] | None) -> Sent:
        return cls.from_text(headers.get(SENT) if headers else None)


class Delivery(NamedTuple):
    """Describes one arrival of a message at a worker."""

    run_id: int
    series: int
    attempt: int
    #: The series that the message names. A redelivery writes under another.
    sent_series: int
    #: The fields of its ``Sent``.
    sent_at: int
    flags: str
    workflow_at: int
    attempts_before: int
    rerun_of: int
    follows: int
    root_id: str
    #: Names the sign of life that its worker gives for it, or is 0.
    holder: int

    @property
    def place(self) -> Place:
        return Place(self.series, self.attempt)

    @property
    def sent(self) -> Sent:
        return Sent(*self[4:-1])

    @property
    def is_redelivery(self) -> bool:
        return self.series != self.sent_series

    def is_same_task(self, record: Record) -> bool:
        """Return whether this message's task wrote a record, and not an earlier one with its id."""
        own = self.series, self.sent_series, self.follows if self.rerun_of else None
        return bool(record.run and record.run.series in own)


def is_rerun(headers: Mapping[str, Any] | None) -> bool:
    """Return whether an operator has sent this very message, and not the one that it retries."""
    is_first = Place.from_text(headers.get(PLACE) if headers else None).attempt == 1
    return is_first and RERUN in Sent.in_headers(headers).flags


def _arrival(headers: Mapping[str, Any] | None, delivery_info: Any, holder: int) -> list[Any]:
    named = Place.from_text(headers.get(PLACE) if headers else None)
    place = Place.first() if delivery_info and delivery_info.get("redelivered") else named
    return [new_token(), *place, named.series, *Sent.in_headers(headers), holder]


def receive(request: Any, holder: int) -> None:
    """Name the run of a request that has just reached the worker's main process."""
    given = request.request_dict
    given["properties"] = {
        **(given.get("properties") or {}),
        _DELIVERY: _arrival(request.message.headers, request.delivery_info, holder),
        ARGUMENTS: (request.args, request.kwargs),
    }
    for header in PLACE, SENT:
        given.pop(header, None)  # so that the task sees only its sender's headers
    if getattr(request.task, "retry_on_worker_lost", False):  # since Celery 5.7
        retried_when_lost[request.id] = request


def delivery_in(request: Mapping[str, Any]) -> Delivery | None:
    """Return the delivery in a request's dict, if ``receive`` has seen that."""
    found = (request.get("properties") or {}).get(_DELIVERY)
    return Delivery(*found) if found else None


def delivery_of(request: Any) -> Delivery | None:
    """Return the delivery that a request stands for, or None if no worker has received it."""
    if not isinstance(request, Context) or request.is_eager or not request.hostname:
        return None
    if _DELIVERY not in (request.properties or ()):
        if not in_worker():
            return None
        # Celery announces no message that is revoked on arrival, and this module may load late.
        arrival = _arrival(request.headers, request.delivery_info, 0)
        request.properties = {**(request.properties or {}), _DELIVERY: arrival}
    return Delivery(*request.properties[_DELIVERY])


def sent_of(request: Any) -> Sent:
    """Return what a request's message says of its sending."""
    delivery = delivery_of(request)
    return delivery.sent if delivery else Sent.in_headers(getattr(request, "headers", None))

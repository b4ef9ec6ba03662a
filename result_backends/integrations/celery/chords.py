"""Celery's chords, which are kept in the store's groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery import states
from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet, allow_join_result, result_from_tuple

from result_backends._engine.engine import Engine
from result_backends._engine.options import ESSENTIAL, OPTIONAL
from result_backends._groups.groups import Group
from result_backends._runtime import clock
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError, DecodeError, EncodeError
from result_backends.events import logger
from result_backends.integrations.celery.deliveries import WORKFLOW_AT, sending_for_chord
from result_backends.integrations.celery.hiding import STRIPPED, enough_to_fail
from result_backends.integrations.celery.internals import publisher
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.translation import celery_result
from result_backends.meta import Expires

#: Seconds between two tries of a report that neither the store nor the broker takes.
_BETWEEN_TRIES = 1.0


class _Member(NamedTuple):
    #: The place in the header, then the time, which orders the members that were added later.
    order: tuple[float, int]
    task_id: str
    state: str
    value: Any


class Chord:
    """Makes the steps of one chord. With a ``relay``, they outlast an outage of any length."""

    def __init__(
        self, backend: Any, engine: Engine, group_id: str, expires: Expires, relay: Relay | None
    ) -> None:
        self._backend = backend
        self._engine = engine
        self._codec = engine.codec
        self._id = group_id
        self._expires = expires
        self._relay = relay
        self._finished = False
        self.group = Group(engine.using(ESSENTIAL) if relay else engine, group_id, expires)

    def begin(self, header_args: Any, body: Any) -> None:
        """Open the chord, before any of its members is sent."""
        self.group.reopen()
        self._keep_shape(header_args, body)
        with suppress(EncodeError):  # then only a sweep cannot fail it
            bare = enough_to_fail(self._backend.app, body, self._codec.redacted)
            self.group.set_callback(self._codec.unredacted().encode(self._id, bare, None, None))

    def fail_member(self, task_id: str, error: Exception) -> bool:
        """Report for a member whose worker has gone. Return False if the chord is not known."""
        if (stored := self.group.callback()) is None:
            return False
        body = self._codec.result(self._id, stored)
        self.report(Context(id=task_id, group=self._id, chord=body), states.FAILURE, error)
        return True

    def _keep_shape(self, header_args: Any, body: Any) -> None:
        """Store how the header is nested, unless it is flat."""
        # Looking into a header that is a generator would consume it, so it is taken as flat.
        results = header_args[1]
        if type(results) not in (list, tuple):
            return
        # Celery 5.5 gives all members of an inner chord that chord's own index in the outer one.
        is_inner = body.options.get("group_index") is not None
        if is_inner or any(isinstance(result, ResultSet) for result in results):
            shape = self._backend.app.GroupResult(*header_args).as_tuple()
            self.group.set_note(self._codec.unredacted().encode(self._id, shape, None, None))

    def report(self, request: Any, state: str, result: Any) -> None:
        """Add a member's outcome, and send the callback if the chord is then complete."""
        index = getattr(request, "group_index", None)
        about = {"id": request.id, "state": state, "index": index, "at": clock.now()}
        payload = self._codec.encode(request.id, result, None, None, own=about)
        if self._relay is None:
            self.deliver(request.id, payload, request.chord, self.group)
        else:
            self._deliver_or_relay(self._relay, request.id, payload, request.chord)

    def deliver(self, task_id: str, payload: bytes, chord: Any, group: Group | None = None) -> None:
        """Add a report to the group. Unless that is given, this gives up soon in an outage."""
        group = group or Group(self._engine.using(OPTIONAL), self._id, self._expires)
        try:
            if claim := group.report(task_id, payload):
                with claim:
                    self._finish(chord, claim.payloads(), group.note())
                    self._finished = True
        except BackendError:
            if not (self._finished and self._relay):
                raise
            # Another report would send the callback again, so this waits for the store.
            spawn("chord", partial(self._backend.tenants.binding(), self.group.confirm_claim))

    def _deliver_or_relay(self, relay: Relay, task_id: str, payload: bytes, chord: Any) -> None:
        """Go on until either the store or the broker has the report."""
        spool = self._engine.spool
        while True:
            if not (spool and spool.store_is_down()):
                try:
                    return self.deliver(task_id, payload, chord)
                except (EncodeError, DecodeError):
                    raise
                except BackendError:  # which has been logged
                    pass
            if relay.send_report(self._id, task_id, payload, chord):
                return None
            self._engine.sleep(_BETWEEN_TRIES)

    def _finish(self, chord: Any, payloads: list[bytes], shape: bytes | None) -> None:
        """Send the callback with the members' values, or fail it."""
        callback = maybe_signature(chord, app=self._backend.app)
        stage = "Join"
        try:
            values = self._values(payloads, shape)
            if callback.options.get(STRIPPED):
                raise ChordError("the worker that was to send the callback has died")
            stage = "Callback"
            self._send(callback, values)
        except Exception as exc:
            logger.exception("chord %r raised: %r", self._id, exc)
            error = exc if isinstance(exc, ChordError) else ChordError(f"{stage} error: {exc!r}")
            self._backend.chord_error_from_stack(callback, error)

    def _send(self, callback: Any, values: list[Any]) -> None:
        with sending_for_chord(callback.options.get(WORKFLOW_AT, 0)):
            publisher(self._backend.app)(callback.delay, values)

    def _values(self, payloads: list[bytes], shape: bytes | None) -> list[Any]:
        members = sorted(map(self._member, payloads), key=lambda member: member.order)
        for member in members:
            if member.state in states.PROPAGATE_STATES:
                error = ChordError(f"Dependency {member.task_id} raised {member.value!r}")
                raise error from (member.value if isinstance(member.value, Exception) else None)
        values = {member.task_id: member.value for member in members}
        if shape is None:
            return list(values.values())
        header = result_from_tuple(self._codec.result(self._id, shape), self._backend.app)
        nested = list(self._nest(header, values))
        return nested + list(values.values())  # what is left came from add_to_chord

    def _nest(self, header: Any, values: dict[str, Any]) -> Iterator[Any]:
        for node in header.results:
            if isinstance(node, ResultSet):
                yield list(self._nest(node, values))
            elif node.id in values:
                yield values.pop(node.id)
            else:
                with allow_join_result():
                    yield node.get(timeout=self._backend.app.conf.result_chord_join_timeout)

    def _member(self, payload: bytes) -> _Member:
        _, about = self._codec.details(self._id, payload)
        value = celery_result(about["state"], self._codec.result(about["id"], payload))
        index = float("inf") if about["index"] is None else about["index"]
        return _Member((index, about["at"]), about["id"], about["state"], value)

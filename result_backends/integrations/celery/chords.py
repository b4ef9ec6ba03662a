"""Celery's chords, which are kept in the store's groups.

A round that ends with failures opens the next, for just those members. Its note lists the others,
whose values are read from their records if it succeeds. Each message says which round it reports
to, so a rerun need not know whether the chord has failed yet.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from celery import states
from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet

from result_backends._engine.engine import Engine
from result_backends._engine.options import DEFAULT_OPTIONS, ESSENTIAL, OPTIONAL, CallOptions
from result_backends._groups.groups import Group, GroupClaim
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError, DecodeError, EncodeError
from result_backends.events import logger
from result_backends.integrations.celery import lineage, members
from result_backends.integrations.celery.hiding import STRIPPED, enough_to_fail
from result_backends.integrations.celery.internals import ignores_result, publisher
from result_backends.integrations.celery.members import Member, Note
from result_backends.integrations.celery.recipes import UNSENT_VALUES
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.resuming import wait_again
from result_backends.integrations.celery.signatures import in_later_round
from result_backends.integrations.celery.steps import Step, end_steps, steps_of, task_named
from result_backends.meta import Expires

#: Seconds between two tries of a report that neither the store nor the broker takes.
_BETWEEN_TRIES = 1.0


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
        self.group = self.round(0)

    def round(self, number: int, options: CallOptions | None = None) -> Group:
        options = options or (ESSENTIAL if self._relay else DEFAULT_OPTIONS)
        return Group(self._engine.using(options), self._id, self._expires, number)

    def begin(self, header_args: Any, body: Any) -> None:
        """Open the chord, before any of its members is sent."""
        self.group.reopen()
        all(self.round(number).clear() for number in count(1))
        self._keep_shape(header_args, body)
        with suppress(EncodeError):  # then only a sweep cannot fail it
            bare = enough_to_fail(self._backend.app, body, self._codec.redacted)
            self.group.set_callback(self._encoded(bare))

    def _encoded(self, value: Any) -> bytes:
        return self._codec.unredacted().encode(self._id, value, None, None)

    def fail_member(self, task_id: str, error: Exception, number: int) -> None:
        """Report to that round for a member whose worker has gone, if the chord is known."""
        if (stored := self.group.callback()) is not None:
            body = in_later_round(self._codec.result(self._id, stored), number)
            self.report(Context(id=task_id, group=self._id, chord=body), states.FAILURE, error)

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
            self.group.set_note(self._encoded(shape))

    def _note(self, number: int, group: Group | None = None) -> Note | None:
        if (stored := (group or self.round(number)).note()) is None:
            return None
        found = self._codec.result(self._id, stored)
        return Note.from_data(found) if number else Note(found)

    # Reports.

    def report(self, request: Any, state: str, result: Any) -> None:
        """Add a member's outcome, and send the callback if the chord is then complete."""
        task = task_named(self._backend.app, getattr(request, "task", ""))
        is_ignored = bool(state == states.SUCCESS and task and ignores_result(task, request))
        payload = members.report_of(self._codec, request, state, result, is_ignored)
        if self._relay is None:
            self.deliver(request.id, payload, request.chord, DEFAULT_OPTIONS)
        else:
            self._deliver_or_relay(self._relay, request.id, payload, request.chord)

    def deliver(
        self, task_id: str, payload: bytes, chord: Any, options: CallOptions = OPTIONAL
    ) -> None:
        """Add a report to its round. By default this gives up soon in an outage."""
        group = self.round(lineage.of_callback(chord).round, options)
        if claim := group.report(task_id, payload):
            self._end_round(chord, claim, group)

    def _deliver_or_relay(self, relay: Relay, task_id: str, payload: bytes, chord: Any) -> None:
        """Go on until either the store or the broker has the report."""
        while True:
            if not self._engine.counts_as_down():
                try:
                    return self.deliver(task_id, payload, chord)
                except (EncodeError, DecodeError):
                    raise
                except BackendError:  # which has been logged
                    pass
            if relay.send_report(self._id, task_id, payload, chord):
                return None
            self._engine.sleep(_BETWEEN_TRIES)

    # The end of a round.

    def _end_round(self, chord: Any, claim: GroupClaim, group: Group) -> None:
        """Act on a full round just once, whatever the store does afterwards."""
        has_acted, later = False, None

        def complete() -> None:
            self._catch_up(later)
            self.round(lineage.of_callback(chord).round).confirm_claim()

        try:
            with claim:
                later, has_acted = self._finish(chord, claim, group), True
                self._catch_up(later)
        except BackendError:
            if not (has_acted and self._relay):
                raise
            # Another report would send the callback or its errbacks again, so this waits.
            spawn("chord", partial(self._backend.tenants.binding(), complete))

    def _catch_up(self, callback: Any) -> None:
        """See to a round that has just been opened, if its members were sent again before that."""
        if callback:
            group = self.round(lineage.of_callback(callback).round)
            self._wait_again(callback, group)
            if claim := group.claim_if_full():
                self._end_round(callback, claim, group)

    def _finish(self, chord: Any, claim: GroupClaim, group: Group) -> Any:
        """Send the callback with the values, or fail it. Return that of any next round."""
        callback = maybe_signature(chord, app=self._backend.app)
        inherited = lineage.of_callback(callback)
        payloads, note = claim.payloads(), self._note(inherited.round, group) or Note()
        engine, values = self._engine.using(ESSENTIAL) if self._relay else self._engine, None
        try:
            reported = members.in_reports(self._codec, self._id, payloads)
            if not any(member.has_failed for member in reported):
                if callback.options.get(STRIPPED):
                    raise ChordError("the worker that was to send the callback has died")
                values = members.values_for_callback(self._backend.app, engine, reported, note)
                with lineage.passing_on(inherited):
                    publisher(self._backend.app)(callback.delay, values)
                return None
        except ChordError as exc:
            callback.options[UNSENT_VALUES] = None
            self._fail_callback(callback, exc, None)
        except Exception as exc:
            stage = "Join" if values is None else "Callback"
            callback.options[UNSENT_VALUES] = values
            self._fail_callback(callback, ChordError(f"{stage} error: {exc!r}"), exc)
        else:
            return self._open_next_round(callback, reported, note)
        return None

    def _fail_callback(self, callback: Any, error: ChordError, cause: object) -> None:
        try:
            raise error from (cause if isinstance(cause, Exception) else None)
        except ChordError:  # Celery takes the traceback from the stack
            logger.exception("chord %r raised: %r", self._id, error)
            self._backend.chord_error_from_stack(callback, error)

    def _open_next_round(self, callback: Any, reported: list[Member], note: Note) -> Any:
        """Fail the callback, unless each member that failed has been sent again already."""
        failed = [each for each in reported if each.has_failed]
        inherited, later = lineage.of_callback(callback), in_later_round(callback)
        group = self.round(inherited.round + 1)
        with suppress(EncodeError):  # then it cannot be resumed
            group.set_note(self._encoded(note.after(reported).to_data()))
            group.set_size(len(failed))
        error = ChordError(f"Dependency {failed[0].task_id} raised {failed[0].value!r}")
        if group.is_under_way():
            self._wait_again(later, group)
            # An outer chord counts its rounds as this one does.
            steps = steps_of([callback])
            end_steps(self._backend, steps, error, states.FAILURE, lineage=inherited, stores=False)
        else:
            self._fail_callback(callback, error, failed[0].value)
        return later

    # Resuming. A member that is sent again has a callback for the round that it is to report to.

    def obstacle(self, callback: Any) -> str | None:
        """Return why the chord could not go on if a member reported with this callback."""
        if (note := self._note_so_far(lineage.of_callback(callback).round)) is None:
            return "its chord has ended without it, or has expired"
        if note.cancelled:
            return f"its chord cannot go on, as {note.cancelled} was cancelled"
        if task_id := members.first_missing(self._engine, note.finished):
            return f"its chord needs the value of {task_id}, which has expired or is not stored"
        return None

    def _note_so_far(self, number: int) -> Note | None:
        for each in range(number, 0, -1):
            has_ended = self.round(each - 1).confirmed()  # first, since its note comes before that
            if note := self._note(each):
                return note
            if has_ended:
                return None
        if not (number and self.group.is_open()):
            return None
        payloads = list(self.group.read_members().values())
        return Note().after(members.in_reports(self._codec, self._id, payloads))

    def expect_again(self, member: Step) -> None:
        """Take note that a member has been sent again. Once all have, the callback waits again."""
        callback = member.membership["chord"]
        group = self.round(lineage.of_callback(callback).round)
        group.note_resent(str(member.task_id))
        self._wait_again(callback, group)

    def _wait_again(self, callback: Any, group: Group) -> None:
        if group.is_under_way():
            steps = list(steps_of([callback]))
            awaited = [step for step in steps if step.is_awaited]
            wait_again(self._backend, steps, awaited, group.is_under_way)

    def report_earlier_failure(self, member: Step) -> None:
        """Make sure that the round before has a member's failure, as a plain sweep leaves out."""
        callback = in_later_round(member.membership["chord"], -1)
        if not self.round(lineage.of_callback(callback).round).confirmed():
            earlier = member._replace(membership={**member.membership, "chord": callback})
            error = ChordError("it has been sent again")
            self.report(earlier.request(lineage.of_callback(callback)), states.FAILURE, error)

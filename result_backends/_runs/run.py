"""``Run``: one worker's go at one task. It makes all of that go's writes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

from result_backends._engine import changes, lifetimes
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF, DEFAULT_OPTIONS, OUTCOME, CallOptions
from result_backends._engine.requests import REFUSED, SPOOLED, WriteResult
from result_backends._journal import journal
from result_backends._model import (
    CANCELLED_STATES,
    FAILURE,
    LONGEST_ID,
    OMITTED,
    READY_STATES,
    RETRY,
    REVOKED,
    SMALL_PAYLOAD,
    STARTED,
    Change,
    Record,
    RunInfo,
    TaskId,
    check_id,
    new_token,
    time_to_live,
)
from result_backends._model.lifetimes import longest, outlasts
from result_backends._model.order import Numbering, Place
from result_backends._retention import Fallback
from result_backends._runs.callers import BLOCKING, Caller, call_unless_down, unless_down
from result_backends._runs.held import HeldLease
from result_backends._runs.leases import can_have_lease
from result_backends._runs.standing import RunState, Standing
from result_backends._runtime.process import this_process
from result_backends.codec.payload import Codec
from result_backends.codec.tracebacks import format_traceback
from result_backends.errors import BackendError, BackendStoreError, DecodeError, EncodeError
from result_backends.events import logger
from result_backends.meta import DEFAULT, Expires

_PLAIN_LIFETIME = int, float, type(None)


class Role(Enum):
    """Says who runs the task, which decides how its writes are guarded and how hard they try."""

    #: It has the task to itself. Once anyone else has written, the store refuses its writes.
    CLAIM = auto()
    #: A ``Tracker`` with no lease runs it.
    TRACKED = auto()
    #: A task system runs it. In an outage its progress is dropped, and its outcome is spooled.
    WORKER = auto()
    #: It speaks for a run, with that run's id, whose process has died or been killed.
    SUPERVISOR = auto()


class WriteTerms(TypedDict, total=False):
    """Lists the ways in which one write may differ from its run's others."""

    extra: Mapping[str, Any] | None
    expires: lifetimes.Wanted
    if_absent: bool
    if_state: str | Iterable[str] | None
    #: These five are as in ``changes.Terms``.
    starts: bool
    never: frozenset[str]
    history: bool | None
    exact_state: bool
    message: Mapping[str, Any] | None
    codec: Codec
    #: Its number in the run, in place of the next.
    seq: int


class Written(NamedTuple):
    #: It is None if a worker has dropped the write, because the store is down.
    result: WriteResult | None
    record: Record | None


class StepsTaken(Protocol):
    """Lists what a run tells its ``Steps`` as it ends."""

    async def before_ending(self, change: Change, caller: Caller) -> None: ...

    async def after_ending(self, change: Change, caller: Caller) -> None: ...

    async def make_void(self, caller: Caller) -> None: ...


class Run:
    """Makes one run's writes. Its calls are coroutines, for the reason that ``callers`` gives.

    ``lease`` is in seconds, and ``holder`` is as in ``HeldLease``. ``place`` comes from the task's
    message, and ``fields`` are as in ``changes.Terms``. ``Standing`` explains ``shares_id``.
    ``expires`` is the lifetime of all its writes, in place of the settings.
    """

    def __init__(
        self,
        engine: Engine,
        task_id: TaskId,
        role: Role,
        *,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        lease: float | None = None,
        holder: int = 0,
        run_id: int | None = None,
        place: Place | None = None,
        attempt: int = 1,
        shares_id: bool = False,
        fields: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
    ) -> None:
        self.engine = engine
        self.task_id = check_id(task_id)
        self.role = role
        self.id = new_token() if run_id is None else run_id
        self.place = place or Place(self.id)
        #: The number of the try, from 1, as users see it.
        self.attempt = attempt
        #: What each write carries, unless it is given another.
        self.extra = dict(extra or {})
        self.standing = Standing(engine, self.task_id, self.id, role is Role.CLAIM, shares_id)
        self.lease: HeldLease | None = None
        if lease:
            self.add_lease(lease, holder)
        #: It is None until the task takes a step. Only runs with one scope share their steps.
        self.steps: StepsTaken | None = None
        self.step_scope = f"series {self.place.series}" if shares_id else ""
        #: The record as its claim has created it, if it has. That one has no steps yet.
        self.new_record: Record | None = None
        self._expires = expires
        self._name = name and name[:LONGEST_ID]
        #: The name that its record has, if that is known.
        self._known_name = self._name or None
        #: The least lifetime of a write that has none of its own.
        self._inherited: float | None = 0
        self._fields = {"worker": this_process(), **(fields or {})}
        self._numbering = Numbering(self.place, role is Role.SUPERVISOR)
        #: The state and the value of an outcome that the store has failed to take.
        self._unstored: tuple[str, Any] | None = None

    # The course of a run.

    def add_lease(self, seconds: float, holder: int) -> None:
        """Give the run a lease, which it holds from ``begin`` on."""
        lease = HeldLease(self.engine, self.standing, seconds, self._upkeep_info, holder)
        self.lease = self.standing.lease = lease

    def inherit(self, record: Record | None) -> None:
        """Keep the ``extra`` of whoever queued the task, and its lifetime if that is longer."""
        if record is None:
            return
        self._known_name = self._name or record.name
        self._inherited = lifetimes.inherited(self.engine.settings, record)
        storable = self.engine.codec.storable
        with suppress(DecodeError):
            extra = self.engine.meta(self.task_id, record).extra
            self.extra = {key: item for key, item in extra.items() if storable([{key: item}])}
        self.extra.pop("next_attempt_at", None)

    def lifetime(self, state: str, fallback: Fallback | None = None) -> float | None:
        """Return the lifetime of a write that has none of its own, before a lease adds to it."""
        settings = self.engine.settings
        if self._expires is not DEFAULT:
            return lifetimes.chosen(settings, self._expires, state, None)[0]
        life = fallback.seconds if fallback else settings.expires
        if settings.retention:
            life = settings.retention.lifetime(state, self._known_name, life)
        return life if self._inherited == 0 else longest([life, self._inherited])

    async def begin(self, caller: Caller = BLOCKING) -> None:
        """Count a worker's task as running, and start its heartbeat if it has one."""
        if self.count_as_running() and (lease := self.lease):
            with suppress(BackendError):  # its first renewal makes up for this
                await call_unless_down(caller, self.engine, partial(lease.write_sign, "renew"))

    def count_as_running(self) -> bool:
        """Do all of ``begin`` that needs no store. Return whether a sign of life is yet due."""
        self.standing.begin()
        if (lease := self.lease) is None:
            return False
        lease.lifetime(self.lifetime(STARTED))
        return lease.take()

    async def start(
        self, caller: Caller = BLOCKING, result: Any = None, **terms: Unpack[WriteTerms]
    ) -> bool:
        """Store STARTED, and return whether the task is to run.

        A worker's task runs unless it is revoked, even if the store is down. Any other runs only
        if STARTED is stored, and this raises if the store fails.
        """
        terms["starts"] = True
        if self.role is not Role.WORKER:
            return bool((await self.write(STARTED, result, caller=caller, **terms)).result)
        await self.begin(caller)
        head = None
        if await self._write_or_drop(STARTED, result, caller, terms) is REFUSED:
            head = await self.standing.look(caller)
        return head is None or head.state != REVOKED

    async def progress(
        self,
        value: Any = None,
        state: str = STARTED,
        caller: Caller = BLOCKING,
        **terms: Unpack[WriteTerms],
    ) -> bool:
        """Store an unfinished state, or drop it with a warning. Return False to stop the run."""
        # Over a FAILURE that is not final, progress would look like a rerun.
        if self.standing.is_over:
            return not self.standing.tell(True)
        if await self._write_or_drop(state, value, caller, terms) is REFUSED:
            await self.standing.learn_why_refused(caller)
        return not self.standing.tell(self.standing.is_lost)

    async def retry_after(
        self,
        error: BaseException | None,
        delay: float,
        caller: Caller = BLOCKING,
        history: bool | None = None,
    ) -> None:
        """Store RETRY, in a record that outlasts the delay and so keeps the task's steps."""
        life = lifetimes.past(self.lifetime(RETRY), delay)
        await self.progress(error, RETRY, caller, expires=life, history=history)

    async def emit(self, value: Any, caller: Caller = BLOCKING) -> bool:
        """Add an item to the task's journal. Return False if the run must stop."""
        writer = self.fence, self.attempt, self._fields["worker"]
        add = partial(journal.emit, self.engine, self.task_id, value, *writer)
        if not await caller.call(self.engine, add):
            await self.standing.learn_why_refused(caller)
            if self.fence is not None:  # the refusal tells enough, even if the store says no more
                return False
        return not self.standing.tell(self.standing.is_over)

    def make_record(self) -> None:
        """Give a task that has no record one, for its steps to belong to. This blocks."""
        start = self.prepare(STARTED, None, if_absent=True, codec=self.engine.root.codec)()
        if result := self.engine.write(start, "step"):
            self.accepted(start, result)

    async def finish(
        self,
        state: str,
        value: Any,
        caller: Caller = BLOCKING,
        options: CallOptions = DEFAULT_OPTIONS,
        **terms: Unpack[WriteTerms],
    ) -> bool:
        """Store the outcome, or FAILURE if ``value`` cannot be stored. Return False if refused."""
        if self.standing.outcome and self.role is not Role.WORKER:
            return False  # only a task system may have the last word
        if self.role is Role.CLAIM and self.standing.state is RunState.STARTING:
            return False
        traceback = format_traceback(value, None) if state == FAILURE else None
        try:
            written = await self.write(
                state, value, traceback, caller=caller, options=options, **terms
            )
        except BackendStoreError:
            self._unstored = state, value
            raise
        except EncodeError as exc:
            if terms.pop("message", None):  # which must not cost the outcome
                return await self.finish(state, value, caller, options, **terms)
            if state == FAILURE:
                raise
            return await self.finish(FAILURE, exc, caller, options, **terms)  # to tell waiters why
        return bool(written.result)

    async def fail(self, error: Exception, caller: Caller = BLOCKING) -> bool:
        """Store the error that ended the task's function.

        If that is only the store's failure to take an outcome, try that outcome again.
        """
        if self._unstored and _is_from_the_store(error):
            return await self.finish(*self._unstored, caller)
        return await self.finish(FAILURE, error, caller)

    def keep_record(self, life: float) -> None:
        """Try to make an unfinished record last for so long at the least. This blocks."""
        engine = self.engine.using(BRIEF)
        with suppress(BackendError):  # which has been logged
            old = engine.read_many([self.task_id], "renew", fresh=True).get(self.task_id)
            if old and old.state not in READY_STATES and outlasts(life, time_to_live(old)):
                new = changes.with_lifetime(old, life)  # with the same token, so no waiter wakes
                engine.write(changes.rewriting(old, new, life), "renew")

    def next_attempt(self) -> None:
        """Count another try within this run."""
        self.attempt, self._unstored = self.attempt + 1, None

    def end(self) -> bool:
        """End the run without blocking. Return whether its record may still show its lease."""
        return self.standing.end()

    async def end_now(self, caller: Caller = BLOCKING) -> None:
        """End the run, and wait for one try at giving its lease up."""
        if self.end() and self.lease:
            await caller.call(self.engine, self.lease.release)

    def is_cancelled(self) -> bool:
        """Return whether the run should stop. From now on, the keeper looks out for that."""
        self.standing.watch()
        return self.standing.tell(self.standing.is_lost)

    # Writing.

    async def write(
        self,
        state: str,
        result: Any = None,
        traceback: str | None = None,
        *,
        caller: Caller = BLOCKING,
        options: CallOptions = DEFAULT_OPTIONS,
        **terms: Unpack[WriteTerms],
    ) -> Written:
        """Make one write, whatever the run's state. It raises as ``store_result`` does."""
        engine, made = self.engine, list[Change]()
        prepared = self.prepare(state, result, traceback, **terms)
        is_conditional = self.fence or terms.get("if_absent") or terms.get("if_state")
        is_outcome = state in READY_STATES and not is_conditional

        def build() -> Change:
            if not made:
                made.append(prepared())
            return made[-1]

        if steps := self.steps if state in READY_STATES or state == RETRY else None:
            await steps.before_ending(await caller.call(engine, build), caller)

        def send(need: CallOptions) -> Awaitable[WriteResult]:
            return caller.write(engine, self.task_id, build, is_outcome, options.over(need))

        answer: WriteResult | None
        if not (self.role in (Role.WORKER, Role.SUPERVISOR) and engine.spool):
            answer = await send(DEFAULT_OPTIONS)
        elif is_outcome:
            engine.spool.start()  # it also replays what other workers leave behind
            answer = await send(OUTCOME)
        else:
            answer = await unless_down(engine, send)
        if answer is REFUSED and is_outcome and await self.tries_again(made[-1], caller):
            return await self.write(
                state, result, traceback, caller=caller, options=options, **terms
            )
        if answer:
            self.accepted(made[-1], answer)
            if steps:
                await steps.after_ending(made[-1], caller)
        elif answer is REFUSED and state in READY_STATES and not terms.get("if_absent"):
            self.standing.lose()
            if self.role is Role.WORKER and state != REVOKED:
                warn_of_refusal(self.task_id, state)
        return Written(answer, made[-1].record if answer else None)

    async def tries_again(self, refused: Change, caller: Caller) -> bool:
        """Return whether a refused outcome is to be written again.

        A supervisor's is, if its run has stored progress after an outcome, and so has none.
        Such progress is numbered as an outcome is, so the supervisor's next write goes past it.
        """
        head = await self.standing.look(caller) if self.role is Role.SUPERVISOR else None
        if not (head and head.run and head.run.id == self.id) or head.state in READY_STATES:
            return False
        self._numbering.go_past(head.run.seq)
        return bool(refused.record.run and refused.record.run.comes_too_late(head.run))

    def prepare(
        self, state: str, result: Any, traceback: str | None = None, **terms: Unpack[WriteTerms]
    ) -> Callable[[], Change]:
        """Give a write its place in the run now. Return what encodes it, on any thread."""
        engine, is_ready, starts = self.engine, state in READY_STATES, terms.get("starts", False)
        if "codec" in terms:
            engine = engine.using(codec=terms["codec"])
        never = terms.get("never", engine.settings.final_states)
        if self.role is Role.WORKER and not is_ready and "never" not in terms:
            never |= CANCELLED_STATES  # where they are not final, progress must not hide them
        expires = terms.get("expires", DEFAULT)
        # Any other run leaves its lifetime to the name that the store has.
        knows_enough = self._known_name or self.lease or self._inherited != 0
        if knows_enough and (expires is DEFAULT or isinstance(expires, Fallback)):
            expires = self.lifetime(state, None if expires is DEFAULT else expires)
        if self.lease:
            self.lease.has_outcome = is_ready
            if not is_ready and isinstance(expires, _PLAIN_LIFETIME):
                expires = self.lease.lifetime(expires)
        extra = terms.get("extra", self.extra)
        if self.role in (Role.CLAIM, Role.TRACKED):
            extra = {**(extra or {}), "attempt": self.attempt}
        if "seq" in terms:
            place = self.place.attempt, terms["seq"]
        else:
            place = self._numbering.for_state(state, is_ready and state in never)
        # A later plain write keeps the run, and must not bring back a lease that has ended.
        info = self._info(*place, can_have_lease(state, self.role is Role.CLAIM))
        fields = {**self._fields, "attempt": self.attempt, "run": info}
        if not (starts or is_ready) and self.standing.expects_record():
            fields.pop("tags", None)  # the record keeps them, and writing them has a cost
        history, exact = terms.get("history"), terms.get("exact_state", False)
        return partial(
            changes.state,
            *(engine, self.task_id, result, state, traceback, self._name, extra, expires),
            *(terms.get("if_absent", False), terms.get("if_state"), None),
            changes.Terms(fields, starts, never, self.fence, history, exact, terms.get("message")),
        )

    def accepted(self, change: Change, result: WriteResult) -> None:
        """Take note of one of the run's writes that was stored or spooled."""
        record, is_spooled = change.record, result is SPOOLED
        if record.state not in READY_STATES:
            lives = [ttl for _, ttl in change.by_name if ttl] if change.by_name else ()
            self.standing.progressed(min(lives) if lives else change.ttl)
        elif (is_spooled and self.role is Role.TRACKED) or len(record.payload) <= SMALL_PAYLOAD:
            self.standing.finished(record, is_spooled)
        else:
            self.standing.finished(record._replace(payload=OMITTED), is_spooled)

    async def _write_or_drop(
        self, state: str, value: Any, caller: Caller, terms: WriteTerms
    ) -> WriteResult | None:
        traceback = format_traceback(value, None) if state == RETRY else None
        try:
            return (await self.write(state, value, traceback, caller=caller, **terms)).result
        except (BackendStoreError, EncodeError) as exc:
            logger.warning("%s; the task goes on", exc)
            return None

    @property
    def fence(self) -> int | None:
        """The run that the record must have for the store to take a write, if any."""
        return self.id if self.standing.is_fenced else None

    def _info(self, attempt: int, seq: int, with_lease: bool = True) -> RunInfo:
        lease, claimed = self.lease if with_lease else None, self.role is Role.CLAIM
        holder = lease.holder if lease else 0
        # A claim that is given up has lapsed, so it is swept. A heartbeat just ends.
        length = round(lease.seconds * 1000) if lease and (holder or claimed) else 0
        return RunInfo(self.id, self.place.series, attempt, seq, length, holder, claimed)

    def deleting(self, head: Record | None) -> Change:
        """Return the change that deletes this record, and refuses its sender's late PENDING."""
        info, lasts = self._info(self.place.attempt, 0), self.engine.store.traits.tombstones
        return changes.deleting_after(info, self.task_id, head, lasts=lasts)

    def _upkeep_info(self) -> RunInfo:
        """Return the info for a write that only changes the lease, and so makes no other late."""
        return self._info(self.place.attempt, 0)


def _is_from_the_store(error: BaseException) -> bool:
    """Return whether a call to the store failed. An ``EncodeError``, say, counts no attempts."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_from_the_store, error.exceptions))
    return isinstance(error, BackendError) and error.attempts > 0


def warn_of_refusal(task_id: str, state: str) -> None:
    """Log that the store has refused a task's outcome."""
    logger.warning(
        "%s of %r is dropped, as that id has a final result already, or a later attempt's. If ids "
        "are meant to be used again, forget each first, or set final_states to an empty list.",
        *(state, task_id),
    )

"""``Steps``: calling each step of a task once, and replaying it in later attempts."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from result_backends._engine.options import DEFAULT_OPTIONS, CallOptions
from result_backends._journal import steps
from result_backends._journal.journal import journal_of
from result_backends._journal.steps import End, Fact, Replays, StoredStep
from result_backends._model import LONGEST_ID, SUCCESS, Change, Record, check_text, new_token
from result_backends._model.past import token_mark
from result_backends._runs.callers import BLOCKING, Caller, call_unless_down
from result_backends._runs.run import Run
from result_backends._runtime import clock
from result_backends.errors import BackendError, BackendStoreError, ResultTooLarge, TaskRevoked
from result_backends.retry.policy import check_function, is_async, name_of, settled

_LARGEST_VALUE = 2**20
#: Microseconds after which another use of a shared id counts as over, though it never succeeded.
_ABANDONED_AFTER = 7 * 86400 * 10**6
#: A record that is replaced under this many tries takes no step.
_MOST_TRIES = 3


async def perform(
    run: Run, name: str, fun: Callable[..., object], args: Any, kwargs: Any, caller: Caller
) -> Any:
    """Return a step's stored value. If it has none, call ``fun`` and store that first."""
    name = check_text("a step's name", name, LONGEST_ID)
    check_function(fun)
    journal_of(run.engine)
    if not isinstance(run.steps, Steps):
        run.steps = Steps(run)
    return await run.steps.perform(name, partial(fun, *args, **kwargs), caller)


class Steps:
    """Keeps what one run knows of its task's steps. Its threads or coroutines may share it."""

    def __init__(self, run: Run) -> None:
        self._run, self._engine, self._scope = run, run.engine, run.step_scope
        #: Each stored step's payload by its key.
        self._stored: dict[int, bytes] = {}
        self._has_read = False
        #: The steps that each attempt has begun, and has not failed.
        self._begun: dict[tuple[int, int], object] = {}
        #: The keys that have been replayed since the store was last told.
        self._replayed: list[int] = []
        self._head: Record | None = None

    async def perform(self, name: str, call: partial[Any], caller: Caller) -> Any:
        run, key = self._run, steps.key_of(self._scope, name)
        if self._begun.setdefault(use := (run.attempt, key), call) is not call:
            raise ValueError(
                f"{run.task_id!r} has had a step {name!r} in this attempt. Give each step a name "
                "of its own, such as one with the loop's index."
            )
        try:
            self._stop_if_lost()
            prepare = partial(self._prepare, key)
            payload = self._stored.get(key) or await caller.call(self._engine, prepare)
            if payload:
                self._replayed.append(key)
            else:
                started_at = clock.now()
                value = await value_of(call, caller, "await step_async instead")
                store = partial(self._store, key, name, started_at, value)
                payload = await caller.call(self._engine, store)
            return self._engine.codec.result(run.task_id, payload)
        except BaseException:
            del self._begun[use]
            raise

    def _stop_if_lost(self) -> None:
        if self._run.standing.tell(self._run.standing.is_lost):
            raise TaskRevoked(
                f"task {self._run.task_id!r} was cancelled, forgotten or taken over, so this run "
                "takes no further step"
            )

    def _look(self) -> Record:
        """Return the task's head, after making a record if there is none. Raise if it is lost."""
        run = self._run
        for _ in range(_MOST_TRIES):
            head = run.standing.read("step", DEFAULT_OPTIONS)
            self._stop_if_lost()
            if head:
                self._head = head
                return head
            run.make_record()
        raise BackendStoreError(run.task_id, "step", "the store refuses to make its task's record")

    def _prepare(self, key: int) -> bytes | None:
        """Return a step's payload, or else None once the store has shown that it may be called."""
        head = self._look()
        if not self._has_read:
            self._stored |= self._read(head)
            self._has_read = True
        if (payload := self._stored.get(key)) is None:
            self._note_replays(DEFAULT_OPTIONS)
        return payload

    def _read(self, head: Record) -> dict[int, bytes]:
        """Return the steps to replay, and remove those of the id's earlier uses."""
        found = steps.read(self._engine, head, "step")
        facts = {key: steps.unpack(head.task_id, data) for key, data in found.items()}
        void = {fact.scope for fact in facts.values() if _has_ended(fact, head)}
        recent = {f.scope for f in facts.values() if f.at > clock.now() - _ABANDONED_AFTER}
        void |= {fact.scope for fact in facts.values()} - recent - {self._scope}
        # An end goes last, so that no step is left without it.
        for is_end in False, True:
            keys = [k for k, f in facts.items() if f.scope in void and isinstance(f, End) is is_end]
            if keys:
                self._engine.run("step", journal_of(self._engine).remove_steps, head, keys)
        kept = ((key, fact) for key, fact in facts.items() if fact.scope not in void)
        return {key: fact.payload for key, fact in kept if isinstance(fact, StoredStep)}

    def _store(self, key: int, name: str, started_at: int, value: object) -> bytes:
        """Store a value, and return the step's payload. That is another run's if it came first."""
        run, codec, ended_at = self._run, self._engine.codec, clock.now()
        about = f"{run.task_id}, step {name}"
        payload = codec.encode(about, value, None, None)
        if len(payload) > _LARGEST_VALUE:
            raise ResultTooLarge(
                f"the step {name!r} of {run.task_id!r} is {len(payload):,} bytes once encoded; it "
                f"may have {_LARGEST_VALUE:,}. Return a reference to the data."
            )
        codec.result(about, payload)  # or no attempt could get past this step
        shown = str(codec.redacted("step", name))
        data = steps.pack(
            StoredStep(self._scope, run.attempt, ended_at, shown, started_at, payload)
        )
        for _ in range(_MOST_TRIES):
            try:
                stored = steps.add(self._engine, self._head or self._look(), key, data, run.fence)
            except BaseException:
                self._has_read = False  # the store may have taken it all the same
                raise
            if stored != data:
                self._look()
            if stored and isinstance(step := steps.unpack(run.task_id, stored), StoredStep):
                return self._stored.setdefault(key, step.payload)
        raise BackendStoreError(run.task_id, "step", "its task's record keeps being replaced")

    # What the run calls as it ends.

    async def before_ending(self, change: Change, caller: Caller) -> None:
        """Tell the store which steps were replayed, and that this change is to make them void."""
        if self._replayed:
            with suppress(BackendError):  # only pages need it
                await call_unless_down(caller, self._engine, self._note_replays)
        if _ends_a_use(change):  # whoever sees it may use the id again at once
            await self.make_void(caller, change.record.token)

    async def after_ending(self, change: Change, caller: Caller) -> None:
        if _ends_a_use(change):  # the record will not show that change for ever
            await self.make_void(caller)

    async def make_void(self, caller: Caller, token: int = 0) -> None:
        """Keep the next use of this id from replaying these steps."""
        end = End(self._scope, self._run.attempt, clock.now(), token)
        with suppress(BackendError):  # which has been logged, and must not cost the outcome
            await caller.call(self._engine, partial(self._note, end, DEFAULT_OPTIONS))

    def _note_replays(self, options: CallOptions) -> None:
        if self._replayed:
            keys, self._replayed = self._replayed, []
            self._note(Replays(self._scope, self._run.attempt, clock.now(), keys), options)

    def _note(self, fact: Fact, options: CallOptions) -> None:
        if self._head:
            engine = self._engine.using(options)
            steps.add(engine, self._head, new_token(), steps.pack(fact), self._run.fence)


def _has_ended(fact: Fact, head: Record) -> bool:
    """Return whether this is an end whose SUCCESS has been stored."""
    if not isinstance(fact, End):
        return False
    return fact.token in (0, head.token) or token_mark(fact.token) in (head.past or "")


def _ends_a_use(change: Change) -> bool:
    """Return whether this is a SUCCESS that another may replace, as its id is used again."""
    return change.record.state == SUCCESS and SUCCESS not in change.never


async def value_of(call: partial[Any], caller: Caller, mend: str) -> Any:
    """Make a user's call. ``mend`` says what to do if a blocking one returns a coroutine."""
    if caller is not BLOCKING:
        return await settled(call() if is_async(call) else await asyncio.to_thread(call))
    if inspect.iscoroutine(value := call()):
        value.close()
        raise TypeError(f"{name_of(call)} returned a coroutine, which has not run; {mend}")
    return value

"""``Steps``: calling each step of a task once, and replaying it in later attempts."""

from __future__ import annotations

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from result_backends._engine.options import DEFAULT_OPTIONS, CallOptions
from result_backends._journal import steps
from result_backends._journal.journal import journal_of
from result_backends._journal.steps import End, Fact, Replays, StoredStep
from result_backends._model import (
    LONGEST_ID,
    READY_STATES,
    SUCCESS,
    Change,
    NewStep,
    Record,
    check_text,
    new_token,
    time_to_live,
)
from result_backends._model.lifetimes import outlasts
from result_backends._model.past import token_mark
from result_backends._runs import transactions
from result_backends._runs.callers import BLOCKING, Caller, call_unless_down
from result_backends._runs.run import Run
from result_backends._runtime import clock
from result_backends.errors import BackendError, BackendStoreError, ResultTooLarge, TaskRevoked
from result_backends.retry.policy import check_function, is_async, name_of

_LARGEST_VALUE = 2**20
#: Microseconds after which another use of a shared id counts as over, though it never succeeded.
_ABANDONED_AFTER = 7 * 86400 * 10**6
#: A record that is replaced under this many tries takes no step.
_MOST_TRIES = 3
#: A step that follows another within these seconds, and sooner than the store took to answer, is
#: called without asking again. The last answer is then as fresh as a new one would be.
_SURE_FOR = 0.00015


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
        #: The steps that each attempt has begun, and has not failed.
        self._begun: dict[tuple[int, int], object] = {}
        #: The steps that have raised. The store may have taken one all the same.
        self._failed: set[int] = set()
        #: The keys that have been replayed since the store was last told.
        self._replayed: list[int] = []
        #: The task's head as it was last read. It is None until its steps have been.
        self._head = run.new_record
        #: Steps that begin side by side wait for one reading. No other run needs this lock.
        self._reading = threading.RLock()
        #: Until then, by ``clock.monotonic``, the store's last answer is as good as a new one.
        self._sure_until = -math.inf

    async def perform(self, name: str, call: partial[Any], caller: Caller) -> Any:
        run, key = self._run, steps.key_of(self._scope, name)
        if self._begun.setdefault(use := (run.attempt, key), call) is not call:
            raise ValueError(
                f"{run.task_id!r} has had a step {name!r} in this attempt. Give each step a name "
                "of its own, such as one with the loop's index."
            )
        try:
            self._stop_if_lost()
            payload = self._stored.get(key)
            is_sure = clock.monotonic() < self._sure_until and key not in self._failed
            if not payload and (self._replayed or not is_sure):
                payload = await caller.call(self._engine, partial(self._prepare, key))
            if payload:
                self._replayed.append(key)
            else:
                store = partial(self._store, key, name, clock.now())
                payload = await self._call_and_store(call, store, caller)
            return self._engine.codec.result(run.task_id, payload)
        except BaseException:
            self._failed.add(key)
            del self._begun[use]
            raise

    async def _call_and_store(
        self, call: partial[Any], store: Callable[..., bytes], caller: Caller
    ) -> bytes:
        """Return the step's payload. No cancellation comes between a value and its storing."""
        if caller is BLOCKING:
            written: dict[Any, None] = {}
            with transactions.before_each_write(transactions.open_ones(), written.setdefault):
                value = blocking_value(call, "await step_async instead")
            return store(value, list(written))

        def on_a_thread() -> Any:  # which nothing can stop
            return result if inspect.isawaitable(result := call()) else store(result)

        result = (
            call() if is_async(call) else await caller.to_the_end(asyncio.to_thread(on_a_thread))
        )
        if isinstance(result, bytes):
            return result
        return await caller.to_the_end(caller.call(self._engine, partial(store, await result)))

    def _stop_if_lost(self) -> None:
        if self._run.standing.tell(self._run.standing.is_lost):
            raise TaskRevoked(
                f"task {self._run.task_id!r} was cancelled, forgotten or taken over, so this run "
                "takes no further step"
            )

    def _read_head(self) -> Record | None:
        """Read the task's head. The run is lost if its id has been forgotten and used again."""
        standing, old = self._run.standing, self._head
        cannot_have_expired = old and standing.expects_record() and outlasts(time_to_live(old), 0)
        head = standing.read("step", DEFAULT_OPTIONS)
        is_another = old and head and head.first_token != old.first_token
        if is_another and cannot_have_expired and not standing.shares_id:
            standing.lose()
        return head

    def _look(self) -> Record:
        """Return the task's head, after making a record if there is none. Raise if it is lost."""
        run = self._run
        for _ in range(_MOST_TRIES):
            head = self._read_head()
            self._stop_if_lost()
            if head:
                return head
            run.make_record()
        raise BackendStoreError(run.task_id, "step", "the store refuses to make its task's record")

    def _prepare(self, key: int) -> bytes | None:
        """Return a step's payload, or else None once the store has shown that it may be called."""
        with self._reading:
            if is_first := self._head is None:
                self._follow_record()
        if not (is_first or key in self._stored):
            assert self._head
            find = journal_of(self._engine).find_step
            is_unchanged, data = self._engine.run("step", find, self._head, key)
            if data:  # another delivery has stored it, or a call that had no answer
                self._keep(key, data)
            if not is_unchanged:
                self._follow_record()
        if (payload := self._stored.get(key)) is None:
            self._note_replays(DEFAULT_OPTIONS)
        return payload

    def _follow_record(self) -> None:
        """Read the task's head, and all the steps of a record that is new to this run."""
        old, head = self._head, self._look()
        if not (old and old.first_token == head.first_token):
            self._stored |= self._read(head)
        self._head = head

    def _keep(self, key: int, data: bytes) -> bytes:
        step = steps.unpack(self._run.task_id, data)
        assert isinstance(step, StoredStep)
        return self._stored.setdefault(key, step.payload)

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

    def _store(
        self, key: int, name: str, started_at: int, value: object, uncommitted: Sequence[Any] = ()
    ) -> bytes:
        """Store a value, and return the step's payload. That is another run's if it came first.

        A step that has written on connections which are ``uncommitted`` is stored if they commit.
        """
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
        if uncommitted:
            transactions.after_commits(list(uncommitted), partial(self._add, key, data))
            return payload
        self._keep_record_alive()
        return self._keep(key, self._add(key, data))

    def _add(self, key: int, data: bytes) -> bytes:
        """Return the data that the store has for this step. A cancelled worker's is stored too."""
        run = self._run
        for _ in range(_MOST_TRIES):
            head, asked_at = self._head or self._look(), clock.monotonic()
            # Either guard shows a cancellation, so the next step need not ask.
            step = NewStep(key, data, if_state=head.state)
            if run.fence:
                step = NewStep(key, data, run.fence, is_first=key not in self._failed)
            if (stored := steps.add(self._engine, head, step)) == data:
                now = clock.monotonic()
                self._sure_until = now + min(now - asked_at, _SURE_FOR)
                return data
            new = self._read_head()
            is_same_task = new and new.first_token == head.first_token
            self._head = new if is_same_task and not run.fence else self._look()
            if stored:
                return stored
        raise BackendStoreError(run.task_id, "step", "its task's record keeps changing")

    def _keep_record_alive(self) -> None:
        """Renew a record that is past half its life, where no lease does that."""
        run, head = self._run, self._head
        if run.lease or head is None or head.state in READY_STATES:
            return
        left, life = time_to_live(head), run.lifetime(head.state)
        if life and left is not None and left < life / 2:
            run.keep_record(life)
            if (renewed := self._read_head()) and renewed.first_token == head.first_token:
                self._head = renewed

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
            steps.add(engine, self._head, NewStep(new_token(), steps.pack(fact), self._run.fence))


def _has_ended(fact: Fact, head: Record) -> bool:
    """Return whether this is an end whose SUCCESS has been stored."""
    if not isinstance(fact, End):
        return False
    return fact.token in (0, head.token) or token_mark(fact.token) in (head.past or "")


def _ends_a_use(change: Change) -> bool:
    """Return whether this is a SUCCESS that another may replace, as its id is used again."""
    return change.record.state == SUCCESS and SUCCESS not in change.never


def blocking_value(call: partial[Any], mend: str) -> Any:
    """Make a user's call. ``mend`` says what to do if it returns a coroutine."""
    if inspect.iscoroutine(value := call()):
        value.close()
        raise TypeError(f"{name_of(call)} returned a coroutine, which has not run; {mend}")
    return value

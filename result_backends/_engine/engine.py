"""``Engine``: the one way from a call to a store. It validates, encodes, batches and retries."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from result_backends._config import parsing
from result_backends._engine import notes
from result_backends._engine.calls import Call
from result_backends._engine.facts import check_tags, facts_for
from result_backends._engine.outage import Outage
from result_backends._engine.requests import Reads, Request, Step, Writes
from result_backends._engine.store import Store
from result_backends._model import (
    FAILURE,
    LONGEST_ID,
    OMITTED,
    PENDING,
    SUCCESS,
    UNREADABLE,
    Change,
    Draft,
    Record,
    TaskId,
    check_id,
    check_state,
    check_states,
    check_text,
    facts_of,
    finished,
    new_record,
    with_facts,
    with_note,
)
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends.codec.facts import latest_of
from result_backends.codec.masking import masked_failure
from result_backends.codec.payload import Codec
from result_backends.errors import BackendError, lacks_journal, lacks_tags
from result_backends.meta import DEFAULT, Expires, TaskMeta
from result_backends.retry.loop import retry_over_time
from result_backends.settings import Settings

if TYPE_CHECKING:
    from result_backends._engine.tracing import Tracing

T = TypeVar("T")

_UNTRACED = nullcontext()
_NO_STATES: frozenset[str] = frozenset()

#: The keyword under which a call's progress travels through a subclass's own ``ensure``.
_CALL = "_call"


class RetryHooks(Protocol):
    """A subclass's replacements for the retry loop and for its sleep, where it has them."""

    def own_ensure(self) -> Callable[..., Any] | None: ...

    def own_sleep(self) -> Callable[[float], object] | None: ...


class Spooling(Protocol):
    """What the engine knows of a spool."""

    asked_for: bool

    def may_divert(self) -> bool:
        """Whether even a write's first attempt must go through ``request``."""

    def takes_at_once(self, settings: Settings) -> bool:
        """Whether an outcome should not even try the store."""

    def request(self, engine: Engine, operation: str, changes: Sequence[Change]) -> Writes: ...


class Engine:
    tracing: Tracing | None

    def __init__(self, store: Store, hooks: RetryHooks, settings: Settings) -> None:
        self.store = store
        self.hooks = hooks
        self.outage = Outage()
        #: A view's ``attempt_timeout``, if that is shorter than the store's own.
        self.hurry: float | None = None
        #: What a run's view does to each change that it prepares.
        self.adjust: Callable[[Change], Change] | None = None
        self.configure(settings)
        #: The engine that this one is a view of, or itself.
        self.root = self
        #: Set on the root alone.
        self.spool: Spooling | None = None
        self._services: dict[object, PerProcess[Any]] = {}

    def configure(self, settings: Settings) -> None:
        """Change this engine itself, which only its owner may do. Others take ``using``."""
        self.settings = settings
        self.codec = settings.codec()
        self.tracing = None
        if settings.tracing:
            from result_backends._engine.tracing import Tracing

            self.tracing = Tracing(settings.tracing, self.store)

    def traced(self, operation: str) -> AbstractContextManager[object]:
        """Makes a block one call in a trace, however many steps it has."""
        return _UNTRACED if self.tracing is None else self.tracing.call(operation)

    def using(
        self, *, codec: Codec | None = None, policy: Mapping[str, Any] | None = None
    ) -> Engine:
        """A view with another codec or other retry settings, on the same store and services."""
        if not (codec or policy):
            return self
        view = copy.copy(self)
        view.codec = codec or self.codec
        view.settings = self.settings.overridden(policy) if policy else self.settings
        return view

    def hurrying(self, policy: Mapping[str, Any]) -> Engine:
        """``using``, where a short ``call_timeout`` also shortens each attempt."""
        view = self.using(policy=policy)
        usual = self.root.settings.attempt_timeout
        if view.settings.call_timeout != self.settings.call_timeout:
            seconds = min(view.settings.call_timeout or usual, usual)
            view.settings = replace(view.settings, attempt_timeout=seconds)
            view.hurry = seconds if seconds < usual else None
        return view

    def adjusting(self, adjust: Callable[[Change], Change]) -> Engine:
        """A view that passes each change that it prepares through ``adjust`` first."""
        view, then = copy.copy(self), self.adjust
        view.adjust = adjust if then is None else lambda change: then(adjust(change))
        return view

    def service(self, build: Callable[[Engine], T]) -> PerProcess[T]:
        """The one ``build(engine)`` in each process that this engine and its views share."""
        return self._services.get(build) or self._services.setdefault(
            build, PerProcess(partial(build, self.root))
        )

    # From arguments to changes, and from records to metas. None of these does I/O.

    def prepare(
        self,
        task_id: TaskId,
        result: Any,
        state: str,
        traceback: str | None = None,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
        tags: str | Iterable[str] | None = None,
    ) -> Change:
        """Check and encode the arguments of one ``store_result``."""
        task_id, state, settings = check_id(task_id), check_state(state), self.settings
        if name is not None:
            name = None if name == "" else check_text("a name", name, LONGEST_ID)
        if not (traceback is None or isinstance(traceback, str)):
            raise TypeError(f"a traceback is a string, not {type(traceback).__name__}")
        if not (extra is None or isinstance(extra, Mapping)):
            raise TypeError(f"extra is a dict, not {type(extra).__name__}")
        try:
            ttl = settings.expires if expires is DEFAULT else parsing.lifetime(expires)
        except ValueError as exc:
            raise ValueError(f"bad value for expires: {exc}") from None
        if state == FAILURE and not isinstance(result, BaseException):
            result, traceback = masked_failure(task_id, result, traceback, settings.pass_through)
        payload = self.codec.encode(task_id, result, traceback, dict(extra) if extra else None)
        record = new_record(task_id, state, payload, ttl, name)
        if not (state == SUCCESS and extra is None and tags is None):  # which has no facts
            record = self.described(record, result, extra, tags)
        if if_state is None:
            only = _NO_STATES if if_absent else None
            # Quicker than Change(), on every write.
            change = tuple.__new__(
                Change, (record, ttl, settings.final_states, only, True, None, False)
            )
        elif if_absent:
            raise ValueError("pass if_absent or if_state, not both")
        else:
            only = check_states(if_state)
            # An unknown id reads as PENDING, so it meets that condition too.
            change = Change(record, ttl, settings.final_states, only, PENDING in only)
        if self.adjust:
            change = self.adjust(change)
        return self.noted(change) if settings.history else change

    def described(
        self,
        record: Record,
        result: object,
        extra: Mapping[str, Any] | None,
        tags: str | Iterable[str] | None = None,
    ) -> Record:
        """With the facts that searches go by, if it has any and the store keeps them."""
        checked, traits = None if tags is None else check_tags(tags), self.store.traits
        if not traits.tags:
            if checked:
                raise lacks_tags(traits.name)
            return record
        reruns = FAILURE not in self.settings.final_states
        facts = facts_for(record, result, extra, checked, reruns, self.codec)
        return record if facts is None else with_facts(record, facts)

    def noted(self, change: Change) -> Change:
        """With an entry for the journal, which is added if the write is accepted."""
        if not self.store.traits.journal:
            raise lacks_journal(self.store.traits.name)
        return with_note(change, notes.of_write(change.record, self.settings.journal_limit))

    def without_payload(self, head: Record) -> Record:
        """It keeps the facts that only its payload shows."""
        if head.state == UNREADABLE:
            return head
        facts = facts_of(head)._replace(latest=latest_of(head, self.codec))
        return with_facts(head._replace(payload=OMITTED), facts)

    def meta(self, task_id: str, record: Draft | None) -> TaskMeta:
        return TaskMeta(task_id, record, self.codec, self.store.traits.name)

    def metas(self, task_ids: Iterable[str], found: Mapping[str, Draft]) -> dict[str, TaskMeta]:
        codec, source, get = self.codec, self.store.traits.name, found.get
        return {task_id: TaskMeta(task_id, get(task_id), codec, source) for task_id in task_ids}

    # Whole calls. ``operation`` names the call in events and errors. If nobody need hear of an
    # attempt that succeeds, a single read or write makes no ``Request`` until one fails.

    def write(self, change: Change, operation: str) -> bool:
        started, failed, spool = clock.monotonic(), [], self.root.spool
        observed = self.settings.on_event or self.hurry or self.tracing or self.hooks.own_ensure()
        if not (observed or (spool and spool.may_divert())):
            try:
                (accepted,) = self.store.write([change])
                if self.outage.since is not None:
                    self.outage.answered()
                return accepted
            except Exception as exc:
                failed.append(exc)
        return self.finish(self.writes(operation, [change]).after(started, failed))[0]

    def write_many(self, changes: Sequence[Change], operation: str) -> list[bool]:
        request = self.writes(operation, changes)
        try:
            return self.finish(request)
        except BackendError as error:
            error.outcomes = request.outcomes
            raise

    def writes(self, operation: str, changes: Sequence[Change]) -> Writes:
        spool = self.root.spool
        return (spool.request if spool else Writes)(self, operation, changes)

    def draft(self, task_id: str, operation: str) -> Draft | None:
        started, failed = clock.monotonic(), []
        if not (self.settings.on_event or self.hurry or self.tracing or self.hooks.own_ensure()):
            try:
                found = [*self.store.drafts([task_id])]
                if self.outage.since is not None:
                    self.outage.answered()
                return found[0] if found else None
            except Exception as exc:
                failed.append(exc)
        request = Reads(self, operation, [task_id], "drafts")
        return self.finish(request.after(started, failed)).get(task_id)

    def read(self, task_id: str, operation: str) -> Record | None:
        return finished(draft) if (draft := self.draft(task_id, operation)) else None

    def drafts(self, task_ids: Sequence[str], operation: str) -> dict[str, Draft]:
        return self._finish_reads(Reads(self, operation, task_ids, "drafts"))

    def read_many(
        self, task_ids: Sequence[str], operation: str, *, heads: bool = False, fresh: bool = False
    ) -> dict[str, Record]:
        """The records, or their heads, among these distinct ids."""
        request = Reads(self, operation, task_ids, "heads" if heads else "read", fresh)
        return self._finish_reads(request)

    def _finish_reads(self, request: Reads) -> dict[str, Any]:
        try:
            return self.finish(request)
        except BackendError as error:
            error.outcomes = self.metas(request.done, request.found)
            raise

    def states(self, task_ids: Sequence[str], operation: str) -> dict[str, TaskMeta]:
        """A meta for each of these distinct ids, with no payload whatever its size."""
        heads = self.read_many(task_ids, operation, heads=True)
        return self.metas(task_ids, {k: self.without_payload(head) for k, head in heads.items()})

    def run(self, operation: str, method: Callable[..., T], *args: Any) -> T:
        """Any other method of the store, with retries."""
        return self.finish(Step(self, operation, partial(method, *args)))

    def finish(self, request: Request[T]) -> T:
        """Send each of a request's batches through the retry loop."""
        with self.traced(request.operation):
            return self._finish(request)

    def _finish(self, request: Request[T]) -> T:
        attempt, ensure = request.attempt, self.hooks.own_ensure()
        try:
            while request.batch:
                request.advance(
                    retry_over_time(attempt, (), request, partial(self._back_off, request))
                    if ensure is None
                    else ensure(attempt, (), **{_CALL: request})
                )
        except Exception as exc:
            raise request.failure(exc)  # noqa: B904 (failure() sets the cause)
        finally:
            if request.batch:
                request.abandon()
        return request.result()

    def ensure(self, fun: Callable[..., T], args: Sequence[Any], policy: Mapping[str, Any]) -> T:
        """The default ``ensure``: for a caller's own function, and under a subclass's override."""
        policy = dict(policy)
        call: Call = policy.pop(_CALL, None) or Call(self, "ensure")
        if policy:
            call.settings = call.settings.overridden(policy)
        result = retry_over_time(fun, args, call, partial(self._back_off, call))
        call.succeeded()
        return result

    def _back_off(self, call: Call, seconds: float) -> None:
        for nap in [seconds] if self.hooks.own_sleep() else call.naps(seconds):
            self.sleep(nap)

    def sleep(self, seconds: float) -> None:
        (self.hooks.own_sleep() or clock.sleep)(seconds)

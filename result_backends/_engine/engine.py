"""``Engine``: the one way from a call to a store. It batches, retries and reports."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

from result_backends._engine.calls import Call
from result_backends._engine.forgotten import Forgotten
from result_backends._engine.options import DEFAULT_OPTIONS, CallOptions
from result_backends._engine.outage import Outage
from result_backends._engine.requests import (
    REFUSED,
    STORED,
    Reads,
    Request,
    SingleStep,
    WriteResult,
    Writes,
)
from result_backends._engine.store import DeleteCall, Skew, Store
from result_backends._model import OMITTED, UNREADABLE, Change, Record, new_token
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends.codec.fields import with_payload_fields
from result_backends.codec.payload import Codec
from result_backends.errors import BackendError
from result_backends.meta import TaskMeta
from result_backends.retry.loop import retry_over_time
from result_backends.settings import Settings

if TYPE_CHECKING:
    from result_backends._engine.tracing import Tracing

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_UNTRACED = nullcontext()
#: The keyword under which a call's progress travels through a subclass's own ``ensure``.
_CALL = "_call"


class RetryHooks(Protocol):
    """Gives a subclass's replacements for the retry loop and for its sleep, where it has them."""

    def own_ensure(self) -> Callable[..., Any] | None: ...

    def own_sleep(self) -> Callable[[float], object] | None: ...


class Spooling(Protocol):
    """Lists what the rest of the library may ask of a spool."""

    #: Whether the setting ``spool`` asked for it. If not, it takes only workers' outcomes.
    asked_for: bool

    def may_divert(self) -> bool:
        """Return whether even a write's first attempt must go through ``request``."""

    def takes_at_once(self, engine: Engine) -> bool:
        """Return whether an outcome under this engine's options should not even try the store."""

    def request(self, engine: Engine, operation: str, changes: Sequence[Change]) -> Writes:
        """Return the request for these changes, which may end on disk if they are outcomes."""

    def store_is_down(self) -> bool:
        """Return whether the calls that a worker can do without are being dropped."""

    def noting_failure(self) -> AbstractContextManager[None]:
        """Swallow the store's failure in the block, and count the store as down from then on."""

    def check(self) -> None:
        """Log once if the spool cannot be used, so that this shows before an outage does."""

    def has_entries(self) -> bool: ...

    def start(self) -> object:
        """Replay in the background until ``close`` is called."""

    def deliver(self) -> None:
        """Deliver the waiting entries now, on this thread, as far as the store takes them."""

    def forget(self, task_ids: Sequence[str]) -> None:
        """Drop the waiting entries of these tasks."""

    def close(self) -> None: ...


class Engine:
    """Sends reads and writes to a store. ``operation`` names a call in events and errors.

    A call may be given ``options`` of its own. ``using`` binds them, for code that makes many.
    """

    tracing: Tracing | None

    def __init__(self, store: Store, hooks: RetryHooks, settings: Settings) -> None:
        self.store = store
        self.hooks = hooks
        self.options = DEFAULT_OPTIONS
        #: The engine that ``using`` was first called on, or this one.
        self.root = self
        self._spool: list[Spooling] = []
        self._services: dict[object, PerProcess[Any]] = {}
        self.outage = Outage()
        self.forgotten = Forgotten()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Change this engine's own settings, which only its owner may do."""
        #: The settings before any options, and under this engine's.
        self.given_settings = settings
        self.settings = self.options.applied_to(settings)
        self.codec = settings.codec()
        self.tracing = None
        if settings.tracing:
            from result_backends._engine.tracing import Tracing

            self.tracing = Tracing(settings.tracing, self.store)

    def using(self, options: CallOptions = DEFAULT_OPTIONS, codec: Codec | None = None) -> Engine:
        """Return an engine on the same store and services, with these options or this codec."""
        if options is DEFAULT_OPTIONS and codec is None:
            return self
        bound = copy.copy(self)
        bound.codec = codec or self.codec
        bound.options = options.over(self.options)
        if options.retry or options.deadline is not None or options.final_states is not None:
            bound.settings = bound.options.applied_to(self.given_settings)
        return bound

    @property
    def spool(self) -> Spooling | None:
        return self._spool[0] if self._spool else None

    def attach(self, spool: Spooling) -> None:
        """Give this engine a spool, which every engine that shares its services then has."""
        self._spool[:] = [spool]

    def counts_as_down(self) -> bool:
        """Return whether the calls that a worker can do without are being dropped."""
        return bool(self._spool and self._spool[0].store_is_down())

    def service(self, build: Callable[[Engine], T]) -> PerProcess[T]:
        """Return the one ``build(engine)`` that each process has for this store."""
        return self._services.get(build) or self._services.setdefault(
            build, PerProcess(partial(build, self.root))
        )

    def traced(self, operation: str) -> AbstractContextManager[object]:
        """Make a block one call in a trace, however many steps it has."""
        return _UNTRACED if self.tracing is None else self.tracing.call(operation)

    def _needs_request(self, options: CallOptions) -> bool:
        """Return whether a first attempt is observed or hurried.

        If not, a single read or write makes no ``Request`` until an attempt fails.
        """
        observed = self.settings.on_event or self.tracing or self.hooks.own_ensure()
        return bool(observed or options.deadline or self.options.deadline)

    # Writes.

    def write(
        self, change: Change, operation: str, options: CallOptions = DEFAULT_OPTIONS
    ) -> WriteResult:
        """Send one change, and return whether it was stored, refused or spooled."""
        started, failed, spools = clock.monotonic(), [], self._spool
        if not (self._needs_request(options) or (spools and spools[0].may_divert())):
            try:
                (accepted,) = self.store.write([change])
                if self.outage.since is not None:
                    self.outage.answered()
                return STORED if accepted else REFUSED
            except Exception as exc:
                failed.append(exc)
        engine = self.using(options)
        (result,) = engine.finish(engine.writes(operation, [change]).after(started, failed))
        return result

    def write_many(
        self, changes: Sequence[Change], operation: str, options: CallOptions = DEFAULT_OPTIONS
    ) -> list[WriteResult]:
        """Send changes in batches. An error's ``outcomes`` say how far the call came."""
        engine = self.using(options)
        request = engine.writes(operation, changes)
        try:
            return engine.finish(request)
        except BackendError as error:
            error.outcomes = [None if each is None else bool(each) for each in request.results]
            raise

    def writes(self, operation: str, changes: Sequence[Change]) -> Writes:
        """Return the request that sends these changes."""
        spool = self.spool
        return (spool.request if spool else Writes)(self, operation, changes)

    def delete(self, task_ids: Sequence[str], operation: str) -> None:
        """Delete one batch of records, after dropping the writes that this process has for them."""
        self.drop_waiting_writes(task_ids)
        self.delete_stored(task_ids, operation)

    def delete_stored(self, record_ids: Sequence[str], operation: str) -> None:
        """Delete one batch of records from the store alone, which is enough for internal ones."""
        self.run(operation, self.store.delete, record_ids, DeleteCall(new_token()))

    def drop_waiting_writes(self, task_ids: Sequence[str]) -> None:
        """Drop the writes of these tasks that sleep in backoff or wait in the spool."""
        self.forgotten.add(task_ids)
        if spool := self.spool:
            spool.forget(task_ids)

    # Reads.

    def read(
        self, task_id: str, operation: str, options: CallOptions = DEFAULT_OPTIONS
    ) -> Record | None:
        """Return one record, or None if it is absent or has expired."""
        return self._read_one(task_id, operation, options, heads=False, fresh=False)

    def read_head(
        self, task_id: str, operation: str, options: CallOptions = DEFAULT_OPTIONS
    ) -> Record | None:
        """Return one record's head as the store has it now, past any cache."""
        return self._read_one(task_id, operation, options, heads=True, fresh=True)

    def _read_one(
        self, task_id: str, operation: str, options: CallOptions, heads: bool, fresh: bool
    ) -> Record | None:
        started, failed = clock.monotonic(), []
        if not self._needs_request(options):
            try:
                found = [*(self.store.heads if heads else self.store.read)([task_id], fresh)]
                if self.outage.since is not None:
                    self.outage.answered()
                return found[0] if found else None
            except Exception as exc:
                failed.append(exc)
        engine = self.using(options)
        request = Reads(engine, operation, [task_id], heads, fresh)
        return engine.finish(request.after(started, failed)).get(task_id)

    def read_many(
        self, task_ids: Sequence[str], operation: str, *, heads: bool = False, fresh: bool = False
    ) -> dict[str, Record]:
        """Return the records, or their heads, among these distinct ids."""
        request = Reads(self, operation, task_ids, heads, fresh)
        try:
            return self.finish(request)
        except BackendError as error:
            error.outcomes = self.metas(request.done, request.found)
            raise

    def read_whole(self, head: Record, operation: str) -> Record | None:
        """Return a head's record with its payload, or None if it has been written since."""
        if head.payload != OMITTED:
            return head
        whole = self._read_one(head.task_id, operation, DEFAULT_OPTIONS, heads=False, fresh=True)
        return whole if whole and whole.token == head.token else None

    def states(self, task_ids: Sequence[str], operation: str) -> dict[str, TaskMeta]:
        """Return a meta for each of these distinct ids, with no payload whatever its size."""
        heads = self.read_many(task_ids, operation, heads=True)
        return self.metas(task_ids, {k: self.without_payload(head) for k, head in heads.items()})

    # From records to metas. None of these does I/O.

    def meta(self, task_id: str, record: Record | None) -> TaskMeta:
        return TaskMeta(task_id, record, self.codec, self.store.traits.name)

    def metas(self, task_ids: Iterable[str], found: Mapping[str, Record]) -> dict[str, TaskMeta]:
        codec, source, get = self.codec, self.store.traits.name, found.get
        return {task_id: TaskMeta(task_id, get(task_id), codec, source) for task_id in task_ids}

    def without_payload(self, head: Record) -> Record:
        """Return the record without its payload, but with the fields that only that shows."""
        if head.state == UNREADABLE:
            return head
        return with_payload_fields(head, self.codec)._replace(payload=OMITTED)

    # The retry loop.

    def run(self, operation: str, method: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call any other method of the store, with retries."""
        return self.finish(SingleStep(self, operation, partial(method, *args)))

    def skew(self, task_id: str, operation: str) -> Skew | None:
        """Compare the clocks. The answer may be an earlier one, and so ends no outage."""
        started = clock.monotonic()
        try:
            return self.store.skew(task_id)
        except Exception as exc:
            failed = [exc]
        request = SingleStep(self, operation, partial(self.store.skew, task_id))
        return self.finish(request.after(started, failed))

    def clock_lag(self, task_id: str) -> int:
        """Return how far our clock is behind the store's, as far as is known without asking."""
        skew = self.store.skew(task_id, may_ask=False)
        return skew.behind if skew else 0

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
        """Retry a caller's own function, or a request's attempt under a subclass's ``ensure``."""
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

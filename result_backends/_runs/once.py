"""``once``: running a function for one caller of a key, and giving the others its value.

The one is whoever claims the task ``<name>:<key>``. The others wait for that task, and watch its
lease.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from contextvars import ContextVar
from functools import partial, wraps
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._model import (
    FAILURE,
    LONGEST_ID,
    REVOKED,
    SUCCESS,
    Record,
    check_text,
)
from result_backends._runs import claiming, transactions
from result_backends._runs.callers import AWAITED, BLOCKING, Caller, run_now
from result_backends._runs.leases import check_lease, leases_of, time_to_renew
from result_backends._runs.once_ids import caller_of, dotted_name, task_id_of
from result_backends._runs.run import Role, Run
from result_backends._runs.steps import blocking_value
from result_backends._runs.task import as_current
from result_backends._runtime import clock
from result_backends._waiting import awaiting, waiting
from result_backends.codec.fingerprints import fingerprint
from result_backends.codec.masking import DIGEST
from result_backends.errors import (
    BackendError,
    EncodeError,
    KeyConflict,
    TaskRevoked,
    TaskStuck,
    WaitTimeout,
)
from result_backends.events import logger
from result_backends.meta import DEFAULT, Duration, Expires, TaskMeta, parts_of
from result_backends.retry.policy import check_function, is_async

F = TypeVar("F", bound=Callable[..., Any])

#: Whatever the settings say, a value stays and a failure may be run again.
_FINAL = frozenset({SUCCESS, REVOKED})
_OPTIONS = CallOptions(final_states=_FINAL)
#: The most seconds between a waiter's looks at the lease.
_LOOK_EVERY = 2.0
#: The seconds that a look at the store has, however near the caller's timeout is.
_SHORTEST_LOOK = 1.0
#: A call whose function is stopped this often by the loss of its claim gives up.
_MOST_RUNS = 3

#: The runs that this thread or coroutine is inside.
_enclosing: ContextVar[tuple[Run, ...]] = ContextVar("result_backends.once", default=())


class Terms(NamedTuple):
    """Holds the checked arguments of ``Backend.once``."""

    key: Callable[..., object]
    name: str | None
    lease: float
    timeout: float | None
    expires: Expires
    returns: Any


def read_terms(
    engine: Engine,
    key: Callable[..., object],
    name: str | None,
    lease: Duration,
    timeout: Duration | None,
    expires: Expires,
    returns: Any,
) -> Terms:
    if not callable(key) or is_async(key):
        raise TypeError(
            "key is a plain function of the call's arguments, such as key=lambda order: order.id"
        )
    return Terms(
        key,
        name if name is None else check_text("a name", name, LONGEST_ID),
        check_lease(engine, lease),
        _setting("timeout", parsing.optional_duration, timeout),
        expires if expires is DEFAULT else _setting("expires", parsing.lifetime, expires),
        returns,
    )


def _setting(name: str, read: Callable[[Any], float | None], value: object) -> float | None:
    try:
        return read(value)
    except ValueError as exc:
        raise ValueError(f"bad value for {name}: {exc}") from None


def decorate(get_engine: Callable[[], Engine], terms: Terms, fun: F) -> F:
    """Return ``fun`` as a function that runs once for each key, on the engine of each call."""
    check_function(fun)
    signature, name = inspect.signature(fun), terms.name or dotted_name(fun)
    if name.endswith("<lambda>"):
        raise TypeError("a lambda has no name to tell its keys from another's; give once a name=")
    key_of = caller_of(terms.key, signature)

    def begin(caller: Caller, args: Any, kwargs: Any) -> _Call:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        task_id = task_id_of(name, key_of(bound))
        engine, call = get_engine().using(_OPTIONS), partial(fun, *args, **kwargs)
        arguments = fingerprint(task_id, bound)
        return _Call(engine, task_id, arguments, call, terms._replace(name=name), caller)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run_now(begin(BLOCKING, args, kwargs).value())

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await begin(AWAITED, args, kwargs).value()

    return cast("F", wraps(fun)(awaited if is_async(fun) else blocking))


class _Call:
    """Gets one caller its value, by running the function or by waiting for whoever does."""

    def __init__(
        self,
        engine: Engine,
        task_id: str,
        arguments: str,
        call: partial[Any],
        terms: Terms,
        caller: Caller,
    ) -> None:
        self._engine, self._task_id, self._arguments = engine, task_id, arguments
        self._call, self._terms, self._caller = call, terms, caller
        self._transactions = transactions.open_ones() if caller is BLOCKING else []
        if self._transactions and terms.timeout is None:  # the runner may wait for its row locks
            terms = self._terms = terms._replace(timeout=terms.lease)
        self._deadline = None if terms.timeout is None else monotonic() + terms.timeout
        self._began_at = clock.monotonic()
        #: The function's value or error. A call that loses its claim does not work that out again.
        self._outcome: tuple[str, Any] | None = None
        self._runs = 0

    async def value(self) -> Any:
        self._refuse_recursion()
        record = first = await self._caller.call(self._engine, self._read)
        while True:
            meta = self._checked(record)
            # A failure from before this call is run again, and so is a runner that has died.
            is_news = record and record.token != (first and first.token)
            has_failed = meta.status == FAILURE and meta.error_type != TaskStuck.__name__
            if meta.status in _FINAL or (is_news and has_failed):
                return meta.unwrap(self._terms.returns)
            if record is None and self._runs:
                raise TaskRevoked(f"task {self._task_id!r} was forgotten while it ran")
            if await self._caller.call(self._engine, partial(self._is_held, record)):
                record = await self._wait(record)
            elif success := await self._run_over(record):
                return self._engine.meta(self._task_id, success).unwrap(self._terms.returns)
            else:
                old, record = record, await self._caller.call(self._engine, self._read)
                if record == old:  # so it was no other caller that came between
                    record = await self._wait(record)

    def _refuse_recursion(self) -> None:
        place = self._engine.store.traits.place
        for run in _enclosing.get():
            is_same = run.task_id == self._task_id and run.engine.store.traits.place == place
            if is_same and not run.standing.has_ended:
                raise RuntimeError(
                    f"{self._task_id!r} has called itself with its own key, and would wait for "
                    "itself for ever"
                )

    def _checked(self, record: Record | None) -> TaskMeta:
        """Return the record's meta, or raise if it is damaged or that of other arguments."""
        meta = self._engine.meta(self._task_id, record)
        own = self._engine.codec.redacted(DIGEST, self._arguments)
        if meta.extra.get(DIGEST, own) != own:
            raise KeyConflict(
                f"{self._task_id!r} has been called with other arguments. Use another key, or "
                "forget that task."
            )
        return meta

    # Waiting.

    def _time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - monotonic()

    def _in_time(self) -> Engine:
        """Return an engine whose calls end about when the caller's time is up."""
        left, limit = self._time_left(), self._engine.settings.call_timeout
        if left is None or (limit is not None and limit <= left):
            return self._engine
        return self._engine.using(CallOptions(deadline=max(left, _SHORTEST_LOOK)))

    def _read(self) -> Record | None:
        return self._in_time().read_many([self._task_id], "once", fresh=True).get(self._task_id)

    def _is_held(self, record: Record | None) -> bool:
        """Return whether the task's runner lives, or may do so for all that the store can show."""
        try:
            lease = record and leases_of(self._in_time(), "once", [record]).get(self._task_id)
        except BackendError as error:
            if error.transient:
                return True
            raise
        # After an outage every runner looks dead, until it has had the time to renew its lease.
        since_outage = clock.monotonic() - self._engine.outage.ended_at
        return bool(lease and (lease.live or since_outage < time_to_renew(lease.seconds)))

    async def _wait(self, held: Record | None) -> Record | None:
        """Wait for a part of a lease, or until the task is ready. Return its record."""
        left, pause = self._time_left(), min(self._terms.lease / 6, _LOOK_EVERY)
        if left is not None and left <= 0:
            error = WaitTimeout(f"{self._task_id!r} not ready after {self._terms.timeout:g} s")
            error.task_ids = (self._task_id,)
            raise error
        wait = waiting.Wait(self._engine, [self._task_id], min(pause, left or pause), follow=False)
        with suppress(WaitTimeout):
            ready = parts_of(await self._first_reading(wait))[1]
            if ready and held and ready.updated_at > held.updated_at:  # not a cache's old failure
                return ready
        try:
            return await self._caller.call(self._engine, self._read)
        except BackendError as failure:
            if failure.transient:  # an outage ends no wait
                return held
            raise

    async def _first_reading(self, wait: waiting.Wait) -> TaskMeta:
        if self._caller is BLOCKING:
            with closing(waiting.readings(wait)) as readings:
                return next(readings)
        async with aclosing(awaiting.readings(wait)) as awaited:
            return await anext(awaited)

    # Running.

    async def _run_over(self, old: Record | None) -> Record | None:
        """Claim the task and run it. Return its SUCCESS, or None if another has come between."""
        terms, caller = self._terms, self._caller
        run = Run(
            self._engine,
            self._task_id,
            Role.CLAIM,
            name=terms.name,
            extra={DIGEST: self._arguments},
            lease=terms.lease,
            expires=terms.expires,
        )
        claim = partial(claiming.claim_over, run, old)
        try:
            if not await caller.to_the_end(caller.call(self._engine, claim)):
                return None
            assert run.lease
            run.lease.keep()
            state, value = self._outcome or await self._call_as(run)
            # An error that only tells of the lost claim is no outcome. The steps go on later.
            was_stopped = isinstance(value, TaskRevoked) and run.standing.was_told
            if was_stopped and self._runs < _MOST_RUNS:
                return None
            self._outcome = state, value
            return await caller.to_the_end(self._store(run, state, value))
        finally:
            await run.end_now(caller)

    async def _store(self, run: Run, state: str, value: Any) -> Record | None:
        """Store a value and return its record, or an error and raise it. Return None if refused."""
        if state == SUCCESS:
            try:
                record = (await run.write(SUCCESS, value, caller=self._caller)).record
            except EncodeError as error:
                value = error
            else:
                # A tombstone names this process's unanswered writes, which then pass for stored.
                was_forgotten = self._engine.forgotten.since(self._began_at, self._task_id)
                return None if was_forgotten else record
        try:
            if not await run.finish(FAILURE, value, self._caller):
                return None
        except BackendError as exc:
            logger.error("%s", exc)  # the function's own error is the one to raise
        raise value

    async def _call_as(self, run: Run) -> tuple[str, Any]:
        token, call = _enclosing.set((*_enclosing.get(), run)), self._call
        self._runs += 1
        try:
            with as_current(run), transactions.before_each_write(self._transactions, self._refuse):
                if self._caller is BLOCKING:
                    return SUCCESS, blocking_value(call, "make it an async def")
                return SUCCESS, await call()
        except Exception as error:
            if _steers_celery(
                error
            ):  # it is meant for this caller's own task, so another takes over
                raise
            return FAILURE, error
        finally:
            _enclosing.reset(token)

    def _refuse(self, connection: Any) -> None:
        raise RuntimeError(
            f"{self._terms.name} writes to the database {connection.alias!r} in its caller's "
            "transaction, so its stored value could outlive a rollback. Call it outside "
            "atomic(), as from transaction.on_commit or a view with non_atomic_requests."
        )


def _steers_celery(error: Exception) -> bool:
    """Return whether this is Celery's ``Retry``, ``Ignore`` or ``Reject``."""
    celery = sys.modules.get("celery.exceptions")
    return celery is not None and isinstance(error, celery.TaskPredicate)

"""``AsyncBackend``: every call of ``Backend``, awaited."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack
from uuid import UUID

from result_backends import urls
from result_backends._engine import changes
from result_backends._engine.aio.dispatch import Dispatcher, retry
from result_backends._engine.calls import Call
from result_backends._engine.options import CallOptions
from result_backends._engine.proxy import refuse_proxy
from result_backends._engine.requests import REFUSED
from result_backends._journal.streaming import Stream
from result_backends._model import (
    FAILURE,
    READY_STATES,
    RETRY,
    REVOKED,
    STARTED,
    SUCCESS,
    TaskId,
    check_id,
    check_ids,
    check_state,
)
from result_backends._search.filters import Filters, MoreFilters
from result_backends._waiting.awaiting import readings
from result_backends._waiting.waiting import Wait
from result_backends.backend import USUAL_STATES, Backend, WriteOptions
from result_backends.codec.tracebacks import format_traceback
from result_backends.meta import (
    DEFAULT,
    Duration,
    Entry,
    Expires,
    FailureGroup,
    Health,
    Moment,
    Page,
    Stats,
    TaskMeta,
    Workflow,
    Write,
)
from result_backends.settings import OpenOptions, RetryOptions

if TYPE_CHECKING:
    from result_backends._runs.task import RunningTask

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class AsyncBackend:
    """Gives a ``Backend``'s calls to asyncio, with the same results and errors, on any loop.

    Reads and writes that are pending together travel in one batch. A cancelled write is dropped
    if it has not been sent, and may land if it has.
    """

    def __init__(self, backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError("AsyncBackend takes a Backend; for a URL use AsyncBackend.from_url")
        refuse_proxy(backend, "AsyncBackend")
        #: The synchronous backend underneath, which shares its connections.
        self.sync = backend
        self._rb_engine = backend.rb_engine
        self._rb_dispatcher = self._rb_engine.service(Dispatcher)

    @classmethod
    def from_url(cls, url: urls.Location | None = None, **settings: Unpack[OpenOptions]) -> Self:
        """Open the backend that ``url`` names. Does no I/O. Keywords win over the URL's query.

        With no URL it is ``$RESULT_BACKEND_URL``, or else ``sqlite:///results.db``. Raises
        ``ConfigurationError`` for a bad URL or setting, or a missing driver.
        """
        return cls(Backend.from_url(url, **settings))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **settings: Unpack[OpenOptions]) -> Self:
        """Open the backend that a mapping names in Celery's words, such as ``result_backend``."""
        return cls(Backend.from_config(config, **settings))

    @property
    def capabilities(self) -> frozenset[str]:
        """Any of the words listing, push, groups, leases, journal and tags."""
        return self.sync.capabilities

    def as_uri(self) -> str:
        """Return the URL, without its password."""
        return self.sync.as_uri()

    def using(self, **policy: Unpack[RetryOptions]) -> Self:
        """Return a view with other retry settings, on the same connections. It costs no I/O."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        AsyncBackend.__init__(view, self.sync.using(**policy))
        return view

    async def ensure(
        self,
        fun: Callable[..., Awaitable[T]],
        args: Sequence[Any] = (),
        **policy: Unpack[RetryOptions],
    ) -> T:
        """Await ``fun(*args)``, and retry it on the errors that this store calls transient.

        ``policy`` overrides any retry setting, such as ``max_retries``, for this call. Returns
        what ``fun`` returns. On giving up, raises the function's own error.
        """
        engine = self._rb_engine.using(CallOptions(policy))
        return await retry(engine, Call(engine, "ensure"), fun, args)

    async def _on_a_thread(self, method: Callable[..., T], *args: Any, **keywords: Any) -> T:
        call = partial(method, *args, **keywords)
        return await self._rb_dispatcher.get().whole(self._rb_engine, call)

    async def store_result(
        self,
        task_id: TaskId,
        result: Any,
        state: str,
        traceback: str | None = None,
        *,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
        tags: str | Iterable[str] | None = None,
    ) -> bool:
        """Store a task's state and result in one atomic write. A final state is never replaced.

        The arguments are those of ``Backend.store_result``. They are encoded on another thread,
        so leave them unchanged until this returns.

        Returns:
            False if the write was refused.

        Raises:
            EncodeError: The value cannot be stored. The old record is as it was.
            BackendStoreError: The store failed, and retries did not help.
        """
        engine = self._rb_engine
        arguments = result, state, traceback, name, extra, expires, if_absent, if_state, tags
        build = partial(changes.state, engine, task_id, *arguments)
        is_outcome = not if_absent and if_state is None and check_state(state) in READY_STATES
        dispatcher = self._rb_dispatcher.get()
        return await dispatcher.write(engine, task_id, build, is_outcome) is not REFUSED

    async def mark_as_started(
        self, task_id: TaskId, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store STARTED, with any progress as ``result``. The rest is as in ``store_result``."""
        return await self.store_result(task_id, result, STARTED, **options)

    async def mark_as_done(
        self, task_id: TaskId, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store SUCCESS, with the task's value. The rest is as in ``store_result``."""
        return await self.store_result(task_id, result, SUCCESS, **options)

    async def mark_as_failure(
        self,
        task_id: TaskId,
        exc: Any,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        """Store FAILURE, with the task's error. The rest is as in ``store_result``.

        The traceback defaults to the exception's own.
        """
        traceback = format_traceback(exc, traceback)
        return await self.store_result(task_id, exc, FAILURE, traceback, **options)

    async def mark_as_retry(
        self,
        task_id: TaskId,
        exc: Any = None,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        """Store RETRY, with the error of the last try. The rest is as in ``mark_as_failure``."""
        traceback = format_traceback(exc, traceback)
        return await self.store_result(task_id, exc, RETRY, traceback, **options)

    async def mark_as_revoked(
        self, task_id: TaskId, reason: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store REVOKED, with ``reason`` as its result. The rest is as in ``store_result``."""
        return await self.store_result(task_id, reason, REVOKED, **options)

    async def store_many(self, writes: Iterable[Write]) -> list[bool]:
        """Apply many writes, in batches. Returns for each one False if it was refused.

        Raises ``EncodeError`` before any is sent, or a ``BackendStoreError`` whose ``outcomes``
        say how far it came.
        """
        return await self._on_a_thread(self.sync.store_many, list(writes))

    async def get_task_meta(self, task_id: TaskId, *, payload: bool = True) -> TaskMeta:
        """Read a task's state. An unknown or expired id is PENDING, with ``exists`` False.

        With ``payload=False`` a large result stays on the server, and asking the meta for its
        result, traceback or extra raises ``DecodeError``.

        Raises ``BackendGetMetaError`` if the store fails.
        """
        engine, task_id = self._rb_engine, check_id(task_id)
        if not payload:
            return (await self._on_a_thread(engine.states, [task_id], "get_task_meta"))[task_id]
        return engine.meta(task_id, await self._rb_dispatcher.get().read(engine, task_id))

    async def get_many(
        self, task_ids: Iterable[TaskId], *, payload: bool = True
    ) -> dict[str, TaskMeta]:
        """Read many tasks, in batches. Returns a meta for every id, in the order given.

        Raises ``BackendGetMetaError`` if the store fails. Its ``outcomes`` hold what was read.
        """
        return await self._on_a_thread(self.sync.get_many, check_ids(task_ids), payload=payload)

    async def forget(self, task_id: TaskId) -> None:
        """Delete the record, final or not, so that the id can be used again."""
        await self._on_a_thread(self.sync.forget, task_id)

    async def wait(self, task_id: TaskId, timeout: Duration | None = None) -> TaskMeta:
        """Return the task's meta once it is ready. An outage does not end the wait.

        Raises:
            WaitTimeout: ``timeout`` has passed. None means no limit.
            BackendGetMetaError: The store's fault is permanent, such as a wrong password.
        """
        (meta,) = [meta async for meta in self.as_completed([task_id], timeout)]
        return meta

    def as_completed(
        self, task_ids: Iterable[TaskId], timeout: Duration | None = None
    ) -> AsyncGenerator[TaskMeta, None]:
        """Yield each distinct task once it is ready. Raises as ``wait`` does.

        ``timeout`` is for all of them, and counts from this call.
        """
        return readings(Wait(self._rb_engine, check_ids(task_ids), timeout, follow=False))

    def watch(
        self, task_id: TaskId, timeout: Duration | None = None
    ) -> AsyncGenerator[TaskMeta, None]:
        """Yield each change that is seen, up to the ready state.

        Of two changes in quick succession, the first may be missed. Raises as ``wait`` does.
        """
        return readings(Wait(self._rb_engine, [check_id(task_id)], timeout, follow=True))

    async def claim(
        self, task_id: TaskId, *, lease: Duration = 30, name: str | None = None
    ) -> RunningTask | None:
        """Store STARTED and take the task, unless it is final or a live run holds it.

        Use the run in an ``async with`` block, and its methods that end in ``_async``. See
        ``Backend.claim``.
        """
        return await self._on_a_thread(self.sync.claim, task_id, lease=lease, name=name)

    def once(
        self,
        *,
        key: Callable[..., str | int | UUID],
        name: str | None = None,
        lease: Duration = 30,
        timeout: Duration | None = None,
        expires: Expires = DEFAULT,
        returns: Any = DEFAULT,
    ) -> Callable[[F], F]:
        """Decorate a function as ``Backend.once`` does. There is nothing to await in that."""
        return self.sync.once(
            key=key, name=name, lease=lease, timeout=timeout, expires=expires, returns=returns
        )

    async def emit(self, task_id: TaskId, value: Any) -> bool:
        """Add an item of up to 1 MiB to the task's journal. False if it is absent or ready."""
        return await self._on_a_thread(self.sync.emit, task_id, value)

    async def history(self, task_id: TaskId) -> list[Entry]:
        """Return the task's items, and with ``history=True`` its states, the oldest first."""
        return await self._on_a_thread(self.sync.history, task_id)

    def stream(
        self, task_id: TaskId, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncGenerator[Entry, None]:
        """Yield every entry of the journal, until the task is ready or gone.

        ``after`` is the ``seq`` of the last entry that the caller has. Raises as ``wait`` does.
        """
        return self._entries(Stream(self._rb_engine, task_id, after, timeout))

    async def _entries(self, stream: Stream) -> AsyncGenerator[Entry, None]:
        async with aclosing(readings(stream.wait)) as seen:
            async for reading in seen:
                if not stream.see(reading):
                    return
                while stream.is_behind():
                    for entry in await self._on_a_thread(stream.fetch):
                        yield entry

    async def list_tasks(
        self,
        *,
        state: str | Iterable[str] | None = None,
        name: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int = 100,
        cursor: str | None = None,
        payload: bool = True,
        **filters: Unpack[MoreFilters],
    ) -> Page:
        """Return up to ``limit`` tasks with ``since <= created_at < until``, newest first.

        The filters are those of ``Backend.list_tasks``, and ``cursor`` is the ``next_cursor`` of
        the page before. Raises ``UnsupportedOperation`` if the store cannot list.
        """
        return await self._on_a_thread(
            self.sync.list_tasks,
            state=state,
            name=name,
            since=since,
            until=until,
            limit=limit,
            cursor=cursor,
            payload=payload,
            **filters,
        )

    async def workflow(self, task_id: TaskId, *, payload: bool = True) -> Workflow:
        """Read the workflow that has this task. See ``Backend.workflow``."""
        return await self._on_a_thread(self.sync.workflow, task_id, payload=payload)

    async def count_tasks(self, **filters: Unpack[Filters]) -> int:
        """Count the tasks that ``list_tasks`` would give with these filters."""
        return await self._on_a_thread(self.sync.count_tasks, **filters)

    async def stats(
        self,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        every: Duration | None = None,
    ) -> list[Stats]:
        """Count each name's tasks by state, with their times. See ``Backend.stats``."""
        return await self._on_a_thread(self.sync.stats, since=since, until=until, every=every)

    async def failures(
        self, *, since: Moment | None = None, until: Moment | None = None
    ) -> list[FailureGroup]:
        """Group the tasks that failed in that time by name and class of error, the most first."""
        return await self._on_a_thread(self.sync.failures, since=since, until=until)

    async def count_by_state(self) -> dict[str, int]:
        """Count the tasks in each state. Raises ``UnsupportedOperation`` as ``list_tasks`` does."""
        return await self._on_a_thread(self.sync.count_by_state)

    async def fail_stuck(
        self, older_than: Duration | None = None, states: str | Iterable[str] = USUAL_STATES
    ) -> list[str]:
        """Fail the tasks whose worker has died, or that have had no update for ``older_than``.

        Each gets a ``TaskStuck`` error, unless it changes meanwhile. Returns their ids. See
        ``Backend.fail_stuck``.
        """
        return await self._on_a_thread(self.sync.fail_stuck, older_than, states)

    async def purge_expired(self) -> int:
        """Remove expired records that the store still holds, in batches. Returns how many."""
        return await self._on_a_thread(self.sync.purge_expired)

    async def health(self, timeout: Duration = 2.0) -> Health:
        """Make one round trip, within ``timeout``. A fault is reported, and never raised."""
        # Not on our own threads, which an outage may have filled.
        return await asyncio.to_thread(self.sync.health, timeout)

    async def close(self) -> None:
        """End any waits and close this process's connections. A later call reconnects."""
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sync,)

    def __repr__(self) -> str:
        return f"<AsyncBackend {self.as_uri()}>"


def sync_of(backend: Backend | AsyncBackend) -> Backend:
    """Return the synchronous backend, given either kind."""
    return backend.sync if isinstance(backend, AsyncBackend) else backend

"""``AsyncBackend``: every call of ``Backend``, awaited."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from result_backends.aio.merging import Lane, Request, Shards, Threads
from result_backends.aio.waiting import readings
from result_backends.backend import Backend, WriteOptions, format_traceback
from result_backends.calls import Call, Overdue
from result_backends.errors import BackendGetMetaError, BackendStoreError
from result_backends.meta import DEFAULT, Duration, Expires, Health, Page, TaskMeta, Write
from result_backends.operations import check_ids
from result_backends.process import PerProcess
from result_backends.records import FAILURE, RETRY, REVOKED, STARTED, SUCCESS, Change, check_id
from result_backends.retry.loop import retry_over_time_async
from result_backends.waiting import Wait

T = TypeVar("T")


class AsyncBackend:
    """An asyncio front on a ``Backend``, tied to no event loop.

    Reads and writes that are pending together travel in one batch. A cancelled write is dropped
    if it has not been sent, and may land if it has.
    """

    def __init__(self, backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError("AsyncBackend takes a Backend; for a URL use AsyncBackend.from_url")
        #: The synchronous backend underneath, which shares its connections.
        self.sync = backend
        self._threads = PerProcess(partial(Shards, backend))

    @classmethod
    def from_url(cls, url: str | None = None, **settings: Any) -> Self:
        return cls(Backend.from_url(url, **settings))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **settings: Any) -> Self:
        return cls(Backend.from_config(config, **settings))

    @property
    def capabilities(self) -> frozenset[str]:
        return self.sync.capabilities

    def as_uri(self) -> str:
        return self.sync.as_uri()

    async def ensure(
        self, fun: Callable[..., Awaitable[T]], args: Sequence[Any] = (), **policy: Any
    ) -> T:
        """Await ``fun(*args)`` under this backend's retry settings."""
        return await retry_over_time_async(
            fun, args, Call(self.sync, "ensure", policy), self._sleep
        )

    async def _sleep(self, seconds: float) -> None:
        if self.sync._overrides("_sleep"):
            await asyncio.to_thread(self.sync._sleep, seconds)
        else:
            await asyncio.sleep(seconds)

    async def _retry_alone(
        self, threads: Threads, request: Request, call: Call, alone: Callable[[], Any]
    ) -> Any:
        """Carry on with a request whose first attempt failed."""
        first = None if request.blameless else request.error
        call.in_doubt = request.merged  # a store may get part of the way through a batch

        async def attempt() -> Any:
            nonlocal first
            error, first = first, None
            if error is not None:
                raise error
            return await threads.run(alone, call)

        return await retry_over_time_async(attempt, (), call, self._sleep)

    async def _join(self, lane: Lane, item: Any) -> Request:
        request = Request(item)
        lane.submit(request)
        try:
            await request.future
        except Overdue as exc:
            request.error = exc
        return request

    async def _whole(self, method: Callable[..., T], *args: Any, **keywords: Any) -> T:
        call = Call(self.sync, method.__name__)
        try:
            result: T = await self._threads.get().common.run(
                partial(method, *args, **keywords), call, whole=True
            )
        except Overdue as exc:
            call.next_delay(exc)
            raise call.failure(exc) from exc
        return result

    async def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        *,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
    ) -> bool:
        call = Call(self.sync, "store_result")
        threads = self._threads.get().of(task_id)
        request = await self._join(
            threads.writes,
            (task_id, result, state, traceback, name, extra, expires, if_absent, if_state),
        )
        accepted: bool = request.value
        if request.error is not None:
            if not (isinstance(request.item, Change) or isinstance(request.error, Overdue)):
                raise request.error  # bad input
            alone = partial(self.sync._attempt_write, [request.item], call)
            try:
                (accepted,) = await self._retry_alone(threads, request, call, alone)
            except Exception as exc:
                raise call.failure(exc, BackendStoreError, str(task_id), state)  # noqa: B904
        call.finished(refused=int(not accepted))
        return accepted

    async def get_task_meta(self, task_id: str) -> TaskMeta:
        backend, task_id = self.sync, check_id(task_id)
        call = Call(backend, "get_task_meta")
        threads = self._threads.get().of(task_id)
        request = await self._join(threads.reads, task_id)
        record = request.value
        if request.error is not None:
            alone = partial(backend._attempt_read, [task_id])
            try:
                record = (await self._retry_alone(threads, request, call, alone)).get(task_id)
            except Exception as exc:
                raise call.failure(exc, BackendGetMetaError, task_id)  # noqa: B904
        backend._finish_read(call, [record] if record else [])
        return backend._meta(task_id, record)

    async def mark_as_started(
        self, task_id: str, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return await self.store_result(task_id, result, STARTED, **options)

    async def mark_as_done(
        self, task_id: str, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return await self.store_result(task_id, result, SUCCESS, **options)

    async def mark_as_failure(
        self, task_id: str, exc: Any, traceback: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        traceback = format_traceback(exc, traceback)
        return await self.store_result(task_id, exc, FAILURE, traceback, **options)

    async def mark_as_retry(
        self,
        task_id: str,
        exc: Any = None,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        traceback = format_traceback(exc, traceback)
        return await self.store_result(task_id, exc, RETRY, traceback, **options)

    async def mark_as_revoked(
        self, task_id: str, reason: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return await self.store_result(task_id, reason, REVOKED, **options)

    async def store_many(self, writes: Iterable[Write]) -> list[bool]:
        return await self._whole(self.sync.store_many, list(writes))

    async def get_many(self, task_ids: Iterable[str]) -> dict[str, TaskMeta]:
        return await self._whole(self.sync.get_many, check_ids(task_ids))

    async def forget(self, task_id: str) -> None:
        await self._whole(self.sync.forget, task_id)

    async def wait(self, task_id: str, timeout: Duration | None = None) -> TaskMeta:
        (meta,) = [meta async for meta in self.as_completed([task_id], timeout)]
        return meta

    def as_completed(
        self, task_ids: Iterable[str], timeout: Duration | None = None
    ) -> AsyncGenerator[TaskMeta, None]:
        return readings(self.sync, Wait(self.sync, check_ids(task_ids), timeout, follow=False))

    def watch(
        self, task_id: str, timeout: Duration | None = None
    ) -> AsyncGenerator[TaskMeta, None]:
        return readings(self.sync, Wait(self.sync, [check_id(task_id)], timeout, follow=True))

    async def list_tasks(
        self,
        *,
        state: str | Iterable[str] | None = None,
        name: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page:
        return await self._whole(
            self.sync.list_tasks,
            state=state,
            name=name,
            since=since,
            until=until,
            limit=limit,
            cursor=cursor,
        )

    async def count_by_state(self) -> dict[str, int]:
        return await self._whole(self.sync.count_by_state)

    async def fail_stuck(
        self, older_than: Duration, states: str | Iterable[str] = (STARTED,)
    ) -> list[str]:
        return await self._whole(self.sync.fail_stuck, older_than, states)

    async def purge_expired(self) -> int:
        return await self._whole(self.sync.purge_expired)

    async def health(self, timeout: Duration = 2.0) -> Health:
        # Not on our own workers, which an outage may have filled.
        return await asyncio.to_thread(self.sync.health, timeout)

    async def close(self) -> None:
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sync,)

    def __repr__(self) -> str:
        return f"<AsyncBackend {self.as_uri()}>"

"""What ``Tracker`` and the adapters share: opening a backend, and recording a task's course."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

from result_backends._engine.aio.dispatch import Dispatcher
from result_backends._engine.needs import Need, needing
from result_backends._engine.proxy import unproxied
from result_backends._model import FAILURE, LONGEST_ID, PENDING, REVOKED, STARTED, SUCCESS
from result_backends._spool import attach_spool, spool_of
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, WriteOptions, engine_of, with_engine
from result_backends.errors import (
    BackendStoreError,
    ConfigurationError,
    EncodeError,
)
from result_backends.events import logger
from result_backends.meta import TaskMeta
from result_backends.retry.policy import settled

T = TypeVar("T")


def open_backend(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any]
) -> Backend:
    """Open a URL, or borrow an open backend, for a task system whose workers spool by default."""
    backend = unproxied(_replacing_failures(target, settings))
    if not isinstance(target, Backend | AsyncBackend):
        trace_with_the_app(backend)
    if spool := attach_spool(engine_of(backend), for_workers=True):
        spool.check()  # these task systems do not tell a backend when a worker starts
        if spool.has_entries():
            spool.start()
    return backend


def trace_with_the_app(backend: Backend) -> None:
    """An app that instruments its libraries had spans from its old backend, and so gets ours."""
    if backend.settings.tracing is None and "opentelemetry.instrumentation" in sys.modules:
        backend.settings = replace(backend.settings, tracing=True)


def _replacing_failures(
    target: str | Backend | AsyncBackend | None, settings: Mapping[str, Any]
) -> Backend:
    """A backend in which a retry can replace a failure."""
    if not isinstance(target, Backend | AsyncBackend):
        defaults = {"result_backend": target, "result_backend_final_states": (SUCCESS, REVOKED)}
        return Backend.from_config(defaults, **settings)
    backend = sync_of(target)
    if settings:
        raise ConfigurationError(f"give {min(settings)} to the backend itself, or pass a URL")
    if FAILURE in backend.settings.final_states:
        raise ConfigurationError(
            "FAILURE is final in this backend, so no retry could replace it. Open it with "
            "final_states=['SUCCESS', 'REVOKED'], or pass a URL."
        )
    return backend


def refuse_foreign_options(settings: Mapping[str, Any], mends: Mapping[str, str]) -> None:
    """For the keywords of a task system's own backend."""
    for name in settings.keys() & mends.keys():
        raise ConfigurationError(f"unknown setting {name!r}: {mends[name]}")


def writing_with(
    backend: Backend, name: str, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]
) -> Backend:
    """A twin that writes with a task system's own serializer, and reads that too."""
    engine = engine_of(backend)
    codec = engine.codec.writing(name, dumps)
    codec.substitute(name, dumps, loads)
    return with_engine(backend, engine.using(codec=codec))


def warn_of_refusal(task_id: str, state: str) -> None:
    logger.warning(
        "%s of %r is dropped, as that id has a final result already. If ids are meant to be used "
        "again, forget each first, or set final_states to an empty list.",
        *(state, task_id),
    )


def sync_of(backend: Backend | AsyncBackend) -> Backend:
    return backend.sync if isinstance(backend, AsyncBackend) else backend


def error_of(meta: TaskMeta) -> Exception | None:
    """The error that a ready task ended in, with the worker's traceback as its cause."""
    meta.result  # noqa: B018 (a DecodeError is the reader's fault, not the task's)
    try:
        meta.unwrap()
    except Exception as exc:
        return exc
    return None


async def blocking(backend: Backend | AsyncBackend, call: Callable[[], T]) -> T:
    """Make a call that blocks: on a thread for an ``AsyncBackend``, and otherwise here."""
    if not isinstance(backend, AsyncBackend):
        return call()
    engine = engine_of(backend.sync)
    return await engine.service(Dispatcher).get().whole(engine, call)


def run_now(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, such as a ``Recorder``'s on a plain ``Backend``."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    steps.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


class Recorder:
    """Writes the steps of one task, each with ``options``. Each returns False if it is refused.

    The steps are coroutines so that they are written once, for both kinds of backend. With an
    ``AsyncBackend``, await them; with a ``Backend``, pass them to ``run_now``.
    """

    def __init__(
        self, backend: Backend | AsyncBackend, task_id: str, **options: Unpack[WriteOptions]
    ) -> None:
        if name := options.get("name"):
            options["name"] = name[:LONGEST_ID]
        self._backend = backend
        self._task_id = task_id
        self._options = options
        #: Whether a write was dropped, though its step returned True.
        self.dropped = False

    async def queued(self) -> bool:
        """PENDING, unless the task has a record already."""
        options: WriteOptions = {**self._options, "if_absent": True}
        return await settled(self._backend.store_result(self._task_id, None, PENDING, **options))

    async def start(self) -> bool:
        return await settled(self._backend.mark_as_started(self._task_id, **self._options))

    async def progress(self, value: Any = None, state: str = STARTED) -> bool:
        """If this cannot be stored, it is dropped with a warning."""
        mark = self._backend.mark_as_started if state == STARTED else self._backend.mark_as_retry
        try:
            return await self._optional(partial(mark, self._task_id, value, **self._options))
        except (BackendStoreError, EncodeError) as exc:
            logger.warning("%s; the task goes on", exc)
            self.dropped = True
            return True

    async def _optional(self, write: Callable[[], Awaitable[bool] | bool]) -> bool:
        return await settled(write())

    async def succeeded(self, value: Any) -> bool:
        """SUCCESS, or FAILURE if the value cannot be stored, so that waiters learn why."""
        try:
            return await settled(self._backend.mark_as_done(self._task_id, value, **self._options))
        except EncodeError as exc:
            return await self._could_not_encode(exc)

    async def _could_not_encode(self, error: EncodeError) -> bool:
        return await self.failed(error)

    async def failed(self, error: object) -> bool:
        return await settled(self._backend.mark_as_failure(self._task_id, error, **self._options))

    async def revoked(self, reason: str) -> bool:
        return await settled(self._backend.mark_as_revoked(self._task_id, reason, **self._options))


class WorkerRecorder(Recorder):
    """A task system's ``Recorder``. In an outage it drops progress, and spools the outcome."""

    async def queued(self) -> bool:
        """The task is sent all the same if this cannot be stored."""
        try:
            return await self._optional(super().queued)
        except BackendStoreError as exc:
            logger.warning("%s; the task is sent all the same", exc)
            return True

    async def _optional(self, write: Callable[[], Awaitable[bool] | bool]) -> bool:
        accepted: bool | None = await unless_down(self._backend, write)
        self.dropped |= accepted is None
        return accepted is not False

    async def succeeded(self, value: Any) -> bool:
        return await self._outcome(SUCCESS, super().succeeded(value))

    async def failed(self, error: object) -> bool:
        return await self._outcome(FAILURE, super().failed(error))

    async def _outcome(self, state: str, write: Awaitable[bool]) -> bool:
        with needing(self._need()):
            accepted = await write
        if not accepted:
            warn_of_refusal(self._task_id, state)
        return accepted

    def _need(self) -> Need | None:
        spool = spool_of(engine_of(sync_of(self._backend)))
        if spool is None:
            return None
        spool.start()  # it also replays what other workers leave behind
        return Need.OUTCOME


async def unless_down(
    backend: Backend | AsyncBackend, call: Callable[[], Awaitable[T] | T]
) -> T | None:
    """Make a call that a worker can do without. With a spool, None if the store is down."""
    spool = spool_of(engine_of(sync_of(backend)))
    if spool is None:
        return await settled(call())
    if not spool.store_is_down():
        with spool.optional():
            return await settled(call())
    return None

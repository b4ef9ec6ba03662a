"""A run in a task system's worker. It never fences, so that a redelivery runs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from result_backends._engine.facts import MOST_TAGS, RunExtra
from result_backends._kit import WorkerRecorder, blocking, sync_of, unless_down
from result_backends._model import LONGEST_FACT, REVOKED, Change
from result_backends._running import Front, RunningTask, current
from result_backends._runs.holds import ABORTED, Hold
from result_backends._runs.markers import check_lease
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import engine_of
from result_backends.errors import BackendError, BackendGetMetaError, ConfigurationError
from result_backends.events import logger
from result_backends.meta import Duration, TaskMeta


def check_heartbeat(backend: Front, heartbeat: Duration | None) -> float | None:
    if heartbeat is None:
        return None
    try:
        return check_lease(engine_of(sync_of(backend)), heartbeat, "heartbeat")
    except ValueError as exc:
        raise ConfigurationError(str(exc)) from None


def warn_of_idle_heartbeat(system: str) -> None:
    logger.warning(
        "heartbeat has no effect without the middleware TrackStarted, as %s tells a result "
        "backend nothing of a start",
        system,
    )


def tags_in(headers: Mapping[str, Any] | None) -> tuple[str, ...] | None:
    """A sender's ``tags``: a list, or text with commas. What cannot be a tag is passed over."""
    given = headers.get("tags") if headers else None
    if isinstance(given, str):  # Taskiq turns a list into its repr
        given = [word.strip("'\" ") for word in given[:10_000].strip("[]()").split(",")]
    if not isinstance(given, list | tuple | set | frozenset):
        return None
    words = (str(tag).strip()[:LONGEST_FACT] for tag in given if isinstance(tag, str | int))
    return tuple(dict.fromkeys(filter(None, words)))[:MOST_TAGS] or None


def sparing_a_cancellation(change: Change) -> Change:
    """Where REVOKED is not final, progress must still not hide it."""
    return change._replace(never=change.never | {REVOKED, ABORTED})


class WorkerRun(RunningTask):
    """Await its methods for an ``AsyncBackend``. For a ``Backend``, pass them to ``run_now``."""

    _recorder_class = WorkerRecorder

    def __init__(
        self, front: Front, task_id: str, name: str, extra: RunExtra, recurs: bool = False
    ) -> None:
        """One that ``recurs`` under its id goes on where another's result refuses its writes."""
        self._recurs = recurs
        self._set_up(front, task_id, name)
        self._write_through(sparing_a_cancellation)
        self._front = self._awaited if isinstance(front, AsyncBackend) else self._backend
        self._given, self.attempt = extra, extra.about["attempt"]
        self._outer: RunningTask | None = None

    def emit(self, value: Any) -> bool:
        return super().emit(value) or self._expects_refusals()

    def _heed(self, accepted: bool) -> bool:
        return super()._heed(accepted or self._expects_refusals())

    def _expects_refusals(self) -> bool:
        return self._recurs and not self.cancelled

    def _run_extra(self, starts: bool) -> RunExtra:
        given = self._given
        return RunExtra(given, tags=given.tags if starts else None, starts=starts, **given.about)

    async def is_revoked_at_start(self) -> bool:
        """Record STARTED, unless it is. If the store is down, the task runs."""
        if await self._recorder(self._front, starts=True).progress():
            return False
        with suppress(BackendGetMetaError):
            read = partial(self._front.get_task_meta, self.task_id, payload=False)
            meta: TaskMeta | None = await unless_down(self._front, read)
            if meta is not None and meta.status == REVOKED:
                return True
        return False

    async def begin(self, heartbeat: float | None) -> None:
        """Become ``current_task()``, until ``end``."""
        self._outer = current.get()
        current.set(self)
        if heartbeat:
            engine = engine_of(self._backend)
            self._hold = hold = Hold(self.task_id, heartbeat)
            hold.life = hold.lifetime(self._expires)

            async def mark() -> list[bool]:
                write = partial(engine.write_many, hold.first_writes(), "renew")
                return await blocking(self._front, write)

            with suppress(BackendError):  # its first renewal makes up for this
                _: list[bool] | None = await unless_down(self._front, mark)
            self._keeper().renew(hold)
        self._hold.shares_id = self._recurs

    def end(self, blocking: bool) -> None:
        if current.get() is self:
            current.set(self._outer)
        self._keeper().end(self._hold, blocking)

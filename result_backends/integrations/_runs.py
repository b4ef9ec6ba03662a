"""Setting up an adapter's ``Run``: ``heartbeat`` and ``tracking``, tags, delays and the spool."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from result_backends._config import parsing
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._model import FAILURE, LONGEST_FIELD, MOST_TAGS
from result_backends._model.search import periodic_tag
from result_backends._runs.callers import Caller, call_unless_down
from result_backends._runs.leases import (
    USUAL_LEASE,
    check_lease,
    leases_of,
    new_holder,
    time_to_renew,
)
from result_backends._runs.queued import Queued, pending
from result_backends._runs.run import Role, Run
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends._spool import spool_of
from result_backends._spool.hooks import HOLD
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.meta import Duration

_holder = PerProcess(new_holder)


def check_heartbeat(backend: Backend, heartbeat: Duration | None) -> float | None:
    if heartbeat is None:
        return None
    try:
        return check_lease(backend.rb_engine, heartbeat, "heartbeat")
    except ValueError as exc:
        raise ConfigurationError(str(exc)) from None


def check_tracking(backend: Backend, tracking: object) -> bool:
    """Return whether to track tasks, which takes a store that keeps whole records."""
    try:
        wanted = tracking is None or parsing.flag(tracking)
    except ValueError as exc:
        raise ConfigurationError(f"bad value for tracking: {exc}") from None
    return wanted and backend.rb_engine.store.traits.whole_records


def lease_terms(heartbeat: float | None, tracking: bool) -> dict[str, Any]:
    """Return a run's ``lease`` and ``holder``, where a task could starve its own heartbeat."""
    if heartbeat or not tracking:
        return {"lease": heartbeat}
    return {"lease": USUAL_LEASE, "holder": -_holder.get()}


def seconds_until(when: datetime | str | float | None) -> float:
    """Return the delay of a message or a retry, which has a time or a countdown."""
    with suppress(TypeError, ValueError, OverflowError):
        when = datetime.fromisoformat(when) if isinstance(when, str) else when
        return when.timestamp() - clock.now() / 1e6 if isinstance(when, datetime) else when or 0
    return 0


def note_sent(
    engine: Engine, task_id: str, name: str, series: int, fields: Mapping[str, Any], delay: float
) -> None:
    """Have a task's PENDING stored in the background. The arguments are as in ``pending``."""
    change = changes.outlasting(pending(engine, task_id, name, series, fields), delay)
    engine.service(Queued).get().add(change)


def unrecorded_run(task_id: str, attempt: int = 1) -> Run:
    """Return a run that serves ``current_task()`` from this process's memory alone."""
    run = Run(_stand_in(), task_id, Role.WORKER, attempt=attempt)
    run.standing.begin()
    return run


@cache
def _stand_in() -> Engine:
    return Backend.from_url("memory://", namespace="unrecorded", expires="1h").rb_engine


async def until_safe(run: Run) -> None:
    """Wait for as long as the only copy of a run's outcome is in a default spool."""
    if run.standing.is_spooled and (spool := spool_of(run.engine)):
        while spool.would_lose(run.task_id):
            await asyncio.sleep(HOLD)


class LostTask:
    """Fails one task as a sweep would, for a caller that looks at it now and then."""

    def __init__(self) -> None:
        #: Since when each look has found its lease lapsed. After an outage, a live one is too.
        self._since: float | None = None

    async def look(self, run: Run, error: Exception, caller: Caller) -> None:
        """Store ``error`` if the lease in the run's record has stayed lapsed."""
        since, self._since = self._since, None

        def look(options: CallOptions) -> None:
            engine, now = run.engine.using(options), clock.monotonic()
            record = engine.read(run.task_id, "fail_stuck")
            lease = leases_of(engine, "fail_stuck", filter(None, [record])).get(run.task_id)
            if record and lease and not lease.live:
                self._since = now if since is None else since
                if now - self._since > time_to_renew(lease.seconds):
                    engine.write(changes.ending(engine, record, FAILURE, error, True), "fail_stuck")

        await call_unless_down(caller, run.engine, look)


def warn_of_idle_heartbeat(system: str) -> None:
    logger.warning(
        "heartbeat has no effect without the middleware TrackStarted, as %s tells a result "
        "backend nothing of a start",
        system,
    )


def tags_in(headers: Mapping[str, Any] | None) -> tuple[str, ...] | None:
    """Return a sender's ``tags``, a list or text with commas, without what cannot be a tag.

    A task that django-celery-beat has sent also gets a tag with the name of its schedule.
    """
    given = headers.get("tags") if headers else None
    if isinstance(given, str):  # Taskiq turns a list into its repr
        given = [word.strip("'\" ") for word in given[:10_000].strip("[]()").split(",")]
    given = [*given] if isinstance(given, list | tuple | set | frozenset) else []
    if headers and (periodic := headers.get("periodic_task_name")):
        given.append(periodic_tag(str(periodic)))
    if not given:
        return None
    words = (str(tag).strip()[:LONGEST_FIELD] for tag in given if isinstance(tag, str | int))
    return tuple(dict.fromkeys(filter(None, words)))[:MOST_TAGS] or None

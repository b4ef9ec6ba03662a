"""Setting up an adapter's ``Run``: ``heartbeat`` and ``tracking``, and a message's tags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from result_backends._config import parsing
from result_backends._model import LONGEST_FIELD, MOST_TAGS
from result_backends._model.search import periodic_tag
from result_backends._runs.leases import USUAL_LEASE, check_lease, new_holder
from result_backends._runtime.process import PerProcess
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

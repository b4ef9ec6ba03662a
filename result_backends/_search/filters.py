"""Turning the filters that people give into the searches that stores take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, date, timedelta, tzinfo
from typing import Any, TypedDict

from result_backends._config import parsing
from result_backends._model import (
    FAILURE,
    LONGEST_FIELD,
    LONGEST_ID,
    READY_STATES,
    TaskId,
    check_id,
    check_states,
    check_tag,
    check_text,
)
from result_backends._model.search import Search
from result_backends._runtime import clock
from result_backends.meta import EPOCH, Moment, time_of

#: How many records a long job takes from the store at a time.
STEP = 500


class MoreFilters(TypedDict, total=False):
    tag: str | None
    name_like: str | None
    error_type: str | None
    worker: str | None
    queue: str | None
    root_id: TaskId | None
    finished_since: Moment | None
    finished_until: Moment | None


class Filters(MoreFilters, total=False):
    """Lists the keywords of ``count_tasks``. ``list_tasks`` explains them."""

    state: str | Iterable[str] | None
    name: str | None
    since: Moment | None
    until: Moment | None


class Selection:
    """Holds checked filters: ``search``, in any of ``states``, or with None in any task's state."""

    def __init__(self, search: Search, states: Iterable[str] | None = None) -> None:
        self.search = search
        self.states = None if states is None else frozenset(states)


def with_times_in(zone: tzinfo, filters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the filters with a datetime for each day and time of day, as read in that zone."""
    read, now = dict(filters), time_of(clock.now()).astimezone(zone)
    for since, until in ("since", "until"), ("finished_since", "finished_until"):
        read[since], read[until] = parsing.time_range(filters.get(since), filters.get(until), now)
    return read


def select(filters: Mapping[str, Any]) -> Selection:
    """Check a caller's filters, and return their selection."""
    known = Filters.__annotations__
    for name in filters.keys() - known.keys():
        raise TypeError(f"there is no filter {name!r}.{parsing.suggestion(name, known)}")
    given = {k: value for k, value in with_times_in(UTC, filters).items() if value is not None}

    def text(name: str, longest: int = LONGEST_ID) -> str | None:
        what = "a name" if name == "name" else name
        return check_text(what, given[name], LONGEST_ID)[:longest] if name in given else None

    def time(name: str) -> int | None:
        return microseconds(name, given[name]) if name in given else None

    search = Search(
        STEP,
        name=text("name"),
        since=time("since"),
        until=time("until"),
        name_like=text("name_like"),
        updated_since=time("finished_since"),
        updated_until=time("finished_until"),
        tag=check_tag(given["tag"]) if "tag" in given else None,
        error_type=text("error_type", LONGEST_FIELD),
        worker=text("worker", LONGEST_FIELD),
        queue=text("queue", LONGEST_FIELD),
        root_id=check_id(given["root_id"]) if "root_id" in given else None,
    )
    states = check_states(given["state"]) if "state" in given else None
    if "error_type" in given or given.keys() & {"finished_since", "finished_until"}:
        possible = frozenset({FAILURE}) if "error_type" in given else READY_STATES
        states = possible if states is None else states & possible
    return Selection(search, states)


def microseconds(what: str, moment: Moment) -> int:
    if not isinstance(moment, date | timedelta | str | int | float):
        raise TypeError(f"{what} is a datetime or an age, not {type(moment).__name__}")
    try:
        return (parsing.moment(moment) - EPOCH) // timedelta(microseconds=1)
    except ValueError as exc:
        raise ValueError(f"bad value for {what}: {exc}") from None

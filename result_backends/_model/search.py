"""``Query`` and ``Search``: requests for records by what is known of them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from result_backends._model.checks import LONGEST_FIELD
from result_backends._model.record import Record, root_of
from result_backends._model.unsent import failed_unsent

Position = tuple[int, str]
Field = Literal["name", "state", "error_type"]
#: A prime, so that a clock which counts coarsely does not bias a sample.
SAMPLE_MODULUS = 1_000_003
#: Fewer characters, such as "add", would be the start of many a random id by chance.
_SHORTEST_START = 4
#: The optional fields that say how long a task waited and ran.
TIMING_FIELDS = "run_started_at", "parent_id", "attempt", "past"


class Query(NamedTuple):
    """A request for live records, in falling order of ``(created_at, task_id)``."""

    limit: int
    state: str | None = None
    name: str | None = None
    #: ``since <= created_at < until``
    since: int | None = None
    until: int | None = None
    #: Take only records whose ``(created_at, task_id)`` is below this.
    below: tuple[int, str] | None = None
    #: Take only records in one of these. It is given in place of ``state``, when there are several.
    states: tuple[str, ...] | None = None

    def matches(self, record: Record) -> bool:
        """Return whether the record passes every filter."""
        return (
            self.state in (None, record.state)
            and (self.states is None or record.state in self.states)
            and self.name in (None, record.name)
            and (self.since is None or record.created_at >= self.since)
            and (self.until is None or record.created_at < self.until)
            and (self.below is None or position(record) < self.below)
        )


def position(record: Record) -> Position:
    """Return the key by which listings order a record."""
    return record.created_at, record.task_id


class Search(NamedTuple):
    """A ``Query`` with more filters. Times are microseconds, and each range is half open."""

    limit: int
    state: str | None = None
    #: It is empty for the tasks that have no name.
    name: str | None = None
    since: int | None = None
    until: int | None = None
    below: Position | None = None
    #: Several states, in place of ``state``. A task that moves among them is found once.
    states: tuple[str, ...] | None = None
    name_like: str | None = None
    updated_since: int | None = None
    updated_until: int | None = None
    tag: str | None = None
    #: A search by this has the state FAILURE. It is empty for failures that have no error type.
    error_type: str | None = None
    worker: str | None = None
    queue: str | None = None
    #: Take only one record in so many. It needs no payload, and only its ``TIMING_FIELDS``.
    sample: int | None = None
    #: Take only the tasks of this workflow, its root among them. No ``Finder`` is given this.
    root_id: str | None = None
    #: What a person has typed to find tasks. ``TextMatch`` says what it takes.
    text: str | None = None
    #: Whether the steps of a tally are of ``updated_at``, in place of ``created_at``.
    steps_of_updates: bool = False
    #: Whether to leave out the failures of steps that never ran.
    own_failures: bool = False

    def query(self) -> Query:
        """Return as much of this search as a store's ``_list`` can apply."""
        name = self.name or None
        return Query(self.limit, self.state, name, self.since, self.until, self.below, self.states)

    def matches_head(self, record: Record) -> bool:
        """Return whether the record passes the filters that need no optional field."""
        name, created_at, updated_at = record.name or "", record.created_at, record.updated_at
        return (
            self.state in (None, record.state)
            and (self.states is None or record.state in self.states)
            and self.name in (None, name)
            and (self.since is None or created_at >= self.since)
            and (self.until is None or created_at < self.until)
            and (self.below is None or position(record) < self.below)
            and (self.updated_since is None or updated_at >= self.updated_since)
            and (self.updated_until is None or updated_at < self.updated_until)
            and (self.name_like is None or bool(name and _pattern(self.name_like).match(name)))
            and (self.sample is None or is_in_sample(created_at, self.sample))
        )

    def matches_fields(self, record: Record) -> bool:
        """Return whether the record passes the filters on its optional fields."""
        return (
            (self.tag is None or self.tag in (record.tags or ()))
            and self.error_type in (None, record.error_type or "")
            and self.worker in (None, record.worker)
            and self.queue in (None, record.queue)
            and self.root_id in (None, root_of(record))
            and not (self.own_failures and failed_unsent(record))
            and (self.text is None or TextMatch.of(self.text).takes(record))
        )


class TextMatch(NamedTuple):
    """Takes the records whose name or id matches its pattern, or that have one of the tags."""

    name_like: str
    id_like: str
    tags: tuple[str, str]

    @classmethod
    def of(cls, text: str) -> TextMatch:
        """Return the match for part of a name, the start of an id, a tag or a periodic task."""
        is_pattern = "*" in text
        id_like = text if is_pattern or len(text) < _SHORTEST_START else f"{text}*"
        return cls(text if is_pattern else f"*{text}*", id_like, (text, periodic_tag(text)))

    def takes(self, record: Record) -> bool:
        return bool(
            (record.name and _pattern(self.name_like).match(record.name))
            or _pattern(self.id_like).match(record.task_id)
            or any(tag in self.tags for tag in record.tags or ())
        )


def periodic_tag(name: str) -> str:
    """Return the tag of the tasks that a periodic task of this name has sent."""
    return f"periodic:{name.strip()}"[:LONGEST_FIELD].rstrip()


def is_in_sample(created_at: int, one_in: int) -> bool:
    return not created_at % SAMPLE_MODULUS % one_in


def as_glob(name_like: str) -> str:
    """Return a glob pattern in which ``*`` is the only wildcard."""
    return re.sub(r"[?[]", r"[\g<0>]", name_like)


@lru_cache(64)
def _pattern(name_like: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(as_glob(name_like)))


class Found(NamedTuple):
    """Records in falling order of position, and the ``below`` to go on from, if there are more."""

    records: Sequence[Record]
    below: Position | None


def found_of(records: Sequence[Record], limit: int) -> Found:
    return Found(records, position(records[-1]) if len(records) >= limit else None)


class Tally(NamedTuple):
    """The records that have the same ``key``."""

    #: A value for each field, empty for none, and last the start of the time step, or 0.
    key: tuple[str | int, ...]
    tasks: int
    #: The least and the greatest ``updated_at``, and the greatest and least ``created_at``.
    first: int
    last: int
    newest: int
    oldest: int


class Finder(Protocol):
    """Runs searches on the server. Neither method need return the library's own records."""

    def find(self, search: Search, heads: bool) -> Found:
        """Return the newest matches, whole or as heads."""

    def tally(self, search: Search, by: Sequence[Field], step: int) -> Sequence[Tally] | None:
        """Count all matches by fields and any ``step`` of time, or return None.

        With ``search.states`` the state is among the fields, and other states may be counted too.
        """

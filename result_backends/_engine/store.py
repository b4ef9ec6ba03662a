"""``Store``: all that the engine knows of the place where records are kept."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from result_backends._model import READY_STATES, Change, Draft, Note, Query, Record, stamp_of
from result_backends._model.search import Finder


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Traits:
    """What a store is, and what it can do."""

    #: The name in ``TaskMeta.source``, events and messages.
    name: str
    #: ``"index"`` if ``list`` works, ``"scan"`` if only ``scan`` does.
    listing: Literal["index", "scan"] | None
    #: Whether ``count`` works. If not, records are counted by listing them.
    counts: bool
    #: Whether expired records stay until ``purge`` removes them.
    purges: bool
    #: Whether ``subscribe`` works.
    push: bool
    #: Whether the ``group_`` methods work.
    groups: bool
    #: Whether ``write`` obeys a change's ``fence``.
    leases: bool
    #: Whether ``write`` keeps a change's ``note``, and the methods of ``Journal`` work.
    journal: bool
    #: Whether records keep their ``Facts``.
    tags: bool
    #: Whether the methods of ``Finder`` work.
    finds: bool
    #: Whether ``shard`` has more than one answer.
    sharded: bool
    #: The most ids in one ``read``, and the most changes in one ``write``.
    read_batch: int
    write_batch: int
    #: Whether another process that opens the same URL finds the same records.
    shareable: bool
    #: Equal for two stores that plainly hold the same records. Two spellings of a host differ.
    place: Hashable
    #: Passwords and keys, to be masked wherever a driver's error is shown.
    secrets: tuple[str, ...]

    @property
    def capabilities(self) -> frozenset[str]:
        names = "listing", "push", "groups", "leases", "journal", "tags"
        return frozenset(name for name in names if getattr(self, name))


class Fault(NamedTuple):
    """What a driver's error means."""

    #: The same attempt may succeed later.
    transient: bool
    #: The connection is broken, or leads to the wrong server.
    broken: bool
    #: A write that failed in this way may have been applied all the same.
    outcome_unknown: bool
    #: The seconds that the server asked us to wait.
    retry_after: float | None = None


class Subscription(Protocol):
    """A store's push channel, used from one thread."""

    def add(self, task_ids: Sequence[str]) -> None: ...

    def remove(self, task_ids: Sequence[str]) -> None: ...

    def poll(self, timeout: float) -> list[str]:
        """Ids that were written, or whose subscription has just taken effect."""

    def close(self) -> None: ...


class Tip(NamedTuple):
    """A live record, without its payload, and the numbers of its journal's entries."""

    record: Record
    first: int = 1
    #: 0 if there are none.
    last: int = 0


class Stored(NamedTuple):
    """A ``Note`` in its place."""

    seq: int
    token: int
    data: bytes


class Journal(Protocol):
    """A journal belongs to a record's ``first_token``, and ends with that record."""

    def append(self, task_id: str, note: Note, fence: int | None, repeat: bool) -> bool:
        """Add an entry if ``takes_items``. True also if it is there, which ``repeat`` warns of."""

    def tips(self, task_ids: Sequence[str]) -> Sequence[Tip]:
        """A tip covers every entry up to that of its record's last write."""

    def entries(self, record: Record, after: int, last: int) -> Sequence[Stored]:
        """Those that are still there with ``after < seq <= last``, in order."""

    def restore(self, record: Record, entries: Sequence[Stored], limit: int) -> None:
        """Add another store's entries under their own numbers, past those that are here."""


def takes_items(record: Record | None, fence: int | None) -> bool:
    if record is None or record.state in READY_STATES:
        return False
    return fence in (None, stamp_of(record.token))


class Extras(NamedTuple):
    """What a built-in store offers beyond the hooks, whose list cannot grow."""

    leases: bool = True
    tags: bool = True
    journal: Journal | None = None
    heads: Callable[[Sequence[str]], Iterable[Record]] | None = None
    finder: Finder | None = None
    migrate: Callable[[bool], Sequence[str]] | None = None
    risks: Callable[[], Sequence[str]] | None = None
    cache_risks: Callable[[], Sequence[str]] | None = None
    #: Removes every record, group and journal at once. It is for tests.
    clear: Callable[[], None] | None = None


class Store(Journal, Finder, Protocol):
    """Each method that does I/O is one attempt, and raises the driver's errors as they are.

    ``Hooks`` says what most must do, under the same name with an underscore before it.
    """

    @property
    def traits(self) -> Traits: ...

    def write(self, changes: Sequence[Change]) -> Sequence[bool]: ...

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        """With ``fresh``, no cache may answer."""

    def drafts(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Draft]:
        """``read``, for a ``TaskMeta``. The records may be left unfinished."""

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        """``read``. Large payloads are ``OMITTED``, if that spares the store sending them."""

    def delete(self, task_ids: Sequence[str]) -> None: ...

    def scan(self, cursor: Any) -> tuple[Iterable[Record], Any]: ...

    def list(self, query: Query) -> Sequence[Record]: ...

    def migrate(self, apply: bool) -> Sequence[str]:
        """The statements that create whatever is missing. With ``apply`` they are run."""

    def count(self) -> Mapping[str, int]: ...

    def purge(self, limit: int) -> int: ...

    def count_expired(self) -> int: ...

    def subscribe(self) -> Subscription: ...

    def group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int: ...

    def group_count(self, group: str) -> int: ...

    def group_read(self, group: str, cursor: Any) -> tuple[Mapping[str, bytes], Any]: ...

    def group_drop(self, group: str) -> None: ...

    def shard(self, task_id: str) -> Hashable: ...

    def ping(self) -> None: ...

    def risks(self) -> Sequence[str]:
        """Return a sentence for each server setting that can lose results, naming what to set."""

    def cache_risks(self) -> Sequence[str]:
        """Return the same for a hot tier, which may lose copies but must not bring any back."""

    def close(self) -> None: ...

    def classify(self, error: Exception) -> Fault: ...

    def reset(self, error: Exception) -> None:
        """Drop the connections that ``error`` shows to be broken."""

    def describe(self, error: BaseException) -> str:
        """The error as one printable line without passwords."""

    def uri(self) -> str:
        """The URL without its password."""

    def address(self) -> str | None:
        """See ``address_of``. None for a store in memory, or one behind a ready client."""


def forward(path: str) -> Any:
    """A method that passes its call on to another object's: ``forward("inner.read")``.

    The path is followed at each call, so a test may replace the method at its end.
    """
    find = attrgetter(path)

    def method(self: object, *args: Any) -> Any:
        return find(self)(*args)

    return method

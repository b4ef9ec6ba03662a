"""``Store``: all that the engine knows of the place where records are kept."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from result_backends.records import Change, Query, Record


@dataclass(frozen=True, kw_only=True)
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
    secrets: tuple[str, ...] = field(repr=False)

    @property
    def capabilities(self) -> frozenset[str]:
        has = {"listing": self.listing, "push": self.push, "groups": self.groups}
        return frozenset(name for name, present in has.items() if present)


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


class Store(Protocol):
    """Each method that does I/O is one attempt, and raises the driver's errors as they are.

    ``Hooks`` says what each must do, under the same name with an underscore before it.
    """

    @property
    def traits(self) -> Traits: ...

    def write(self, changes: Sequence[Change]) -> Sequence[bool]: ...

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        """With ``fresh``, no cache may answer."""

    def delete(self, task_ids: Sequence[str]) -> None: ...

    def scan(self, cursor: Any) -> tuple[Iterable[Record], Any]: ...

    def list(self, query: Query) -> Sequence[Record]: ...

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

"""``Store``: all that the engine knows of the place where records are kept.

Each method that does I/O is one attempt, and raises the driver's errors as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from result_backends._model import Change, NewEntry, NewStep, Query, Record
from result_backends._model.search import Finder


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Traits:
    """Describes a store."""

    #: The name in ``TaskMeta.source``, events and messages.
    name: str
    #: Whether records keep their optional fields, which tags and leases need.
    whole_records: bool
    #: Whether a delete leaves a tombstone that lasts. If not, ``forget`` calls ``_delete``.
    tombstones: bool
    #: Whether ``shard`` has more than one answer.
    sharded: bool
    #: The most ids in one ``read``, and the most changes in one ``write``.
    read_batch: int
    write_batch: int
    #: Whether another process that opens the same URL finds the same records.
    shareable: bool
    #: It is equal for two stores that plainly hold the same records, but not for two host names.
    place: Hashable
    #: Passwords and keys, to be masked wherever a driver's error is shown.
    secrets: tuple[str, ...]
    #: What ``login_of`` gives. Two logins may see different records at one address.
    login: str = ""


class Fault(NamedTuple):
    """Says what a driver's error means."""

    #: The same attempt may succeed later.
    transient: bool
    #: The connection is broken, or leads to the wrong server.
    broken: bool
    #: A write that failed in this way may have been applied all the same.
    outcome_unknown: bool
    #: The seconds that the server asked us to wait.
    retry_after: float | None = None


#: Microseconds by which two clocks may differ, and still count as agreeing.
SAME_TIME = 1_000


class Skew(NamedTuple):
    """Says how this machine's clock differs from a store's, in microseconds."""

    #: The least by which it is behind. This is negative if it is ahead, and 0 if they may agree.
    behind: int
    #: By how much that may be wrong, since an answer takes time and may be in whole seconds.
    error: int


class DeleteCall(NamedTuple):
    """Holds what a tombstone must know of the call that deletes its task."""

    #: It is the same for all of the call's attempts, so that none deletes twice.
    token: int
    #: By task id: the tokens of the caller's own writes that may yet land, the newest first.
    unanswered: Mapping[str, Sequence[int]] = {}
    #: It is given the heads of the records that tombstones are about to replace.
    on_replacing: Callable[[Iterable[Record]], None] | None = None


# The optional parts. ``Hooks`` says what each function must do.


class Searcher(NamedTuple):
    """Lists a store's records. It has ``scan`` or ``list``, and may lack any of the rest."""

    scan: Callable[[Any], tuple[Iterable[Record], Any]] | None
    list: Callable[[Query], Sequence[Record]] | None
    count_by_state: Callable[[], Mapping[str, int]] | None
    finder: Finder | None
    workflow: Callable[[str], Sequence[str] | None]


class Groups(NamedTuple):
    """Keeps sets of members, each with a payload."""

    add: Callable[[str, str, bytes, float | None], int]
    size: Callable[[str], int]
    read: Callable[[str, Any], tuple[Mapping[str, bytes], Any]]
    drop: Callable[[str], None]


class Expiry(NamedTuple):
    """Removes expired records, on a server that does not do so by itself."""

    purge: Callable[[int], int]
    count_expired: Callable[[], int]


class Subscription(Protocol):
    """Names each task as it is written. Only one thread uses it."""

    def add(self, task_ids: Sequence[str]) -> None: ...

    def remove(self, task_ids: Sequence[str]) -> None: ...

    def poll(self, timeout: float) -> list[str]:
        """Return the ids that were written, or whose subscription has just taken effect."""

    def close(self) -> None: ...


class JournalRange(NamedTuple):
    """A live record, without its payload, and the numbers of its journal's entries."""

    record: Record
    first: int = 1
    #: It is 0 if there are no entries.
    last: int = 0
    #: Whether the record has steps. It may stay True once they have been removed.
    has_steps: bool = False


class StoredEntry(NamedTuple):
    """An entry at its place in a journal."""

    seq: int
    token: int
    data: bytes


#: ``Journal.remove`` is never given any of a journal's newest so many entries.
NEWEST_ENTRIES = 16


class Journal(Protocol):
    """Keeps each task's entries and steps. They belong to a ``first_token``, and end with it.

    A step is data under a key of 63 bits. It is no entry, so no limit drops it.
    """

    def append(self, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool) -> bool:
        """Add an entry if ``takes_items`` allows it, and return whether the journal has it.

        With ``is_retry`` an earlier attempt may have added it, even if the task has ended since.
        """

    def ranges(self, task_ids: Sequence[str]) -> Sequence[JournalRange]:
        """Return a range for each live record, which covers the entry of its last write."""

    def entries(self, record: Record, after: int, last: int) -> Sequence[StoredEntry]:
        """Return the entries that are still there with ``after < seq <= last``, in order."""

    def restore(self, record: Record, entries: Sequence[StoredEntry], limit: int) -> None:
        """Add another store's entries under their own numbers, past those that are here."""

    def remove(self, record: Record, entries: Sequence[StoredEntry]) -> None:
        """Remove these entries, whose data is left out. The others keep their numbers."""

    def add_step(self, record: Record, step: NewStep) -> bytes | None:
        """Add a step durably, unless there is one. Return the data under its key, if any.

        It is refused unless the live record has this ``first_token``, and ``step.is_taken_by`` it.
        """

    def find_step(self, record: Record, key: int) -> tuple[bool, bytes | None]:
        """Return whether the record is live and has the same ``token``, and any such step."""

    def steps(self, record: Record, cursor: Any, most: int) -> tuple[Mapping[int, bytes], Any]:
        """Return about so many steps by key, and the next cursor. None starts and ends."""

    def remove_steps(self, record: Record, keys: Sequence[int]) -> None:
        """Remove the steps with these keys."""


class Schema(Protocol):
    """Brings a store to the present format. Either step can be stopped anywhere and run again."""

    def migrate(self, apply: bool) -> Sequence[str]:
        """Return the statements that create whatever is missing. With ``apply``, run them too."""

    def convert(self, cursor: Any) -> tuple[int, Any]:
        """Convert some records of an older format, and return how many and the next cursor.

        A cursor of None starts the work, and ends it.
        """


class Store(Protocol):
    """Keeps records. ``Hooks`` says what each method must do."""

    @property
    def traits(self) -> Traits: ...

    def write(self, changes: Sequence[Change]) -> Sequence[bool]: ...

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        """Return the live records among these ids. With ``fresh``, no cache may answer."""

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        """Read as ``read`` does, but leave out large payloads if that spares sending them."""

    def tombstones(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """Return the tombstones among these ids, which an engine's other reads leave out."""

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        """Delete records. What ``call`` says goes into their tombstones."""

    def skew(self, task_id: str, may_ask: bool = True) -> Skew | None:
        """Compare this machine's clock with that of the id's server, if that tells its time.

        Without ``may_ask`` this does no I/O, and returns what was last learnt.
        """

    def ping(self) -> None: ...

    def close(self) -> None: ...

    def classify(self, error: Exception) -> Fault: ...

    def reset(self, error: Exception) -> None:
        """Drop the connections that ``error`` shows to be broken."""

    def describe(self, error: BaseException) -> str:
        """Return the error as one printable line without passwords."""

    def shard(self, task_id: str) -> Hashable: ...

    def risks(self, as_cache: bool = False) -> Sequence[str]: ...

    def uri(self) -> str:
        """Return the URL without its password."""

    def address(self) -> str | None:
        """Return what ``address_of`` gives, or None for a store in memory or on a ready client."""

    # Each of these parts is None where the store lacks it.

    @property
    def search(self) -> Searcher | None: ...

    @property
    def journal(self) -> Journal | None: ...

    @property
    def groups(self) -> Groups | None: ...

    @property
    def push(self) -> Callable[[], Subscription] | None: ...

    @property
    def expiry(self) -> Expiry | None: ...

    @property
    def schema(self) -> Schema | None: ...


def capabilities_of(store: Store) -> frozenset[str]:
    """Return the words for ``Backend.capabilities``."""
    whole = store.traits.whole_records
    parts = {"listing": store.search, "push": store.push, "groups": store.groups}
    has = {**parts, "journal": store.journal, "leases": whole, "tags": whole}
    return frozenset(name for name, part in has.items() if part)

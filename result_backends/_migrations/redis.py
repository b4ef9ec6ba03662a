"""Redis's records of formats 1 and 2, whose values have no block of optional fields.

Format 2 kept those in a second key, as *facts*. An accepted write stores format 3 and removes that
key in the same step, so to convert a record is to write it again as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from result_backends._engine import changes
from result_backends._migrations.facts import with_packed_facts
from result_backends._model import SMALL_PAYLOAD, UNREADABLE, Change, Record, is_internal

_FIXED_BYTES = 53
#: The most records in one step of a conversion. One that is not small has a step to itself.
_BATCH = 200


class Stored(NamedTuple):
    """Holds a record as it was found, with its optional fields."""

    record: Record
    #: The start of its value, which every write changes.
    header: bytes
    is_older: bool


class OlderRecords:
    """Reads records that may be of an older format, with the store's own functions.

    ``ask`` sends commands in one round trip. ``unpack`` returns the records in some values, and
    the indexes of those that are of an older format.
    """

    def __init__(
        self,
        ask: Callable[[Sequence[tuple[Any, ...]]], list[Any]],
        key_of: Callable[[str], bytes],
        key_beside: Callable[[bytes, bytes], bytes],
        unpack: Callable[[Iterable[str], Iterable[bytes]], tuple[list[Record], list[int]]],
    ) -> None:
        self._ask = ask
        self._key_of = key_of
        self._key_beside = key_beside
        self._unpack = unpack

    def obsolete_key(self, key: bytes) -> bytes:
        """Return the key of a record's facts."""
        return self._key_beside(key, b"rb:group:f")

    def read(self, task_ids: Sequence[str], last_byte: int = -1) -> list[Stored]:
        """Return the records that there are, from their values up to ``last_byte``."""
        commands: list[tuple[Any, ...]] = []
        for key in map(self._key_of, task_ids):
            # An older writer may add the facts meanwhile, and a newer one may remove them. So they
            # are read on both sides of the value: a slot that is moving takes no MGET.
            facts = b"GET", self.obsolete_key(key)
            commands += facts, (b"GETRANGE", key, b"0", b"%d" % last_byte), facts
        replies = self._ask(commands) if commands else []
        found = []
        for i, task_id in enumerate(task_ids):
            before, value, after = replies[3 * i : 3 * i + 3]
            if value:
                (record,), is_older = self._unpack([task_id], [value])
                if is_older and (after or before):
                    record = with_packed_facts(record, after or before)
                found.append(Stored(record, value[:_FIXED_BYTES], bool(is_older)))
        return found

    def milliseconds_left(self, task_ids: Sequence[str]) -> list[int]:
        """Return what PTTL says of each record."""
        return self._ask([(b"PTTL", self._key_of(task_id)) for task_id in task_ids])


class _Cursor(NamedTuple):
    #: The scan's own cursor, which is None once the scan has ended.
    scan: Any
    #: The ids that the scan has found and that are yet to be converted.
    batches: list[list[str]]


class Conversion:
    """Converts all older records, and writes others again so that searches find them.

    Those are each workflow's steps, and with an index every task. It then trims the index.

    ``begin`` starts an attempt, ``scan`` gives a page of ids, and ``trim`` is the index's.
    """

    def __init__(
        self,
        records: OlderRecords,
        begin: Callable[[], object],
        scan: Callable[[Any], tuple[list[str], Any]],
        write: Callable[[Sequence[Change]], list[bool]],
        trim: Callable[[bytes], bytes | None] | None,
    ) -> None:
        self._records = records
        self._begin = begin
        self._scan = scan
        self._write = write
        self._trim = trim

    def migrate(self, apply: bool) -> Sequence[str]:
        """Return no statements, since Redis has no schema."""
        return []

    def convert(self, cursor: _Cursor | bytes | None) -> tuple[int, _Cursor | bytes | None]:
        """Make one step. Once all records are converted, the cursor is a member of the index."""
        if isinstance(cursor, bytes):
            return 0, self._trim and self._trim(cursor)
        if cursor and cursor.batches:
            count, cursor = (
                self._rewrite(cursor.batches[0]),
                _Cursor(cursor.scan, cursor.batches[1:]),
            )
        else:
            task_ids, position = self._scan(cursor and cursor.scan)
            count, cursor = 0, _Cursor(position, self._batches(task_ids))
        return count, cursor if cursor.batches or cursor.scan is not None else b""

    def _batches(self, task_ids: list[str]) -> list[list[str]]:
        """Return those of these ids whose records are to be written again, in batches."""
        due = [s.record for s in self._records.read(task_ids, 2 * SMALL_PAYLOAD) if self._is_due(s)]
        small = [record.task_id for record in due if len(record.payload) <= SMALL_PAYLOAD]
        large = [[record.task_id] for record in due if len(record.payload) > SMALL_PAYLOAD]
        return [small[at : at + _BATCH] for at in range(0, len(small), _BATCH)] + large

    def _is_due(self, stored: Stored) -> bool:
        is_task = not (is_internal(stored.record.state) or stored.record.state == UNREADABLE)
        return stored.is_older or (is_task and bool(self._trim or stored.record.root_id))

    def _rewrite(self, task_ids: list[str]) -> int:
        """Write these records again, and return how many were converted."""
        self._begin()
        converted, due = 0, list(filter(self._is_due, self._records.read(task_ids)))
        while due:
            records = [each.record for each in due]
            lifetimes = self._records.milliseconds_left([record.task_id for record in records])
            batch = [
                changes.rewriting(record, record, None if left == -1 else max(left, 1) / 1000)
                for record, left in zip(records, lifetimes, strict=True)
            ]
            results = list(zip(due, self._write(batch), strict=True))
            converted += sum(each.is_older and done for each, done in results)
            # An older writer may get there first, and then its record is converted in turn.
            refused = [each.record.task_id for each, done in results if not done]
            due = [each for each in self._records.read(refused) if each.is_older]
        return converted

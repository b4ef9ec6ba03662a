"""The SQL store's primitives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from result_backends._engine.describing import describe
from result_backends._model import Change, Record
from result_backends._runtime import deadline
from result_backends.events import logger
from result_backends.stores.sql.rows import microseconds, records_of
from result_backends.stores.sql.schema import text_of
from result_backends.stores.sql.tables import Tables
from result_backends.stores.sql.tags import index_tags

if TYPE_CHECKING:
    from sqlalchemy import Table

    from result_backends.stores.sql.journal import SQLJournal
    from result_backends.stores.sql.searching import SQLFinder

#: Writers remove this many expired rows every so many seconds, and sooner while there are more.
_PURGE_ROWS, _PURGE_EVERY, _PURGE_AGAIN = 500, 10.0, 0.05
_GROUP_PAGE = 1000


class SQLStore:
    """Reads and writes records and groups. ``secrets`` are masked in what it logs."""

    def __init__(self, tables: Tables, secrets: Sequence[str]) -> None:
        self.tables = tables
        self.database = tables.database
        self.sql = tables.sql
        self._secrets = secrets
        #: When a writer next removes expired rows, by ``monotonic``.
        self.purge_at = 0.0

    @cached_property
    def journal(self) -> SQLJournal:
        from result_backends.stores.sql.journal import SQLJournal

        return SQLJournal(self.tables)

    @cached_property
    def finder(self) -> SQLFinder:
        from result_backends.stores.sql.searching import SQLFinder

        return SQLFinder(self.tables)

    # Records.

    def write(self, changes: Sequence[Change]) -> list[bool]:
        attempt: Callable[..., Any] = self.tables.attempt
        if any(c.entry or c.deletes or c.record.tags is not None for c in changes):
            attempt = partial(attempt, self.database.atomically, self._write_everywhere, changes)
        accepted = self.database.write(attempt, self.sql, changes)
        # The purge runs in what is left of the attempt, if that is nearly all of it.
        if (
            monotonic() >= self.purge_at
            and deadline.left() > 0.75 * self.tables.settings().attempt_timeout
        ):
            self._purge_in_passing()
        return accepted

    def _write_everywhere(
        self, cursor: Any, changes: Sequence[Change], write: Callable[..., list[bool]], *args: Any
    ) -> list[bool]:
        """Call ``write`` for the tasks' rows, and then do the rest of each accepted change."""
        accepted = write(cursor, *args)
        done = list(compress(changes, accepted))
        if tags := {c.record.task_id: c.record.tags for c in done if c.record.tags is not None}:
            index_tags(self.sql, cursor, tags)
        if entries := {c.record.task_id: c.entry for c in done if c.entry}:
            self.journal.add_entries(cursor, entries)
        if deleted := [c.record.task_id for c in done if c.deletes]:
            for table in self.sql.tags, self.sql.journal:
                self._delete(cursor, table, deleted)
        return accepted

    def read(self, task_ids: Sequence[str], heads: bool) -> list[Record]:
        length, keys = self.sql.keys(task_ids)
        return records_of(self.tables.read(self.database.fetch, self.sql.read(length, heads), keys))

    def delete(self, task_ids: Sequence[str]) -> None:
        self.tables.change(self._delete, self.sql.tasks, task_ids)

    def _delete(self, cursor: Any, table: Table, task_ids: Sequence[str]) -> None:
        length, keys = self.sql.keys(task_ids)
        self.sql.delete(table, length).run(cursor, keys)

    def time(self) -> tuple[int, int]:
        ((now,),) = self.tables.attempt(self.sql.time().rows, {})
        return now, now + 1000  # SQLite counts milliseconds

    def count(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for state, n in self.tables.read(self.sql.count().rows, {}):
            counts[text_of(state)] += n
        return {state: n for state, n in counts.items() if n > 0}

    def clear(self) -> None:
        """Delete every row. Tags and journals go with their tasks."""

        def clear(cursor: Any) -> None:
            for table in self.sql.tasks, self.sql.members:
                cursor.execute(f"DELETE FROM {self.sql.name_of(table)}")

        self.tables.change(clear)

    # Expiry.

    def _purge_both(self, cursor: Any, limit: int) -> list[int]:
        """Remove up to ``limit`` expired tasks and as many members, and return how many of each."""
        tables = self.sql.tasks, self.sql.members
        return [self.database.purge(cursor, self.sql.purge(table), limit) for table in tables]

    def _purge_in_passing(self) -> None:
        """Remove some expired rows. The write before it has landed, so nothing here may fail it."""
        self.purge_at = monotonic() + _PURGE_EVERY
        try:
            if max(self.database.use(self._purge_both, _PURGE_ROWS)) == _PURGE_ROWS:
                self.purge_at = monotonic() + _PURGE_AGAIN
        except self.tables.settings().pass_through:
            raise
        except Exception as exc:
            logger.info("could not remove expired rows: %s", describe(exc, self._secrets))

    def purge(self, limit: int) -> int:
        """Remove up to ``limit`` expired records, and return how many.

        A short batch is the caller's last, so that one also removes all expired members of groups.
        """
        records, members = self.tables.change(self._purge_both, limit)
        while records < limit and members == limit:
            sleep(_PURGE_AGAIN)  # so that SQLite's other writers find its one lock free
            statement = self.sql.purge(self.sql.members)
            members = self.tables.change(self.database.purge, statement, limit)
        return records

    def count_expired(self) -> int:
        return sum(n for _, n in self.tables.rows(self.sql.count_expired(), {}))

    # Groups.

    def group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        values = {"group_key": group, "member": member, "data": payload, "nothing": b""}

        def add(cursor: Any) -> int:
            self.database.check_size(cursor, member, payload)
            self.sql.group_add().run(cursor, {**values, "ttl": microseconds(ttl)})
            return sum(reports for (reports,) in self.sql.group_reports().rows(cursor, values))

        return self.tables.change(add)

    def group_count(self, group: str) -> int:
        return sum(
            int(n) for (n,) in self.tables.rows(self.sql.group_count(), {"group_key": group})
        )

    def group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        values = {"group_key": group, "after": cursor or "", "most": _GROUP_PAGE}
        rows = self.tables.rows(self.sql.group_read(), values)
        members = {text_of(member): bytes(payload) for member, payload in rows}
        return members, text_of(rows[-1][0]) if len(rows) == _GROUP_PAGE else None

    def group_drop(self, group: str) -> None:
        self.tables.change(self.sql.group_drop().run, {"group_key": group})

"""Changing a table that others are using, without keeping them waiting.

A statement that waits to change a table makes every later read and write of it wait too. So it
waits only briefly, and if a dump or a long report has the table open, it is tried again later.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep

import sqlalchemy as sa

from result_backends._runtime import deadline
from result_backends.retry.backoff import Exponential
from result_backends.stores.sql.database import Database

_PAUSE = Exponential(1.0, 30.0, jitter=False)


class TableInUse(Exception):
    """Says that another session holds the table. A later attempt may find it free."""

    def __init__(self, table: str) -> None:
        super().__init__(
            "the schema cannot be brought up to date while another session, such as a dump, has "
            f"{table} open. 'result-backends migrate' waits for that to end."
        )


class Alterations:
    """Spaces out the attempts to change one table, ever further while they find it in use."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._failures = 0
        self._resume_at = 0.0

    @contextmanager
    def attempt(self, table: sa.Table) -> Iterator[None]:
        """Run the block, or raise ``TableInUse`` if it is too soon or a lock is not granted."""
        if monotonic() < self._resume_at:
            raise TableInUse(table.fullname)
        try:
            yield
        except Exception as exc:
            in_use = self._database.is_lock_conflict(exc)
            if in_use or deadline.left() <= 0:  # a short attempt may end before its lock wait
                self._failures += 1
                self._resume_at = monotonic() + _PAUSE(self._failures)
            if in_use:
                raise TableInUse(table.fullname) from exc
            raise

    def wait(self) -> None:
        """Sleep until the next attempt is due."""
        sleep(max(0.0, self._resume_at - monotonic()))

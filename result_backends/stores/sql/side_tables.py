"""Tables beside the tasks', each of which is made when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends.errors import ConfigurationError
from result_backends.stores.sql.compiling import Builder
from result_backends.stores.sql.database import Attempt, Database

T = TypeVar("T")


class NeedsMigration(ConfigurationError):
    def __init__(self, what: str, why: str, is_there: bool = False) -> None:
        #: Whether the table is known to exist, so that others may have written to it.
        self.is_there = is_there
        super().__init__(
            f"{what}, and {why}. Run 'result-backends migrate' as a user who may change the "
            "schema, or with --sql to see how, and grant this user any new table."
        )


class SideTable:
    """``purpose`` says who needs it. ``attempt`` creates the other tables if they are missing."""

    def __init__(
        self, database: Database, attempt: Attempt, sql: Builder, table: sa.Table, purpose: str
    ) -> None:
        self._database = database
        self._on_tasks = attempt
        self._sql = sql
        self._need = f"{purpose} the table {table.name}"
        self.table = table

    def schema(self) -> list[str]:
        return self._sql.side_creation(self.table)

    def is_lacking(self, exc: Exception) -> bool:
        lacking = self._database.is_missing_table(exc) or self._database.is_forbidden(exc)
        return lacking and self.table.name in str(exc).partition("\n")[0]

    def attempt(self, work: Callable[..., T], *args: Any, through: Attempt | None = None) -> T:
        database, attempt = self._database, through or self._on_tasks
        try:
            return attempt(work, *args)
        except Exception as exc:
            if not self.is_lacking(exc):
                raise
            if database.is_forbidden(exc):
                is_there = not database.hides_tables
                raise NeedsMigration(self._need, "this user has no right to it", is_there) from exc
            if not database.settings.create_schema:
                raise NeedsMigration(self._need, "create_schema is off") from exc
        try:
            self._on_tasks(self._create)
        except Exception as exc:
            if database.is_forbidden(exc):
                raise NeedsMigration(self._need, "this user may not create it") from exc
            raise
        return attempt(work, *args)

    def _create(self, cursor: Any) -> None:
        self._sql.columns_of(cursor, self._sql.tasks)  # so that its table is made first
        self._database.create(cursor, self.schema())

    def followed_by(self, attempt: Attempt, then: Callable[[Any], object]) -> Attempt:
        """``attempt``, with ``then(cursor)`` after its work and in the same transaction."""

        def both(cursor: Any, work: Callable[..., T], args: Any) -> T:
            def steps() -> T:
                result = work(cursor, *args)
                then(cursor)
                return result

            return self._database.atomically(cursor, steps)

        def longer(work: Callable[..., T], *args: Any) -> T:
            result: T = self.attempt(both, work, args, through=attempt)
            return result

        return longer

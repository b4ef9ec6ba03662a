"""Making attempts on one namespace's tables, which first use creates or upgrades."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from result_backends._runtime import deadline
from result_backends.errors import SchemaError
from result_backends.settings import Settings
from result_backends.stores.sql.compiling import Statement
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.statements import Statements
from result_backends.stores.sql.upgrading import SQLSchema

T = TypeVar("T")


class Tables:
    """Runs work on tables whose schema is up to date. ``settings`` gives the present settings."""

    def __init__(
        self,
        database: Database,
        sql: Statements,
        schema: SQLSchema,
        settings: Callable[[], Settings],
    ) -> None:
        self.database = database
        self.sql = sql
        self.schema = schema
        self.settings = settings
        self._is_checked = False

    def attempt(self, work: Callable[..., T], *args: Any) -> T:
        """Make one attempt at ``work(cursor, *args)``."""
        deadline.start(self.settings().attempt_timeout)
        if not self._is_checked:
            if not self.schema.is_current():
                self.schema.upgrade()
            self._is_checked = True
        try:
            return self.database.run(work, args)
        except Exception as exc:
            self._explain_missing_grant(exc)
            if not self.database.may_be_schema_error(exc):
                raise
        self.schema.upgrade()  # a table has been dropped, or a file replaced
        return self.database.run(work, args)

    def _explain_missing_grant(self, exc: Exception) -> None:
        """Raise ``SchemaError`` if the user may use the tasks' table, but not one beside it."""
        if self.database.is_forbidden(exc):
            for table in self.sql.tables[1:]:
                if table.name in str(exc).partition("\n")[0]:
                    raise SchemaError(
                        f"this call needs the table {table.name}, and this user has no right to "
                        "it. Grant it, after 'result-backends migrate' if it does not exist."
                    ) from exc

    def change(self, work: Callable[..., T], *args: Any) -> T:
        """Make one attempt at work that writes."""
        self.database.before_writing()
        return self.attempt(work, *args)

    def read(self, work: Callable[..., Sequence[T]], *args: Any) -> Sequence[T]:
        """Make one attempt at a read. A standby is empty until its primary has made the tables."""
        try:
            return self.attempt(work, *args)
        except Exception as exc:
            if not self.database.is_read_only(exc):
                raise
            if not self.schema.exists():
                return []
            if not self.schema.is_current():
                raise self.schema.needs_migration("this server is read-only") from exc
        return self.attempt(work, *args)  # the tables may have arrived meanwhile

    def rows(self, statement: Statement, values: dict[str, Any]) -> Sequence[Any]:
        """Make one attempt at a query whose best plan depends on its values."""
        return self.read(self.database.planned_rows, statement, values)

"""Creating the tables, and bringing an earlier release's up to date. Nothing is ever removed."""

from __future__ import annotations

from contextlib import nullcontext
from time import monotonic
from typing import Any, Literal, NamedTuple

from result_backends._engine.describing import describe
from result_backends._migrations.sql import VERSION, adding_columns, version_of
from result_backends._runtime import deadline
from result_backends.errors import SchemaError
from result_backends.events import logger
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql import ddl
from result_backends.stores.sql.altering import Alterations, TableInUse
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.rows import records_of
from result_backends.stores.sql.schema import search_indexes, text_of
from result_backends.stores.sql.statements import Statements
from result_backends.stores.sql.tags import index_tags

_CONVERSION_BATCH = 500


class _Step(NamedTuple):
    """Holds statements that run together. An alteration locks the tasks' table."""

    kind: Literal["new tables", "alteration", "index"]
    statements: list[str]


class SQLSchema:
    """Checks and changes one namespace's tables.

    ``uri`` is for messages. ``is_mapped`` says that a ready engine has named the tables' schema.
    """

    def __init__(self, database: Database, sql: Statements, uri: str, is_mapped: bool) -> None:
        self._database = database
        self._sql = sql
        self._uri = uri
        self._is_mapped = is_mapped
        self._alterations = Alterations(database)

    # First use.

    def _columns(self) -> set[str]:
        """Return the columns of the tasks' table, if it exists. Raise if it is not ours to use."""
        database, sql = self._database, self._sql
        columns = database.use(database.columns, sql.name_of(sql.tasks))
        if (version := version_of(columns)) > VERSION:
            raise SchemaError(
                f"{sql.tasks.name} in {self._uri} has schema version {version}, and this release "
                f"knows only {VERSION}. Upgrade result-backends."
            )
        if not columns and self._is_mapped and database.use(self._has_records_outside):
            raise SchemaError(
                f"the engine's schema_translate_map names {sql.tasks.schema}, but the records are "
                f"in the default schema's {sql.tasks.name}. Move our tables to {sql.tasks.schema}, "
                "give an engine without the map, or choose another namespace."
            )
        return columns

    def _has_records_outside(self, cursor: Any) -> bool:
        name = self._sql.tasks.name
        if not self._database.columns(cursor, name):
            return False
        cursor.execute(f"SELECT 1 FROM {name} LIMIT 1")
        return bool(cursor.fetchall())

    def exists(self) -> bool:
        """Return whether the tasks' table exists, of whatever version."""
        return bool(self._columns())

    def is_current(self) -> bool:
        """Return whether the tasks' table has every column."""
        return self._columns().issuperset(self._sql.tasks.c.keys())

    def upgrade(self) -> None:
        """Add any missing tables and columns if that is allowed and quick, or raise."""
        database = self._database
        try:
            steps = self._missing(quickly=True)
            if steps and not database.settings.create_schema:
                raise self._may_not_create(steps[0])
            while steps:
                database.before_writing()
                steps = self._run_first(steps, self._alterations, quickly=True)
        except Exception as exc:
            if database.is_forbidden(exc):
                reason = f"this user may not change it ({describe(exc, ())})"
                raise self.needs_migration(reason) from exc
            if database.needs_table_copy(exc):
                raise self.needs_migration("the server cannot change it quickly") from exc
            raise

    def _may_not_create(self, step: _Step) -> SchemaError:
        if step.kind != "new tables":
            return self.needs_migration("create_schema is off")
        return SchemaError(
            f"{self._uri} has no table {self._sql.tasks.name}. Check the URL and the "
            "namespace, or use it once with create_schema on."
        )

    def needs_migration(self, reason: str) -> SchemaError:
        """Return the error for a schema that cannot be upgraded here, for this reason."""
        return SchemaError(
            f"the schema of {self._sql.tasks.name} in {self._uri} is not up to date, and {reason}. "
            "Run 'result-backends migrate' as a user who may change the schema, or with --sql to "
            "see how, and grant this user any new table."
        )

    # The steps.

    def _missing(self, quickly: bool) -> list[_Step]:
        """Return the steps that are left. With ``quickly``, none takes longer on a large table."""
        database, sql = self._database, self._sql
        if not (columns := self._columns()):
            return [_Step("new tables", ddl.creating_tables(sql, sql.tables))]
        # The columns go last, since a table that has them is taken to be up to date.
        lacking = [t for t in sql.tables[1:] if not database.use(database.columns, sql.name_of(t))]
        statements = ddl.creating_tables(sql, lacking)
        statements += adding_columns(sql.tasks, columns, sql.dialect, quickly)
        steps = [_Step("alteration", statements)] if statements else []
        if not quickly:
            wanted = search_indexes(sql.tasks.name, sql.family).keys()
            there = database.use(database.index_names, sql.name_of(sql.tasks))
            for name in sorted(wanted - there):
                steps.append(_Step("index", ddl.adding_index(sql, name)))
        return steps

    def _run_first(
        self, steps: list[_Step], alterations: Alterations, quickly: bool
    ) -> list[_Step]:
        """Run the first step, and return those that are left."""
        database, table = self._database, self._sql.name_of(self._sql.tasks)
        kind, statements = steps[0]
        try:
            with nullcontext() if kind == "new tables" else alterations.attempt(self._sql.tasks):
                if kind == "index":
                    database.build_index(statements, table)
                else:
                    locked = table if kind == "alteration" else None
                    database.use(database.create, statements, locked)
        except TableInUse:
            raise
        except database.settings.pass_through:
            raise
        except Exception as exc:
            if database.is_connection_error(exc) or steps[0] in (left := self._missing(quickly)):
                raise
            return left  # another process was quicker, or a part of the step is done
        # An earlier release may have created the tasks' table just before us.
        return steps[1:] if kind != "new tables" or self.is_current() else self._missing(quickly)

    # What ``result-backends migrate`` runs.

    def migrate(self, apply: bool) -> list[str]:
        """Return the statements that create whatever is missing. With ``apply``, run them too."""
        database, sql = self._database, self._sql
        deadline.start(database.settings.attempt_timeout)
        if not apply and database.path and not database.path.exists():
            return ddl.creating_tables(sql, sql.tables)
        steps = self._missing(quickly=False)
        if apply and steps:
            with database.only_migration(sql.name_of(sql.tasks)):
                self._run_all()
        return [statement for step in steps for statement in step.statements]

    def _run_all(self) -> None:
        """Run each step. One whose table is in use is tried again for up to ``attempt_timeout``."""
        seconds = self._database.settings.attempt_timeout
        alterations, waiting_since = Alterations(self._database), None
        while True:
            deadline.start(seconds)
            try:
                if not (steps := self._missing(quickly=False)):
                    return
                if not self._run_first(steps, alterations, quickly=False):
                    return
                waiting_since = None
            except TableInUse:
                if waiting_since is None:
                    waiting_since = monotonic()
                    table = self._sql.tasks.fullname
                    logger.warning("waiting for another session that has %s open", table)
                if monotonic() - waiting_since > seconds:
                    raise
                alterations.wait()

    def convert(self, cursor: Any) -> tuple[int, Any]:
        """Convert the older rows in the next batch of ids. Return how many, and the next cursor."""
        database = self._database
        deadline.start(database.settings.attempt_timeout)
        values = {"after": escape(cursor or ""), "most": _CONVERSION_BATCH}
        rows = database.use(database.planned_rows, self._sql.due_for_conversion(), values)
        if task_ids := [text_of(key) for key, is_due in rows if is_due]:
            database.use(database.atomically, self._convert, task_ids)
        return len(task_ids), text_of(rows[-1][0]) if len(rows) == _CONVERSION_BATCH else None

    def _convert(self, cursor: Any, task_ids: list[str]) -> None:
        sql = self._sql
        length, keys = sql.keys(task_ids)
        records = records_of(sql.lock(length).rows(cursor, keys))
        sql.convert(length).run(cursor, keys)
        if tags := {record.task_id: record.tags for record in records if record.tags}:
            index_tags(sql, cursor, tags)

"""The SQL store's primitives."""

from __future__ import annotations

import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from time import monotonic
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

import sqlalchemy as sa

from result_backends._engine.describing import describe, secrets_in
from result_backends._engine.store import Extras, Subscription
from result_backends._model import Change, Query, Record, RequiredTags, facts_of, note_of, removes
from result_backends._model.search import Search
from result_backends._runtime import deadline
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.settings import BackendOptions
from result_backends.stores._shared.naming import table_name
from result_backends.stores._shared.unsent import unsent
from result_backends.stores.sql import upgrading
from result_backends.stores.sql.altering import Alterations, TableInUse
from result_backends.stores.sql.compiling import ALL_FACT_COLUMNS, FACTS, Statement
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.rows import (
    FactsLeftOut,
    microseconds,
    records_of,
    text_of,
)
from result_backends.stores.sql.side_tables import NeedsMigration
from result_backends.stores.sql.statements import Statements
from result_backends.urls import URL

if TYPE_CHECKING:
    from result_backends.stores.sql.journal import SQLJournal
    from result_backends.stores.sql.searching import SQLFinder

T = TypeVar("T")

#: Each is imported when it is needed.
DATABASES = {
    "sqlite": "sqlite:SQLite",
    "postgresql": "postgresql:PostgreSQL",
    "mysql": "mysql:MySQL",
    "mariadb": "mysql:MySQL",
}
#: Writers remove this many expired rows every so many seconds; sooner while there are more.
_PURGE_ROWS, _PURGE_EVERY, _PURGE_AGAIN = 500, 10.0, 0.05
_GROUP_PAGE = 1000


def database_class(name: str) -> type[Database]:
    found: type[Database] = pkgutil.resolve_name(f"{__package__}.{DATABASES[name]}")
    return found


def _driver_error(exc: BaseException) -> BaseException:
    return getattr(exc, "orig", None) or exc


def _purge_both(cursor: Any, database: Database, sql: Statements, limit: int) -> list[int]:
    return [database.purge(cursor, sql.purge(members), limit) for members in (False, True)]


class _OnFirstUse:
    """A part whose statements only those who use it should pay for."""

    def __init__(self, build: Callable[[], object]) -> None:
        self._part = cache(build)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part(), name)


class SQLBackend(Backend):
    """``engine`` is a ready synchronous SQLAlchemy engine, whose pool and timeouts are used.

    ``placement`` is for ``django://``: connections that are shared, and the schema of the tables.
    """

    store_name = "sql"
    _read_batch = 1024
    _write_batch = 100

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        engine: sa.Engine | None = None,
        placement: tuple[Database, str] | None = None,
        **settings: Unpack[BackendOptions],
    ) -> None:
        super().__init__(url, **settings)
        if not (engine is None or isinstance(engine, sa.Engine)):
            raise ConfigurationError(f"engine is a synchronous Engine, not {type(engine).__name__}")
        name = self.url.scheme.partition("+")[0] if engine is None else engine.dialect.name
        if name not in DATABASES:
            raise ConfigurationError(f"SQLBackend needs a URL or engine of {', '.join(DATABASES)}")
        self.store_name = name
        if engine is not None:
            given = engine.url
            hosts = ((given.host, given.port),) if given.host else ()
            self.url = URL(name, given.username, given.password, hosts, given.database or "")
        database, schema = placement or (None, None)
        self.__database = database or database_class(name)(self.url, self.settings, engine)
        self._shareable = engine is None and self.__database.shareable
        ready = engine or self.__database.engine.get()
        self.__statements = Statements(self.settings.namespace, ready.dialect, schema)
        mapped = ready.get_execution_options().get("schema_translate_map") or {}
        #: The schema that the engine puts tables in, until the first call has decided on it.
        self.__schema = None if placement else mapped.get(None)
        self.__purge_at = 0.0
        self.__alterations = Alterations(self.__database)
        self.__journal = cast("SQLJournal", _OnFirstUse(self.__open_journal))
        self.__finder = cast("SQLFinder", _OnFirstUse(self.__open_finder))
        self.__extras__ = Extras(
            journal=self.__journal,
            heads=partial(SQLBackend._read, self, heads=True),
            finder=self.__finder,
            migrate=self.__migrate,
            risks=partial(self.__use, self.__database.risks),
            clear=partial(self.__change, self.__clear),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        reopen, arguments = super().__reduce__()
        if path := self.__database.path:
            # The other process may have another working folder.
            url = replace(reopen.args[0], path=str(path))
            reopen = partial(reopen.func, url, **reopen.keywords)
        return reopen, arguments

    @property
    def capabilities(self) -> frozenset[str]:
        """Every capability, except that MySQL and MariaDB lack ``"push"``."""
        ours = getattr(self._subscribe, "__func__", None) is SQLBackend._subscribe
        lacks = {"push"} if ours and not self.__database.pushes else set()
        return super().capabilities - lacks

    @property
    def __sql(self) -> Statements:
        if schema := self.__schema:
            self.__statements, self.__schema = self.__place_tables(schema), None
        return self.__statements

    def __place_tables(self, schema: str) -> Statements:
        """Return the statements for ``schema``, unless that would hide the first release's rows."""
        plain, database = self.__statements, self.__database
        placed = Statements(self.settings.namespace, plain.dialect, schema)
        outside = plain.name_of(plain.tasks)

        def has_records_only_outside(cursor: Any) -> bool:
            if database.has_table(cursor, placed.name_of(placed.tasks)):
                return False
            if not database.has_table(cursor, outside):
                return False
            cursor.execute(f"SELECT 1 FROM {outside} LIMIT 1")
            return bool(cursor.fetchall())

        deadline.start(self.settings.attempt_timeout)
        if database.use(has_records_only_outside):
            raise ConfigurationError(
                f"the engine's schema_translate_map names {schema}, but the records are in the "
                f"default schema's {outside}. Move our tables to {schema}, give an engine "
                "without the map, or choose another namespace."
            )
        return placed

    def _close(self) -> None:
        self.__database.close()

    def _is_connection_error(self, exc: Exception) -> bool:
        never_connected = unsent(exc) and isinstance(exc, TimeoutError)
        return never_connected or self.__database.is_connection_error(_driver_error(exc))

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return (
            isinstance(exc, sa.exc.TimeoutError | TableInUse)  # the first: the pool is exhausted
            or self._is_connection_error(exc)
            or self.__database.is_transient(_driver_error(exc))
        )

    def on_connection_error(self, exc: Exception) -> None:
        # The connection that failed is gone. The idle ones are likely dead too, and each would
        # cost an attempt.
        if not unsent(exc):
            self._close()

    def _may_have_landed(self, exc: Exception) -> bool:
        rejected = unsent(exc) or self.__database.is_read_only(_driver_error(exc))
        return not rejected and self._is_connection_error(exc)

    def __use(self, work: Callable[..., T], *args: Any) -> T:
        """One attempt at ``work(cursor, *args)``, which adds what the schema turns out to lack."""
        deadline.start(self.rb_engine.settings.attempt_timeout)
        try:
            return self.__database.run(work, args)
        except Exception as exc:
            if not self.__mend(exc):
                raise
        try:
            return self.__database.run(work, args)
        except Exception as exc:  # the first release may have made the table just before us
            if not (self.__database.is_missing_column(exc) and self.__mend(exc)):
                raise
        return self.__database.run(work, args)

    def __mend(self, exc: Exception) -> bool:
        database, sql = self.__database, self.__sql
        if database.is_missing_column(exc) and any(column in str(exc) for column in FACTS):
            upgrading.add_columns(database, sql, self.__alterations)
            return True
        sides = (table_name(self.settings.namespace, kind) for kind in ("journal", "tags"))
        message = str(exc).partition("\n")[0]
        if not database.is_missing_table(exc) or any(name in message for name in sides):
            return False
        if not self.settings.create_schema:
            raise ConfigurationError(
                f"{self.as_uri()} has no table {sql.tasks.name}. Check the URL and the "
                "namespace, or use it once with create_schema on."
            ) from exc
        try:
            database.use(database.create, sql.schema())
        except Exception as error:
            if not database.is_missing_column(error):
                raise
            database.use(database.create, sql.schema(for_searches=False))
        if database.creates_side_tables_early:
            self.__create_side_tables()
        return True

    def __create_side_tables(self) -> None:
        """Create them if the server lets us. A write that needs one says why it cannot."""
        try:
            self.__journal.side.create()
            self.__finder.side.create()
        except self.settings.pass_through:
            raise
        except Exception as exc:
            logger.info("could not create the side tables: %s", type(exc).__name__)

    def __change(self, work: Callable[..., T], *args: Any) -> T:
        self.__database.before_writing()
        return self.__use(work, *args)

    def __open_journal(self) -> SQLJournal:
        from result_backends.stores.sql.journal import SQLJournal

        return SQLJournal(self.__database, self.__use, self.__sql)

    def __open_finder(self) -> SQLFinder:
        from result_backends.stores.sql.searching import SQLFinder

        return SQLFinder(self.__database, self.__use, self.__sql)

    def __migrate(self, apply: bool) -> list[str]:
        sides = self.__journal.side, self.__finder.side
        statements = upgrading.migrate(self.__database, self.__sql, sides, apply)
        if apply:
            self.__finder.index_missed_tags()
        return statements

    def __clear(self, cursor: Any) -> None:
        sql = self.__sql
        for table in sql.tasks, sql.members, self.__journal.side.table, self.__finder.side.table:
            try:
                cursor.execute(f"DELETE FROM {sql.name_of(table)}")
            except Exception as exc:
                if not self.__database.is_missing_table(exc):
                    raise

    def __rows(self, statement: Statement, **values: Any) -> Sequence[Any]:
        return self.__database.read(self.__use, self.__database.planned_rows, statement, values)

    def __write_with_more(self, changes: Sequence[Change]) -> list[bool]:
        """For changes that have facts, fences or entries for a journal."""
        sql, attempt = self.__sql, self.__use
        tags = {type(facts_of(change.record).tags) for change in changes}
        if RequiredTags in tags:
            sql.lacks_facts_until = 0.0  # so that it looks again
        if any(map(note_of, changes)):
            attempt = self.__journal.noting(attempt, changes)
        if tags != {NoneType} and sql.has_facts:
            attempt = self.__finder.tagging(attempt, changes)
        try:
            return self.__database.write(attempt, sql, changes)
        except upgrading.NoFacts as exc:
            if RequiredTags in tags:
                if isinstance(cause := exc.__cause__ or exc, TableInUse):
                    raise cause from cause.__cause__
                need = f"tags need more columns in {sql.tasks.name}"
                raise NeedsMigration(need, "this process could not add them") from cause
        return self.__write_with_more(changes)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        for change in changes:
            if type(change) is not Change or type(change.record) is not Record:
                accepted = self.__write_with_more(changes)
                # A guarded delete has a fence. Its tags and journal go with its row.
                if removed := [c.record.task_id for c in compress(changes, accepted) if removes(c)]:
                    length, keys = self.__sql.keys(removed)
                    self.__change(self.__sql.delete_removed(length).run, keys)
                break
        else:
            accepted = self.__database.write(self.__use, self.__sql, changes)
        # In what is left of the attempt, if that is nearly all of it.
        if (
            monotonic() >= self.__purge_at
            and deadline.left() > 0.75 * self.settings.attempt_timeout
        ):
            self.__tidy()
        return accepted

    def __tidy(self) -> None:
        """Remove some expired rows. The write before it has landed, so nothing here may fail it."""
        self.__purge_at = monotonic() + _PURGE_EVERY
        try:
            removed = self.__database.use(_purge_both, self.__database, self.__sql, _PURGE_ROWS)
            if max(removed) == _PURGE_ROWS:
                self.__purge_at = monotonic() + _PURGE_AGAIN
        except self.settings.pass_through:
            raise
        except Exception as exc:
            logger.info(
                "could not remove expired rows: %s",
                describe(exc, secrets_in(self.url, self.settings)),
            )

    def _purge(self, limit: int) -> int:
        return self.__change(_purge_both, self.__database, self.__sql, limit)[0]

    def _ping(self) -> None:
        self.__database.check_room()  # first, since a full disk can fail a read more obscurely
        super()._ping()

    def _read(self, task_ids: Sequence[str], heads: bool = False) -> list[Record]:
        sql, database = self.__sql, self.__database
        statement, keys = sql.reading(task_ids, heads)
        try:
            return records_of(database.read(self.__use, database.fetch, statement, keys))
        except FactsLeftOut:
            sql.wanted_facts = ALL_FACT_COLUMNS
        except upgrading.NoFacts:
            pass
        return SQLBackend._read(self, task_ids, heads)

    def _delete(self, task_ids: Sequence[str]) -> None:
        length, keys = self.__sql.keys(task_ids)
        self.__change(self.__sql.delete(length).run, keys)

    def _list(self, query: Query) -> list[Record]:
        return list(self.__finder.find(Search(*query), False).records)

    def _count(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for state, n in self.__database.read(self.__use, self.__sql.count().rows, {}):
            counts[text_of(state)] += n
        return {state: n for state, n in counts.items() if n > 0}

    def _count_expired(self) -> int:
        return sum(n for _, n in self.__rows(self.__sql.count_expired()))

    def _subscribe(self) -> Subscription:
        return self.__database.subscribe(self.__use, self.__sql)

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        values = {"group_key": group, "member": member, "data": payload, "nothing": b""}
        sql = self.__sql

        def add(cursor: Any) -> int:
            self.__database.check_size(cursor, member, payload)
            sql.group_add().run(cursor, {**values, "ttl": microseconds(ttl)})
            return sum(row[0] for row in sql.group_tally().run(cursor, values).fetchall())

        return self.__change(add)

    def _group_count(self, group: str) -> int:
        return sum(int(n) for (n,) in self.__rows(self.__sql.group_count(), group_key=group))

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        rows = self.__rows(
            self.__sql.group_read(), group_key=group, after=cursor or "", most=_GROUP_PAGE
        )
        members = {text_of(member): bytes(payload) for member, payload in rows}
        return members, text_of(rows[-1][0]) if len(rows) == _GROUP_PAGE else None

    def _group_drop(self, group: str) -> None:
        self.__change(self.__sql.group_drop().run, {"group_key": group})

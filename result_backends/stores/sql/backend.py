"""The SQL store as a ``Backend``: its URL, what its errors mean, and its hooks."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import sqlalchemy as sa

from result_backends._engine.describing import secrets_in
from result_backends._engine.store import Journal, Schema, Subscription
from result_backends._model import Change, Query, Record
from result_backends._model.search import Finder, Search
from result_backends._runtime import deadline
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.settings import BackendOptions
from result_backends.stores._shared.unsent import unsent
from result_backends.stores.sql.altering import TableInUse
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.statements import Statements
from result_backends.stores.sql.store import SQLStore
from result_backends.stores.sql.tables import Tables
from result_backends.stores.sql.upgrading import SQLSchema
from result_backends.urls import URL

#: Each is imported when it is needed.
DATABASES = {
    "sqlite": "sqlite:SQLite",
    "postgresql": "postgresql:PostgreSQL",
    "mysql": "mysql:MySQL",
    "mariadb": "mysql:MySQL",
}


def database_class(name: str) -> type[Database]:
    found: type[Database] = pkgutil.resolve_name(f"{__package__}.{DATABASES[name]}")
    return found


def _driver_error(exc: BaseException) -> BaseException:
    return getattr(exc, "orig", None) or exc


class SQLBackend(Backend):
    """Keeps records in SQLite, PostgreSQL, MySQL or MariaDB.

    ``engine`` is a ready synchronous SQLAlchemy engine, whose pool and timeouts are used.
    ``placement`` is for ``django://``: connections that are shared, and the schema of the tables.
    """

    store_name = "sql"
    _read_batch = 1024
    _write_batch = 100
    _whole_records = _tombstones = True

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
        database, place = placement or (database_class(name)(self.url, self.settings, engine), None)
        self._shareable = engine is None and database.shareable
        ready = engine or database.engine.get()
        mapped = (ready.get_execution_options().get("schema_translate_map") or {}).get(None)
        sql = Statements(self.settings.namespace, ready.dialect, place or mapped)
        schema = SQLSchema(database, sql, self.url.render(), is_mapped=bool(mapped and not place))
        tables = Tables(database, sql, schema, lambda: self.rb_engine.settings)
        self._rb_store = SQLStore(tables, secrets_in(self.url, self.settings))

    def __reduce__(self) -> tuple[Any, ...]:
        reopen, arguments = super().__reduce__()
        if path := self._rb_store.database.path:
            # The other process may have another working folder.
            url = replace(reopen.args[0], path=str(path))
            reopen = partial(reopen.func, url, **reopen.keywords)
        return reopen, arguments

    @property
    def capabilities(self) -> frozenset[str]:
        """The store has every capability, except that MySQL and MariaDB lack ``"push"``."""
        ours = getattr(self._subscribe, "__func__", None) is SQLBackend._subscribe
        lacks = {"push"} if ours and not self._rb_store.database.pushes else set()
        return super().capabilities - lacks

    def clear_tables(self) -> None:
        """Delete every row of this namespace's tables, in one attempt. Django's tests use this."""
        self._rb_store.clear()

    # Errors.

    def _is_connection_error(self, exc: Exception) -> bool:
        never_connected = unsent(exc) and isinstance(exc, TimeoutError)
        return never_connected or self._rb_store.database.is_connection_error(_driver_error(exc))

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return (
            isinstance(exc, sa.exc.TimeoutError | TableInUse)  # the first: the pool is exhausted
            or self._is_connection_error(exc)
            or self._rb_store.database.is_transient(_driver_error(exc))
        )

    def on_connection_error(self, exc: Exception) -> None:
        # The connection that failed is gone. The idle ones are likely dead too, and each would
        # cost an attempt.
        if not unsent(exc):
            self._close()

    def _may_have_landed(self, exc: Exception) -> bool:
        rejected = unsent(exc) or self._rb_store.database.is_read_only(_driver_error(exc))
        return not rejected and self._is_connection_error(exc)

    # Hooks.

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        return self._rb_store.write(changes)

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return self._rb_store.read(task_ids, heads=False)

    def _read_heads(self, task_ids: Sequence[str]) -> list[Record]:
        return self._rb_store.read(task_ids, heads=True)

    def _delete(self, task_ids: Sequence[str]) -> None:
        self._rb_store.delete(task_ids)

    def _server_time(self, task_id: str) -> tuple[int, int]:
        return self._rb_store.time()

    def _list(self, query: Query) -> list[Record]:
        return list(self._rb_store.finder.find(Search(*query), heads=False).records)

    def _count(self) -> dict[str, int]:
        return self._rb_store.count()

    def _purge(self, limit: int) -> int:
        return self._rb_store.purge(limit)

    def _count_expired(self) -> int:
        return self._rb_store.count_expired()

    def _subscribe(self) -> Subscription:
        store = self._rb_store
        return store.database.subscribe(store.tables.attempt, store.sql)

    def _workflow(self, root_id: str) -> list[str]:
        return self._rb_store.finder.workflow(root_id)

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        return self._rb_store.group_add(group, member, payload, ttl)

    def _group_count(self, group: str) -> int:
        return self._rb_store.group_count(group)

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        return self._rb_store.group_read(group, cursor)

    def _group_drop(self, group: str) -> None:
        self._rb_store.group_drop(group)

    def _open_journal(self) -> Journal:
        return self._rb_store.journal

    def _open_finder(self) -> Finder:
        return self._rb_store.finder

    def _open_schema(self) -> Schema:
        return self._rb_store.tables.schema

    def _ping(self) -> None:
        self._rb_store.database.check_room()  # first, since a full disk fails a read obscurely
        super()._ping()

    def _server_risks(self, as_cache: bool) -> Sequence[str]:
        deadline.start(self.settings.attempt_timeout)
        return self._rb_store.database.use(self._rb_store.database.risks)

    def _close(self) -> None:
        self._rb_store.database.close()

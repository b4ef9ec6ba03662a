"""``Database``: the base of all databases, which has an engine and works on its connections."""

from __future__ import annotations

import importlib.util
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from result_backends._engine.store import Subscription
from result_backends._model import Change
from result_backends._runtime.process import PerProcess
from result_backends.errors import (
    BackendError,
    ConfigurationError,
    UnsupportedOperation,
    format_size,
    missing_driver,
    too_large,
)
from result_backends.settings import ENGINE_CALLBACK, Settings
from result_backends.stores.sql import batches, writes
from result_backends.stores.sql.compiling import Statement, Values
from result_backends.stores.sql.connections import (
    POOL_DEFAULTS,
    POOL_OPTIONS,
    Connections,
    EnginePool,
    Link,
    detached,
    own_pool,
)
from result_backends.stores.sql.statements import Statements
from result_backends.urls import URL

T = TypeVar("T")

#: A driver looks at its options only when it connects.
_UNKNOWN_OPTION = """(?:invalid connection option|keyword argument) ["'](.*?)["']"""
_LOGIN_ATTEMPTS = 4
#: A cursor is quicker the second time, but holds on to its last values and rows. Work that took
#: under this many seconds cannot have had large ones, so its cursor is kept.
_QUICK = 0.005


class Attempt(Protocol):
    def __call__(self, work: Callable[..., T], *args: Any) -> T:
        """Make one attempt at ``work(cursor, *args)``, on tables that are up to date."""


class Database(ABC):
    """Knows how to connect to one database, what its errors mean and where its SQL differs."""

    name: str
    #: The drivers to choose from where the URL names none, as SQLAlchemy's name and module.
    drivers: Sequence[tuple[str, str]]
    shareable = True
    #: The file, where there is one.
    path: Path | None = None
    pushes = True
    begin = "BEGIN"
    size_mend = "Set compression."

    def __init__(self, url: URL, settings: Settings, engine: sa.Engine | None) -> None:
        self.settings = settings
        self.given = engine
        if engine is None:
            self._url = self.engine_url(url)
            self._check_driver(url)
        about_the_pool = {name for name in settings.driver_options if name.startswith("pool")}
        self.has_own_pool = engine is None and about_the_pool <= POOL_OPTIONS
        self._pid = os.getpid()
        self._in_transaction: set[int] = set()
        self.engine = PerProcess(self._open_engine)
        self.connections = PerProcess(self._open_connections)

    def engine_url(self, url: URL) -> sa.URL:
        if len(url.hosts) > 1:
            raise ConfigurationError(f"a {self.name} URL names one host")
        host, port = url.hosts[0] if url.hosts else (None, None)
        query: dict[str, list[str]] = {}
        for name, value in url.query:
            query.setdefault(name, []).append(value)
        scheme = url.scheme if "+" in url.scheme else f"{url.scheme}+{self._default_driver()}"
        return sa.URL.create(
            scheme,
            *(url.username, url.password, host, port, url.path or None),
            {name: values[0] if len(values) == 1 else values for name, values in query.items()},
        )

    def _default_driver(self) -> str:
        installed = (name for name, module in self.drivers if importlib.util.find_spec(module))
        return next(installed, self.drivers[0][0])

    def _check_driver(self, url: URL) -> None:
        driver = self._url.get_driver_name()
        try:
            dialect: Any = self._url.get_dialect()
            if driver not in dict(self.drivers) or dialect.is_async:
                raise sa.exc.NoSuchModuleError
            dialect.import_dbapi()
        except sa.exc.NoSuchModuleError:
            plain = replace(url, scheme=url.scheme.partition("+")[0])
            raise ConfigurationError(
                f"{driver!r} is not a supported {self.name} driver. Use "
                f"{' or '.join(dict(self.drivers))}, or leave it out; AsyncBackend uses those too: "
                f"{plain.render()}"
            ) from None
        except ImportError as exc:
            if driver == self.drivers[0][0]:
                raise missing_driver(exc.name or driver, self.name) from None
            raise ConfigurationError(
                f"the driver {driver!r} is not installed. Install it, or leave it out of the URL."
            ) from None

    def _open_engine(self) -> sa.Engine:
        """Return this process's engine, without doing any I/O."""
        if self.given is not None:
            if os.getpid() != self._pid:
                self.given.dispose(close=False)
            return self.given
        options = {**self.settings.driver_options, "isolation_level": "AUTOCOMMIT"}
        callback = options.pop(ENGINE_CALLBACK, None)
        defaults: dict[str, Any] = {"pool_reset_on_return": None}
        if self.has_own_pool:
            options = {name: value for name, value in options.items() if name not in POOL_OPTIONS}
            defaults["poolclass"] = sa.NullPool
        elif not options.keys() & {"poolclass", "pool"}:
            # Half, so that a wait for a connection leaves time to use it.
            defaults |= {"poolclass": sa.QueuePool, **POOL_DEFAULTS}
            defaults |= {"pool_timeout": self.settings.attempt_timeout / 2, "pool_use_lifo": True}
        arguments = {k: v for k, v in self.connect_arguments().items() if k not in self._url.query}
        options["connect_args"] = arguments | options.get("connect_args", {})
        try:
            engine = sa.create_engine(self._url, **{**defaults, **options})
        except (TypeError, ValueError, sa.exc.ArgumentError) as exc:
            raise ConfigurationError(f"bad option for the {self.name} engine: {exc}") from None
        if callback:
            callback(engine)  # first, since our own listener connects, and so ends the line
        self.prepare(engine)
        return engine

    def _open_connections(self) -> Connections:
        engine, settings = self.engine.get(), self.settings
        if not self.has_own_pool:
            return EnginePool(engine, self.given is not None, self)
        # A login may outlast the attempt that asked for it, and serve a later one.
        timeout = _LOGIN_ATTEMPTS * settings.attempt_timeout
        return own_pool(partial(self.connect, engine), timeout, settings.driver_options)

    @abstractmethod
    def connect_arguments(self) -> dict[str, Any]: ...

    def prepare(self, engine: sa.Engine) -> None:  # noqa: B027
        """Set up an engine of our own."""

    def guarded(self, work: Callable[[], T]) -> T:
        """Run work that may connect, so that it ends with the attempt."""
        return work()

    def watch(self, link: Link) -> None:  # noqa: B027
        """Tell ``guarded`` which connection its work is on."""

    def connect(self, engine: sa.Engine) -> Link:
        """Open a connection that is in none of SQLAlchemy's pools."""
        pool = engine.pool if self.has_own_pool else engine.pool.recreate()
        with self._checking_options():
            return self.guarded(partial(detached, pool))

    def borrow(self, engine: sa.Engine) -> sa.PoolProxiedConnection:
        """Take a connection from SQLAlchemy's pool."""
        with self._checking_options():
            return engine.raw_connection()

    @contextmanager
    def _checking_options(self) -> Iterator[None]:
        try:
            yield
        except Exception as exc:
            if unknown := re.search(_UNKNOWN_OPTION, str(exc)):
                message = f"the {self.name} store has no option {unknown[1]!r}."
                raise ConfigurationError(message) from exc
            raise

    def use(self, work: Callable[..., T], *args: Any) -> T:
        """Call ``work(cursor, *args)`` on a pooled connection."""
        return self.run(work, args)

    def run(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        result: T = self.connections.get().use(self.on_link, work, args)
        return result

    def on_link(self, link: Link, work: Callable[..., T], args: Any) -> T:
        cursor, link.cursor, started = link.cursor or link.driver.cursor(), None, monotonic()
        if (guard := link.guard) is None:
            result = work(cursor, *args)
        else:
            result = guard.run(work, (cursor, *args))
            link.sound = not guard.cut
        if monotonic() - started < _QUICK:
            link.cursor = cursor
        else:
            cursor.close()
        return result

    def fetch(self, cursor: Any, statement: Statement, keys: Values) -> Sequence[Any]:
        """Run a read by ids, and return its rows."""
        cursor.execute(statement.text, keys)
        rows: Sequence[Any] = cursor.fetchall()
        return rows

    def planned_rows(self, cursor: Any, statement: Statement, values: dict[str, Any]) -> list[Any]:
        """Run a query with a fresh plan. PostgreSQL's plan for all values can read every row."""
        options = {"prepare": False} if self.engine.get().driver == "psycopg" else {}
        return list(statement.run(cursor, values, **options).fetchall())

    def write(self, attempt: Attempt, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        self.before_writing()
        return attempt(self.write_on, sql, changes)

    def write_on(self, cursor: Any, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        for change in changes:
            self.check_size(cursor, change.record.task_id, change.record.payload)
        if len(changes) == 1:
            return [self.write_one(cursor, sql, changes[0])]
        return self.atomically(cursor, self.write_batch, sql, changes)

    def write_one(self, cursor: Any, sql: Statements, change: Change) -> bool:
        run = self.try_write
        return run(cursor, sql, change, True) or run(cursor, sql, change, False)

    def try_write(self, cursor: Any, sql: Statements, change: Change, only_usual: bool) -> bool:
        """Run one of the change's two statements, and return whether it was accepted."""
        shape, values = writes.parameters(change, only_usual)
        return bool(sql.write(shape, None).run(cursor, values).rowcount == 1)

    def write_batch(self, cursor: Any, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        return batches.write_batch(sql, cursor, changes)

    def check_size(self, cursor: Any, task_id: str, payload: bytes) -> None:
        if len(payload) > 16_384 and len(payload) > (most := self.largest_payload(cursor)):
            limit = f"this database accepts {format_size(most)}. {self.size_mend}"
            raise too_large(task_id, len(payload), limit)

    def subscribe(self, attempt: Attempt, sql: Statements) -> Subscription:
        raise UnsupportedOperation(f"the {self.name} store cannot push changes")

    def before_writing(self) -> None:
        """Raise if a signal handler has interrupted a batch, whose locks it would wait for."""
        if self._in_transaction and threading.get_ident() in self._in_transaction:
            raise BackendError(
                "cannot write from a signal handler that has interrupted a batch of writes. "
                "Set a flag in the handler, and write once it has returned."
            )

    def atomically(self, cursor: Any, work: Callable[..., T], *args: Any) -> T:
        """Call ``work(cursor, *args)`` in one transaction. An error ends the connection."""
        me = threading.get_ident()
        if me in self._in_transaction:
            return work(cursor, *args)
        try:
            self._in_transaction.add(me)
            if self.given is not None:
                return work(cursor, *args)  # it is in the driver's own transaction
            cursor.execute(self.begin)
            result = work(cursor, *args)
            cursor.execute("COMMIT")
            return result
        finally:
            self._in_transaction.discard(me)

    def create(self, cursor: Any, statements: Sequence[str], table: str | None = None) -> None:
        """Change the schema, waiting only briefly for locks that others would queue behind.

        ``table`` names an existing table that the statements lock.
        """
        self.atomically(cursor, lambda _: [cursor.execute(text) for text in statements])

    def build_index(self, statements: Sequence[str], table: str) -> None:
        """Run the statements that add an index to a table that is in use."""
        self.use(self.create, statements, table)

    @contextmanager
    def only_migration(self, table: str) -> Iterator[None]:
        """Keep other migrations of ``table`` waiting, where its own locks do not."""
        yield

    @abstractmethod
    def columns(self, cursor: Any, table: str) -> set[str]:
        """Return the names of the table's columns, or none if it does not exist."""

    @abstractmethod
    def index_names(self, cursor: Any, table: str) -> list[str]:
        """Return the names of the table's indexes that can be used."""

    def purge(self, cursor: Any, statement: Statement, limit: int) -> int:
        """Remove up to ``limit`` expired rows, and return how many."""
        return int(statement.run(cursor, {"most": limit}).rowcount)

    def check_room(self) -> None:  # noqa: B027
        """Raise ``DiskFull`` if the client can see that there is no room for writes."""

    @abstractmethod
    def risks(self, cursor: Any) -> list[str]:
        """Return a sentence for each setting that can lose results."""

    def largest_payload(self, cursor: Any) -> int:
        return 1_000_000_000 - 10_000

    def close(self) -> None:
        if connections := self.connections.peek():
            connections.close()

    def is_connection_error(self, exc: BaseException) -> bool:
        return False

    def is_read_only(self, exc: BaseException) -> bool:
        """Return whether a server that has stepped down turned the statement away."""
        return False

    def is_forbidden(self, exc: BaseException) -> bool:
        """Return whether the user lacks a right."""
        return False

    @abstractmethod
    def is_transient(self, exc: BaseException) -> bool:
        """Return whether an error on a working connection will pass."""

    def is_lock_conflict(self, exc: BaseException) -> bool:
        """Return whether a statement gave up waiting for another session's lock."""
        return self.is_transient(exc)

    def needs_table_copy(self, exc: BaseException) -> bool:
        """Return whether the server has refused to alter a table instantly."""
        return False

    @abstractmethod
    def may_be_schema_error(self, exc: BaseException) -> bool:
        """Return whether the error's code is one that a missing table or column gives."""

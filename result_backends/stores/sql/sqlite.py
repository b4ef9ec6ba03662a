"""SQLite: a file in WAL mode, synced at every commit."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends._config import parsing
from result_backends.errors import ConfigurationError
from result_backends.settings import READERS, Settings
from result_backends.stores.sql.database import Database
from result_backends.urls import URL

T = TypeVar("T")

#: What sqlite3 and SQLite itself read from a URL. They pass over anything else in silence.
_PARAMETERS = (
    *("cache", "cached_statements", "check_same_thread", "detect_types", "immutable"),
    *("isolation_level", "mode", "modeof", "nolock", "psow", "timeout", "uri", "vfs"),
)


class _ForkGate:
    """Closes every SQLite connection before a fork.

    SQLite tracks a file's locks once per process. A child that inherits an open connection
    believes that it holds the parent's locks, even on new connections, so the parent can later
    delete the WAL from under it, with the child's acknowledged writes.
    """

    def __init__(self) -> None:
        self.engines: weakref.WeakKeyDictionary[sa.Engine, weakref.ref[SQLite]] = (
            weakref.WeakKeyDictionary()
        )
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.users: set[object] = set()

    def before_fork(self) -> None:
        self.lock.acquire()
        deadline = time.monotonic() + 10
        while self.users and time.monotonic() < deadline:
            time.sleep(0.001)
        for engine, reference in list(self.engines.items()):
            if database := reference():
                database.close(engine)

    def after_fork(self) -> None:
        self.lock.release()


_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.before_fork, after_in_parent=_gate.after_fork, after_in_child=_gate.reset
    )


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


class SQLite(Database):
    name = "sqlite"
    drivers = (("pysqlite", "sqlite3"),)
    begin = "BEGIN IMMEDIATE"

    def __init__(self, url: URL, settings: Settings, engine: sa.Engine | None) -> None:
        super().__init__(url, settings, engine)
        # One connection stays out of the pool, since a file has no connections that go stale and
        # a trip through the pool costs more than a read.
        self._spare: list[Any] = []
        self._keeps_spare = engine is None and not settings.driver_options

    def check_out(self, engine: sa.Engine) -> Any:
        try:
            return self._spare.pop()
        except IndexError:
            return super().check_out(engine)

    def check_in(self, connection: Any) -> None:
        if self._keeps_spare and not self._spare and connection.is_valid:
            self._spare.append(connection)
        else:
            super().check_in(connection)

    def close(self, engine: sa.Engine) -> None:
        with suppress(IndexError):
            while True:
                self._spare.pop().close()
        super().close(engine)

    def engine_url(self, url: URL) -> sa.URL:
        if url.hosts or url.username:
            raise ConfigurationError(
                "a SQLite URL has three slashes before a relative path, and four before an "
                "absolute one: sqlite:///results.db"
            )
        for name, _ in url.query:
            if name not in _PARAMETERS:
                hint = parsing.suggestion(name, [*READERS, *_PARAMETERS])
                raise ConfigurationError(f"the sqlite store has no option {name!r}.{hint}")
        if url.path in ("", ":memory:"):
            # SQLite's own memory databases are one for each connection.
            folder = tempfile.mkdtemp(prefix="result-backends-")
            weakref.finalize(self, _remove, folder, os.getpid())
            self.path = Path(folder, "results.db")
            self.shareable = False
        else:
            self.path = Path(url.path).expanduser().absolute()
        mode = "rwc" if self.settings.create_schema else "rw"
        engine_url = super().engine_url(url).set(database=self.path.as_uri())
        return engine_url.update_query_dict({"mode": mode, **dict(url.query), "uri": "true"})

    def connect_arguments(self) -> dict[str, Any]:
        # The wait for a connection may have taken the other half.
        return {"timeout": self.settings.attempt_timeout / 2, "check_same_thread": False}

    def prepare(self, engine: sa.Engine) -> None:
        sa.event.listen(engine, "connect", self._on_connect)
        with _gate.lock:
            _gate.engines[engine] = weakref.ref(self)

    def _on_connect(self, connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA synchronous=FULL")
        if self.settings.create_schema:
            connection.execute("PRAGMA journal_mode=WAL")

    def use(self, engine: sa.Engine, work: Callable[..., T], *args: Any) -> T:
        user = object()
        try:
            with _gate.lock:
                _gate.users.add(user)
            return super().use(engine, work, *args)
        except sqlite3.OperationalError as exc:
            if self.given is None and _code(exc) == sqlite3.SQLITE_CANTOPEN:
                if not self.path.parent.is_dir():
                    exc.args = (f"{exc}: there is no folder {self.path.parent}",)
                elif not self.path.exists() and not self.settings.create_schema:
                    exc.args = (f"{exc}: there is no file {self.path}",)
            raise
        finally:
            _gate.users.discard(user)

    def is_transient(self, exc: BaseException) -> bool:
        return _code(exc) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

    def is_missing_table(self, exc: BaseException) -> bool:
        return isinstance(exc, sqlite3.OperationalError) and "no such table" in str(exc)


def _code(exc: BaseException) -> int:
    return int(getattr(exc, "sqlite_errorcode", 0)) & 255

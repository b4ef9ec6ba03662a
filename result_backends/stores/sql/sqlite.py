"""SQLite: a file in WAL mode, synced at every commit."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends._config import parsing
from result_backends._engine.answering import DiskFull
from result_backends._model import Change
from result_backends.errors import ConfigurationError, format_size
from result_backends.events import logger
from result_backends.settings import READERS
from result_backends.stores.sql import durability
from result_backends.stores.sql.compiling import Statement
from result_backends.stores.sql.database import Attempt, Database
from result_backends.stores.sql.file_watch import FileWatch
from result_backends.stores.sql.fork_gate import gate
from result_backends.stores.sql.statements import Statements
from result_backends.urls import URL

T = TypeVar("T")

#: What sqlite3 and SQLite itself read from a URL. They pass over anything else in silence.
_PARAMETERS = (
    *("cache", "cached_statements", "check_same_thread", "detect_types", "immutable"),
    *("isolation_level", "mode", "modeof", "nolock", "psow", "timeout", "uri", "vfs"),
)
#: Seconds between a reader's looks at whether the file is still there. A writer always looks.
_LOOK_EVERY = 0.1
#: A disk with fewer free bytes counts as full.
_LEAST_ROOM = 2**20


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


def _set_up(may_change_file: bool, connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA fullfsync=ON")  # a plain fsync on macOS stops at the disk's cache
    try:
        if may_change_file:
            connection.execute("PRAGMA journal_mode=WAL")
    except sqlite3.OperationalError as exc:
        if _code(exc) != sqlite3.SQLITE_READONLY:  # a reader takes the file as it is
            raise


def _restart_log(cursor: Any) -> None:
    """Let the WAL use its room again. By itself SQLite does that only once the WAL has 4 MB."""
    cursor.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()


class SQLite(Database):
    name = "sqlite"
    drivers = (("pysqlite", "sqlite3"),)
    begin = "BEGIN IMMEDIATE"

    path: Path
    #: The number of the file that the connections have open, and when to look at it again.
    _inode: int | None = None
    _look_at = 0.0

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
        self._path_text = str(self.path)
        mode = "rwc" if self.settings.create_schema else "rw"
        engine_url = super().engine_url(url).set(database=self.path.as_uri())
        return engine_url.update_query_dict({"mode": mode, **dict(url.query), "uri": "true"})

    def connect_arguments(self) -> dict[str, Any]:
        # The wait for a connection may have taken the other half.
        return {"timeout": self.settings.attempt_timeout / 2, "check_same_thread": False}

    def prepare(self, engine: sa.Engine) -> None:
        # With a method, SQLAlchemy's registry of listeners would keep this object's files open.
        sa.event.listen(engine, "connect", partial(_set_up, self.settings.create_schema))
        with gate.lock:
            gate.databases.add(self)

    def before_writing(self) -> None:
        super().before_writing()
        self._look_at = 0.0

    def write_batch(self, cursor: Any, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        # There are no round trips to save.
        return [self.write_one(cursor, sql, change) for change in changes]

    def subscribe(self, attempt: Attempt, sql: Statements) -> FileWatch:
        return FileWatch(attempt, sql)

    def _follow_the_file(self) -> None:
        """Reopen a file that has been deleted or replaced, which SQLite would go on using."""
        self._look_at = time.monotonic() + _LOOK_EVERY
        try:
            inode = os.stat(self._path_text).st_ino
        except OSError:
            inode = None
        if self._inode not in (None, inode):
            logger.warning("%s has been deleted or replaced; opening it afresh", self.path)
            self.close()
        self._inode = inode

    def run(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        user = object()
        try:
            gate.users.add(user)
            if gate.is_forking:
                gate.enter_after_fork(user)
            if self.given is None and time.monotonic() >= self._look_at:
                self._follow_the_file()
            result: T = self.connections.get().use(self.on_link, work, args)
            if self.given is None and self._inode is None:
                self._follow_the_file()  # it has only now been created
            return result
        except sqlite3.OperationalError as exc:
            if self.given is None and (cause := self._cause_of(exc)):
                exc.args = (f"{exc}: {cause}",)
            raise
        finally:
            gate.users.discard(user)

    def _cause_of(self, exc: sqlite3.OperationalError) -> str | None:
        """Return what the file system shows of an error that SQLite words vaguely."""
        path, code = self.path, _code(exc)
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return self._lack_of_room()
        if code not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return None
        if os.path.isdir(path):
            return f"{path} is a folder. Add a name, such as results.db"
        if not os.path.isdir(path.parent):
            return f"there is no folder {path.parent}"
        if not os.access(path.parent, os.X_OK):
            return f"this user may not enter the folder {path.parent}"
        if not path.exists() and not self.settings.create_schema:
            return f"there is no file {path}"
        if not os.access(path.parent, os.W_OK):
            return (
                f"this user may not write to the folder {path.parent}, where SQLite keeps two more "
                "files, even for a reader. Grant that, or add ?immutable=1 to read a closed file "
                "that nothing writes to"
            )
        for file in (f"{path}{suffix}" for suffix in ("", "-wal", "-shm")):
            if os.path.exists(file) and not os.access(file, os.R_OK | os.W_OK):
                return f"this user may not read and write {file}"
        return None

    def _lack_of_room(self) -> str | None:
        """Return a sentence if the disk is full. One that is read-only or has no size is not."""
        if self.given is not None or not os.access(self.path.parent, os.W_OK):
            return None
        total, _, free = shutil.disk_usage(self.path.parent)
        if not total or free >= _LEAST_ROOM:
            return None
        return (
            f"the disk of {self.path.parent} has {format_size(free)} free. Make room, which "
            "SQLite needs even to remove expired records"
        )

    def check_room(self) -> None:
        if cause := self._lack_of_room():
            raise DiskFull(cause)

    def purge(self, cursor: Any, statement: Statement, limit: int) -> int:
        """Remove expired rows in ever smaller transactions, until they fit on the disk."""
        try:
            return super().purge(cursor, statement, limit)
        except sqlite3.OperationalError as exc:
            if not self._is_full(exc):
                raise
        _restart_log(cursor)
        if limit == 1:
            return super().purge(cursor, statement, limit)
        halves = limit // 2, limit - limit // 2
        return sum(self.purge(cursor, statement, half) for half in halves)

    def write(self, attempt: Attempt, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        try:
            return super().write(attempt, sql, changes)
        except sqlite3.OperationalError as exc:
            if not self._is_full(exc):
                raise
        self.use(_restart_log)
        return super().write(attempt, sql, changes)

    def _is_full(self, exc: sqlite3.OperationalError) -> bool:
        return _code(exc) == sqlite3.SQLITE_FULL and self.given is None

    def columns(self, cursor: Any, table: str) -> set[str]:
        schema, dot, name = table.rpartition(".")
        # Unlike a pragma, a query notices that another connection has changed the schema.
        cursor.execute(f"SELECT 1 FROM {schema}{dot}sqlite_master LIMIT 1").fetchall()
        return {row[1] for row in cursor.execute(f"PRAGMA {schema}{dot}table_info({name})")}

    def index_names(self, cursor: Any, table: str) -> list[str]:
        schema, dot, _ = table.rpartition(".")
        cursor.execute(f"SELECT name FROM {schema}{dot}sqlite_master WHERE type = 'index'")
        return [name for (name,) in cursor.fetchall()]

    def risks(self, cursor: Any) -> list[str]:
        return durability.of_sqlite(cursor)

    def is_transient(self, exc: BaseException) -> bool:
        return _code(exc) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

    def is_forbidden(self, exc: BaseException) -> bool:
        return _code(exc) == sqlite3.SQLITE_READONLY

    def may_be_schema_error(self, exc: BaseException) -> bool:
        return _code(exc) == sqlite3.SQLITE_ERROR


def _code(exc: BaseException) -> int:
    return int(getattr(exc, "sqlite_errorcode", 0)) & 255

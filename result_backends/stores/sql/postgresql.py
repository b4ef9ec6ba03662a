"""PostgreSQL."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from result_backends._model import Change
from result_backends._runtime import deadline
from result_backends._runtime.process import PerProcess
from result_backends.errors import UnsupportedOperation
from result_backends.events import logger
from result_backends.settings import Settings
from result_backends.stores.sql import durability, notifications, postgresql_ddl, writes
from result_backends.stores.sql.compiling import Statement, Values
from result_backends.stores.sql.connections import Link
from result_backends.stores.sql.database import Attempt
from result_backends.stores.sql.networked import Networked
from result_backends.stores.sql.statements import Statements
from result_backends.urls import URL

# Connection trouble, read-only, too many connections, shutting down or starting up, idle too long.
_CONNECTION_STATES = ("08", "25006", "25P03", "53300", "57P01", "57P02", "57P03", "57P05")
# Serialization, deadlock, out of memory, lock not available, cancelled.
_TRANSIENT_STATES = ("40001", "40P01", "53200", "55P03", "57014")
# An error while connecting has no SQLSTATE, so only its text says whether it will pass.
_PERMANENT = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba.conf|permission denied"
    "|not permitted to log in|certificate|does not support SSL|invalid .*(option|value)"
    "|no such (database|user)|unsupported startup parameter|unrecognized configuration",
    re.IGNORECASE,
)
# When a TLS handshake is cut, libpq tries again in plain text, and reports that refusal too.
_TLS_CUT = re.compile("SSL SYSCALL|SSL error: unexpected eof|closed unexpectedly|server closed the")
_NEEDS_TLS = re.compile(".*pg_hba.conf.*(no encryption|SSL off)")

# The server does not notice that we have given up on a session. It would go on waiting for a lock,
# or after a partition keep those of a batch. A limit that the user has set stays.
_LIMITS = {"lock_timeout": 0.5, "idle_in_transaction_session_timeout": 1.0}
# A commit waits for the disk even where the server, the database or the role would not have it
# wait, unless the URL's options say so.
_WAIT_FOR_DISK = (
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN "
    "(SELECT set_config(name, 'local', {local}) FROM pg_settings "
    "WHERE name = 'synchronous_commit' AND source <> 'client') END"
)
# No right to a function, no such function, not supported.
_REFUSED_STATES = ("42501", "42883", "0A000")


def _state(exc: BaseException) -> str:
    return getattr(exc, "sqlstate", None) or getattr(exc, "pgcode", None) or ""


def _start_committing(cursor: Any) -> None:
    cursor.connection.commit()  # whatever a user's listeners have set
    cursor.connection.autocommit = True


def _answer(cursor: Any, text: str) -> Sequence[Any]:
    cursor.execute(text)
    return cursor.fetchall() if cursor.description else ()


class PostgreSQL(Networked):
    name = "postgresql"
    drivers = (("psycopg", "psycopg"), ("psycopg2", "psycopg2"))

    def __init__(self, url: URL, settings: Settings, engine: sa.Engine | None) -> None:
        super().__init__(url, settings, engine)
        self._announcer = PerProcess(notifications.Announcer)
        #: This is False once the server has refused the functions that push needs.
        self._announces = True
        driver = (engine or self.engine.get()).dialect.dbapi
        self._binary_cursor: type[Any] | None = getattr(driver, "Cursor", None)

    def engine_url(self, url: URL) -> sa.URL:
        if len(url.hosts) < 2:
            return super().engine_url(url)
        # libpq tries each in turn, and would otherwise settle for a standby.
        hosts, ports = zip(*((host, str(port or 5432)) for host, port in url.hosts), strict=True)
        query = {
            "host": ",".join(hosts),
            "port": ",".join(ports),
            "target_session_attrs": "read-write",
        }
        return super().engine_url(
            replace(url, hosts=(), query=(*(query | dict(url.query)).items(),))
        )

    def connect_arguments(self) -> dict[str, Any]:
        # It holds for each of a host's addresses. libpq counts whole seconds, and at least two.
        timeout = max(2, math.ceil(self.settings.attempt_timeout / 2))
        return {"connect_timeout": timeout, "client_encoding": "utf8"}

    def socket_number(self, connection: Any) -> int:
        return int(connection.fileno())

    def set_up(self, connection: Any) -> None:
        milliseconds = min(self.settings.attempt_timeout * 1000, 2**31 - 1)

        def settings(local: bool) -> str:
            limits = (
                f"CASE current_setting('{name}') WHEN '0' THEN "
                f"set_config('{name}', '{math.ceil(milliseconds * share)}', {local}) END"
                for name, share in _LIMITS.items()
            )
            return f"SELECT {', '.join(limits)}, {_WAIT_FOR_DISK.format(local=local)}"

        connection.autocommit = True
        with connection.cursor() as cursor:
            # A pooler such as PgBouncer shows a process id of its own.
            cursor.execute(
                f"{settings(False)} WHERE pg_backend_pid() = {connection.info.backend_pid}"
            )
            if cursor.fetchone() is None:
                # Behind one, clients share sessions, with their settings and prepared statements.
                self.begin = f"BEGIN; {settings(True)}"
                if hasattr(connection, "prepare_threshold"):
                    connection.prepare_threshold = None

    def fetch(self, cursor: Any, statement: Statement, keys: Values) -> Sequence[Any]:
        # As text, a payload travels in hex. Only psycopg's usual cursor is sure to have a choice.
        if type(cursor) is not self._binary_cursor:
            return statement.rows(cursor, keys)
        cursor.execute(statement.text, keys, binary=True, **statement.options)
        rows: Sequence[Any] = cursor.fetchall()
        return rows

    def write(self, attempt: Attempt, sql: Statements, changes: Sequence[Change]) -> list[bool]:
        if not self._announces:
            return super().write(attempt, sql, changes)
        self.before_writing()
        announcer, me = self._announcer.get(), object()
        marks: list[int] = []
        try:
            announcer.writes.add(me)
            accepted = attempt(self._write_and_ask, sql, changes, marks)
            announcer.marks += marks
        except Exception as exc:
            if not (_state(exc) in _REFUSED_STATES and "advisory" in str(exc)):
                raise
            self._announces = False
            return super().write(attempt, sql, changes)
        finally:
            announcer.writes.discard(me)
        if announcer.marks and (payloads := announcer.take()):
            self._announce(sql.tasks.name, payloads)
        return accepted

    def _write_and_ask(
        self, cursor: Any, sql: Statements, changes: Sequence[Change], marks: list[int]
    ) -> list[bool]:
        """Write, and add to ``marks`` those of the tasks that are awaited, or all of a batch."""
        if len(changes) > 1:
            marks += [notifications.mark(change.record.task_id) for change in changes]
            return self.write_on(cursor, sql, changes)
        (change,) = changes
        self.check_size(cursor, change.record.task_id, change.record.payload)
        mark = notifications.mark(change.record.task_id)
        for only_usual in True, False:
            shape, values = writes.parameters(change, only_usual)
            values["mark"] = mark
            write = sql.write(shape, notifications.is_awaited(sql.tasks.name))
            if row := write.run(cursor, values).fetchone():
                break
        if row and row[0]:
            marks.append(mark)
        return [row is not None]

    def _announce(self, channel: str, payloads: list[str]) -> None:
        """Notify the waiters. The write has landed, so nothing here may fail it."""
        try:
            self.use(notifications.notify, channel, payloads)
        except self.settings.pass_through:
            raise
        except Exception as exc:
            if _state(exc) in _REFUSED_STATES:
                self._announces = False
            logger.debug("could not notify waiters, who will poll: %s", type(exc).__name__)

    def subscribe(self, attempt: Attempt, sql: Statements) -> notifications.Listening:
        engine = self.engine.get()
        if not isinstance(engine.pool, sa.QueuePool | sa.NullPool):
            raise UnsupportedOperation("this engine's pool may have only one connection to give")
        link = self._own_link()
        try:
            return notifications.Listening(link, partial(self._ask_for_push, link), sql.tasks.name)
        except BaseException:
            link.close()
            raise

    def _own_link(self) -> Link:
        """Open a connection that is in no pool, and that commits each statement."""
        deadline.start(self.settings.attempt_timeout)
        link = self.connect(self.engine.get())
        try:
            self.on_link(link, _start_committing, ())
        except BaseException:
            link.close()
            raise
        return link

    def _ask(self, link: Link, text: str) -> Sequence[Any]:
        deadline.start(self.settings.attempt_timeout)
        return self.on_link(link, _answer, [text])

    def _ask_for_push(self, link: Link, text: str) -> Sequence[Any]:
        try:
            return self._ask(link, text)
        except Exception as exc:
            if self.is_read_only(exc):
                raise UnsupportedOperation("a standby cannot LISTEN") from exc
            if _state(exc) in _REFUSED_STATES:
                raise UnsupportedOperation("the server refuses LISTEN or advisory locks") from exc
            raise

    def create(self, cursor: Any, statements: Sequence[str], table: str | None = None) -> None:
        super().create(cursor, [*postgresql_ddl.taking_turns(table), *statements], table)

    def build_index(self, statements: Sequence[str], table: str) -> None:
        with closing(self._own_link()) as link:
            self._ask(link, postgresql_ddl.for_index_builds(link.driver.info.backend_pid))
            for text in statements:
                self._ask(link, text)

    @contextmanager
    def only_migration(self, table: str) -> Iterator[None]:
        with closing(self._own_link()) as link:
            ask, seconds = partial(self._ask, link), self.settings.attempt_timeout
            postgresql_ddl.hold_migration_lock(ask, table, seconds)
            yield

    def columns(self, cursor: Any, table: str) -> set[str]:
        cursor.execute(
            "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0",
            [table],
        )
        return {name for (name,) in cursor.fetchall()}

    def index_names(self, cursor: Any, table: str) -> list[str]:
        cursor.execute(
            "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid "
            "WHERE indisvalid AND indrelid = to_regclass(%s)",
            [table],
        )
        return [name for (name,) in cursor.fetchall()]

    def risks(self, cursor: Any) -> list[str]:
        return durability.of_postgresql(cursor)

    def is_connection_error(self, exc: BaseException) -> bool:
        state = _state(exc)
        if state and not state.startswith("08"):
            return state.startswith(_CONNECTION_STATES)
        kinds = {cls.__name__ for cls in type(exc).__mro__}
        lost = "OperationalError" in kinds or "InterfaceError" in kinds or "SSL SYSCALL" in str(exc)
        text = str(exc)
        if _TLS_CUT.search(text):
            text = _NEEDS_TLS.sub("", text)
        return lost and not _PERMANENT.search(text)

    def is_read_only(self, exc: BaseException) -> bool:
        return _state(exc) == "25006"

    def is_forbidden(self, exc: BaseException) -> bool:
        return _state(exc) == "42501"

    def is_transient(self, exc: BaseException) -> bool:
        return _state(exc).startswith(_TRANSIENT_STATES)

    def is_lock_conflict(self, exc: BaseException) -> bool:
        return _state(exc) in ("40P01", "55P03")

    def may_be_schema_error(self, exc: BaseException) -> bool:
        return _state(exc) in ("42P01", "42703")

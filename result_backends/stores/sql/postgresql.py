"""PostgreSQL."""

from __future__ import annotations

import math
import re
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends.process import PerProcess
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.watchdog import Watchdog

T = TypeVar("T")

# Connection trouble, read-only, too many connections, shutting down or starting up, idle too long.
_CONNECTION_STATES = ("08", "25006", "53300", "57P01", "57P02", "57P03", "57P05")
# Serialization, deadlock, out of memory, lock not available, cancelled.
_TRANSIENT_STATES = ("40001", "40P01", "53200", "55P03", "57014")
# An error while connecting has no SQLSTATE, so only its text says whether it will pass.
_PERMANENT = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba.conf|permission denied"
    "|not permitted to log in|certificate|does not support SSL|invalid .*(option|value)"
    "|no such (database|user)|unsupported startup parameter|unrecognized configuration",
    re.IGNORECASE,
)

_watchdog = PerProcess(Watchdog)


def _state(exc: BaseException) -> str:
    return getattr(exc, "sqlstate", None) or getattr(exc, "pgcode", None) or ""


class _Duplicate(socket.socket):
    def __del__(self) -> None:
        self.close()


def _guard(connection: Any, info: dict[str, Any]) -> None:
    if "duplicate" not in info:
        info["duplicate"] = _Duplicate(fileno=socket.dup(connection.fileno()))
    _watchdog.get().guard(info["duplicate"])


class PostgreSQL(Database):
    name = "postgresql"
    drivers = (("psycopg", "psycopg"), ("psycopg2", "psycopg2"))
    schema_lock = "SELECT pg_advisory_xact_lock(7265627465)"

    def connect_arguments(self) -> dict[str, Any]:
        # libpq counts whole seconds, and at least two.
        timeout = max(2, math.floor(self.settings.attempt_timeout))
        return {"connect_timeout": timeout, "client_encoding": "utf8"}

    def prepare(self, engine: sa.Engine) -> None:
        sa.event.listen(engine, "do_connect", self._connect)
        sa.event.listen(engine, "close", lambda _, record: record.info.pop("duplicate", None))

    def _connect(self, dialect: Any, record: Any, args: Any, keywords: Any) -> Any:
        """Connect ourselves, to be guarding before SQLAlchemy's first queries."""
        connection = dialect.connect(*args, **keywords)
        record.info.pop("duplicate", None)
        try:
            _guard(connection, record.info)
            if dialect.driver == "psycopg":
                connection.autocommit = True
                (pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
                # A pooler such as PgBouncer shows a process id of its own. Behind one, clients
                # share sessions and could run each other's prepared statements.
                if pid != connection.info.backend_pid:
                    connection.prepare_threshold = None
        except BaseException:
            connection.close()
            raise
        return connection

    def use(self, engine: sa.Engine, work: Callable[..., T], *args: Any) -> T:
        timeout = self.settings.attempt_timeout
        attempt = _watchdog.get().begin(timeout)
        try:
            return super().use(engine, work, *args)
        except Exception as exc:
            if attempt.cut and self.is_connection_error(getattr(exc, "orig", exc)):
                exc.args = (f"the server did not answer within {timeout:g} s",)
            raise
        finally:
            self.returned()  # also if no connection was had

    def borrowed(self, connection: Any) -> None:
        _guard(connection.dbapi_connection, connection.info)

    def returned(self) -> None:
        _watchdog.get().end()

    def is_connection_error(self, exc: BaseException) -> bool:
        state = _state(exc)
        if state and not state.startswith("08"):
            return state.startswith(_CONNECTION_STATES)
        kinds = {cls.__name__ for cls in type(exc).__mro__}
        lost = "OperationalError" in kinds or "InterfaceError" in kinds or "SSL SYSCALL" in str(exc)
        return lost and not _PERMANENT.search(str(exc))

    def is_transient(self, exc: BaseException) -> bool:
        return _state(exc).startswith(_TRANSIENT_STATES)

    def is_missing_table(self, exc: BaseException) -> bool:
        return _state(exc) == "42P01"

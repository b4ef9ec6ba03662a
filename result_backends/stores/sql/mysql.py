"""MySQL and MariaDB."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from result_backends._model import Change
from result_backends.stores.sql import durability, writes
from result_backends.stores.sql.connections import Link
from result_backends.stores.sql.networked import Networked
from result_backends.stores.sql.statements import Statements

T = TypeVar("T")

_NO_SUCH_TABLE, _NO_SUCH_COLUMN = 1146, 1054
_READ_ONLY_CODES = {1290, 1792, 1836}
# Too many connections, a Galera node that is not ready, shutting down, killed, cannot connect or
# find the host, gone away, TLS cut, offline mode.
_CONNECTION_CODES = {
    *(1040, 1047, 1053, 1203, 1226, 1927, 2002, 2003, 2005, 2006, 2013, 2026, 3032, 4031),
    *_READ_ONLY_CODES,
}
# Lock wait, deadlock, a snapshot gone stale, interrupted, statement timeouts, a group's conflict.
_TRANSIENT_CODES = {1020, 1205, 1213, 1317, 1412, 1969, 3024, 3101}
_BAD_TLS_SETUP = re.compile("certificate|SSL is required", re.IGNORECASE)

# The statements are written for this mode. These flags of a session's own would change what they
# mean: which values an assignment sees, what an empty string is, or the whole dialect.
SET_MODE = "SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'"
_HARMFUL_MODES = re.compile("ORACLE|MSSQL|SIMULTANEOUS|EMPTY_STRING|HIGH_NOT|NO_\\w+_OPTIONS")


def _code(exc: BaseException) -> int | None:
    return exc.args[0] if exc.args and type(exc.args[0]) is int else None


def leave_timeouts_to_watchdog(connection: Any, ours: float) -> None:
    """Lift PyMySQL's timeouts, which it needs to log in, but which would cut a slow transfer."""
    for name in "_read_timeout", "_write_timeout":
        if getattr(connection, name) == ours:
            setattr(connection, name, None)


def _in_our_mode(info: dict[str, Any], work: Callable[..., T], cursor: Any, *args: Any) -> T:
    """Run work in our ``sql_mode``, then restore the session's. An error drops the session."""
    if "sql_mode" not in info:
        cursor.execute("SELECT @@sql_mode")
        info["sql_mode"] = cursor.fetchone()[0] or ""
    if not _HARMFUL_MODES.search(info["sql_mode"]):
        return work(cursor, *args)
    cursor.execute(SET_MODE)
    result = work(cursor, *args)
    cursor.execute("SET SESSION sql_mode = %s", [info["sql_mode"]])
    return result


class MySQL(Networked):
    name = "mysql"
    drivers = (("pymysql", "pymysql"), ("mysqldb", "MySQLdb"))
    pushes = False
    size_mend = "Set compression, or raise max_allowed_packet."
    _packet: int | None = None

    def connect_arguments(self) -> dict[str, Any]:
        timeout: float = self.settings.attempt_timeout
        # Reading covers a server that accepts and never greets. Connecting is for each address.
        timeouts = {
            "read_timeout": timeout,
            "write_timeout": timeout,
            "connect_timeout": timeout / 2,
        }
        if self._url.get_driver_name() == "mysqldb":
            timeouts = {name: math.ceil(seconds) for name, seconds in timeouts.items()}
        # The server does not notice that we have given up on a session. It would go on waiting
        # for a lock, or after a partition keep those of a batch. Only MariaDB reads /*M! */.
        wait = max(1, math.floor(timeout / 2))
        limits = (
            f"SET innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}"
            f" /*M!100300 , idle_transaction_timeout = {math.ceil(timeout)} */"
        )
        return {**timeouts, "init_command": limits, "charset": "utf8mb4"}

    def set_up(self, connection: Any) -> None:
        connection.cursor().execute(SET_MODE)
        if self.socket_number(connection) is not None:
            leave_timeouts_to_watchdog(connection, self.settings.attempt_timeout)

    def socket_number(self, connection: Any) -> int | None:
        inner = getattr(connection, "_sock", None)  # PyMySQL's
        return None if inner is None else int(inner.fileno())

    def on_link(self, link: Link, work: Callable[..., T], args: Any) -> T:
        if self.given is None:
            return super().on_link(link, work, args)
        return super().on_link(link, partial(_in_our_mode, link.info, work), args)

    def try_write(self, cursor: Any, sql: Statements, change: Change, only_usual: bool) -> bool:
        updated = super().try_write(cursor, sql, change, only_usual)
        return cursor.lastrowid != writes.REFUSED if change.create else updated

    def create(self, cursor: Any, statements: Sequence[str], table: str | None = None) -> None:
        cursor.execute("SELECT @@lock_wait_timeout")
        (usual,) = cursor.fetchone()
        # This is the least that it takes. After an error the session is dropped.
        cursor.execute("SET SESSION lock_wait_timeout = 1")
        super().create(cursor, statements, table)
        cursor.execute(f"SET SESSION lock_wait_timeout = {usual:d}")

    def columns(self, cursor: Any, table: str) -> set[str]:
        try:
            cursor.execute(f"SELECT * FROM {table} WHERE 1 = 0")
        except Exception as exc:
            if _code(exc) == _NO_SUCH_TABLE:
                return set()
            raise
        cursor.fetchall()
        return {column[0] for column in cursor.description}

    def index_names(self, cursor: Any, table: str) -> list[str]:
        cursor.execute(f"SHOW INDEX FROM {table}")
        return [row[2] for row in cursor.fetchall()]

    def risks(self, cursor: Any) -> list[str]:
        return durability.of_mysql(cursor)

    def largest_payload(self, cursor: Any) -> int:
        # An oversize packet looks like a lost connection, and bytes travel as hex.
        if self._packet is None:
            cursor.execute("SELECT @@max_allowed_packet")
            self._packet = int(cursor.fetchone()[0])
        return (self._packet - 16_384) // 2

    def is_connection_error(self, exc: BaseException) -> bool:
        if _BAD_TLS_SETUP.search(str(exc)):
            return False
        # PyMySQL has no code for a connection that it has already closed, or for a torn packet.
        if _code(exc) == 0 and type(exc).__name__ == "InterfaceError":
            return True
        return _code(exc) in _CONNECTION_CODES or "Packet sequence" in str(exc)

    def is_read_only(self, exc: BaseException) -> bool:
        return _code(exc) in _READ_ONLY_CODES

    def is_forbidden(self, exc: BaseException) -> bool:
        return _code(exc) in (1044, 1142)

    def is_transient(self, exc: BaseException) -> bool:
        return _code(exc) in _TRANSIENT_CODES

    def is_lock_conflict(self, exc: BaseException) -> bool:
        return _code(exc) in (1205, 1213)

    def needs_table_copy(self, exc: BaseException) -> bool:
        # The algorithm is unknown or cannot be used, or the table has had too many such changes.
        return _code(exc) in (1800, 1845, 1846, 4080, 4092)

    def may_be_schema_error(self, exc: BaseException) -> bool:
        return _code(exc) in (_NO_SUCH_TABLE, _NO_SUCH_COLUMN)

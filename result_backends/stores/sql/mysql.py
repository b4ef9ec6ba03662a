"""MySQL and MariaDB."""

from __future__ import annotations

import math
from typing import Any

from result_backends.stores.sql.networked import Networked

_READ_ONLY_CODES = {1290, 1792, 1836}
# Too many connections, shutting down, killed, cannot connect, gone away.
_CONNECTION_CODES = {1040, 1053, 1203, 1226, 1927, 2002, 2003, 2006, 2013, 4031} | _READ_ONLY_CODES
# Lock wait, deadlock, a snapshot gone stale, interrupted, statement timeouts.
_TRANSIENT_CODES = {1020, 1205, 1213, 1317, 1969, 3024}


def _code(exc: BaseException) -> int | None:
    return exc.args[0] if exc.args and type(exc.args[0]) is int else None


class MySQL(Networked):
    name = "mysql"
    drivers = (("pymysql", "pymysql"), ("mysqldb", "MySQLdb"))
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

    def socket_number(self, connection: Any) -> int | None:
        inner = getattr(connection, "_sock", None)  # PyMySQL's
        return None if inner is None else int(inner.fileno())

    def accepted(self, cursor: Any, upsert: bool) -> bool:
        return not cursor.lastrowid if upsert else super().accepted(cursor, upsert)

    def largest_payload(self, cursor: Any) -> int:
        # An oversize packet looks like a lost connection, and bytes travel as hex.
        if self._packet is None:
            cursor.execute("SELECT @@max_allowed_packet")
            self._packet = int(cursor.fetchone()[0])
        return (self._packet - 16_384) // 2

    def is_connection_error(self, exc: BaseException) -> bool:
        if "CERTIFICATE_VERIFY_FAILED" in str(exc):
            return False
        # PyMySQL has no code for a connection that it has already closed, or for a torn packet.
        if _code(exc) == 0 and type(exc).__name__ == "InterfaceError":
            return True
        return _code(exc) in _CONNECTION_CODES or "Packet sequence" in str(exc)

    def is_read_only(self, exc: BaseException) -> bool:
        return _code(exc) in _READ_ONLY_CODES

    def is_transient(self, exc: BaseException) -> bool:
        return _code(exc) in _TRANSIENT_CODES

    def is_missing_table(self, exc: BaseException) -> bool:
        return _code(exc) == 1146

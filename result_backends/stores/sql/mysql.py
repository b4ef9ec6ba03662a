"""MySQL and MariaDB."""

from __future__ import annotations

import math
from typing import Any

from result_backends.stores.sql.database import Database

# Too many connections, shutting down, killed, cannot connect, gone away, read-only.
_CONNECTION_CODES = {1040, 1053, 1203, 1226, 1290, 1792, 1836, 1927, 2002, 2003, 2006, 2013, 4031}
# Lock wait, deadlock, a snapshot gone stale, interrupted, statement timeouts.
_TRANSIENT_CODES = {1020, 1205, 1213, 1317, 1969, 3024}


def _code(exc: BaseException) -> int | None:
    return exc.args[0] if exc.args and type(exc.args[0]) is int else None


class MySQL(Database):
    name = "mysql"
    drivers = (("pymysql", "pymysql"), ("mysqldb", "MySQLdb"))
    _packet: int | None = None

    def connect_arguments(self) -> dict[str, Any]:
        timeout: float = self.settings.attempt_timeout
        if self._url.get_driver_name() == "mysqldb":
            timeout = math.ceil(timeout)
        # connect_timeout alone misses a server that accepts and never greets.
        timeouts = dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], timeout)
        # The server would otherwise go on waiting for a row long after we have given up.
        lock_wait = f"SET innodb_lock_wait_timeout = {max(1, math.floor(timeout))}"
        return {**timeouts, "init_command": lock_wait, "charset": "utf8mb4"}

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
        return (
            _code(exc) in _CONNECTION_CODES or exc.args == (0, "") or "Packet sequence" in str(exc)
        )

    def is_transient(self, exc: BaseException) -> bool:
        return _code(exc) in _TRANSIENT_CODES

    def is_missing_table(self, exc: BaseException) -> bool:
        return _code(exc) == 1146

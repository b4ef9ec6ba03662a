"""PostgreSQL."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from result_backends.stores.sql.networked import Networked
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


def _state(exc: BaseException) -> str:
    return getattr(exc, "sqlstate", None) or getattr(exc, "pgcode", None) or ""


class PostgreSQL(Networked):
    name = "postgresql"
    drivers = (("psycopg", "psycopg"), ("psycopg2", "psycopg2"))
    schema_lock = "SELECT pg_advisory_xact_lock(7265627465)"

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
        # For each of a host's addresses. libpq counts whole seconds, and at least two.
        timeout = max(2, math.ceil(self.settings.attempt_timeout / 2))
        return {"connect_timeout": timeout, "client_encoding": "utf8"}

    def socket_number(self, connection: Any) -> int:
        return int(connection.fileno())

    def set_up(self, connection: Any) -> None:
        milliseconds = min(self.settings.attempt_timeout * 1000, 2**31 - 1)

        def limits(local: bool) -> str:
            return "SELECT " + ", ".join(
                f"CASE current_setting('{name}') WHEN '0' THEN "
                f"set_config('{name}', '{math.ceil(milliseconds * share)}', {local}) END"
                for name, share in _LIMITS.items()
            )

        connection.autocommit = True
        with connection.cursor() as cursor:
            # A pooler such as PgBouncer shows a process id of its own.
            cursor.execute(
                f"{limits(False)} WHERE pg_backend_pid() = {connection.info.backend_pid}"
            )
            if cursor.fetchone() is None:
                # Behind one, clients share sessions, with their settings and prepared statements.
                self.begin = f"BEGIN; {limits(True)}"
                if hasattr(connection, "prepare_threshold"):
                    connection.prepare_threshold = None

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

    def is_transient(self, exc: BaseException) -> bool:
        return _state(exc).startswith(_TRANSIENT_STATES)

    def is_missing_table(self, exc: BaseException) -> bool:
        return _state(exc) == "42P01"

"""What the databases behind a socket share: attempts that end on time."""

from __future__ import annotations

import os
import socket
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends._runtime.process import PerProcess
from result_backends.settings import Settings
from result_backends.stores._shared import deadline
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.watchdog import Watchdog
from result_backends.urls import URL

T = TypeVar("T")

_watchdog = PerProcess(Watchdog)


class _Duplicate(socket.socket):
    def __init__(self, number: int) -> None:
        # The two share this flag, which gevent and a default timeout would change.
        blocking = os.get_blocking(number) if os.name == "posix" else None
        super().__init__(fileno=socket.dup(number))
        if blocking is not None:
            os.set_blocking(number, blocking)

    def __del__(self) -> None:
        self.close()


def _close_all(connections: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


class Networked(Database):
    def __init__(self, url: URL, settings: Settings, engine: sa.Engine | None) -> None:
        super().__init__(url, settings, engine)
        # Connections that came too late for their own attempt serve a later one. Otherwise a
        # server or a client under strain would get ever more logins, and no work done.
        self._late: PerProcess[list[Any]] = PerProcess(list)

    @abstractmethod
    def socket_number(self, connection: Any) -> int | None:
        """The descriptor under a driver's connection, if the driver shows it."""

    def set_up(self, connection: Any) -> None:
        """Prepare a new connection of our own engine."""

    def prepare(self, engine: sa.Engine) -> None:
        sa.event.listen(engine, "do_connect", self._connect)
        sa.event.listen(engine, "close", lambda _, record: record.info.pop("duplicate", None))

    def _connect(self, dialect: Any, record: Any, args: Any, keywords: Any) -> Any:
        """Connect ourselves, to be guarding before SQLAlchemy's first queries."""
        late = self._late.get()

        def keep(connection: Any) -> None:
            late.append(connection)
            if late is not self._late.peek():
                _close_all(late)

        try:
            connection = late.pop()
        except IndexError:
            connection = deadline.connect_in_time(lambda: dialect.connect(*args, **keywords), keep)
        record.info.pop("duplicate", None)
        try:
            self._guard(connection, record.info)
            self.set_up(connection)
        except BaseException:
            connection.close()
            record.info.pop("duplicate", None)
            raise
        return connection

    def _guard(self, connection: Any, info: dict[str, Any]) -> None:
        if "duplicate" not in info:
            if (number := self.socket_number(connection)) is None:
                return
            info["duplicate"] = _Duplicate(number)
        _watchdog.get().guard(info["duplicate"])

    def use(self, engine: sa.Engine, work: Callable[..., T], *args: Any) -> T:
        attempt = _watchdog.get().begin(deadline.left())
        try:
            return super().use(engine, work, *args)
        except Exception as exc:
            if attempt.cut and self.is_connection_error(getattr(exc, "orig", exc)):
                # It says that the connection was lost. MySQL's code, in front, must stay.
                codes = [arg for arg in exc.args if type(arg) is int]
                late = f"the server did not answer within {self.settings.attempt_timeout:g} s"
                exc.args = (*codes, late)
            raise
        finally:
            self.returned()  # also if no connection was had

    def close(self, engine: sa.Engine) -> None:
        _close_all(self._late.pop() or [])
        super().close(engine)

    def borrowed(self, connection: Any) -> None:
        self._guard(connection.dbapi_connection, connection.info)

    def returned(self) -> None:
        _watchdog.get().end()

"""What the databases behind a socket share: attempts that end on time."""

from __future__ import annotations

import os
import socket
from abc import abstractmethod
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends._runtime import deadline
from result_backends._runtime.process import PerProcess
from result_backends.stores._shared.pool import connect_in_time
from result_backends.stores.sql.connections import Link
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.watchdog import Guard, Watchdog

T = TypeVar("T")

_watchdog = PerProcess(Watchdog)
_guard: ContextVar[Guard] = ContextVar("guard")


class _Duplicate(socket.socket):
    def __init__(self, number: int) -> None:
        # The two share this flag, which gevent and a default timeout would change.
        blocking = os.get_blocking(number) if os.name == "posix" else None
        super().__init__(fileno=socket.dup(number))
        if blocking is not None:
            os.set_blocking(number, blocking)

    def __del__(self) -> None:
        self.close()


class Networked(Database):
    @abstractmethod
    def socket_number(self, connection: Any) -> int | None:
        """The descriptor under a driver's connection, if the driver shows it."""

    def set_up(self, connection: Any) -> None:
        """Prepare a new connection of our own engine."""

    def prepare(self, engine: sa.Engine) -> None:
        sa.event.listen(engine, "do_connect", self._log_in)
        sa.event.listen(engine, "close", lambda _, record: record.info.pop("duplicate", None))

    def _log_in(self, dialect: Any, record: Any, args: Any, keywords: Any) -> Any:
        """Connect ourselves, to be guarding before SQLAlchemy's first queries."""
        connect = partial(dialect.connect, *args, **keywords)
        own = self.has_own_pool  # which calls this on another thread already
        driver = connect() if own else connect_in_time(connect, methodcaller("close"))
        record.info.pop("duplicate", None)
        link = Link(driver, record.info)
        try:
            self._guard(link)
            self.set_up(driver)
        except BaseException:
            link.close()
            raise
        return driver

    def _guard(self, link: Link) -> None:
        if "duplicate" not in link.info:
            if (number := self.socket_number(link.driver)) is None:
                return
            link.info["duplicate"] = _Duplicate(number)
        _guard.get().socket = link.info["duplicate"]

    def connect(self, engine: sa.Engine) -> Link:
        return self._guarded(partial(super().connect, engine))

    def use(self, work: Callable[..., T], *args: Any) -> T:
        # In a context of its own, so that a signal handler's call leaves this one's guard alone.
        return copy_context().run(self._guarded, partial(super().use, work, *args))

    def _guarded(self, work: Callable[[], T]) -> T:
        guard = Guard(deadline.current())
        _guard.set(guard)
        try:
            return _watchdog.get().run(guard, work)
        except Exception as exc:
            if guard.cut and self.is_connection_error(getattr(exc, "orig", exc)):
                # It says that the connection was lost. MySQL's code, in front, must stay.
                codes = [arg for arg in exc.args if type(arg) is int]
                late = f"the server did not answer within {guard.deadline.timeout:g} s"
                exc.args = (*codes, late)
            raise

    def on_link(self, work: Callable[..., T], args: Any, link: Link) -> T:
        self._guard(link)
        result = super().on_link(work, args, link)
        if self.has_own_pool:
            guard = _guard.get()
            guard.socket = None  # another caller may have it in a moment
            link.spoilt = guard.cut
        return result

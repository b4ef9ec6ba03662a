"""Ending attempts on time, for the databases that are behind a socket."""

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

from result_backends.stores._shared.pool import connect_in_time
from result_backends.stores.sql.connections import Link
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.watchdog import Guard

T = TypeVar("T")

#: The guard of the work that may be connecting.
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
    """Puts each attempt's socket under the watchdog."""

    @abstractmethod
    def socket_number(self, connection: Any) -> int | None:
        """Return the descriptor under a driver's connection, if the driver shows it."""

    def set_up(self, connection: Any) -> None:
        """Prepare a new connection of our own engine."""

    def prepare(self, engine: sa.Engine) -> None:
        sa.event.listen(engine, "do_connect", self._log_in)
        sa.event.listen(engine, "close", lambda _, record: record.info.pop("duplicate", None))
        # This guards pool_pre_ping, which has no event.
        vars(engine.dialect)["do_ping"] = partial(self._ping, engine.dialect.do_ping)

    def _ping(self, ping: Callable[[Any], bool], driver: Any) -> bool:
        if (number := self.socket_number(driver)) is not None:
            _guard.get().socket = _Duplicate(number)
        return ping(driver)

    def _log_in(self, dialect: Any, record: Any, args: Any, keywords: Any) -> Any:
        """Connect ourselves, to be guarding before SQLAlchemy's first queries."""
        connect = partial(dialect.connect, *args, **keywords)
        own = self.has_own_pool  # which calls this on another thread already
        driver = connect() if own else connect_in_time(connect, methodcaller("close"))
        record.info.pop("duplicate", None)
        link = Link(driver, record.info)
        try:
            self.watch(link)
            self.set_up(driver)
        except BaseException:
            link.close()
            raise
        return driver

    def _duplicate(self, link: Link) -> socket.socket | None:
        if "duplicate" not in link.info and (number := self.socket_number(link.driver)) is not None:
            link.info["duplicate"] = _Duplicate(number)
        return link.info.get("duplicate")

    def connect(self, engine: sa.Engine) -> Link:
        link = super().connect(engine)
        link.guard = Guard(self.is_connection_error)
        link.guard.socket = self._duplicate(link)
        return link

    def watch(self, link: Link) -> None:
        _guard.get().socket = self._duplicate(link)

    def guarded(self, work: Callable[[], T]) -> T:
        # A context of its own keeps a signal handler's call from replacing this one's guard.
        context, guard = copy_context(), Guard(self.is_connection_error)
        context.run(_guard.set, guard)
        return context.run(guard.run, work, ())

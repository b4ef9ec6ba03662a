"""Every private name of pymongo's that we use. A test checks them against the installed version.

pymongo's deadline is fixed, so it would cut a large document on a slow link, and it has no public
way to its sockets. Before 4.12 a socket is not wrapped, and only smaller batches help.
"""

from __future__ import annotations

import threading
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from pymongo import _csot
from pymongo.synchronous import client_session
from pymongo.synchronous.pool import Pool

from result_backends._runtime import deadline
from result_backends.stores._shared.sockets import TimedSocket
from result_backends.stores.mongodb.interruptions import handlers_behind

#: What ``session.bind()`` sets, in the versions that have it.
_BOUND_SESSION: ContextVar[Any] = getattr(client_session, "_SESSION", ContextVar("unused"))


def take_over_context() -> None:
    """Give pymongo this attempt's deadline, in a copy of the caller's context.

    A timeout or a session that the application has set there is meant for its own commands.
    """
    attempt = deadline.current()
    _csot.TIMEOUT.set(attempt.timeout)
    _csot.DEADLINE.set(attempt.end)
    _BOUND_SESSION.set(None)


def extend_attempt() -> None:
    """Give this attempt its whole time again, also in pymongo's reckoning of later commands."""
    attempt = deadline.current()
    attempt.extend()
    _csot.DEADLINE.set(attempt.end)


class _Socket(TimedSocket):
    def progressed(self) -> None:
        # Outside an attempt, as on pymongo's own threads, nothing would ever reset the deadline.
        if _csot.get_timeout() is not None:
            extend_attempt()

    def recv_into(self, buffer: bytearray) -> int:
        try:
            return super().recv_into(buffer)
        except TimeoutError as exc:
            if handlers_behind(exc):  # pymongo would take it for the socket's, and read on
                raise RuntimeError("a signal handler raised TimeoutError") from exc
            raise

    def settimeout(self, seconds: float | None) -> None:
        # pymongo reckons these from the deadline that its command began with.
        attempt = deadline.current()
        super().settimeout(attempt.timeout if attempt.extended else seconds)


class _Condition(threading.Condition):
    """A condition whose ``with`` runs no Python code, so no interruption leaves its lock held.

    pymongo would wait for that lock for ever, in its own handler of the interruption.
    """

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class _Pool(Pool):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        for part in vars(self).values():
            if type(part) is threading.Condition:
                part.__class__ = _Condition

    def _monitors(self) -> bool:
        """Return whether this pool is for heartbeats. Older versions say it the other way round."""
        return bool(getattr(self, "is_sdam", False) or not getattr(self, "handshake", True))

    def connect(self, *args: Any, **keywords: Any) -> Any:
        connection = super().connect(*args, **keywords)
        interface: Any = connection.conn
        if hasattr(interface, "conn") and not self._monitors():
            interface.conn = _Socket(interface.conn)
        return connection


#: Keywords for ``MongoClient``.
PATIENT_SOCKETS = {"_pool_class": _Pool}

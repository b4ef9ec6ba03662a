"""Getting a database's connections, from a pool of ours or from SQLAlchemy's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from result_backends.stores._shared.pool import Pool
from result_backends.stores._shared.sockets import forget_tls_errors
from result_backends.stores._shared.unsent import mark_unsent
from result_backends.stores.sql.watchdog import Guard

T = TypeVar("T")

#: The options of SQLAlchemy's pool that ours understands. Any other asks for SQLAlchemy's own.
POOL_OPTIONS = {"pool_size", "max_overflow", "pool_recycle", "pool_timeout", "pool_use_lifo"}
POOL_DEFAULTS = {"pool_size": 10, "max_overflow": 10}


class Link:
    """Holds a driver's connection, and what we have learnt of it."""

    __slots__ = ("cursor", "driver", "guard", "info", "opened_at", "sound")

    def __init__(self, driver: Any, info: dict[str, Any]) -> None:
        self.driver = driver
        self.info = info
        self.opened_at = monotonic()
        #: Whether it may be used again. That can be False though its last work succeeded.
        self.sound = True
        #: The last cursor that was used, if it is worth keeping.
        self.cursor: Any = None
        #: This watches the connection's socket, unless the connection is in SQLAlchemy's pool.
        self.guard: Guard | None = None

    def close(self) -> None:
        if duplicate := self.info.pop("duplicate", None):
            duplicate.close()
        if getattr(self.driver, "open", True):  # MySQL's drivers refuse to close twice
            self.driver.close()


def detached(pool: sa.Pool) -> Link:
    """Return a new connection, which the pool's engine has set up and then forgotten."""
    connection = pool.connect()
    driver = connection.dbapi_connection
    connection.detach()
    return Link(driver, connection.info)


def own_pool(connect: Callable[[], Link], timeout: float, options: Mapping[str, Any]) -> Pool[Link]:
    options = {**POOL_DEFAULTS, **options}
    size, overflow = options["pool_size"] or sys.maxsize, options["max_overflow"]
    recycle = options.get("pool_recycle", -1)

    def is_young_and_sound(link: Link) -> bool:
        return link.sound and bool(monotonic() - link.opened_at < recycle)

    return Pool(
        connect,
        Link.close,
        timeout,
        most=sys.maxsize if overflow < 0 else min(sys.maxsize, size + overflow),
        keep=size,
        usable=attrgetter("sound") if recycle < 0 else is_young_and_sound,
    )


class Borrower(Protocol):
    """Lists what ``EnginePool`` needs of a ``Database``."""

    def guarded(self, work: Callable[[], T]) -> T: ...

    def borrow(self, engine: sa.Engine) -> sa.PoolProxiedConnection: ...

    def watch(self, link: Link) -> None: ...


class EnginePool:
    """Offers ``Pool``'s calls on an engine's pool. A ``ready`` engine is the user's."""

    def __init__(self, engine: sa.Engine, ready: bool, database: Borrower) -> None:
        self._engine = engine
        self._ready = ready
        self._database = database

    def use(self, work: Callable[..., T], *args: Any) -> T:
        return self._database.guarded(partial(self._use, work, args))

    def _use(self, work: Callable[..., T], args: Any) -> T:
        try:
            connection = self._database.borrow(self._engine)
        except Exception as exc:
            mark_unsent(exc)
            raise
        try:
            link = Link(connection.dbapi_connection, connection.info)
            self._database.watch(link)
            result = work(link, *args)
            if self._ready:
                link.driver.commit()
            return result
        except BaseException:
            # It may be mid-reply, in a failed transaction, or on a server that has stepped down.
            connection.invalidate()
            forget_tls_errors()
            raise
        finally:
            connection.close()

    def close(self) -> None:
        if not self._ready:
            self._engine.dispose()


Connections = Pool[Link] | EnginePool

"""The spool: outcomes wait on disk while the store is down, and are replayed when it answers.

Its other modules are imported only by a backend that has one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from result_backends._engine.engine import Engine
from result_backends.errors import ConfigurationError
from result_backends.meta import Health

if TYPE_CHECKING:
    from result_backends._spool.service import Spool

#: While one of these is true, no spool takes or replays anything. A test framework adds its own.
suspensions: list[Callable[[], bool]] = []


def is_suspended() -> bool:
    return any(condition() for condition in suspensions)


def spool_of(engine: Engine) -> Spool | None:
    return cast("Spool | None", engine.root.spool)


def attach_spool(engine: Engine, *, for_workers: bool = False) -> Spool | None:
    """Give an engine the spool that its settings ask for, or that a worker has by default.

    A worker gets one even where it has no folder, since that makes it hold its task in an outage.
    """
    root = engine.root
    wanted = root.settings.spool
    by_default = wanted is None and for_workers and root.store.traits.name != "memory"
    if root.spool is None and (wanted or by_default):
        from result_backends._spool.service import Spool

        root.attach(Spool(root, asked_for=bool(wanted)))
    return spool_of(root)


def with_backlog(health: Health, engine: Engine) -> Health:
    if spool := spool_of(engine):
        with suppress(OSError, ConfigurationError):
            backlog = spool.folder.count()
            return replace(health, backlog=backlog.entries, backlog_age=backlog.age)
    return health

"""The spool: outcomes wait on disk while the store is down, and are replayed when it answers.

Other code uses ``engine.spool``, the functions here, and ``by_hand`` and ``hooks``. The remaining
modules are imported only by a backend that has a spool.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from result_backends._engine.engine import Engine
from result_backends._spool.hooks import TenantSpools
from result_backends.errors import ConfigurationError
from result_backends.meta import Health

if TYPE_CHECKING:
    from result_backends._spool.service import Spool


def spool_of(engine: Engine) -> Spool | None:
    return cast("Spool | None", engine.spool)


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
    spool = spool_of(root)
    if spool and wanted and for_workers:
        spool.folder  # noqa: B018 (a setting that cannot work is raised before any task runs)
    return spool


def replay_tenants_with(engine: Engine, tenants: TenantSpools) -> None:
    """Have the tenants' spools replayed for as long as this engine's is."""
    if spool := spool_of(engine):
        spool.tenants = tenants


def with_backlog(health: Health, engine: Engine) -> Health:
    """Return the report with the number and the age of the entries that wait for this store."""
    if spool := spool_of(engine):
        with suppress(OSError, ConfigurationError):
            backlog = spool.folder.count()
            return replace(health, backlog=backlog.entries, backlog_age=backlog.age)
    return health

"""Stores that wrap other stores. Tiers, offload and naming are there only where configured."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from result_backends._engine.layers.naming import Naming
from result_backends._engine.layers.timing import Timing
from result_backends._engine.layers.tombstones import Tombstones
from result_backends._engine.layers.unanswered import Unanswered
from result_backends._engine.store import Store
from result_backends.settings import Settings

if TYPE_CHECKING:
    from result_backends._engine.layers.offload import Offload


def with_order(store: Store, settings: Callable[[], Settings]) -> Store:
    """Return a server's store behind the layers that keep late writes in their place."""
    return Tombstones(Timing(store), settings)


def for_engine(store: Store, settings: Settings) -> Store:
    """Return the store behind an engine's own layers, with any offloading that is asked for."""
    if any(rule.name for rule in settings.retention):
        store = Naming(store)
    if settings.offload is None:
        return Unanswered(store)
    from result_backends._engine.layers.offload import Offload

    return Unanswered(Offload(store, settings))  # a write is on its way while it uploads


def offload_of(store: Store, settings: Settings) -> Offload | None:
    """Return the offloading of an engine's store, if it has any."""
    return None if settings.offload is None else cast("Offload", cast("Unanswered", store).inner)

"""Stores that wrap other stores. Each is present only where it is configured."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from result_backends._engine.store import Store
from result_backends.settings import Settings

if TYPE_CHECKING:
    from result_backends._engine.layers.offload import Offload


def with_offload(store: Store, settings: Settings) -> Store:
    """Return the store behind the offloading that the settings ask for, if any."""
    if settings.offload is None:
        return store
    from result_backends._engine.layers.offload import Offload

    return Offload(store, settings)


def offload_of(store: Store, settings: Settings) -> Offload | None:
    """Return what ``with_offload`` has added to an engine's store, if anything."""
    return None if settings.offload is None else cast("Offload", store)

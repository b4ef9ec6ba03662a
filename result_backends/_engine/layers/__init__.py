"""Stores that wrap other stores. Each is present only where it is configured."""

from result_backends._engine.store import Store
from result_backends.settings import Settings


def with_offload(store: Store, settings: Settings) -> Store:
    if settings.offload is None:
        return store
    from result_backends._engine.layers.offload import Offload

    return Offload(store, settings)

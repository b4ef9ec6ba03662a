"""Stores that wrap other stores. Each is present only where it is configured."""

from result_backends._core.store import Store
from result_backends.settings import Settings


def with_offload(store: Store, settings: Settings) -> Store:
    if settings.offload is None:
        return store
    from result_backends._layers.offload import Offload

    return Offload(store, settings)

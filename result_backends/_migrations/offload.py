"""Offloaded objects of format 2, which are in a folder that is named by the store's address alone.

Two stores can have one address, so an object there is a store's own only if one of its records
points to it. Such an object stays where it is, and is adopted. No purge ever removes the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from result_backends._engine.engine import Engine
from result_backends._engine.layers import offload_of
from result_backends._model import digest

_BATCH = 100


def adopt_old_objects(engine: Engine) -> Iterator[int]:
    """Adopt the store's own objects of format 2, and yield how many in each step."""
    store, settings = engine.store, engine.settings
    if offload := offload_of(store, settings):
        folder = digest(store.address() or f"{store.uri()} {settings.namespace}")[:32]
        names = engine.run("migrate", offload.written_before, folder, math.inf)
        for start in range(0, len(names), _BATCH):
            yield engine.run("migrate", offload.adopt, names[start : start + _BATCH])

"""Removing expired records, and the offloaded results that they leave behind."""

from __future__ import annotations

from result_backends._engine.engine import Engine
from result_backends._engine.layers import offload_of
from result_backends._runtime import clock
from result_backends._search.filters import STEP
from result_backends._search.walking import batched

#: The longest pause between two batches of a purge.
_LONGEST_REST = 0.1
_OBJECTS_AT_ONCE = 100


def purge_expired(engine: Engine) -> int:
    """Remove expired records in batches, and return how many."""
    total = 0
    while expiry := engine.store.expiry:
        started = clock.monotonic()
        removed = engine.run("purge_expired", expiry.purge, STEP)
        total += removed
        # A short batch ends it. An empty one may never come, as records keep expiring.
        if removed < STEP:
            break
        # Without a pause, SQLite's other writers would never find its one lock free.
        engine.sleep(min(clock.monotonic() - started, _LONGEST_REST))
    _remove_unused_objects(engine)
    return total


def count_expired(engine: Engine) -> int:
    """Count the records that a purge would remove."""
    expiry = engine.store.expiry
    return engine.run("purge", expiry.count_expired) if expiry else 0


def _remove_unused_objects(engine: Engine) -> None:
    if offload := offload_of(engine.store, engine.settings):
        for names in batched(engine.run("purge_expired", offload.old_objects), _OBJECTS_AT_ONCE):
            engine.run("purge_expired", offload.remove_unused, names)

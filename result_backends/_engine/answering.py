"""Asking whether a store can be read, which an unhealthy one may still be."""

from __future__ import annotations

from contextlib import suppress

from result_backends._engine.health import start_check
from result_backends._engine.store import Store
from result_backends.meta import Duration, Health


class DiskFull(OSError):
    """The store answers, but has no room for writes. Its ``ping`` raises this."""


def check_that_it_answers(store: Store, timeout: Duration) -> Health:
    """Ping the store, and pass over a full disk, which reads, copies and purges may outlast."""

    def ping() -> None:
        with suppress(DiskFull):
            store.ping()

    return start_check(store, timeout, ping)()

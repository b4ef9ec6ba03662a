"""A circuit breaker for a store that callers can do without."""

from __future__ import annotations

import threading
from collections.abc import Callable

from result_backends._runtime import clock
from result_backends._runtime.threads import spawn

#: Seconds between probes of a store that has failed.
_PROBE_EVERY = 1.0


class Breaker:
    """Opens on a failure, and closes once ``probe``, run on another thread, returns true."""

    def __init__(self, probe: Callable[[], bool]) -> None:
        self._probe = probe
        self._probing = threading.Lock()
        self._probe_at: float | None = None

    def works(self) -> bool:
        """Return whether to use the store. If not, start a probe when one is due."""
        probe_at = self._probe_at
        if probe_at is not None and probe_at <= clock.monotonic() and self._probing.acquire(False):
            spawn("probe", self._run_probe)
        return probe_at is None

    def trip(self) -> bool:
        """Count a failure, and return whether the store worked until now."""
        worked = self._probe_at is None
        self._probe_at = clock.monotonic() + _PROBE_EVERY
        return worked

    def _run_probe(self) -> None:
        try:
            self._probe_at = None if self._probe() else clock.monotonic() + _PROBE_EVERY
        finally:
            self._probing.release()

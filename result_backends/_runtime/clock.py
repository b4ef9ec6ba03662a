"""The clock that decides when a record is written, a retry is due or a lease is renewed.

Call these through the module, as in ``clock.now()``, so that a simulation can replace them. Time
limits on sockets and threads are not its business, and use the standard library directly.
"""

from __future__ import annotations

import time
from collections.abc import Callable

#: Seconds from an arbitrary start, for measuring how long something takes in this process.
monotonic: Callable[[], float] = time.monotonic
sleep: Callable[[float], None] = time.sleep


def now() -> int:
    """Return this machine's time, in microseconds since 1970 UTC."""
    return time.time_ns() // 1000

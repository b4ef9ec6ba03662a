"""The thread that replays a spool, in each process that uses it."""

from __future__ import annotations

import math
import random
import weakref
from contextlib import suppress
from typing import Protocol

from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.events import logger

#: Seconds between two passes. They vary, so that a machine's processes take turns.
_PAUSE = 0.5, 1.0
#: The most seconds that closing, or a clean exit, waits for the last pass.
LAST_PASS = 5.0
_random = random.SystemRandom()  # leaves the application's seeded sequence alone


class Replayable(Protocol):
    def has_entries(self) -> bool: ...

    def replay(self, replayer: Replayer) -> None: ...


class Replayer:
    """Replays a spool until it is stopped or the spool is garbage.

    ``keep_alive`` holds on to the spool while entries wait.
    """

    def __init__(self, spool: Replayable) -> None:
        # Unlike atexit, this also runs in the children of multiprocessing.
        from multiprocessing.util import Finalize

        self._spool = weakref.ref(spool)
        self.keep_alive: Replayable | None = None
        #: When the last pass must end.
        self.stop_at = math.inf
        self._stop: Inbox[None] = Inbox()
        self._stopped: Inbox[None] = Inbox()
        self._at_exit = Finalize(None, self.stop, exitpriority=0)
        spawn("spool", self._run)

    @property
    def stopping(self) -> bool:
        return self.stop_at < math.inf

    def stop(self) -> None:
        """Make one more pass, and wait a while for it."""
        self.stop_at = clock.monotonic() + LAST_PASS
        self._stop.put(None)
        spool = self._spool()
        if spool is not None and spool.has_entries():
            with suppress(Empty):
                self._stopped.get(LAST_PASS)

    def step(self) -> float | None:
        """Make one pass. Return the seconds until the next is due, or None if it was the last."""
        spool, is_last = self._spool(), self.stopping
        if spool is None:
            return None
        try:
            spool.replay(self)
        except Exception:
            logger.exception("replaying the spool failed")
        return None if is_last else _random.uniform(*_PAUSE)

    def _run(self) -> None:
        while (pause := self.step()) is not None:
            with suppress(Empty):
                self._stop.get(pause)
        self.keep_alive = None
        self._at_exit.cancel()
        self._stopped.put(None)

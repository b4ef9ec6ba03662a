"""The copier, by which a worker's main process gives the broker what waits in a default spool.

It goes by the spool's outbox, and so outlasts the child that wrote an entry.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

from result_backends._runtime import clock
from result_backends._spool import spool_of
from result_backends.events import logger
from result_backends.integrations.celery import main_loop
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.workers import Worker

if TYPE_CHECKING:
    from result_backends._spool.entries import EntryFile
    from result_backends._spool.parcels import Parcel

#: Seconds between two looks, and after one that found the broker down.
_LOOK_EVERY, _AFTER_FAILURE = 0.25, 1.0
#: A look spends so many seconds at most on what has been offered before, as new entries wait.
_FOR_REPEATS = 0.25
#: The most seconds between two offers of an entry that a working broker refuses.
_LONGEST_PAUSE = 60.0
#: Seconds for which a shutdown waits for the main loop's calls, which by then are in the spool.
FOR_CALLS = 10.0


class _Repeat(NamedTuple):
    tenant: str
    file: EntryFile
    #: When it is to be offered, by ``clock.monotonic``.
    due: float = -math.inf
    #: The pause since the broker refused it, or 0 if that has not happened.
    pause: float = 0.0


class Copier:
    """Serves one worker and one backend.

    At a shutdown it sends every entry once more, in case the broker has lost its copy.
    """

    def __init__(self, worker: Worker, setup: Setup, relay: Relay) -> None:
        self._worker, self._setup, self._relay = worker, setup, relay
        #: The entries that are to be offered again, by name.
        self._repeats: dict[str, _Repeat] = {}
        #: The tenants whose entries the shutdown has found.
        self._handed_over: set[str] = set()

    def step(self) -> float:
        """Send whatever is due, and return the seconds until the next look."""
        is_up = self._offer_new(self._worker.is_shutting_down)
        if not (is_up and self._repeat(clock.monotonic(), _FOR_REPEATS)):
            return _AFTER_FAILURE
        return _LOOK_EVERY if all(each.pause for each in self._repeats.values()) else 0.0

    def close(self) -> None:
        main_loop.finish(FOR_CALLS)
        if not (self._offer_new(True) and self._repeat(math.inf, math.inf)) or self._repeats:
            logger.error("results are left in the spool: neither store nor broker has taken them")
        elif self._handed_over:
            logger.warning("handed the results in the spool to the broker, for other workers")

    def _offer_new(self, is_ending: bool) -> bool:
        """Offer what has no copy, and was never refused. Return False if the broker is down."""
        with suppress(OSError):  # which the spool itself reports
            for tenant in self._setup.tenants.with_spooled_entries():
                with self._setup.tenants.named(tenant):
                    if (spool := spool_of(self._setup.engine)) is None or not spool.is_copied:
                        continue
                    new = [file for file in spool.folder.uncopied() if not self._pause_of(file)]
                    if not self._offer(tenant, new):
                        return False
                    if is_ending and tenant not in self._handed_over and spool.has_entries():
                        self._handed_over.add(tenant)
                        for file in sorted({*spool.folder.entries()} - {*new}):
                            self._repeats.setdefault(file.name, _Repeat(tenant, file))
        return True

    def _repeat(self, due_by: float, seconds: float) -> bool:
        """Offer entries again, for so many seconds. Return False if the broker is down."""
        due = [each for each in self._repeats.values() if each.due <= due_by]
        stop_at = clock.monotonic() + seconds
        in_time = takewhile(lambda _: clock.monotonic() < stop_at, due)
        for tenant, repeats in groupby(in_time, lambda each: each.tenant):
            with self._setup.tenants.named(tenant):
                if not self._offer(tenant, (each.file for each in repeats)):
                    return False
        return True

    def _pause_of(self, file: EntryFile) -> float:
        return repeat.pause if (repeat := self._repeats.get(file.name)) else 0.0

    def _offer(self, tenant: str, files: Iterable[EntryFile]) -> bool:
        spool, offered = spool_of(self._setup.engine), dict[str, "EntryFile"]()
        if spool is None:
            return True

        def send(parcels: list[Parcel]) -> bool:
            if is_taken := self._relay.send_entries(parcels):
                for name, _ in parcels:
                    if spool.folder.outbox.remove(name):
                        del offered[name]
                        self._repeats.pop(name, None)
            return is_taken

        def read() -> Iterator[Parcel]:
            for file in files:
                offered[file.name] = file
                with suppress(OSError):  # it is tried again as if it had been refused
                    yield from spool.parcels_of([file])

        if not self._relay.offer(read(), lambda parcel: len(parcel.data), send):
            return False
        for name, file in offered.items():
            pause = min(2 * self._pause_of(file) or _LOOK_EVERY, _LONGEST_PAUSE)
            self._repeats[name] = _Repeat(tenant, file, clock.monotonic() + pause, pause)
            if not spool.folder.has(file):  # it has been delivered
                del self._repeats[name]
        return True

"""The copier, by which a worker's main process gives the broker what waits in a default spool.

It goes by the folder, so it does not matter what has become of the child that wrote an entry.
"""

from __future__ import annotations

import math
from contextlib import suppress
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
    from result_backends._spool.service import Spool

#: The fewest and the most seconds between two looks. Those that find nothing take a twentieth of
#: the time at most, so they come less often where the spool is large.
_QUICKEST, _SLOWEST, _IDLE_SHARE = 0.25, 1.0, 0.05
#: The most seconds between two offers of an entry that a working broker refuses.
_LONGEST_PAUSE = 60.0
#: Seconds for which a shutdown waits for the main loop's calls, which by then are in the spool.
FOR_CALLS = 10.0


class _Offer(NamedTuple):
    #: When an entry is next to be offered, by ``clock.monotonic``, and the pause if that fails.
    due: float = -math.inf
    pause: float = _QUICKEST


_NEW, _TAKEN = _Offer(), _Offer(math.inf)


class Copier:
    """Serves one worker and one backend. At a shutdown it sends every entry once more."""

    def __init__(self, worker: Worker, setup: Setup, relay: Relay) -> None:
        self._worker, self._setup, self._relay = worker, setup, relay
        #: By the name of each entry that the last look found.
        self._offers: dict[str, _Offer] = {}
        self._sends_all = False

    def step(self) -> float:
        """Send whatever is due, and return the seconds until the next look."""
        started = clock.monotonic()
        if not self._copy(self._worker.is_shutting_down):
            return _SLOWEST
        idle_for = 0.0 if self._offers else clock.monotonic() - started
        return min(max(_QUICKEST, idle_for / _IDLE_SHARE), _SLOWEST)

    def close(self) -> None:
        main_loop.finish(FOR_CALLS)
        self._offers = {name: each for name, each in self._offers.items() if each is _TAKEN}
        self._copy(sends_all=True)
        if any(each is not _TAKEN for each in self._offers.values()):
            logger.error("results are left in the spool: neither store nor broker has taken them")
        elif self._offers:
            logger.warning("handed %d results to the broker, for other workers", len(self._offers))

    def _copy(self, sends_all: bool) -> bool:
        """Offer each tenant's entries, and return False if the broker is down."""
        known = self._offers if sends_all == self._sends_all else {}
        self._offers, self._sends_all = {}, sends_all
        tenants, is_up = self._setup.tenants, True
        with suppress(OSError):  # which the spool itself reports
            for tenant in tenants.with_spooled_entries():
                with tenants.named(tenant):
                    if (spool := spool_of(self._setup.engine)) and not spool.asked_for:
                        files = spool.folder.entries() if sends_all else spool.folder.uncopied()
                        self._offers |= {file.name: known.get(file.name, _NEW) for file in files}
                        is_up = is_up and self._offer(spool, files)
        return is_up

    def _offer(self, spool: Spool, files: list[EntryFile]) -> bool:
        def send(parcels: list[Parcel]) -> bool:
            if is_taken := self._relay.send_entries(parcels):
                spool.folder.mark_copied(names := [parcel.name for parcel in parcels])
                self._offers |= dict.fromkeys(names, _TAKEN)
            return is_taken

        moment = clock.monotonic()
        due = [file for file in files if self._offers[file.name].due <= moment]
        if not self._relay.offer(spool.parcels_of(due), lambda parcel: len(parcel.data), send):
            return False
        for file in due:
            if not spool.folder.has(file):  # it has been delivered
                del self._offers[file.name]
            elif (offer := self._offers[file.name]) is not _TAKEN:
                pause = min(2 * offer.pause, _LONGEST_PAUSE)
                self._offers[file.name] = _Offer(clock.monotonic() + offer.pause, pause)
        return True

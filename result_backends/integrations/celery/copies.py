"""Copies of spooled outcomes, which go to the broker from a thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from result_backends._engine.engine import Engine
from result_backends._runtime.batching import Batcher, Waiting
from result_backends._spool import spool_of

if TYPE_CHECKING:
    from result_backends._spool.parcels import Parcel

#: Seconds between two batches, each of which opens a connection.
_COPY_EVERY = 0.25
#: Does what ``Relay.offer_entries`` does.
Offer = Callable[[Iterable["Parcel"], set[str]], bool]


class Copies:
    """Sends the broker a copy of what one process spools for a store, and keeps no task waiting.

    What the broker does not take is tried again, for as long as it is in the spool.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._batcher = Batcher("copies", self._send, pause=_COPY_EVERY)
        #: The entries of the current batch that need no other try.
        self._done: set[str] = set()

    def add(self, task_id: str, offer: Offer) -> None:
        self._batcher.add((task_id, offer))

    def close(self) -> None:
        self._batcher.close()

    def _send(self, batch: list[Waiting[tuple[str, Offer]]]) -> bool:
        task_ids, offers = zip(*(item for _, item in batch), strict=True)
        spool = spool_of(self._engine)
        if spool and not offers[-1](spool.parcels_for(dict.fromkeys(task_ids)), self._done):
            return False
        self._done.clear()
        return True

"""Work that a caller hands over without waiting, and that a thread does in batches."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import Background
from result_backends.events import logger

T = TypeVar("T")

#: So many items wait at most, with the batch that is being tried. Any more are dropped.
MOST_WAITING = 10_000
_BATCH = 500
#: Seconds before a batch that has failed is tried again.
_PAUSE_AFTER_FAILURE = 1.0
#: The most seconds that closing, or a clean exit, waits for what is left.
_LAST_TRY = 2.0


class Waiting(NamedTuple, Generic[T]):
    #: When it was added, by ``clock.monotonic``.
    since: float
    item: T


class Batcher(Generic[T]):
    """Passes its items to ``handle``, each no sooner than ``delay`` seconds after it was added.

    Batches that are not full come ``pause`` seconds apart. One for which ``handle`` returns False
    is tried again. Adding takes no lock.
    """

    def __init__(
        self,
        name: str,
        handle: Callable[[list[Waiting[T]]], bool],
        delay: float = 0.0,
        pause: float = 0.05,
    ) -> None:
        # Unlike atexit, this also runs in the children of multiprocessing.
        from multiprocessing.util import Finalize

        self._handle, self._delay, self._pause = handle, delay, pause
        self._waiting: deque[Waiting[T]] = deque()
        self._bell: Inbox[None] = Inbox()
        self._thread = Background(name, self._run, self._waiting.__len__)
        self._is_closing = self._is_failing = False
        # The hook holds it weakly, or a store that its program has dropped would stay connected.
        self._at_exit = Finalize(self, _close, [weakref.ref(self)], exitpriority=1)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, item: T) -> bool:
        """Add an item, and return False if there is no room for it."""
        if len(self._waiting) >= MOST_WAITING:
            return False
        self._waiting.append(Waiting(clock.monotonic(), item))
        self._thread.wake()
        return True

    def waiting(self) -> list[Waiting[T]]:
        """Return the items that wait, unless the last batch has failed. They stay here."""
        return [] if self._is_failing else list(self._waiting.copy())

    def close(self) -> None:
        """Give what waits one last try, and wait a moment for that unless the last has failed."""
        self._at_exit.cancel()
        self._is_closing = True
        if self._is_failing:
            self._waiting.clear()
        self._bell.put(None)
        if not self._is_failing:
            self._thread.join(_LAST_TRY)

    def _run(self) -> None:
        pause = self._pause
        while self._waiting:
            if pause and not self._is_closing:
                with suppress(Empty):
                    self._bell.get(pause)
            batch = self._first_batch()
            self._is_failing = bool(batch) and not self._try(batch)
            if self._is_failing and self._is_closing:
                self._waiting.clear()
            elif not self._is_failing:
                with suppress(IndexError):  # ``close`` has dropped them
                    for _ in batch:
                        self._waiting.popleft()
            pause = (
                _PAUSE_AFTER_FAILURE if self._is_failing else self._pause * (len(batch) < _BATCH)
            )

    def _first_batch(self) -> list[Waiting[T]]:
        batch, waiting = list[Waiting[T]](), self._waiting
        due = clock.monotonic() - (0.0 if self._is_closing else self._delay)
        with suppress(IndexError):
            while len(batch) < _BATCH and waiting[len(batch)].since <= due:
                batch.append(waiting[len(batch)])
        return batch

    def _try(self, batch: list[Waiting[T]]) -> bool:
        try:
            return self._handle(batch)
        except Exception:
            logger.exception("dropped %d writes that waited in the background", len(batch))
            return True


def _close(reference: weakref.ref[Batcher[Any]]) -> None:
    if (batcher := reference()) is not None:
        batcher.close()

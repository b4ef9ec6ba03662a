"""A queue between threads whose timeout can be trusted."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class Empty(Exception):
    """Nothing came in time."""


class Inbox(Generic[T]):
    """Queues items for one reader. ``put`` never blocks, so a signal handler may call it.

    ``queue.SimpleQueue`` offers that too, but on CPython 3.11 its ``get`` waits for ever if the
    timeout passes before it has begun to wait.
    """

    __slots__ = ("_items", "_wakeup")

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        #: Released to wake the reader.
        self._wakeup = threading.Lock()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._wakeup.locked():
            with suppress(RuntimeError):  # another writer was quicker
                self._wakeup.release()

    def get(self, timeout: float | None = None) -> T:
        """The oldest item. Raises ``Empty`` if none comes in time."""
        end = monotonic() + (timeout or 0)
        while not self._items:
            if not self._wakeup.acquire(
                timeout=-1 if timeout is None else max(0, end - monotonic())
            ):
                raise Empty
        return self._items.popleft()

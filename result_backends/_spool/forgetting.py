"""Dropping the entries of forgotten tasks, safely beside this process's own replay.

A replay announces a batch and then checks that its files are still there. A ``forget`` removes the
files and then waits for any announced batch. So the outcome is either never sent, or is sent
before the record is deleted.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from result_backends._runtime import clock
from result_backends._runtime.files import sync_folder
from result_backends._runtime.process import PerProcess
from result_backends._spool.entries import Damaged, EntryFile, task_key
from result_backends._spool.folder import LISTING_SHARE, Folder

#: The folder and the task ids of each batch that this process is sending, through any backend.
_announced: PerProcess[list[tuple[Path, frozenset[str]]]] = PerProcess(list)
#: Seconds between two looks at whether a batch has been answered.
_POLL = 0.005


@contextmanager
def announced(folder: Folder, task_ids: Iterable[str]) -> Iterator[None]:
    """Make a ``forget`` of any of these tasks wait until the block ends."""
    batches, batch = _announced.get(), (folder.path, frozenset(task_ids))
    batches.append(batch)
    try:
        yield
    finally:
        batches.remove(batch)


def wait_for_replay(folder: Folder, task_ids: Sequence[str], seconds: float) -> None:
    """Wait until this process is sending no entry of these tasks, for at most so many seconds."""
    give_up_at = clock.monotonic() + seconds
    while clock.monotonic() < give_up_at and any(
        path == folder.path and not sending.isdisjoint(task_ids)
        for path, sending in list(_announced.peek() or ())
    ):
        clock.sleep(_POLL)


class TaskIndex:
    """Finds a task's entries without listing the folder for each task.

    It knows at once of those that are added through it, and of any others from the next listing.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.RLock()  # a signal handler may call while its own thread is here
        self._by_task: dict[str | None, list[EntryFile]] = {}
        self._good_until = -math.inf

    def add(self, files: Iterable[EntryFile]) -> None:
        """Take note of entries that have just been written."""
        with self._lock:
            if clock.monotonic() >= self._good_until:
                self._by_task = {}  # the next listing finds them
                return
            for file in files:
                self._by_task.setdefault(file.task, []).append(file)

    def waiting(self, task_id: str) -> list[EntryFile]:
        """Return a task's entries that are on their way. Raises ``OSError``."""
        with self._lock:
            if clock.monotonic() >= self._good_until:
                self._list()
            files = self._by_task.get(task_key(task_id), ())
            return [file for file in files if not file.doubtful_until and self._folder.has(file)]

    def remove(self, task_ids: Sequence[str]) -> None:
        """Remove the entries of these tasks from the disk. Raises ``OSError``."""
        with self._lock:
            if clock.monotonic() >= self._good_until:
                self._list()
            removed = self._remove_known(task_ids)
            if not all(removed):  # a replay may have renamed one as doubtful
                self._list()
                self._remove_known(task_ids)
        if removed:
            sync_folder(self._folder.path)

    def _remove_known(self, task_ids: Sequence[str]) -> list[bool]:
        keys = map(task_key, task_ids) if self._by_task else ()
        return [self._folder.remove(file) for key in keys for file in self._by_task.pop(key, ())]

    def _list(self) -> None:
        started = clock.monotonic()
        by_task: dict[str | None, list[EntryFile]] = {}
        for file in self._folder.every_entry():
            by_task.setdefault(file.task or self._task_in(file), []).append(file)
        self._by_task = by_task
        self._good_until = started + (clock.monotonic() - started) / LISTING_SHARE

    def _task_in(self, file: EntryFile) -> str | None:
        with suppress(OSError, Damaged):
            return task_key(self._folder.read(file).record.task_id)
        return None

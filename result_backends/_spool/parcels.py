"""Entries that travel without their disk, as when a worker hands them to its broker."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from result_backends._model import Record
from result_backends._spool import entries
from result_backends._spool.entries import EntryFile, SpooledOutcome
from result_backends._spool.folder import Folder


class Parcel(NamedTuple):
    """Holds the name and the bytes of an entry's file."""

    name: str
    data: bytes


class Received(Folder):
    """Lets a replay deliver parcels from memory. A doubtful one is moved to the folder ``own``."""

    is_local = False

    def __init__(self, own: Folder, parcels: Iterable[Parcel]) -> None:
        super().__init__(own.path, own.owner)
        self._own = own
        #: The bytes of each parcel that has been neither delivered nor dropped.
        self.left = dict(parcels)

    def _names(self) -> Iterator[str]:
        return iter(list(self.left))

    def has(self, file: EntryFile) -> bool:
        return file.name in self.left

    def read(self, file: EntryFile) -> SpooledOutcome:
        return entries.load(self.left[file.name])

    def remove(self, file: EntryFile) -> bool:
        return self.left.pop(file.name, None) is not None

    def set_aside(self, file: EntryFile) -> None:
        self.remove(file)

    def mark_doubtful(self, file: EntryFile, record: Record) -> Path:
        name = entries.doubtful_name(file, record)
        self._own.create()
        self._own.write(name, self.left[file.name])
        self.remove(file)
        return self.path / name

    def remove_abandoned(self) -> None:
        """Do nothing, since no file is written."""

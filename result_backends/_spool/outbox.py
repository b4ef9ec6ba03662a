"""The outbox, which names the entries of a default spool that have no copy elsewhere yet."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from result_backends._spool.entries import EntryFile, file_named

_ENDING = ".new"


class Outbox:
    """Holds an empty file for each, so any process finds them without listing the whole spool."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "outbox"

    def _path_of(self, name: str) -> Path:
        return self._path / (name + _ENDING)

    def add(self, files: Iterable[EntryFile]) -> None:
        """Name entries that have been written. Raises ``OSError``."""
        self._path.mkdir(0o700, exist_ok=True)
        for file in files:
            self._path_of(file.name).touch(0o600)

    def remove(self, name: str) -> bool:
        """Stop naming an entry. Return False if the disk does not allow that."""
        with suppress(OSError):
            self._path_of(name).unlink(missing_ok=True)
            return True
        return False

    def has(self, file: EntryFile) -> bool:
        return os.path.exists(self._path_of(file.name))

    def files(self) -> list[EntryFile]:
        """Return the entries that it names, the oldest first."""
        with suppress(OSError):
            names = (name.removesuffix(_ENDING) for name in os.listdir(self._path))
            return sorted(filter(None, map(file_named, names)))
        return []

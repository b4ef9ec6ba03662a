"""One store's entries on disk: a file each, so that processes share them without a lock."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from result_backends._model import Change, Record
from result_backends._runtime import clock
from result_backends._runtime.files import sync_folder, write_whole
from result_backends._spool import entries
from result_backends.errors import format_size

if sys.platform != "win32":
    import fcntl

#: Tells a person whose entries these are. It is also what a replaying process locks.
LABEL = "store.txt"
_ENTRY = re.compile(r"([0-9]{20})-[0-9a-f]{16}-([0-9]+)\.entry")
#: A file takes at least this much of a disk.
_BLOCK = 4096
#: Seconds after which a file that is still being written must have lost its writer.
_ABANDONED = 3600


class Entry(NamedTuple):
    """What a file's name says, so that no file need be opened to count or order them."""

    written_at: int
    size: int
    name: str


class Backlog(NamedTuple):
    entries: int = 0
    size: int = 0
    oldest: int | None = None

    @property
    def age(self) -> float | None:
        return None if self.oldest is None else max(0.0, (clock.now() - self.oldest) / 1e6)

    def plus(self, more: Sequence[Entry]) -> Backlog:
        size = sum(-(-entry.size // _BLOCK) * _BLOCK for entry in more)
        oldest = self.oldest or min((entry.written_at for entry in more), default=None)
        return Backlog(self.entries + len(more), self.size + size, oldest)


class Folder:
    """Its methods raise ``OSError``."""

    def __init__(self, path: Path, label: str = "", max_bytes: int = 0) -> None:
        self.path = path
        self._label = label
        self._max_bytes = max_bytes
        #: The last count, with what this process has added since.
        self._known = Backlog()
        self._count_again_at = self._count_again_above = 0.0

    def entries(self) -> list[Entry]:
        """The oldest first."""
        found = filter(None, map(_ENTRY.fullmatch, self._names()))
        return sorted(Entry(int(name[1]), int(name[2]), name[0]) for name in found)

    def has_entries(self) -> bool:
        return any(map(_ENTRY.fullmatch, self._names()))

    def damaged(self) -> int:
        return sum(name.endswith(".bad") for name in self._names())

    def _names(self) -> Iterator[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as files:
            yield from (file.name for file in files)

    def count(self) -> Backlog:
        started = clock.monotonic()
        known = self._known = Backlog().plus(self.entries())
        now = clock.monotonic()
        self._count_again_at = now + max(1.0, 20 * (now - started))
        # Other processes fill the folder too, so each takes only a share of the room unseen.
        self._count_again_above = known.size + (self._max_bytes - known.size) / 16
        return known

    def estimate(self, adding: int = 0) -> Backlog:
        """``count``, for callers who ask too often to list the files each time."""
        stale = clock.monotonic() > self._count_again_at
        crowded = adding and self._known.size + adding > self._count_again_above
        return self.count() if stale or crowded else self._known

    def put(self, changes: Sequence[Change]) -> None:
        """Returns once they would outlive a crash of the machine."""
        files = [_file(change) for change in changes]
        size = sum(entry.size for entry, _ in files)
        if self.estimate(size).size + size > self._max_bytes:
            limit = format_size(self._max_bytes)
            raise OSError(errno.ENOSPC, f"it is full, as spool_max_bytes is {limit}")
        self.create()
        for entry, data in files:
            self._write(entry.name, data)
        sync_folder(self.path)
        self._known = self._known.plus([entry for entry, _ in files])

    def create(self) -> None:
        if not (self.path / LABEL).exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            self.path.chmod(0o700)  # fails if someone else made it
            self._write(LABEL, f"{self._label}\n".encode(errors="backslashreplace"))
            sync_folder(self.path.parent)

    def check(self) -> None:
        """Raise ``OSError`` if the folder could not be made or written. Creates nothing."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise OSError(errno.EACCES, f"{nearest} is no folder that this user may write")

    def describe(self, error: OSError) -> str:
        """Say why the folder cannot be used."""
        return f"the spool in {self.path.parent} cannot be used: {error.strerror or error}"

    def _write(self, name: str, data: bytes) -> None:
        write_whole(self.path / name, self.path / f"{os.urandom(8).hex()}.tmp", [data], 0o600)

    def read(self, entry: Entry) -> tuple[Record, frozenset[str]]:
        return entries.load((self.path / entry.name).read_bytes())

    def set_aside(self, entry: Entry) -> None:
        path = self.path / entry.name
        with suppress(FileNotFoundError):
            path.replace(path.with_suffix(".bad"))

    def remove(self, entry: Entry) -> None:
        (self.path / entry.name).unlink(missing_ok=True)

    def remove_abandoned(self) -> None:
        for path in self.path.glob("*.tmp"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED:
                    path.unlink()

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether no other process is replaying. Two at once would only waste work."""
        with open(self.path / LABEL, "ab", opener=_for_owner_alone) as file:
            taken = False
            if sys.platform != "win32":
                try:
                    # Not flock, which a forked child would go on holding.
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as exc:
                    taken = exc.errno in (errno.EACCES, errno.EAGAIN)
            yield not taken


class NoFolder(Folder):
    """Stands in where a worker has no place for a spool. It is empty, and takes nothing."""

    def __init__(self, reason: str) -> None:
        super().__init__(Path(os.devnull))
        self._reason = reason

    def check(self) -> None:
        raise OSError(errno.ENOENT, self._reason)

    def put(self, changes: Sequence[Change]) -> None:
        self.check()

    def describe(self, error: OSError) -> str:
        return self._reason

    def _names(self) -> Iterator[str]:
        return iter(())


def _file(change: Change) -> tuple[Entry, bytes]:
    record, data = change.record, entries.dump(change)
    name = f"{record.updated_at:020d}-{record.token:016x}-{len(data)}.entry"
    return Entry(record.updated_at, len(data), name), data


def _for_owner_alone(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

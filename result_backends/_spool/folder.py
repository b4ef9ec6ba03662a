"""One store's entries on disk: a file each, so that processes share them without a lock."""

from __future__ import annotations

import errno
import os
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
from result_backends._spool.entries import EntryFile, Owner, SpooledOutcome
from result_backends._spool.outbox import Outbox
from result_backends.errors import format_size

if sys.platform != "win32":
    import fcntl

#: This file tells a person which store the folder is for. A replaying process locks it.
LABEL = "store.txt"
#: A caller that needs the list of files again and again spends at most this much time on listing.
LISTING_SHARE = 0.05
#: A file takes at least this much of a disk.
_BLOCK = 4096
#: Seconds after which a file that is still being written must have lost its writer.
_ABANDONED = 3600


class Backlog(NamedTuple):
    entries: int = 0
    size: int = 0
    oldest: int | None = None

    @property
    def age(self) -> float | None:
        return None if self.oldest is None else max(0.0, (clock.now() - self.oldest) / 1e6)

    def plus(self, more: Sequence[EntryFile]) -> Backlog:
        """Add these entries. A doubtful one takes up room, but is not on its way."""
        size = sum(-(-entry.size // _BLOCK) * _BLOCK for entry in more)
        times = [entry.written_at for entry in more if not entry.doubtful_until]
        oldest = self.oldest or min(times, default=None)
        return Backlog(self.entries + len(times), self.size + size, oldest)


class Folder:
    """Holds the entries for one address. Its methods raise ``OSError``.

    It lists and counts only those that ``owner`` may deliver, or all if there is no owner.
    """

    #: Whether the entries were made on this machine, and so by its clock.
    is_local = True

    def __init__(
        self, path: Path, owner: Owner | None = None, label: str = "", max_bytes: int = 0
    ) -> None:
        self.path, self.outbox = path, Outbox(path)
        self.owner = owner or Owner()
        self.takes_any_login = owner is None
        #: Whether the entries that wait for a person count as any others.
        self.takes_doubtful = False
        self._label = label
        self._max_bytes = max_bytes
        #: The last count, with what this process has added since.
        self._known = Backlog()
        self._count_again_at = self._count_again_above = 0.0

    def entries(self) -> list[EntryFile]:
        """Return the entries to deliver, the oldest first."""
        return sorted(filter(self._is_ours, self._due()))

    def every_entry(self) -> list[EntryFile]:
        """Return the doubtful entries too, in no order."""
        return list(filter(self._is_ours, self._files()))

    def has_entries(self) -> bool:
        return any(map(self._is_ours, self._due()))

    def uncopied(self) -> list[EntryFile]:
        """Return the entries that the outbox names, the oldest first."""
        return list(filter(self._is_ours, self.outbox.files()))

    def other_writers(self) -> set[Owner]:
        """Return who wrote the entries that ``owner`` may not deliver."""
        return {file.writer for file in self._due() if not self._is_ours(file)}

    def _is_ours(self, file: EntryFile) -> bool:
        return self.takes_any_login or self.owner.may_deliver(file.writer)

    def _due(self) -> Iterator[EntryFile]:
        # A doubtful entry that has expired counts as any other, so that a replay removes it.
        now = clock.now()
        return (file for file in self._files() if self.takes_doubtful or file.doubtful_until <= now)

    def _files(self) -> Iterator[EntryFile]:
        return filter(None, map(entries.file_named, self._names()))

    def read_label(self) -> str:
        return (self.path / LABEL).read_text(errors="replace").strip()

    def waiting_stores(self) -> list[str]:
        """Return the label of each folder in this one's spool that has entries."""
        labels = []
        for folder in folders_in(self.path.parent):
            with suppress(OSError):  # another project's folder may be closed to us
                if folder.has_entries():
                    labels.append(folder.read_label())
        return labels

    def damaged(self) -> int:
        return sum(name.endswith(".bad") for name in self._names())

    def doubtful(self) -> int:
        return sum(file.doubtful_until > clock.now() for file in self.every_entry())

    def _names(self) -> Iterator[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as files:
            yield from (file.name for file in files)

    def count(self) -> Backlog:
        started = clock.monotonic()
        known = self._known = Backlog().plus(self.every_entry())
        now = clock.monotonic()
        self._count_again_at = now + max(1.0, (now - started) / LISTING_SHARE)
        # Other processes fill the folder too, so each takes only a share of the room unseen.
        self._count_again_above = known.size + (self._max_bytes - known.size) / 16
        return known

    def estimate(self, adding: int = 0) -> Backlog:
        """Return a recent count, for callers who ask too often to list the files each time."""
        stale = clock.monotonic() > self._count_again_at
        crowded = adding and self._known.size + adding > self._count_again_above
        return self.count() if stale or crowded else self._known

    def put(self, changes: Sequence[Change]) -> list[EntryFile]:
        """Write an entry for each change, and return once they would outlive a crash."""
        contents = {}
        for change in changes:
            data = entries.dump(change)
            contents[entries.file_for(change.record, len(data), self.owner)] = data
        files = list(contents)
        size = sum(file.size for file in files)
        if self.estimate(size).size + size > self._max_bytes:
            limit = format_size(self._max_bytes)
            raise OSError(errno.ENOSPC, f"it is full, as spool_max_bytes is {limit}")
        self.create()
        for file, data in contents.items():
            self.write(file.name, data)
        sync_folder(self.path)
        self._known = self._known.plus(files)
        return files

    def create(self) -> None:
        if not (self.path / LABEL).exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            self.path.chmod(0o700)  # fails if someone else made it
            self.write(LABEL, f"{self._label}\n".encode(errors="backslashreplace"))
            sync_folder(self.path.parent)

    def check(self) -> None:
        """Raise ``OSError`` if the folder could not be made or written. Creates nothing."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise OSError(errno.EACCES, f"{nearest} is no folder that this user may write")

    def describe(self, error: OSError) -> str:
        """Say why the folder cannot be used."""
        return f"the spool in {self.path.parent} cannot be used: {error.strerror or error}"

    def write(self, name: str, data: bytes) -> None:
        write_whole(self.path / name, self.path / f"{os.urandom(8).hex()}.tmp", [data], 0o600)

    def has(self, file: EntryFile) -> bool:
        return (self.path / file.name).exists()

    def read(self, file: EntryFile) -> SpooledOutcome:
        return entries.load((self.path / file.name).read_bytes())

    def set_aside(self, file: EntryFile) -> None:
        path = self.path / file.name
        with suppress(FileNotFoundError):
            path.replace(path.with_suffix(".bad"))

    def mark_doubtful(self, file: EntryFile, record: Record) -> Path:
        """Leave an entry to a person, and return where it now is."""
        path = self.path / entries.doubtful_name(file, record)
        with suppress(FileNotFoundError):
            (self.path / file.name).replace(path)
        return path

    def remove(self, file: EntryFile) -> bool:
        """Remove an entry, and return whether it was still there under that name."""
        self.outbox.remove(file.name)
        with suppress(FileNotFoundError):
            (self.path / file.name).unlink()
            return True
        return False

    def remove_abandoned(self) -> None:
        for path in self.path.glob("*.tmp"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED:
                    path.unlink()

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Yield whether no other process is replaying. Two at once would only waste work."""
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

    def put(self, changes: Sequence[Change]) -> list[EntryFile]:
        raise OSError(errno.ENOENT, self._reason)

    def waiting_stores(self) -> list[str]:
        return []

    def describe(self, error: OSError) -> str:
        return self._reason

    def _names(self) -> Iterator[str]:
        return iter(())


def folders_in(directory: Path) -> list[Folder]:
    """Return each store's folder in a spool, with the entries of every login."""
    return [Folder(label.parent) for label in sorted(directory.glob(f"*/{LABEL}"))]


def _for_owner_alone(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

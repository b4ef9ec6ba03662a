"""Whole objects in a folder or a bucket, through fsspec. Each method is one attempt."""

from __future__ import annotations

import errno
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from result_backends._runtime import deadline
from result_backends._runtime.files import sync_folder, write_whole
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.process import PerProcess
from result_backends._runtime.threads import Workers
from result_backends.errors import ConfigurationError, missing_driver

try:
    import fsspec
except ModuleNotFoundError:
    raise missing_driver("fsspec", "offload") from None

T = TypeVar("T")

#: fsspec shows no progress, so a transfer gets ``attempt_timeout`` and a second for so many bytes.
_SLOWEST_RATE = 2**20
_LISTING_SECONDS = 600.0
_PERMANENT = PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError, ValueError


class ObjectFault(Exception):
    """Tells an object store's error from the record store's, whose rules would misread it."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        no_login = "credential" in type(error).__name__.lower()
        refused = getattr(error, "errno", None) in (errno.EINVAL, errno.EROFS)
        self.transient = not (isinstance(error, _PERMANENT) or no_login or refused)


class Objects:
    """Keeps objects by name under a URL. Any failure is raised as an ``ObjectFault``."""

    def __init__(self, url: str, attempt_timeout: float) -> None:
        self._timeout = attempt_timeout
        self._system = PerProcess(partial(_open, url))
        self._threads = PerProcess(partial(Workers, "offload", 32))
        self._system.get()  # so that a missing package is told at once

    def _attempt(self, work: Callable[[Any, str], T], extra_seconds: float = 0.0) -> T:
        """Run ``work`` on another thread, since no time limit holds for all fsspec's systems."""
        seconds = min(self._timeout, deadline.limit.get()) + extra_seconds
        outcome: Inbox[tuple[Any, Exception | None]] = Inbox()
        ends = monotonic() + seconds

        def run() -> None:
            try:
                if monotonic() < ends:
                    outcome.put((work(*self._system.get()), None))
            except Exception as exc:
                outcome.put((None, exc))

        if moving := deadline.progress.get():
            moving.at = monotonic() + extra_seconds  # for a caller who awaits this attempt
        self._threads.get().submit(run)
        try:
            result, error = outcome.get(seconds)
        except Empty:
            result, error = None, TimeoutError(f"no answer within {seconds:.3g} s")
        if error is not None:
            raise ObjectFault(error) from error
        return result  # type: ignore[no-any-return]

    def put(self, name: str, header: bytes, data: bytes) -> bool:
        """Store an object, whole and durably. Return False if it was there already."""

        def put(system: Any, root: str) -> bool:
            path = f"{root}/{name}"
            # S3 tells only those who may list the bucket that an object is missing.
            with suppress(FileNotFoundError, PermissionError):
                if system.size(path) == len(header) + len(data):
                    return False
            if "file" in system.protocol:
                _write_file(Path(path), header, data)
            else:
                system.pipe_file(path, header + data)
            return True

        return self._attempt(put, len(data) / _SLOWEST_RATE)

    def get(self, name: str, start: int, end: int) -> bytes | None:
        def get(system: Any, root: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return bytes(system.cat_file(f"{root}/{name}", start=start, end=end))
            return None

        return self._attempt(get, (end - start) / _SLOWEST_RATE)

    def remove(self, name: str) -> None:
        def remove(system: Any, root: str) -> None:
            with suppress(FileNotFoundError):
                system.rm_file(f"{root}/{name}")

        self._attempt(remove)

    def written_before(self, folder: str, moment: float) -> list[str]:
        """Return the names of the objects in a folder that are older than this Unix time."""

        def find(system: Any, root: str) -> list[str]:
            names = []
            for path, about in system.find(f"{root}/{folder}", detail=True).items():
                at = about.get("mtime") or about.get("LastModified") or system.modified(path)
                if (at.timestamp() if isinstance(at, datetime) else float(at)) < moment:
                    names.append(path.removeprefix(f"{root}/"))
            return names

        return self._attempt(find, _LISTING_SECONDS)


def _open(url: str) -> tuple[Any, str]:
    """Return the URL's file system and its path there. This does no I/O."""
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if on_s3 := url.startswith(("s3://", "s3a://")):
        theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **theirs}
    try:
        system, root = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as exc:
        raise ConfigurationError(f"bad value for offload: {exc}") from None
    if on_s3:
        system.retries = 1  # its name for attempts
    return system, root.rstrip("/")


def _write_file(path: Path, *parts: bytes) -> None:
    """Write and sync a file that no reader sees half of, which fsspec would not ensure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, Path(f"{path}.{secrets.token_hex(4)}"), parts)
    sync_folder(path.parent)

"""``Spool``: decides which writes go to disk, and keeps track of whether the store is down."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from result_backends._engine.calls import Call
from result_backends._engine.engine import Engine
from result_backends._engine.options import Need
from result_backends._engine.outage import UntilItAnswers
from result_backends._engine.requests import Writes
from result_backends._model import Change, digest
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends._spool import is_suspended
from result_backends._spool.entries import can_be_spooled
from result_backends._spool.folder import Folder, NoFolder
from result_backends._spool.replay import Replay
from result_backends._spool.replayer import Replayer
from result_backends._spool.writes import SpooledWrites
from result_backends.errors import (
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
)
from result_backends.events import logger

#: Seconds before the same news is logged again.
_REPEAT_AFTER = 30.0


class TenantSpools(Protocol):
    """The spools of a project's tenants, which are replayed for as long as the public one is."""

    def start_spools(self, root: Path) -> None: ...

    def close_spools(self) -> None: ...


class Spool:
    """One that was not ``asked_for`` takes only the outcomes that a worker records."""

    def __init__(self, engine: Engine, asked_for: bool) -> None:
        self._engine = engine
        self.asked_for = asked_for
        self.tenants: TenantSpools | None = None
        self._replayer = PerProcess(partial(Replayer, self))
        #: Whether optional calls are dropped, and whether outcomes go straight to disk.
        self._down = UntilItAnswers(engine.outage)
        self._spooling = UntilItAnswers(engine.outage)
        #: When this process last spooled something, by ``monotonic``.
        self.put_at = -math.inf
        self._checked = self._had_entries = False
        self._logged_at: dict[str, float] = {}

    @cached_property
    def folder(self) -> Folder:
        """Found on first use, because a subclass's constructor may still be setting the store."""
        try:
            return folder_of(self._engine)
        except ConfigurationError as exc:
            if self.asked_for:
                raise
            return NoFolder(str(exc))

    def check(self) -> None:
        """Log once if the spool cannot be used, so that this shows before an outage does."""
        if self._checked or is_suspended():
            return
        self._checked = True
        try:
            if self.asked_for:
                self.folder.create()
            self.folder.check()
        except OSError as exc:
            self._log_unusable(exc)

    def has_entries(self) -> bool:
        with suppress(OSError):
            return not is_suspended() and self.folder.has_entries()
        return False

    def start(self) -> Replayer:
        """Replay in the background, from now until ``close``."""
        self.folder  # noqa: B018 (a bad setting is raised here, and not on the thread)
        return self._replayer.get()

    def close(self) -> None:
        if self.tenants:
            self.tenants.close_spools()
        if replayer := self._replayer.pop():
            replayer.stop()

    # Writes.

    def may_divert(self) -> bool:
        return self.asked_for or self._holds(self._spooling)

    def _holds(self, flag: UntilItAnswers) -> bool:
        """Only a probe ends an outage, since reads may work on a store that is full, or in a cache.

        Any success must do where a probe reaches one of several servers, or nobody is probing.
        """
        if flag.was_set_here() and self._replayer.peek() and not self._engine.store.traits.sharded:
            return True
        return flag.is_set()

    def takes_at_once(self, engine: Engine) -> bool:
        return self._holds(self._spooling) and (
            self.asked_for
            or (engine.options.need is Need.OUTCOME and not engine.settings.waits_for_ever())
        )

    def request(self, engine: Engine, operation: str, changes: Sequence[Change]) -> Writes:
        wanted = (self.asked_for or engine.options.need is Need.OUTCOME) and not is_suspended()
        if wanted and all(map(can_be_spooled, changes)):
            self.start()
            return SpooledWrites(engine, operation, changes, self)
        return Writes(engine, operation, changes)

    def put(self, changes: Sequence[Change]) -> None:
        try:
            self.folder.put(changes)
        except OSError as exc:
            self._log_unusable(exc)
            raise
        self.put_at = clock.monotonic()
        self.start().keep_alive = self
        self._down.set()
        self._spooling.set()
        name = self._engine.store.traits.name
        self._log(logging.WARNING, f"results wait in {self.folder.path} until {name} takes them")

    # Calls that a worker can do without.

    def store_is_down(self) -> bool:
        return self._holds(self._down) and not is_suspended()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Retry the block's call briefly. If it fails, the store is down until it answers."""
        try:
            yield
        except (BackendStoreError, BackendGetMetaError, ConfigurationError):
            self._down.set()
            self.start()
            self._log(logging.WARNING, "tasks run without STARTED and progress for now")

    # Replaying.

    def deliver(self) -> None:
        if self.has_entries():
            with suppress(BackendError, OSError):
                for _ in Replay(self._engine, self.folder).batches():
                    pass

    def forget(self, task_ids: Sequence[str]) -> None:
        for entry in self.folder.entries():
            with suppress(OSError, ValueError):
                if self.folder.read(entry)[0].task_id in task_ids:
                    self.folder.remove(entry)

    def replay(self, replayer: Replayer) -> None:
        """One pass of the background thread."""
        if is_suspended():
            return
        self.check()
        if self.tenants and not (replayer.stopping or isinstance(self.folder, NoFolder)):
            self.tenants.start_spools(self.folder.path.parent)
        waiting = self.has_entries()
        replayer.keep_alive = self if waiting else None
        is_down = self.store_is_down() or self._holds(self._spooling)
        if not (waiting or self._had_entries or (is_down and not replayer.stopping)):
            return
        replay, call = Replay(self._engine, self.folder), Call(self._engine, "replay")
        error: Exception | None = None
        try:
            # A probe reaches only one of several servers, so there the entries themselves tell.
            entries_tell = waiting and self._engine.store.traits.sharded
            if (waiting or is_down) and not entries_tell:
                replay.probe()
                self._down.clear()
                self._spooling.clear()
            if waiting:
                self._deliver(replay, replayer)
        except BackendError as exc:
            error = exc
            self._down.set()
            if waiting:
                self._spooling.set()
        except OSError as exc:
            error = exc
            self._log_unusable(exc)
        if replay.tally.keys() - {"left"}:
            level = logging.WARNING if "expired" in replay.tally else logging.INFO
            logger.log(level, "replayed the spool: %s", replay.summary())
        self._had_entries = self.has_entries()
        if self._engine.settings.on_event:
            backlog = self.folder.count() if error is None else self.folder.estimate()
            refused = replay.tally["refused"]
            call.finished(error, refused=refused, backlog=backlog.entries, backlog_age=backlog.age)

    def _deliver(self, replay: Replay, replayer: Replayer) -> None:
        with self.folder.turn() as alone:
            # On the way out it cannot leave its entries to another, who may be leaving too.
            for _ in replay.batches() if alone or replayer.stopping else ():
                if clock.monotonic() > replayer.stop_at:
                    break

    def _log_unusable(self, error: OSError) -> None:
        problem = self.folder.describe(error).removesuffix(".")
        self._log(logging.ERROR, f"{problem}. With no spool, a worker holds its task in an outage.")

    def _log(self, level: int, news: str) -> None:
        now = clock.monotonic()
        if now - self._logged_at.get(news, -math.inf) > _REPEAT_AFTER:
            self._logged_at[news] = now
            logger.log(level, "%s", news)


def folder_of(engine: Engine, directory: Path | None = None) -> Folder:
    """The store's own part of a spool."""
    store, settings = engine.store, engine.settings
    address, root = store.address(), directory or settings.spool
    if not isinstance(root, Path):
        if address is None:
            raise ConfigurationError(
                "the default spool needs a URL that says where the store is. For a store in "
                "memory or a ready client, name a directory that no other store uses."
            )
        root = _state_folder() / "spool"
    label = store.uri() + (settings.namespace and f" (namespace {settings.namespace})")
    return Folder(root / digest(address or label)[:32], label, settings.spool_max_bytes)


def _state_folder() -> Path:
    import platformdirs

    # With no home, older versions return a path that starts with "~", and newer ones raise.
    with suppress(RuntimeError):
        if (path := platformdirs.user_state_path("result-backends", appauthor=False)).is_absolute():
            return path
    raise ConfigurationError(
        "the default spool needs a home folder, and this user has none. Set HOME or "
        "XDG_STATE_HOME, or name a directory in the setting spool."
    )

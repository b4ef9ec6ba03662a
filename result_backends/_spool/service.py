"""``Spool`` decides which writes go to disk, and keeps track of whether the store is down."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from result_backends._engine.calls import Call
from result_backends._engine.changes import timed_as_known
from result_backends._engine.engine import Engine
from result_backends._engine.options import Need
from result_backends._engine.outage import UntilItAnswers
from result_backends._engine.requests import Writes
from result_backends._model import Change
from result_backends._runtime import clock
from result_backends._runtime.process import PerProcess
from result_backends._spool.entries import EntryFile, Owner, can_be_spooled, task_key
from result_backends._spool.folder import Folder, NoFolder
from result_backends._spool.forgetting import TaskIndex, wait_for_replay
from result_backends._spool.hooks import HOLD, TenantSpools, is_suspended
from result_backends._spool.locating import folder_of, learn_identity
from result_backends._spool.parcels import Parcel, Received
from result_backends._spool.replay import Replay, summary
from result_backends._spool.replayer import Replayer
from result_backends._spool.writes import SpooledWrites
from result_backends.errors import (
    BackendError,
    ConfigurationError,
    DecodeError,
    EncodeError,
    UnsupportedOperation,
)
from result_backends.events import logger

#: Seconds before the same news is logged again, or a store is asked again for its identity.
_REPEAT_AFTER = 30.0
#: A replay's attempt may connect, write, and then look for a lost reply. Each has a timeout.
_TIMEOUTS_IN_AN_ATTEMPT = 3
_OF_ANOTHER_LOGIN = (
    "results wait in {} for another login, which never reached its store. If they are this "
    "store's, deliver them with: result-backends spool --drain --any-login"
)


class Spool:
    """Implements ``Spooling``, whose methods say what each of these must do."""

    def __init__(self, engine: Engine, asked_for: bool) -> None:
        self._engine = engine
        self.asked_for = asked_for
        #: Whether new entries are named in the outbox, for a task system that copies them.
        self.is_copied = False
        self.tenants: TenantSpools | None = None
        self._replayer = PerProcess(partial(Replayer, self))
        #: Whether optional calls are dropped, and whether outcomes go straight to disk.
        self._down = UntilItAnswers(engine.outage)
        self._spooling = UntilItAnswers(engine.outage)
        self._checked = self._had_entries = False
        self._identity_due_at = -math.inf
        self._logged_at: dict[str, float] = {}

    @cached_property
    def folder(self) -> Folder:
        """Find the folder on first use, when a subclass's constructor has set the store up."""
        try:
            return folder_of(self._engine)
        except ConfigurationError as exc:
            if self.asked_for:
                raise
            return NoFolder(str(exc))

    @cached_property
    def _index(self) -> PerProcess[TaskIndex]:
        return PerProcess(partial(TaskIndex, self.folder))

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
        """Return whether an outage that set this flag still lasts.

        Only a probe ends one, since reads may work on a store that is full, or in a cache.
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
        """Write outcomes to disk, and count the store as down. Raises ``OSError``."""
        try:
            files = self.folder.put(list(map(self._as_entry, changes)))
            if self.is_copied:
                self.folder.outbox.add(files)
        except OSError as exc:
            self._log_unusable(exc)
            raise
        self._index.get().add(files)
        self.start().keep_alive = self
        self._down.set()
        self._spooling.set()
        name = self._engine.store.traits.name
        self._log(logging.WARNING, f"results wait in {self.folder.path} until {name} takes them")

    def _as_entry(self, change: Change) -> Change:
        """Return an outcome as it is spooled. It has the store's time, as our clock may be set."""
        if change.is_outcome and change.record.run:
            # No run is left to hear of a refusal, so only a final state refuses.
            change = change._replace(never=change.never & self._engine.settings.final_states)
        return timed_as_known(self._engine, change)

    def forget(self, task_ids: Sequence[str]) -> None:
        if is_suspended():
            return
        try:
            self._index.get().remove(task_ids)
        except OSError as exc:
            self._log_unusable(exc)
        seconds = _TIMEOUTS_IN_AN_ATTEMPT * self._engine.settings.attempt_timeout
        wait_for_replay(self.folder, task_ids, seconds)

    # Entries that must outlive this disk.

    def has_entries_of(self, task_id: str) -> bool:
        """Return whether a task has entries. It may miss what another process has just written."""
        with suppress(OSError):
            return bool(self._index.get().waiting(task_id))
        return False

    def uncopied_of(self, task_ids: Iterable[str]) -> dict[str, list[EntryFile]]:
        """Return the entries of each of these tasks that have no copy yet."""
        by_key: dict[str | None, list[EntryFile]] = {}
        for file in self.folder.uncopied():
            by_key.setdefault(file.task, []).append(file)
        return {task_id: by_key.get(task_key(task_id), []) for task_id in task_ids}

    def would_lose(self, task_id: str) -> list[EntryFile]:
        """Return a task's entries that would go with this disk. A named spool is trusted."""
        return [] if self.asked_for else self._index.get().waiting(task_id)

    def hold(self, task_id: str, hand_over: Callable[[list[Parcel]], bool] | None = None) -> None:
        """Wait until nothing of a task would be lost, or ``hand_over`` has taken what would."""
        while files := self.would_lose(task_id):
            if hand_over and hand_over(list(self.parcels_of(files))):
                for file in files:
                    self.folder.outbox.remove(file.name)
                return
            self._log(logging.WARNING, "tasks wait to be acknowledged until their results are safe")
            self._engine.sleep(HOLD)

    def parcels_of(self, files: Iterable[EntryFile]) -> Iterator[Parcel]:
        for file in files:
            try:
                yield Parcel(file.name, (self.folder.path / file.name).read_bytes())
            except FileNotFoundError:  # it has been delivered, or set aside
                self.folder.outbox.remove(file.name)

    def may_deliver(self, writer: Owner) -> bool:
        """Return whether another process's writes are meant for this store. This may ask it."""
        if not (self.folder.owner.may_deliver(writer) or self.folder.owner.identity):
            self._engine.run("replay", learn_identity, self._engine.store, self.folder)
        return self.folder.owner.may_deliver(writer)

    def receive(self, parcels: Iterable[Parcel], sender: Owner) -> bool:
        """Deliver another spool's entries, and return whether none is left.

        Their sender may know its store's identity where their writer did not.
        Raises ``BackendError`` if the store is down.
        """
        received = Received(self.folder, parcels)
        if (others := received.other_writers()) and any(map(self.may_deliver, [sender, *others])):
            received.owner = self.folder.owner.on_behalf_of(sender)
        with suppress(OSError):  # there is no place for a doubtful one
            for _ in Replay(self._engine, received).batches():
                pass
        return not received.left

    # Calls that a worker can do without.

    def store_is_down(self) -> bool:
        return self._holds(self._down) and not is_suspended()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (EncodeError, DecodeError, UnsupportedOperation):
            raise
        except BackendError:
            self._down.set()
            self.start()
            self._log(logging.WARNING, "tasks run without STARTED and progress for now")

    # Replaying.

    def deliver(self) -> None:
        if self.has_entries():
            self._make_pass(None)

    def replay(self, replayer: Replayer) -> None:
        """Do what is due on the background thread."""
        if is_suspended():
            return
        self.check()
        if not replayer.stopping:
            if self.tenants:
                self.tenants.start_spools(self.folder.waiting_stores())
            self._learn_identity()
        waiting = self.has_entries()
        replayer.keep_alive = self if waiting else None
        if waiting or self._had_entries or (self._is_down() and not replayer.stopping):
            self._make_pass(replayer)

    def _is_down(self) -> bool:
        return self._holds(self._down) or self._holds(self._spooling)

    def _learn_identity(self) -> None:
        """Ask for the store's identity, if entries are to carry it or may be known by it."""
        folder, store = self.folder, self._engine.store
        if clock.monotonic() < self._identity_due_at or self._is_down():
            return
        try:
            if folder.owner.login or folder.other_writers():
                learn_identity(store, folder)
                self._identity_due_at = math.inf
                if not all(writer.identity for writer in folder.other_writers()):
                    self._log(logging.WARNING, _OF_ANOTHER_LOGIN.format(folder.path))
        except Exception as exc:  # no call waits for this, so a failure starts no outage
            logger.debug("the store's identity is not known: %s", store.describe(exc))
            fault = store.classify(exc)
            if fault.broken:
                store.reset(exc)
            elif not fault.transient:
                self._identity_due_at = clock.monotonic() + _REPEAT_AFTER

    def _make_pass(self, replayer: Replayer | None) -> None:
        """Learn whether the store is back, deliver what waits, and report on it."""
        replay, call = Replay(self._engine, self.folder), Call(self._engine, "replay")
        waiting = self.has_entries()
        error: Exception | None = None
        try:
            # A probe reaches only one of several servers, so there the entries themselves tell.
            entries_tell = waiting and self._engine.store.traits.sharded
            if (waiting or self._is_down()) and not entries_tell:
                replay.probe()
                self._down.clear()
                self._spooling.clear()
            if waiting:
                self._deliver(replay, replayer)
        except BackendError as exc:
            error = exc
            self._identity_due_at = -math.inf  # a store may come back empty, with a new one
            self._down.set()
            if waiting:
                self._spooling.set()
        except OSError as exc:
            error = exc
            self._log_unusable(exc)
        if replay.counts.keys() - {"left"}:
            level = logging.WARNING if "expired" in replay.counts else logging.INFO
            logger.log(level, "replayed the spool: %s", summary(replay.counts))
        self._had_entries = self.has_entries()
        if self._engine.settings.on_event:
            backlog = self.folder.count() if error is None else self.folder.estimate()
            refused = replay.counts["refused"] + replay.counts["doubtful"]
            call.finished(error, refused=refused, backlog=backlog.entries, backlog_age=backlog.age)

    def _deliver(self, replay: Replay, replayer: Replayer | None) -> None:
        with self.folder.turn() as alone:
            # A caller who waits cannot leave the entries to another process, nor one that exits.
            for _ in replay.batches() if alone or not replayer or replayer.stopping else ():
                if replayer and clock.monotonic() > replayer.stop_at:
                    break

    def _log_unusable(self, error: OSError) -> None:
        problem = self.folder.describe(error).removesuffix(".")
        self._log(logging.ERROR, f"{problem}. With no spool, a worker holds its task in an outage.")

    def _log(self, level: int, news: str) -> None:
        now = clock.monotonic()
        if now - self._logged_at.get(news, -math.inf) > _REPEAT_AFTER:
            self._logged_at[news] = now
            logger.log(level, "%s", news)

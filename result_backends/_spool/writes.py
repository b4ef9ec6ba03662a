"""A write that goes to the spool when the store does not take it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEFLY, Need
from result_backends._engine.requests import SPOOLED, WriteResult, Writes
from result_backends._model import Change
from result_backends._spool.folder import Folder
from result_backends.errors import BackendError


class SpoolView(Protocol):
    """Lists what a write needs of its spool."""

    asked_for: bool

    @property
    def folder(self) -> Folder: ...

    def takes_at_once(self, engine: Engine) -> bool: ...

    def put(self, changes: Sequence[Change]) -> None: ...


class SpooledWrites(Writes):
    """Sends outcomes to the store, and to the disk once the store's retries have given up.

    The disk is one more thing that an attempt can try, so this needs no loop of its own.
    """

    def __init__(
        self, engine: Engine, operation: str, changes: Sequence[Change], spool: SpoolView
    ) -> None:
        super().__init__(engine, operation, changes)
        self._engine = engine
        self._spool = spool
        self._in_worker, self.need = self.need is Need.OUTCOME, Need.OUTCOME
        if spool.asked_for:
            self.attempt_limit = min(self.attempt_limit or self.settings.attempt_timeout, BRIEFLY)
        elif self.settings.waits_for_ever():
            self.need = Need.ESSENTIAL  # also through a fault that no setting retries
        #: The store's last error, once its retries have given up.
        self._gave_up: Exception | None = None
        self._disk_error: OSError | None = None
        self._spooled = 0
        self._interrupted = True

    def _to_disk(self) -> bool:
        return self._gave_up is not None or self._spool.takes_at_once(self._engine)

    def time_to_retry(self) -> float | None:
        usual = super().time_to_retry()
        if self.need is Need.ESSENTIAL or not self._spool.asked_for:
            return usual
        return BRIEFLY if usual is None else min(usual, BRIEFLY)

    def gives_up_at(self) -> float | None:
        return None if self._to_disk() else super().gives_up_at()

    def attempt(self) -> Any:
        if self.first_failure is None and self._to_disk():
            try:
                return self.to_each_change(self._put)
            except OSError as exc:
                self._disk_failed(exc)
        return super().attempt()

    def _put(self, changes: Sequence[Change]) -> list[WriteResult]:
        self._spool.put(changes)
        self._spooled += len(changes)
        return [SPOOLED] * len(changes)

    def _disk_failed(self, error: OSError) -> None:
        self._disk_error = error
        if self._in_worker:
            self.need, self.out_of_time = Need.ESSENTIAL, False  # it holds its task
        elif self._gave_up is not None:
            raise self._gave_up

    def next_delay(self, exc: Exception) -> float | None:
        if exc is self._gave_up and not self._in_worker:
            return None
        delay = super().next_delay(exc)
        if delay is None and self.is_stores_fault(exc):
            self._gave_up = exc
            return 0.0
        return delay

    def failure(self, exc: Exception) -> BaseException:
        self._interrupted = not (isinstance(exc, BackendError) or self.is_drivers(exc))
        return super().failure(exc)

    def abandon(self) -> None:
        """Spool a worker's outcome if something, such as a time limit, ends its wait."""
        if self._in_worker and self._interrupted:
            with suppress(OSError):
                self.to_each_change(self._put)

    def finished(self, exc: BaseException | None = None, **outcome: Any) -> None:
        if self._spooled and self.settings.on_event:
            backlog = self._spool.folder.estimate()
            outcome.update(spooled=self._spooled, backlog=backlog.entries, backlog_age=backlog.age)
        super().finished(exc, **outcome)

    def error(self, reason: str) -> BackendError:
        if self._disk_error is not None:
            reason += f"; {self._spool.folder.describe(self._disk_error)}"
        return super().error(reason)

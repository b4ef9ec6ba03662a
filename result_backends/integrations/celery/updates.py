"""The updates that came between two readings of a wait, from the journal, for ``on_message``."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress

from celery import states

from result_backends._engine import entries
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import OMITTED, PENDING, READY_STATES, STARTED, Record
from result_backends.errors import BackendError, ConfigurationError, DecodeError
from result_backends.events import logger
from result_backends.meta import TaskMeta, parts_of


class _Position:
    """Says how far one task's journal has been read."""

    def __init__(self) -> None:
        self.reader = Reader("wait")
        #: Updates that have been fetched, and are later than the last reading.
        self.ahead: deque[Record] = deque()


class Updates:
    """Finds the updates that a wait has skipped."""

    def __init__(self, engine: Engine) -> None:
        # Its calls are brief, since the wait must outlast an outage, and keep its own timeout.
        self._engine = engine.using(CallOptions(deadline=1.0))
        self._positions: defaultdict[tuple[str, int], _Position] = defaultdict(_Position)
        self._may_read = True

    def before(self, reading: TaskMeta) -> Iterator[TaskMeta]:
        """Yield the updates before this reading that the wait has not shown, the oldest first."""
        task_id, record, _, _ = parts_of(reading)
        if record is None or not self._may_read:
            return
        position = self._positions[task_id, record.first_token]
        try:
            self._fetch(record, position)
        except ConfigurationError as exc:
            logger.warning("on_message may miss updates: %s", exc)
            self._may_read = False
        except BackendError as exc:
            if not exc.transient:
                raise
        is_in_journal = any(update.token == record.token for update in position.ahead)
        while position.ahead and (
            is_in_journal or reading.ready or _is_older(position.ahead[0], record)
        ):
            update = position.ahead.popleft()
            if update.token == record.token:
                return
            # A ready state here is an earlier run's, and would end the wait.
            if update.state not in READY_STATES and update.payload != OMITTED:
                yield self._engine.meta(task_id, update)

    def _fetch(self, record: Record, position: _Position) -> None:
        engine, task_id = self._engine, record.task_id
        if any(update.token == record.token for update in position.ahead):
            return
        for span in engine.run("wait", journal_of(engine).ranges, [task_id]):
            if span.record.first_token == record.first_token:
                for stored in position.reader.rest(engine, span):
                    at, _, state, _, _, payload = entries.unpack(task_id, stored)
                    if state is not None and not self._is_tracking(task_id, state, payload):
                        update = record._replace(state=state, payload=payload, updated_at=at)
                        position.ahead.append(update._replace(token=stored.token, run=None))

    def _is_tracking(self, task_id: str, state: str, payload: bytes) -> bool:
        """Return whether ``history`` has kept this entry of a write that Celery never made."""
        if not (self._engine.settings.history and state in (PENDING, STARTED, states.IGNORED)):
            return False
        with suppress(DecodeError, ValueError):
            return self._engine.codec.result(task_id, payload) in (None, {})
        return False


def _is_older(update: Record, record: Record) -> bool:
    return update.updated_at <= record.updated_at

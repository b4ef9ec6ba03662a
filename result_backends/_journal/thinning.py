"""Removing old progress from the journal of a run that has ended."""

from __future__ import annotations

from result_backends._engine import entries
from result_backends._engine.engine import Engine
from result_backends._engine.options import OPTIONAL
from result_backends._engine.store import NEWEST_ENTRIES, StoredEntry
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import READY_STATES, RETRY
from result_backends._runtime.batching import Batcher, Waiting
from result_backends.errors import BackendError, DecodeError

#: Seconds that readers who follow a task have, to catch up with its last entries.
_AFTER = 2.0
_STEP = 1000


class Thinning:
    """Keeps a journal's items, its errors and its newest entries, and removes the rest."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine.using(OPTIONAL)
        self._batcher = Batcher("journals", self._thin_each, _AFTER)

    def add(self, task_id: str) -> None:
        self._batcher.add(task_id)

    def close(self) -> None:
        self._batcher.close()

    def _thin_each(self, batch: list[Waiting[str]]) -> bool:
        try:
            for task_id in {task_id: None for _, task_id in batch}:
                self._thin(task_id)
        except BackendError as error:
            return not error.transient
        return True

    def _thin(self, task_id: str) -> None:
        engine, journal = self._engine, journal_of(self._engine)
        for span in engine.run("history", journal.ranges, [task_id]):
            older = Reader("history").rest(engine, span._replace(last=span.last - NEWEST_ENTRIES))
            progress = [each._replace(data=b"") for each in older if _is_progress(task_id, each)]
            for at in range(0, len(progress), _STEP):
                engine.run("history", journal.remove, span.record, progress[at : at + _STEP])


def _is_progress(task_id: str, stored: StoredEntry) -> bool:
    try:
        state = entries.unpack(task_id, stored).state
    except DecodeError:
        return False
    return state is not None and state != RETRY and state not in READY_STATES

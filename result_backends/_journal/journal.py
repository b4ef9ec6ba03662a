"""Adding to a task's journal, and reading it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from result_backends._engine import notes
from result_backends._engine.engine import Engine
from result_backends._engine.requests import Step
from result_backends._engine.store import Stored, Tip
from result_backends._model import Note, TaskId, check_id
from result_backends.errors import BackendError, BackendStoreError, lacks_journal
from result_backends.meta import Entry

#: A page starts small, since entries may be large, and grows while it stays under so many bytes.
_FIRST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 16, 1024, 2**20


def require_journal(engine: Engine) -> None:
    if not engine.store.traits.journal:
        raise lacks_journal(engine.store.traits.name)


class _Append(Step[bool]):
    def __init__(self, engine: Engine, task_id: str, note: Note, fence: int | None) -> None:
        super().__init__(engine, "emit", partial(engine.store.append, task_id, note, fence))
        self._task_id = task_id

    def send(self) -> bool:
        return bool(self.batch[0](self.failures > 0))

    def error(self, reason: str) -> BackendError:
        error = BackendStoreError(self._task_id, "item", reason)
        error.outcome_unknown = self.in_doubt
        return error


def emit(
    engine: Engine,
    task_id: TaskId,
    value: object,
    fence: int | None = None,
    attempt: int | None = None,
) -> bool:
    task_id = check_id(task_id)
    require_journal(engine)
    payload = engine.codec.encode(task_id, value, None, None)
    note = notes.of_item(task_id, payload, attempt, engine.settings.journal_limit)
    return engine.finish(_Append(engine, task_id, note, fence))


class Reader:
    """A place in one task's journal."""

    def __init__(self, operation: str, after: int = 0) -> None:
        self._operation = operation
        self._page = _FIRST_PAGE
        self.after = after

    def page(self, engine: Engine, tip: Tip) -> list[Stored]:
        """The next entries. Call it while ``after < tip.last``."""
        after = max(self.after, tip.first - 1)
        last = min(tip.last, after + self._page)
        found = list(engine.run(self._operation, engine.store.entries, tip.record, after, last))
        self.after = last
        size = sum(len(entry.data) for entry in found)
        fits = _PAGE_BYTES * len(found) // size if size else _LARGEST_PAGE
        self._page = max(1, min(4 * self._page, fits, _LARGEST_PAGE))
        return found

    def rest(self, engine: Engine, tip: Tip) -> Iterator[Stored]:
        while self.after < tip.last:
            yield from self.page(engine, tip)


def history(engine: Engine, task_id: TaskId) -> list[Entry]:
    task_id = check_id(task_id)
    require_journal(engine)
    return [
        notes.entry(task_id, stored, engine.codec)
        for tip in engine.run("history", engine.store.tips, [task_id])
        for stored in Reader("history").rest(engine, tip)
    ]

"""Adding to a task's journal, and reading it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from result_backends._engine import entries
from result_backends._engine.engine import Engine
from result_backends._engine.requests import SingleStep
from result_backends._engine.store import Journal, JournalRange, StoredEntry
from result_backends._model import NewEntry, TaskId, check_id
from result_backends.codec.fields import field_text
from result_backends.errors import BackendError, BackendStoreError, lacks_journal
from result_backends.meta import Entry

#: A page starts small, since entries may be large, and grows while it stays under so many bytes.
FIRST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 16, 1024, 2**20


def journal_of(engine: Engine) -> Journal:
    """Return the store's journals, or raise ``UnsupportedOperation``."""
    if (journal := engine.store.journal) is None:
        raise lacks_journal(engine.store.traits.name)
    return journal


def next_page_size(last_size: int, last_page: Collection[bytes]) -> int:
    size = sum(map(len, last_page))
    fits = _PAGE_BYTES * len(last_page) // size if size else _LARGEST_PAGE
    return max(1, min(4 * last_size, fits, _LARGEST_PAGE))


class _Append(SingleStep[bool]):
    def __init__(self, engine: Engine, task_id: str, entry: NewEntry, if_run: int | None) -> None:
        super().__init__(engine, "emit", partial(journal_of(engine).append, task_id, entry, if_run))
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
    if_run: int | None = None,
    attempt: int | None = None,
    worker: str | None = None,
) -> bool:
    task_id = check_id(task_id)
    journal_of(engine)
    payload = engine.codec.encode(task_id, value, None, None)
    if worker and engine.codec.redacts:
        worker = engine.codec.redacted("worker", worker)
    entry = entries.for_item(
        task_id, payload, field_text(worker), attempt, engine.settings.journal_limit
    )
    return engine.finish(_Append(engine, task_id, entry, if_run))


class Reader:
    """Reads one task's journal in pages, from a place in it."""

    def __init__(self, operation: str, after: int = 0) -> None:
        self._operation = operation
        self._page = FIRST_PAGE
        self.after = after

    def page(self, engine: Engine, span: JournalRange) -> list[StoredEntry]:
        """Return the next entries. Call it while ``after < span.last``."""
        after = max(self.after, span.first - 1)
        last = min(span.last, after + self._page)
        found = list(
            engine.run(self._operation, journal_of(engine).entries, span.record, after, last)
        )
        self.after = last
        self._page = next_page_size(self._page, [entry.data for entry in found])
        return found

    def rest(self, engine: Engine, span: JournalRange) -> Iterator[StoredEntry]:
        while self.after < span.last:
            yield from self.page(engine, span)


def history(engine: Engine, task_id: TaskId) -> list[Entry]:
    task_id = check_id(task_id)
    return [
        entries.decode(task_id, stored, engine.codec)
        for span in engine.run("history", journal_of(engine).ranges, [task_id])
        for stored in Reader("history").rest(engine, span)
    ]

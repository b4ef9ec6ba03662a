"""A task's steps as bytes, and reading and adding them. docs/storage-format.md describes them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgpack

from result_backends._engine.engine import Engine
from result_backends._engine.requests import SingleStep
from result_backends._journal.journal import FIRST_PAGE, journal_of, next_page_size
from result_backends._model import NewStep, Record, digest
from result_backends.errors import BackendError, BackendStoreError, DecodeError


class StoredStep(NamedTuple):
    """Holds what one step has returned."""

    #: It tells apart the tasks that have one id, such as a Celery task and its replacement.
    scope: str
    attempt: int
    at: int
    name: str
    started_at: int
    payload: bytes


class Replays(NamedTuple):
    """Says which steps an attempt has replayed, by their keys."""

    scope: str
    attempt: int
    at: int
    keys: list[int]


class End(NamedTuple):
    """Says that a task has succeeded under an id that is used again, so that its steps are void."""

    scope: str
    attempt: int
    at: int
    #: The token of the write that must have been stored for this to hold, or else 0.
    token: int


Fact = StoredStep | Replays | End
_KINDS: dict[str, type[Fact]] = {"step": StoredStep, "replays": Replays, "end": End}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def key_of(scope: str, name: str) -> int:
    """Return the key of the step with this name."""
    return int(digest(f"{scope}\n{name}")[:16], 16) >> 1


def pack(fact: Fact) -> bytes:
    data: bytes = msgpack.packb([_NAMES[type(fact)], *fact], unicode_errors="surrogatepass")
    return data


def unpack(task_id: str, data: bytes) -> Fact:
    try:
        name, *fields = msgpack.unpackb(data, unicode_errors="surrogatepass")
        return _KINDS[name](*fields[: len(_KINDS[name]._fields)])
    except (TypeError, ValueError, KeyError):
        raise DecodeError(f"a step of {task_id!r} is damaged") from None


def each(engine: Engine, record: Record, operation: str) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the data of each of a record's steps, in no order."""
    cursor, most = None, 4 * FIRST_PAGE
    while True:
        page, cursor = engine.run(operation, journal_of(engine).steps, record, cursor, most)
        yield from page.items()
        if cursor is None:
            return
        most = next_page_size(most, page.values())


def read(engine: Engine, record: Record, operation: str) -> dict[int, bytes]:
    return dict(each(engine, record, operation))


class _Add(SingleStep[bytes | None]):
    def __init__(self, engine: Engine, record: Record, step: NewStep) -> None:
        super().__init__(engine, "step", partial(journal_of(engine).add_step, record, step))
        self._task_id = record.task_id

    def error(self, reason: str) -> BackendError:
        error = BackendStoreError(self._task_id, "step", reason)
        error.outcome_unknown = self.in_doubt
        return error


def add(engine: Engine, record: Record, step: NewStep) -> bytes | None:
    """Add a step as ``Journal.add_step`` does, with retries."""
    return engine.finish(_Add(engine, record, step))

"""Telling which PENDING tasks wait for a worker, and not merely for their turn in a workflow.

A later step's record stays as it is when the step is sent, so only the records before it can tell.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from result_backends._engine.engine import Engine
from result_backends._model import (
    ENDED_STATES,
    PENDING,
    SUCCESS,
    Record,
    root_of,
)
from result_backends._model.search import Search
from result_backends._model.unsent import workflow_time_of
from result_backends._search.filters import STEP, Selection
from result_backends._search.walking import walk
from result_backends._workflows import turns

#: For how many chords' callbacks one census reads the whole workflow.
MOST_CALLBACKS = 200
_OPERATION = "metrics"


class Queues:
    """Serves one census. It yields each queued task's name, and since when it has waited."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: The steps that may be callbacks and due, by id: since when, their root, their name, and
        #: what adds any countdown to the time of their sending.
        self._callbacks: dict[str, tuple[int, str, str | None, Callable[[int], int]]] = {}
        #: The roots of workflows that are seen to be under way, and so need not be read.
        self._busy: set[str] = set()

    def among(self, records: Sequence[Record]) -> Iterator[tuple[str | None, int]]:
        """Yield the queued tasks among these, but keep chords' callbacks for ``callbacks``."""
        self._busy.update(r.root_id for r in records if r.root_id and _is_under_way(r, ()))
        pending = [each for each in records if each.state == PENDING]
        ids = {p for each in pending if (p := each.parent_id) and workflow_time_of(each)}
        engine = self._engine
        # A scan may have cut a payload short.
        ids |= {each.task_id for each in pending if turns.is_in_chord(engine, each) is None}
        heads = engine.read_many(sorted(ids), _OPERATION, heads=True) if ids else {}
        for record in pending:
            since, parent = record.updated_at, heads.get(record.parent_id or "")
            due_at = partial(turns.due_at, engine, heads.get(record.task_id, record))
            has_turn = parent is not None and parent.state == SUCCESS
            if not workflow_time_of(record):
                yield record.name, due_at(since)  # and not created_at, which a rerun keeps
            elif parent and has_turn and turns.is_in_chord(engine, parent) is False:
                yield record.name, due_at(max(since, parent.updated_at))
            elif has_turn or not record.parent_id:
                self._callbacks[record.task_id] = since, root_of(record), record.name, due_at

    def callbacks(self) -> Iterator[tuple[str | None, int]]:
        """Yield the callbacks that wait for no member. A parent is only one of those."""
        due = (each for each in self._callbacks.values() if each[1] not in self._busy)
        for since, root_id, name, due_at in heapq.nsmallest(
            MOST_CALLBACKS, due, key=lambda each: each[0]
        ):
            workflow = Selection(Search(STEP, root_id=root_id))
            records = list(walk(self._engine, _OPERATION, workflow))
            succeeded = {r.task_id: r.updated_at for r in records if r.state == SUCCESS}
            others = (each for each in records if each.task_id not in self._callbacks)
            if succeeded and not any(_is_under_way(each, succeeded) for each in others):
                yield name, due_at(max(since, *succeeded.values()))


def _is_under_way(record: Record, succeeded: Collection[str]) -> bool:
    """Return whether a task runs, or has been sent."""
    if record.state == PENDING and workflow_time_of(record):
        return record.parent_id in succeeded
    return record.state not in ENDED_STATES

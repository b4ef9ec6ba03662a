"""Telling which PENDING tasks wait for a worker, and not merely for their turn in a workflow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, PENDING, Record
from result_backends._workflows import turns


def queued_among(engine: Engine, records: Iterable[Record]) -> Iterator[tuple[str | None, int]]:
    """Yield the name of each of these tasks that has been sent, and from when it is due."""
    pending = {each.task_id: each for each in records if each.state == PENDING}
    if cut_short := [each.task_id for each in pending.values() if each.payload == OMITTED]:
        heads = engine.read_many(cut_short, "metrics", heads=True)  # which a scan may not give
        pending |= {task_id: head for task_id, head in heads.items() if head.state == PENDING}
    for task_id, since in turns.sendings(engine, "metrics", pending.values(), {}).items():
        yield pending[task_id].name, turns.due_at(engine, pending[task_id], since)

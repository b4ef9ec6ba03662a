"""Telling which PENDING tasks wait for a worker, and not merely for their turn in a workflow."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, PENDING, Record
from result_backends._model.unsent import workflow_time_of
from result_backends._workflows import turns


def queued_among(engine: Engine, records: Iterable[Record]) -> Iterator[tuple[str | None, int]]:
    """Yield the name of each of these tasks that has been sent, and from when it is due."""
    pending = {each.task_id: each for each in records if each.state == PENDING}
    cut_short = [each.task_id for each in pending.values() if each.payload == OMITTED]  # by a scan
    pending |= {k: head for k, head in _heads(engine, cut_short).items() if head.state == PENDING}
    steps = filter(workflow_time_of, pending.values())
    witnesses = {step.task_id: turns.witness_of(engine, step) or "" for step in steps}
    heads = _heads(engine, set(filter(None, witnesses.values())))
    for task_id, record in pending.items():
        since: int | None = record.updated_at  # and not created_at, which a rerun keeps
        if task_id in witnesses:
            since = turns.sent_at(record, heads.get(witnesses[task_id]))
        if since is not None:
            yield record.name, turns.due_at(engine, record, max(since, record.updated_at))


def _heads(engine: Engine, ids: Collection[str]) -> Mapping[str, Record]:
    return engine.read_many(sorted(ids), "metrics", heads=True) if ids else {}

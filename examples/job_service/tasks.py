"""The Celery tasks: a run's three steps, and the sweep."""

# mypy: allow-untyped-decorators

from __future__ import annotations

import logging
from time import monotonic
from typing import Any

from celery import Task, chain
from celery.exceptions import Ignore, Reject

from result_backends import BackendError

from . import analysis, runs
from .app import app, store

logger = logging.getLogger(__name__)
#: Seconds between a step's reports, each of which is also its sign of life.
_REPORT_EVERY = 0.5


def _begin(task: Task) -> None:
    """Claim the step. One that is cancelled, failed, deleted or delivered twice does not run."""
    task_id = task.request.id
    try:
        known = store().get_task_meta(task_id).exists
        claimed = known and store().mark_as_started(task_id, {"progress": 0.0}, if_state="PENDING")
    except BackendError as exc:
        if exc.transient:
            raise Reject(str(exc), requeue=True) from exc  # it outlasted the store's retries
        raise
    if not claimed:
        raise Ignore


class _Progress:
    """Reports a step's progress. A refused report is how the step learns that it was ended."""

    def __init__(self, task: Task) -> None:
        self._task_id = task.request.id
        self._due = monotonic() + _REPORT_EVERY

    def __call__(self, fraction: float) -> None:
        if monotonic() >= self._due:
            progress = {"progress": round(fraction, 4)}
            if not store().mark_as_started(self._task_id, progress, if_state="STARTED"):
                raise Ignore
            self._due = monotonic() + _REPORT_EVERY


@app.task(name="parse", bind=True, throws=(ValueError,))
def parse(self: Task, text: str, column: str) -> list[float]:
    _begin(self)
    return analysis.read_column(text, column)


@app.task(name="resample", bind=True)
def resample(self: Task, values: list[float], resamples: int, seed: int) -> dict[str, float]:
    _begin(self)
    return analysis.bootstrap(values, resamples, seed, _Progress(self))


@app.task(name="report", bind=True)
def report(self: Task, estimate: dict[str, float], column: str) -> dict[str, Any]:
    _begin(self)
    return {**estimate, "summary": analysis.describe(column, estimate)}


@app.task(name="sweep", ignore_result=True)
def sweep() -> None:
    for task_id in runs.sweep():
        logger.warning("failed the stuck step %s", task_id)


def send(run_id: str, text: str, column: str, resamples: int, seed: int) -> None:
    steps = parse.s(text, column), resample.s(resamples, seed), report.s(column)
    ids = runs.task_ids(run_id)
    chain(step.set(task_id=ids[step.task]) for step in steps).apply_async()

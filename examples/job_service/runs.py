"""A run is a chain of steps. It has no record of its own, so it cannot disagree with theirs."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from result_backends import TaskMeta, Write

from . import config
from .app import store

STEPS = ("parse", "resample", "report")


class Abandoned(Exception):
    """The error of a step that will never run."""


@dataclass(frozen=True)
class Run:
    run_id: str
    steps: list[TaskMeta]

    @property
    def deciding_step(self) -> TaskMeta:
        """The first that has not succeeded. Final states never change, so neither will a run's."""
        return next((step for step in self.steps if step.status != "SUCCESS"), self.steps[-1])

    @property
    def status(self) -> str:
        step = self.deciding_step
        return "STARTED" if step.status == "PENDING" and step != self.steps[0] else step.status

    @property
    def open_steps(self) -> list[TaskMeta]:
        return [step for step in self.steps if step.exists and not step.ready]


def task_ids(run_id: str) -> dict[str, str]:
    return {step: f"{run_id}-{step}" for step in STEPS}


def run_id_of(task_id: str) -> str:
    return task_id.rpartition("-")[0]


def record_as_queued() -> str:
    """Record every step of a new run. Celery sends a later step only when its turn comes."""
    run_id = str(uuid.uuid4())
    store().store_many(
        Write(task_id, None, "PENDING", name=step, if_absent=True)
        for step, task_id in task_ids(run_id).items()
    )
    return run_id


def load(run_ids: Iterable[str]) -> list[Run]:
    """Those of the runs that exist, in one read."""
    ids = {run_id: task_ids(run_id).values() for run_id in run_ids}
    metas = store().get_many(task_id for steps in ids.values() for task_id in steps)
    found = (Run(run_id, [metas[task_id] for task_id in steps]) for run_id, steps in ids.items())
    return [run for run in found if run.steps[0].exists]


def newest(limit: int, cursor: str | None) -> tuple[list[Run], str | None]:
    page = store().list_tasks(name=STEPS[0], limit=limit, cursor=cursor)
    return load(run_id_of(step.task_id) for step in page.items), page.next_cursor


def end(run: Run, state: str, reason: str) -> None:
    """Give every open step this state. The store refuses any that has finished meanwhile."""
    result = Abandoned(reason) if state == "FAILURE" else reason
    store().store_many(Write(step.task_id, result, state) for step in run.open_steps)


def delete(run: Run) -> None:
    # The first step goes last, so that an interrupted deletion can be asked for again.
    for step in reversed(run.steps):
        store().forget(step.task_id)


def sweep() -> list[str]:
    """Fail the steps that are stuck, whose ids it returns, and end those that wait behind them."""
    stuck = store().fail_stuck(config.STUCK_AFTER)
    stuck += store().fail_stuck(config.QUEUED_AT_MOST, states="PENDING")
    # Look at every waiting step, not just behind those: whoever ended a run may have died half way.
    cursor = None
    while True:
        page = store().list_tasks(state="PENDING", limit=500, cursor=cursor)
        for run in load(run_id_of(step.task_id) for step in page.items if step.name in STEPS):
            if run.status in ("FAILURE", "REVOKED"):
                end(run, run.status, f"the step {run.deciding_step.name!r} ended in {run.status}")
        if not (cursor := page.next_cursor):
            return stuck

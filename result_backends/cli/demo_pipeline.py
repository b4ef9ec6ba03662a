"""The pipeline of ``demo --web``: a report whose pages are drawn side by side, and one fails."""

from __future__ import annotations

import random
import threading
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, PENDING, SUCCESS
from result_backends._model.unsent import run_of_step
from result_backends._runs import queued
from result_backends._runtime import clock
from result_backends.meta import EPOCH

_PAGES = 24


class _Step(NamedTuple):
    task_id: str
    job: Callable[..., Any]
    args: tuple[Any, ...] = ()


class Pipeline:
    """Runs stages in turn, and the steps of each side by side, as a chain with a chord would.

    ``submit(task_id, job, *args)`` runs a step on a thread, and returns its future.
    """

    def __init__(self, engine: Engine, submit: Callable[..., Any], over: threading.Event) -> None:
        self._engine, self._submit, self._lock = engine, submit, threading.Lock()
        faults = {random.randint(2, _PAGES)}

        def load_orders() -> int:
            over.wait(0.6)
            return 500 * _PAGES

        def draw_page(page: int) -> str:
            over.wait(random.uniform(0.1, 0.4))
            if page in faults:
                faults.clear()
                raise TimeoutError(f"the chart service did not answer for page {page}")
            return f"page-{page}.pdf"

        def merge_pages() -> str:
            over.wait(0.5)
            return "report.pdf"

        def mail_report() -> str:
            over.wait(0.3)
            return "sent to 3 people"

        def step(job: Callable[..., Any], *args: Any) -> _Step:
            job.__module__, job.__qualname__ = "report", job.__name__
            return _Step(str(uuid.uuid4()), job, args)

        pages = [step(draw_page, page) for page in range(1, _PAGES + 1)]
        self._stages = [[step(load_orders)], pages, [step(merge_pages)], [step(mail_report)]]
        self._stage_of = {s.task_id: n for n, stage in enumerate(self._stages) for s in stage}
        self.task_ids = list(self._stage_of)
        self._sent_at = clock.now()
        self._next_stage = 1

    def start(self) -> None:
        """Store every step as PENDING, and run the first."""
        pending, links = [], dict[str, str]()
        for stage in self._stages:
            for task_id, job, _ in stage:
                fields = {**links, "queue": "reports", "extra": self._turn(task_id)}
                name = f"report.{job.__name__}"
                pending.append(queued.unsent(self._engine, task_id, name, self._sent_at, fields))
            links = {"root_id": self.task_ids[0], "parent_id": stage[-1].task_id}
        self._engine.write_many(pending, "store_pending")
        self._run(*self._stages[0])

    def resume(self, task_id: str) -> None:
        """Run a failed step again, and make those after it wait."""
        number = self._stage_of[task_id]
        later = self._engine.read_many(self._after(number), "retry", heads=True)
        failed = [head for head in later.values() if head.state == FAILURE]
        again = [queued.unsent_again(self._engine, h, self._turn(h.task_id)) for h in failed]
        self._engine.write_many(again, "retry")
        self._run(next(step for step in self._stages[number] if step.task_id == task_id))

    def _turn(self, task_id: str) -> dict[str, bool]:
        """Return the extra of a step's PENDING. A stage of several steps is a chord's header."""
        number = self._stage_of[task_id]
        stages = {"in_chord": number, "after_chord": max(0, number - 1)}
        return {name: True for name, each in stages.items() if self._stages[each][1:]}

    def _after(self, number: int) -> list[str]:
        return [task_id for task_id, stage in self._stage_of.items() if stage > number]

    def _run(self, step: _Step) -> None:
        future = self._submit(step.task_id, step.job, *step.args)
        future.add_done_callback(lambda _: self._go_on(self._stage_of[step.task_id]))

    def _go_on(self, number: int) -> None:
        """Start the next stage if this one has succeeded, or end the rest if it has not."""
        engine = self._engine
        with self._lock:
            metas = engine.states([step.task_id for step in self._stages[number]], "get_many")
            if self._next_stage != number + 1 or not all(meta.ready for meta in metas.values()):
                return
            if stopped := [meta for meta in metas.values() if meta.status != SUCCESS]:
                self._end_after(number, stopped[0].status, f"{stopped[0].task_id} did not succeed")
                return
            self._next_stage += 1
            self._follow(max(metas.values(), key=lambda meta: meta.updated_at or EPOCH).task_id)
        for stage in self._stages[number + 1 : number + 2]:
            for step in stage:
                self._run(step)

    def _follow(self, parent_id: str) -> None:
        """Name the step that has ended last as the parent of those that it sends."""
        number, engine = self._stage_of[parent_id] + 1, self._engine
        terms = changes.Terms({"parent_id": parent_id})
        if len(self._stages[number - 1]) > 1:
            (step,) = self._stages[number]
            change = changes.state(
                engine, step.task_id, None, PENDING, if_state=PENDING, terms=terms
            )
            engine.write(change, "store_pending")

    def _end_after(self, number: int, state: str, reason: str) -> None:
        engine, error = self._engine, RuntimeError(reason)
        terms = changes.Terms({"run": run_of_step(self._sent_at, clock.now())})
        ends = [
            changes.state(engine, task_id, error, state, if_state=PENDING, terms=terms)
            for task_id in self._after(number)
        ]
        engine.write_many(ends, "store_result")

"""The rules for steps, which hold between what runs call, what is stored and what they get."""

import itertools
import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from tests.simulation import internals
from tests.simulation.lives import Life, LivesModel
from tests.simulation.model import Run


@dataclass(eq=False)
class Step:
    """One call of ``step``."""

    run: Run
    name: str
    began_at: float
    #: What its function returns, which no other does.
    value: str
    #: The life in which its function began.
    called_in: Life | None = None
    #: Where and when the store took that value.
    life: Life | None = None
    stored_at: float = math.inf

    def __str__(self):
        return f"step {self.name} of {self.run.name}"


class StepRules(LivesModel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._step_numbers = itertools.count(1)
        #: The steps by their values, and those that each run has begun.
        self._steps, self._steps_of = {}, defaultdict(list)
        #: By life and name: the step that was last stored.
        self._stored_steps = {}
        #: The ids of the tasks whose function has returned, but for those of ``once``.
        self._succeeded = set()
        #: The runs that are within ``step``.
        self._stepping = set()

    @contextmanager
    def stepping(self, run, name):
        """Hear of a call of ``step``, which lasts for the block."""
        step = Step(run, name, self._world.time, f"{name} {next(self._step_numbers)}")
        self._steps[step.value] = step
        self._steps_of[run].append(step)
        self._stepping.add(run)
        try:
            yield step
        finally:
            self._stepping.remove(run)

    def function_returned(self, run):
        if run.kind != "once":
            self._succeeded.add(run.task_id)

    def _write_of(self, sent):
        """Count the PENDING by which a step gets a record as the sender's, which it stands for."""
        write = super()._write_of(sent)
        if write.state == "PENDING" and write.act in self._stepping:
            write.act = self.new_act("step", write.act.process, sent.task_id)
        return write

    def _check_age(self, task_id, outcome, text):
        """Pass over a record that a step has made, which may be of the outcome's own sending."""
        creator = self._accepted_writes[task_id][0].act
        if not (creator and creator.kind == "step"):
            super()._check_age(task_id, outcome, text)

    def step_called(self, step):
        """Hear that a step's function begins."""
        run = step.run
        self._log("step called", step)
        step.called_in = self.life_of(run.task_id)
        old = self._stored_steps.get((step.called_in, step.name))
        if old is None or self._may_be_void(run.task_id):
            return
        excuse = old.stored_at >= step.began_at and "raced step"
        self.check("step replay", False, f"{step} was called, though {old} is stored", excuse)

    def sending_step(self, task_id, thread, apply):
        step = self._steps_of[thread.act][-1]

        def land():
            life, run = self.life_of(task_id), step.run
            is_new = apply()
            if run.claims and not self.holds_record(run):
                self.check("step fence", not is_new, f"{step} was stored without its claim")
            if not is_new:
                return
            self._log("step stored", f"{task_id}: {step}")
            self.check("step end", life, f"{step} was stored without a record")
            if step.called_in and step.called_in.was_forgotten:
                excuse = "repeated" if self._has_come_back(life) else None
                may_expire = self._features.expires is not None and not run.claims
                excuse = excuse or (may_expire and "unnoticed forget")
                self.check("step end", False, f"{step} outlived a forget", excuse)
            if not self._may_be_void(task_id):
                old = self._stored_steps.get((life, step.name))
                self.check("step value", not old, f"{step} replaced {old}")
            step.life, step.stored_at = life or Life(), self._world.time
            self._stored_steps[step.life, step.name] = step

        return land

    def step_returned(self, step, value):
        source, run = self._steps[value], step.run
        self._log("step done" if source is step else "step replayed", f"{step} got {source}")
        self.checked["step replay"] += source is not step
        self.check("step value", source.name == step.name, f"{step} got {source}")
        if source.life is None:
            old = self._stored_steps.get((self.life_of(run.task_id), step.name))
            self.check("step value", not old, f"{step} got {source}, and not {old}")
        self.check("step stored", source.life, f"{step} got {source}, which was not stored")
        if source.life:
            is_over = source.life.ended_at < run.began_at or self._is_void(source, run)
            self.check("step end", not is_over, f"{step} got {source}, of an earlier use")

    def step_refused(self, step):
        """Hear that a run has been told to stop. If it is Celery's, it owes no outcome then."""
        self._log("step refused", step)
        self.life_of(step.run.task_id)  # which notices an expiry
        self.looked(step.run, True)
        step.run.was_stopped = True
        step.run.accounted_for |= step.run.kind == "celery"

    def _deleted_by(self, task_id, delete):
        if life := self._lives.get(task_id, [None])[-1]:
            life.was_forgotten |= task_id in self.stored
        super()._deleted_by(task_id, delete)
        is_left = internals.has_steps_in_memory(task_id)
        self.check("step end", not is_left, "steps outlived a forget")

    def _has_come_back(self, life):
        return bool(life) and any(write.is_repeated for write, _ in life.writes)

    def _may_be_void(self, task_id):
        """Return whether a SUCCESS that is not final may have ended a use of the id."""
        if "SUCCESS" in self._features.final_states:
            return False
        return task_id in self._succeeded

    def _is_void(self, step, later_run):
        """Return whether the step's run had ended its id's use in peace, before another began."""
        run = step.run
        if not self._may_be_void(run.task_id) or run.acknowledged_at >= later_run.began_at:
            return False
        has_succeeded = any(w.run is run and w.state == "SUCCESS" for w, _ in step.life.writes)
        return has_succeeded and self._network.hindered_until(run.process) < run.began_at

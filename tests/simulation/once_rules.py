"""The rules for ``once``, which hold between a key's callers and its record."""

import math
from dataclasses import dataclass, field

from tests.simulation.lives import Life, LivesModel


@dataclass(eq=False)
class Call:
    """One call of a function under ``once``."""

    task_id: str
    argument: int
    began_at: float
    #: The record's life as the call began, and the arguments that it had been claimed with.
    life: Life | None
    claimed_with: set
    #: What stands for it in the model: one run as it begins, and another for each claim.
    runs: list = field(default_factory=list)
    #: The run that has called the function.
    runner: object = None

    def __str__(self):
        return f"the call of {self.runs[0].name}"


class OnceRules(LivesModel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        #: The call of each run of ``once``.
        self._calls = {}

    def new_call(self, process, task_id, argument):
        life = self.life_of(task_id)
        claimed_with = self._arguments(write for write, _ in life.writes) if life else set()
        call = Call(task_id, argument, self._world.time, life, claimed_with)
        self._add_run(call, process)
        return call

    def next_claim(self, run):
        """Hear that a call tries to claim its task. Return the run that stands for it from now."""
        run.ended = True
        claim = self._add_run(self._calls[run], run.process)
        if runner := self._calls[run].runner:
            claim.name = runner.name  # which is its value
        self._log("claim", f"by {self._calls[run]}, as {claim.name}")
        return claim

    def _add_run(self, call, process):
        run = self.new_run("once", process, call.task_id, claims=True, leased=True)
        call.runs.append(run)
        self._calls[run] = call
        return run

    def _arguments(self, writes):
        return {self._calls[write.run].argument for write in writes if write.run}

    def function_called(self, call):
        may_go_on = not call.runner or call.runner.was_stopped
        self.check("key call", may_go_on, f"{call} ran its function twice")
        call.runner = call.runs[-1]

    def _has_landed(self, life, write):
        super()._has_landed(life, write)
        if not (call := self._calls.get(write.run)):
            return
        earlier = [each for each, _ in life.writes[:-1]]
        others = self._arguments(earlier) - {call.argument}
        self.check("key conflict", not others, f"{write} landed on a record of other arguments")
        if write.state != "SUCCESS":
            return
        values = [each for each in earlier if each.state == "SUCCESS"]
        self.check("key value", not values, f"{write} is its record's second value")
        runs = [each.run for each in earlier]
        since = runs[runs.index(call.runner) :] if call.runner in runs else runs
        later = [run for run in since if run and run not in call.runs and run.entered_at < math.inf]
        excuse = write.run is not call.runner and "second claim"
        self.check("key fence", not later, f"{write} landed after another had run", excuse)

    def _sources(self, call, state, text):
        """Return the calls whose outcome, with this text, the record has shown during this one."""
        writes = self.writes_since(call.task_id, call.began_at)
        calls = [self._calls[write.run] for write in writes if write.run and write.state == state]
        return [each for each in calls if each.runner and each.runner.name == text]

    def call_returned(self, call, value):
        self._log("value", f"{call} got that of {value}")
        sources = self._sources(call, "SUCCESS", value)
        text = f"{call} got the value of {value}"
        self.check("key value", sources, f"{text}, which its record did not have")
        if call.runner and call.runner.name == value:
            self.check("key fence", sources, f"{text}, which was refused")
        elif call.runner:
            self.checked["key fence"] += 1
        is_own = all(source.argument == call.argument for source in sources)
        self.check("key conflict", is_own, f"{text}, which had other arguments")

    def call_failed(self, call, text):
        """Hear that a call has raised the error of a function."""
        self._log("error", f"{call} got that of {text}")
        if call.runner and call.runner.name == text:
            return
        landings = [each for life in self._lives[call.task_id] for each in life.writes]
        news = [w.run for w, at in landings if w.state == "FAILURE" and at >= call.began_at]
        sources = [each for each in self._sources(call, "FAILURE", text) if {*each.runs} & {*news}]
        self.check("key error", sources, f"{call} got the old error of {text}")
        is_own = all(source.argument == call.argument for source in sources)
        self.check("key conflict", is_own, f"{call} got the error of other arguments")

    def call_conflicted(self, call):
        self._log("conflict", call)
        lives = [life for life in self._lives[call.task_id] if life.ended_at >= call.began_at]
        others = self._arguments(w for life in lives for w, _ in life.writes) - {call.argument}
        self.check("key conflict", others, f"{call} got KeyConflict for no reason")

    def call_gave_up(self, call, error):
        """Hear that a call has found its task cancelled, or has waited for too long."""
        self._log("gave up", f"{call}, with {error}")
        if call.life and call.life is self.life_of(call.task_id):
            if any(write.state == "REVOKED" for write, _ in call.life.writes):
                return  # every caller is told of a cancellation
            others = call.claimed_with - {call.argument}
            self.check("key conflict", not others, f"{call} got {error} for other arguments")

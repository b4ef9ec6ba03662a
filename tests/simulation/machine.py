"""The state machine that chooses the features and the moves, and the search that runs it."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, stateful
from hypothesis import strategies as st
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.conjecture.providers import HypothesisProvider

from tests.simulation.actors import RUNNERS, Features
from tests.simulation.fleet import Fleet
from tests.simulation.moves import CHOICES, MOVES, OPTIONAL, make_move
from tests.simulation.resuming import ONCE, Resuming
from tests.simulation.resuming_moves import RESUMING_MOVES
from tests.simulation.simulation import MEMORY, PROCESSES, Simulation

_RULES_IN_A_RUN = 30
_MOST_MOVES_IN_A_RULE = 10
#: As ``runners``, this stands for the simulation of whole workers.
FLEET = ("fleet",)
_SWITCHES = "history", "heartbeat", "track_started", "record_pending", "tiers", "offload"


def _subsets(names):
    return [each for count in range(len(names) + 1) for each in combinations(names, count)]


#: What each field of ``Features`` is chosen from. A value that comes twice is twice as likely.
_FEATURES = {
    "runners": [
        *[(kind,) for kind in RUNNERS],
        ("celery",),
        ("celery",),
        RUNNERS[:-1],
        RUNNERS,
        FLEET,
        FLEET,
    ],
    "final_states": [
        ("SUCCESS",),
        ("SUCCESS", "FAILURE", "REVOKED"),
        ("SUCCESS", "REVOKED"),
        (),
    ],
    "spool": ["named", "off", "default", "named"],
    "expires": [86400, None, 20],
    "skews": [(0, 0, 0, 0), (0, 0, 0, 0), (0, 0.3, -0.3, 1), (-3, 3, 2, 0)],
    "switches": _subsets(_SWITCHES),
}
_features = st.builds(Features, **{k: st.sampled_from(v) for k, v in _FEATURES.items()})
_left_out = st.sampled_from(_subsets(OPTIONAL))
_moves = st.lists(
    st.binary(min_size=CHOICES, max_size=CHOICES), min_size=1, max_size=_MOST_MOVES_IN_A_RULE
)


class RuleBroken(AssertionError):
    """Its message is the trace of the run."""


@dataclass
class Report:
    runs: int = 0
    steps: int = 0
    events: Counter = field(default_factory=Counter)
    checked: Counter = field(default_factory=Counter)
    excused: Counter = field(default_factory=Counter)
    #: For each kind of violation: in how many runs it came, after how many steps of the search it
    #: first did, and the shortest trace that leads to it. Each excuse has a trace too.
    counts: Counter = field(default_factory=Counter)
    first_at: dict = field(default_factory=dict)
    traces: dict = field(default_factory=dict)

    def add(self, simulation, steps):
        self.runs += 1
        self.steps += steps
        self.events += simulation.events
        self.checked += simulation.model.checked
        self.excused += simulation.model.excused
        for kind in (violations := _violations_in(simulation)):
            self.counts[kind] += 1
            self.first_at.setdefault(kind, self.steps)
        for kind in (*violations, *simulation.model.excused):
            if kind not in self.traces or len(simulation.trace) < len(self.traces[kind]):
                self.traces[kind] = simulation.trace


def _violations_in(simulation):
    """Return each kind of violation: its words, less the runs' numbers and the processes' names."""
    particulars = rf"(?<=run) \d+|\b({'|'.join(PROCESSES)})('s)? "
    return {re.sub(particulars, "", str(each)) for each in simulation.model.violations}


class Machine(stateful.RuleBasedStateMachine):
    """It has one rule for all moves, since Hypothesis cannot give its rules weights."""

    def __init__(self, store, report, stop_at, fixed):
        super().__init__()
        self._store, self._report, self._stop_at = store, report, stop_at
        self._fixed = fixed
        self._sim, self._left_out, self._steps = None, (), 0

    @stateful.initialize(features=_features, left_out=_left_out)
    def boot(self, features, left_out):
        self._left_out = left_out
        features = replace(features, **self._fixed)
        if features.resumes:
            takes_no_steps = features.runners in (FLEET, ("plain",))
            runners = ONCE if takes_no_steps else features.runners
            self._sim = Resuming(replace(features, runners=runners), self._store)
        elif features.runners != FLEET:
            self._sim = Simulation(features, self._store)
        elif self._store.contents:
            self._sim = Fleet(features, self._store)
        else:  # no lease would lapse
            self._sim = Simulation(replace(features, runners=("celery",)), self._store)
        self._sim.boot()

    @stateful.rule(moves=_moves)
    def move(self, moves):
        """Make several, since choosing a rule takes longer than most moves do."""
        with self._sim.reporting_errors():
            for dice in moves:
                if isinstance(self._sim, Fleet):
                    self._steps += self._sim.make_move(dice)
                else:
                    choice = RESUMING_MOVES if self._sim.features.resumes else MOVES
                    self._steps += make_move(self._sim, dice, self._left_out, choice)

    def teardown(self):
        if (sim := self._sim) is None:
            return
        try:
            if sys.exception():  # Hypothesis has abandoned the run, or it has failed
                return
            with sim.reporting_errors():
                sim.finish()
        finally:
            sim.close()
        self._report.add(sim, self._steps)
        if self._stop_at and any(re.match(self._stop_at, kind) for kind in _violations_in(sim)):
            raise RuleBroken("\n".join(sim.trace))


def search(seed, runs, report, store=MEMORY, stop_at=None, shrink=False, **fixed):
    """Make so many runs, and add them to the report. Keywords fix the features that they name.

    If a violation matches the pattern ``stop_at``, raise ``RuleBroken``. With ``shrink``, its run
    is first made as short as Hypothesis can.
    """
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=_RULES_IN_A_RUN,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    machine = hypothesis.seed(seed)(partial(Machine, store, report, stop_at, fixed))
    with pytest.MonkeyPatch.context() as patch:
        # Two runs in three would be near copies of an earlier one, and no setting turns that off.
        patch.setattr(ConjectureRunner, "generate_mutations_from", lambda *_: None, raising=False)
        # It would also draw constants from whatever modules other tests have loaded.
        patch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None)
        stateful.run_state_machine_as_test(machine, settings=settings)
    return report

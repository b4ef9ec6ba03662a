"""The simulation in which tasks take steps, or run under ``once``. All other moves go on too."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from result_backends import KeyConflict, TaskRevoked, WaitTimeout, current_task
from tests.simulation import internals
from tests.simulation.actors import STORE_ERRORS, Actor, Again
from tests.simulation.model import LEASE
from tests.simulation.once_rules import OnceRules
from tests.simulation.simulation import Simulation
from tests.simulation.step_rules import StepRules

#: As ``runners``, this has every task run under ``once``.
ONCE = ("once",)
#: The orders that take an attempt's next step. A slow one lasts until the run's next order.
STEP_ORDERS = "take a step", "take a slow step", "fail a step"
_STEP_NAMES = "xyz"
#: Seconds after which a caller gives up on a store whose leases do not lapse in virtual time.
_LONGEST_WAIT = 5 * LEASE


class _StepFailed(Exception):
    """The error of a step's function."""


class _Interrupted(BaseException):
    """It ends a runner as Ctrl-C does, with no outcome."""


class _ResumingModel(StepRules, OnceRules):
    pass


class _ResumingActor(Actor):
    def __init__(self, *args):
        super().__init__(*args)
        #: For each run: the steps that its attempt has yet to take.
        self._steps_left = {}

    def call(self, call, timeout):
        name, key = call.task_id.split(":")
        model = self._model

        @self.backend.once(key=lambda key, argument: key, name=name, lease=LEASE, timeout=timeout)
        def function(key, argument):
            model.function_called(call)
            try:
                return self._function(current_task().progress, current_task())
            except Again:
                raise _Interrupted from None

        try:
            value = function(key, call.argument)
        except KeyConflict:
            model.call_conflicted(call)
        except (TaskRevoked, WaitTimeout) as error:
            model.call_gave_up(call, type(error).__name__)
        except (*STORE_ERRORS, _Interrupted):
            pass
        except ValueError as error:
            model.call_failed(call, str(error))
        else:
            model.call_returned(call, value.strip())
        self._run.ended = True

    def _function(self, progress, task):
        self._steps_left[self._run] = [] if self._run.kind == "plain" else list(_STEP_NAMES)
        value = super()._function(progress, task)
        self._model.function_returned(self._run)
        return value

    def _next_order(self):
        order = None
        while (order := order or super()._next_order()) in STEP_ORDERS:
            order = self._take_step(order) if self._steps_left[self._run] else None
        return order

    def _take_step(self, order):
        """Take the attempt's next step. Return the order that has ended a slow one."""
        model, left, wait = self._model, self._steps_left[self._run], super()._next_order
        next_order = None

        def function():
            nonlocal next_order
            model.step_called(step)
            if order == "fail a step":
                raise _StepFailed
            if order == "take a slow step":
                next_order = wait()
            return step.value

        with model.stepping(self._run, left[0]) as step, suppress(*STORE_ERRORS, _StepFailed):
            try:
                model.step_returned(step, current_task().step(step.name, function))
                del left[0]
            except TaskRevoked:
                model.step_refused(step)
        return next_order


class Resuming(Simulation):
    _actor_class = _ResumingActor

    def __init__(self, features, store):
        super().__init__(features, store)
        self._stack.enter_context(internals.hearing_of_claims(self._claiming))

    def _new_model(self):
        features = self.features
        if features.runners == ONCE:  # whose FAILURE gives way, whatever the settings say
            final_states = tuple(each for each in features.final_states if each != "FAILURE")
            features = replace(features, final_states=final_states)
        return _ResumingModel(self.world, self.network, features, self._note, exists=self._exists)

    def _exists(self, task_id):
        return not self._store.contents or internals.is_in_memory(task_id)

    def _claiming(self):
        thread = self.world.thread
        thread.act = self.model.next_claim(thread.act)

    def start(self, name, kind, task_id):
        if kind == "once":
            self.call(name, task_id)
        else:
            super().start(name, kind, task_id)

    def call(self, name, task_id, argument=0, timeout=None):
        actor = self.actors[name]
        timeout = timeout or (None if self._store.contents else _LONGEST_WAIT)
        call = self.model.new_call(actor.process, task_id, argument)
        text = f"{task_id} with {argument} and timeout {timeout} on {name}, as {call.runs[0].name}"
        self._move("call", text)
        self._start(call.runs[0], partial(actor.call, call, timeout))

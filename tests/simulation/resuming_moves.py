"""The moves of steps and of ``once``, which come among all those of ``moves.py``."""

from tests.simulation.model import LEASE, TASK_IDS
from tests.simulation.moves import MOVES, Impossible, likely_id, maybe_fault, weighs
from tests.simulation.network import FAULTS
from tests.simulation.resuming import ONCE, STEP_ORDERS
from tests.simulation.simulation import WORKERS

RESUMING_MOVES = list(MOVES)
_STEP, _SLOW_STEP, _ = STEP_ORDERS


def _tell(sim, run, *orders):
    """Give each order, if the run is ready for one by then."""
    for order in orders:
        if run in sim.waiting_runs():
            sim.tell(run, order)


def _run(sim, choose):
    """Choose a run that waits for an order. If there is none, start one."""
    if not sim.waiting_runs():
        unfinished = [each for each in TASK_IDS if not sim.model.is_ready(each)]
        _run_again(sim, choose, choose(unfinished[:1]), WORKERS)
    return choose(sim.waiting_runs()[::-1])


def _run_again(sim, choose, task_id, names):
    name, kind = choose(sim.awake(names)), choose(sim.features.runners)
    if kind != "celery":
        sim.start(name, kind, task_id)
        return
    if not any(message.task_id == task_id for message in sim.broker.queued):
        if delivered := [each for each in sim.broker.delivered if each.task_id == task_id]:
            sim.redeliver(delivered[-1])
        else:
            sim.send(task_id)
    if queued := [message for message in sim.broker.queued if message.task_id == task_id]:
        sim.receive(name, queued[-1])


def _step_in_latest(sim, task_id, *orders):
    runs = [run for run in sim.waiting_runs() if run.task_id == task_id]
    if runs:
        _tell(sim, max(runs, key=sim.model.runs.index), _STEP, *orders)


@weighs(14, RESUMING_MOVES)
def take_step(sim, choose):
    run, order = _run(sim, choose), choose([_STEP] * 3 + [*STEP_ORDERS])
    with maybe_fault(sim, choose, run.process.name):
        sim.tell(run, order)


@weighs(8, RESUMING_MOVES)
def go_on(sim, choose):
    """End an attempt after a step, and let the next one come to that step."""
    run = _run(sim, choose)
    ending = choose(["retry", "retry", "fail", "fail", "succeed", "kill", "forget", "expire"])
    _tell(sim, run, _STEP)
    if ending == "kill":
        sim.kill(run.process.name)
        sim.pass_time(LEASE + 1)
    else:
        _tell(sim, run, "fail" if ending in ("forget", "expire") else ending)
        sim.pass_time(21 if ending == "expire" else 1.5)
    if ending == "forget":
        sim.forget("operator", run.task_id)
    if run not in sim.waiting_runs():
        _run_again(sim, choose, run.task_id, WORKERS)
    _step_in_latest(sim, run.task_id, _STEP)


@weighs(5, RESUMING_MOVES)
def take_over(sim, choose):
    """Stop a worker within a step for longer than its lease, and run its task on the other."""
    run = _run(sim, choose)
    name = run.process.name
    _tell(sim, run, _SLOW_STEP)
    sim.pause_or_resume(name)
    sim.pass_time(LEASE + 1)
    _run_again(sim, choose, run.task_id, [each for each in WORKERS if each != name])
    if orders := choose([(), ("look",), ("succeed",), ("succeed",), ("fail",), ("retry",)]):
        _step_in_latest(sim, run.task_id, *orders)
    sim.pause_or_resume(name)
    _tell(sim, run, choose(["succeed", "succeed", "fail", _STEP]))


@weighs(2, RESUMING_MOVES)
def lose_answer(sim, choose):
    """Let a step leave just before an outage that outlasts its retries, and take it again."""
    run = _run(sim, choose)
    _tell(sim, run, _SLOW_STEP)
    sim.plan_fault(run.process.name, choose(FAULTS), 0)
    _tell(sim, run, choose(["retry", "look"]))
    sim.outage([run.process.name])
    sim.pass_time(35)
    sim.recover()
    if sim.network.held:
        sim.deliver(sim.network.held[-1])
    sim.pass_time(1.5)
    _step_in_latest(sim, run.task_id)


@weighs(12, RESUMING_MOVES)
def call(sim, choose):
    """Call a key that has been called before, whatever has become of that."""
    if sim.features.runners != ONCE:
        raise Impossible
    name, task_id = choose(sim.awake(WORKERS)), likely_id(sim, choose)
    argument, timeout = choose([0, 0, 1]), choose([None, None, 3])
    with maybe_fault(sim, choose, name):
        sim.call(name, task_id, argument, timeout)

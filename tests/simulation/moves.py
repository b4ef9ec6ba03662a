"""How a few random bytes become one move, and how often each move comes."""

import itertools
from contextlib import contextmanager

from tests.simulation.model import LEASE, TASK_IDS
from tests.simulation.network import FAULTS, HELD_BACK
from tests.simulation.simulation import PROCESSES, WORKERS

#: The bytes of one move. One that makes more choices, itself included, uses them again.
CHOICES = 8
#: Their lengths in seconds. A write is retried for 2 s before it is spooled or dropped.
SHORT_OUTAGES = 1.2, 2.2, 2.5, 3
_SEARCHES = [
    *(("state", state) for state in ("PENDING", "STARTED", "RETRY", "SUCCESS", "FAILURE")),
    *[("tag", f"sent-{TASK_IDS[0]}"), ("name", "job"), ("worker", "w1"), ("queue", "celery")],
    *[("error_type", "TaskStuck"), ("error_type", "ValueError")],
]
#: A run may do without any of these, which lets the others meet more often.
OPTIONAL = (
    *("step", "pass_time", "send", "sweep", "forget", "cancel", "outage", "deliver", "kill"),
    *("carry_out", "write_briefly", "lose_child", "sweep_after_outage", "reuse_id", "send_late"),
)
#: Each move, as many times as its weight.
MOVES = []


class Impossible(Exception):
    """There is nothing for this move to act on."""


def weighs(weight, moves=MOVES):
    def register(move):
        moves.extend([move] * weight)
        return move

    return register


def make_move(sim, dice, left_out, moves=MOVES):
    """Make the move that these bytes choose. Return False if it is impossible or left out."""
    rolls = itertools.cycle(dice)

    def choose(options):
        if not options:
            raise Impossible
        return options[next(rolls) % len(options)]

    try:
        if (move := choose(moves)).__name__ in left_out:
            return False
        move(sim, choose)
    except Impossible:
        return False
    return True


def likely_id(sim, choose):
    """Choose the task that was last started, mostly, since faults show where moves meet."""
    latest = sim.model.runs[-1].task_id if sim.model.runs else TASK_IDS[0]
    return choose([latest] * 8 + [run.task_id for run in sim.model.runs[-3:]])


def _id_to_start(sim, choose):
    """Often move on to a task that is not ready, or most runs would be refused at once."""
    task_id = likely_id(sim, choose)
    if sim.model.is_ready(task_id):
        unfinished = [each for each in TASK_IDS if not sim.model.is_ready(each)]
        return choose([task_id, *unfinished[:1] * 3])
    return task_id


@contextmanager
def maybe_fault(sim, choose, name):
    """Let a fault strike what the process does in this block, about every other time."""
    fault = choose([None] * 8 + [*FAULTS, HELD_BACK, *SHORT_OUTAGES])
    is_outage = fault in SHORT_OUTAGES and not sim.network.cut_off
    if is_outage:
        sim.outage([name])
    elif fault in FAULTS:
        sim.plan_fault(name, fault, 0)
    yield
    if is_outage:
        sim.pass_time(fault)
        sim.recover()


def _maybe_end_at_once(sim, choose):
    """Let the run that has just started be a short one."""
    order = choose([None, None, None, "succeed", "fail"])
    if order and (run := sim.model.runs[-1]) in sim.waiting_runs():
        sim.tell(run, order)


@weighs(1)
def nothing(sim, choose):
    """Be the first move, which is what Hypothesis shrinks a needless one to."""
    raise Impossible


@weighs(3)
def step(sim, choose):
    sim.step()


@weighs(6)
def pass_time(sim, choose):
    sim.pass_time(choose([0.1, 0.1, 1, 1, 1, 1, 2.5, 2.5, 2.5, 7, 7, 7, 12, 35]))


@weighs(2)
def send(sim, choose):
    task_id = likely_id(sim, choose)
    with maybe_fault(sim, choose, "sender"):
        sim.send(task_id)


@weighs(12)
def start(sim, choose):
    name, kind = choose(sim.awake(WORKERS)), choose(sim.features.runners)
    task_id = _id_to_start(sim, choose)
    if kind == "celery" and not sim.broker.queued:
        sim.send(task_id)
        if not sim.broker.queued:  # the sender still waits for the store
            return
    with maybe_fault(sim, choose, name):
        if kind != "celery":
            sim.start(name, kind, task_id)
        else:
            sim.receive(name, choose(sim.broker.queued[::-1]))
        _maybe_end_at_once(sim, choose)


@weighs(1)
def redeliver(sim, choose):
    sim.redeliver(choose(sim.broker.delivered))


@weighs(26)
def tell(sim, choose):
    runs = sorted(sim.waiting_runs(), key=lambda run: -run.began_at)
    run = choose(runs[:1] * 2 + runs)
    order = choose(["succeed", "fail", "retry"] * 3 + ["retry", "progress", "emit", "look", "look"])
    with maybe_fault(sim, choose, run.process.name):
        sim.tell(run, order)
    if order == "retry" and sim.broker.queued and choose([False, True, True]):
        sim.receive(choose(sim.awake(WORKERS)), sim.broker.queued[-1])  # by an idle worker
        _maybe_end_at_once(sim, choose)


@weighs(3)
def overtake(sim, choose):
    """Let another worker make a task's next attempt, while the first cannot store its RETRY."""
    run = choose([run for run in sim.waiting_runs() if run.kind == "celery"])
    other = choose(sim.awake([name for name in WORKERS if name != run.process.name]))
    sim.outage([run.process.name])
    sim.tell(run, "retry")
    sim.pass_time(choose([0.1, 1]))
    if sim.broker.queued:
        sim.receive(other, sim.broker.queued[-1])
        if (latest := sim.model.runs[-1]) in sim.waiting_runs():
            sim.tell(latest, choose(["fail", "fail", "succeed", "retry", "progress"]))
    sim.recover()


@weighs(2)
def reuse_id(sim, choose):
    """Forget a task whose outcome is still on its way, and run it again."""
    run = choose(sim.waiting_runs())
    sim.outage([run.process.name])
    sim.tell(run, choose(["succeed", "fail"]))
    sim.pass_time(choose(SHORT_OUTAGES))
    sim.recover()
    sim.forget(choose(sim.awake(["operator", *WORKERS])), run.task_id)
    if (kind := choose(sim.features.runners)) == "celery":
        sim.send(run.task_id)
    else:
        sim.start(choose(sim.awake(WORKERS)), kind, run.task_id)


@weighs(2)
def send_late(sim, choose):
    """Store PENDING for a task that has no record, and whose outcome is already on its way."""
    run = choose(sim.waiting_runs())
    sim.forget("operator", run.task_id)
    sim.outage([run.process.name])
    if run in sim.waiting_runs():
        sim.tell(run, choose(["succeed", "fail"]))
    sim.pass_time(choose(SHORT_OUTAGES))
    sim.send(run.task_id)
    sim.recover()


@weighs(2)
def outrun_progress(sim, choose):
    """Let a run end while the network holds a copy of its progress."""
    run = choose(sim.waiting_runs())
    sim.plan_fault(run.process.name, HELD_BACK, 0)
    sim.tell(run, "progress")
    sim.pass_time(1)
    if run in sim.waiting_runs():
        sim.tell(run, choose(["succeed", "fail", "fail"]))
    if sim.network.held:
        sim.deliver(sim.network.held[-1])


@weighs(6)
def sweep(sim, choose):
    name, age = choose(sim.awake(["operator", "operator", *WORKERS])), choose([0, 0, None, None, 5])
    with maybe_fault(sim, choose, name):
        sim.sweep(name, age)


@weighs(6)
def forget(sim, choose):
    latest = [run.process.name for run in sim.model.runs[-1:]]
    name, task_id = choose(sim.awake([*latest, *WORKERS, "operator"])), likely_id(sim, choose)
    with maybe_fault(sim, choose, name):
        sim.forget(name, task_id)


@weighs(1)
def cancel(sim, choose):
    task_id = likely_id(sim, choose)
    with maybe_fault(sim, choose, "operator"):
        sim.cancel(task_id)


@weighs(2)
def show(sim, choose):
    sim.show(likely_id(sim, choose))


@weighs(4)
def carry_out(sim, choose):
    """Let the operator act on a task that was shown just now, or some time ago."""
    if not sim.shown or choose([False, True]):
        show(sim, choose)
    target, seen = choose(sim.shown[-2:])
    likely = "retry" if target.state == "FAILURE" else "cancel"
    with maybe_fault(sim, choose, "operator"):
        sim.carry_out(choose([likely, likely, "forget"]), target, seen)


@weighs(1)
def write_briefly(sim, choose):
    sim.write_briefly(likely_id(sim, choose))


@weighs(1)
def sweep_after_outage(sim, choose):
    """Let leases lapse in an outage, and sweep as it ends. The sweeper may not have noticed it."""
    name, age = choose(sim.awake(["operator", *WORKERS])), choose([None, None, 0])
    sim.outage(PROCESSES)
    sim.pass_time(choose([2.5, LEASE + 1, 2 * LEASE]))
    if sweeps_before_the_end := choose([False, True]):
        sim.sweep(name, age)
    sim.recover()
    if not sweeps_before_the_end:
        sim.sweep(name, age)


@weighs(2)
def lose_child(sim, choose):
    run = choose(sim.children())
    with maybe_fault(sim, choose, run.process.name):
        sim.lose_child(run)


@weighs(1)
def purge(sim, choose):
    sim.purge()


@weighs(2)
def search(sim, choose):
    sim.search(*choose(_SEARCHES))


@weighs(1)
def outage(sim, choose):
    sim.outage(choose([WORKERS, PROCESSES, WORKERS[:1], WORKERS[1:]]))


@weighs(6)
def recover(sim, choose):
    if not sim.network.cut_off:
        raise Impossible
    sim.recover()


@weighs(2)
def plan_fault(sim, choose):
    sim.plan_fault(choose(WORKERS), choose(FAULTS), choose(range(4)))


@weighs(3)
def deliver(sim, choose):
    sim.deliver(choose(sim.network.held))


@weighs(1)
def kill(sim, choose):
    sim.kill(choose(sim.awake(WORKERS)))


@weighs(1)
def pause(sim, choose):
    sim.pause_or_resume(choose(sim.awake(WORKERS)))


@weighs(3)
def resume(sim, choose):
    sim.pause_or_resume(choose([name for name in WORKERS if not sim.awake([name])]))

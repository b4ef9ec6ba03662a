"""A simulation of whole Celery workers on default settings: main processes, children and a broker.

The other simulation judges each write. This one judges what becomes of tasks and workflows.
"""

import itertools
import math
import shutil
from dataclasses import dataclass, field

from celery import chord

from result_backends import Backend, current_task
from result_backends.integrations.celery import sweeper
from tests.simulation import fleet_workers, internals
from tests.simulation.model import LEASE, Act, Model
from tests.simulation.moves import Impossible
from tests.simulation.network import ATTEMPT_TIMEOUT, FAULTS
from tests.simulation.simulation import PROCESSES, WORKERS, Simulation
from tests.simulation.world import Process

#: Seconds between SIGTERM and SIGKILL. They cover a write that stalls, and the retries after it.
_GRACE = 2 * ATTEMPT_TIMEOUT + 5
#: Seconds after its last hindrance by which a process asks the store again.
_CALM = 3.0
_MOST_WORKFLOWS = 6
#: Seconds after which a killed operator no longer holds up the next.
_RECEIPT_LAPSES = 11
#: Seconds by which a dead worker has been swept for the second time.
_TO_SETTLE = 15 * LEASE + 2 * sweeper.IN_FLIGHT


@dataclass(eq=False)
class Job:
    """One task of a workflow."""

    task_id: str
    is_late: bool
    #: The jobs that start only after this one, and all of its workflow.
    later: list = field(default_factory=list)
    workflow: list = field(default_factory=list)
    #: Its deliveries, and those of them that have reached its function.
    deliveries: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    #: When an operator began to cancel or delete it, and when that was reported as done.
    touched_at: float = math.inf
    cancelled_at: float = math.inf
    #: Whether a worker may have died with it, or been taken for dead.
    was_lost: bool = False


@dataclass(eq=False)
class Delivery(Act):
    worker: object = None
    #: What its function is to do next, while that waits.
    orders: list | None = None
    #: How that has ended: with success, failure or a retry.
    ending: str | None = None
    returned_at: float = math.inf
    has_outcome: bool = False
    #: Whether it was killed, early acknowledged, before the store knew that it ran.
    is_unknown: bool = False
    #: Whether it had sent its retry well before its worker was stopped.
    has_gone_on: bool = False


class FleetModel(Model):
    """Hears of each sweep's failure, and of nothing else that the store does."""

    def __init__(self, *args, on_stuck):
        super().__init__(*args)
        self._on_stuck = on_stuck

    def describe(self, batch):
        return ", ".join(f"{sent.state} for {sent.task_id[:8]}" for sent in batch)

    def sending(self, batch, thread, apply, content_of):
        def land():
            accepted = apply()
            for sent in itertools.compress(batch, accepted):
                if not sent.state.startswith(" ") or sent.deletes:
                    self._log("stored", f"{sent.task_id}: {sent.state} by {thread.name}")
                if sent.is_provisional:
                    self._on_stuck(sent.task_id)
            return accepted

        return land

    def dropped(self, sent):
        self._log("dropped", f"{sent.task_id}: {sent.state}")


class Fleet(Simulation):
    def __init__(self, features, store):
        super().__init__(features, store)
        self.jobs, self.workers, self._numbers = {}, {}, itertools.count(1)
        self._moves = [name for name in _MOVES if name in (features.moves or _WEIGHTS)]
        self.broker = fleet_workers.Broker(self.world)
        self._stack.enter_context(fleet_workers.running_on(self.broker, self.world))

    def _new_model(self):
        arguments = self.world, self.network, self.features, self._note
        return FleetModel(*arguments, on_stuck=self._check_stuck)

    def boot(self):
        self._observer = self._stack.enter_context(Backend.from_url(self._url))
        self._skews = dict(zip(PROCESSES, self.features.skews, strict=True))
        for name in WORKERS:
            self._boot_worker(name)
        self._client = Process("sender", self._skews["sender"])
        self._operator = Process("operator", self._skews["operator"])
        self._sender, self._operators_app = map(self._new_app, (self._client, self._operator))

    def _new_app(self, process):
        switches, made = self.features.switches, []
        options = {
            "attempt_timeout": ATTEMPT_TIMEOUT,
            "history": "history" in switches or None,
            "heartbeat": LEASE if "heartbeat" in switches else None,
        }

        def make():
            app = fleet_workers.make_app(self.broker, self._url, options, self._function)
            app.conf.task_track_started = "track_started" in switches
            made.append(app)
            self._backends.append(app.backend.store)

        self.world.run(self.world.spawn("boot", process, make))
        return made[0]

    def _boot_worker(self, name):
        self.workers[name] = fleet_workers.Worker(
            self.world, self.broker, name, self._skews[name], self._new_app, self.workers
        )

    # What tasks do, and the rules that hold as they do it.

    def _function(self, task):
        run, job = self.world.thread.act, self.jobs[task.request.id]
        self._note("ran", f"{job.task_id} on {run.worker.name}")
        self._check_start(job, run)
        self._check_repeat(job, run, task.request.args)
        job.runs.append(run)
        while True:
            orders = run.orders = []
            self.world.wait(orders.__len__)
            run.orders = None
            if orders[0] == "progress":
                task.update_state(state="PROGRESS")
            elif orders[0] != "look" or current_task().cancelled:
                break
        run.returned_at, run.has_outcome = self.world.time, orders[0] != "retry"
        run.ending = orders[0]
        if orders[0] == "retry":
            raise task.retry(countdown=0)
        if orders[0] == "fail":
            raise ValueError(job.task_id)
        return job.task_id

    def _could_ask(self, run, since):
        return run.worker.hindered_until(self.network) + _CALM < since

    def _check_start(self, job, run):
        if self._could_ask(run, run.began_at):
            is_cancelled = job.cancelled_at < run.began_at
            # An outcome from before the cancellation may have arrived since, and replaced it.
            may_be_over = any(each.has_outcome for each in job.runs)
            self.model.check("cancel", may_be_over or not is_cancelled, "a cancelled task started")
        for earlier in (each for each in job.workflow if job in each.later):
            went_on = [each for each in earlier.runs if each.has_outcome]
            knew = [
                earlier.cancelled_at < each.returned_at and self._could_ask(each, each.returned_at)
                for each in went_on
            ]
            self.model.check("cancel", not (knew and all(knew)), "a step followed a cancelled one")

    def _is_undisturbed(self, workflow):
        """Return whether nothing but the store and the operator's process has failed it."""
        return not any(job.was_lost or job.touched_at < math.inf for job in workflow)

    def _check_repeat(self, job, run, arguments):
        if is_callback := len(job.workflow) == 4 and job is job.workflow[-1]:
            values = [job.workflow[1].task_id, job.workflow[2].task_id]
            self.model.check("resume", arguments == [values], f"a callback got {arguments}")
        runs = [each for other in job.workflow for each in (*other.runs, run)]
        # The broker delivers a late task again, and a member may die having sent the callback.
        causes = job.workflow if job.is_late or is_callback else [job]
        is_lost = any(each.was_lost for each in causes)
        is_touched = any(each.touched_at < math.inf for each in job.workflow)
        if not (is_lost or is_touched) and all(self._could_ask(r, r.began_at) for r in runs):
            is_due = all(each.ending in ("fail", "retry") for each in job.runs)
            self.model.check("resume", is_due, "a task ran again that had not failed")

    def _check_stuck(self, task_id):
        job = self.jobs[task_id]
        job.was_lost = True
        self.model.check("healthy", not job.is_late, "a task that is acknowledged late was failed")
        since = self.world.time - LEASE
        is_healthy = all(run.worker.has_answered_since(since) for run in job.deliveries)
        self.model.check("healthy", not is_healthy, "a living task was failed")
        has_gone_on = job.runs and all(run.has_gone_on for run in job.runs)
        self.model.check("healthy", not has_gone_on, "a task that waits for its retry was failed")

    def _check_view(self):
        for task_id in (
            self.jobs if not {"heartbeat", "track_started"} & {*self.features.switches} else ()
        ):
            state = internals.as_celery_sees(self._observer, task_id)
            self.model.check("view", state != "STARTED", "Celery saw STARTED")

    # The moves.

    def make_move(self, dice):
        rolls = iter(dice)

        def choose(options):
            if not (options := list(options)):
                raise Impossible
            return options[next(rolls) % len(options)]

        try:
            getattr(self, f"_{choose(self._moves)}")(choose)
        except Impossible:
            return False
        self._check_view()
        return True

    def _awake(self):
        return [worker for worker in self.workers.values() if not worker.main.paused]

    def _waiting(self):
        runs = [run for job in self.jobs.values() for run in job.runs if run.orders == []]
        return [run for run in runs if not (run.process.killed or run.process.paused)]

    def _send(self, choose):
        shape, is_late = choose(["task", "chain", "chord"]), choose([False, False, True])
        if (number := next(self._numbers)) > _MOST_WORKFLOWS:
            raise Impossible
        count = {"task": 1, "chain": 2, "chord": 4}[shape]
        jobs = [Job(f"{number}{letter}", is_late) for letter in "abcd"[:count]]
        steps = [fleet_workers.signature(self._sender, job.task_id, is_late) for job in jobs]
        canvas = steps[0]
        if shape != "task":
            canvas, jobs[0].later = steps[0] | steps[1], [jobs[1]]
        if shape == "chord":
            canvas = chord([canvas, steps[2]], steps[3], app=self._sender)
            jobs[1].later = jobs[2].later = [jobs[3]]

        def send():
            began_at = self.world.time
            canvas.apply_async()
            waited = self.world.time > began_at + 0.01 and shape != "chord"
            self.model.check("sender", not waited, "a sender waited for the store")

        for job in jobs:
            job.workflow, self.jobs[job.task_id] = jobs, job
        self._move("send", f"a {'late ' * is_late}{shape}, {jobs[0].task_id}")
        self._start(Act("sending", "send", self._client, None, self.world.time), send)

    def _receive(self, choose):
        self._deliver_to(choose(self._awake()), choose(self.broker.queued))

    def _deliver_to(self, worker, message):
        self._move("receive", f"{message.task_id} on {worker.name}")
        task_id = message.task_id
        run = Delivery(f"run of {task_id}", "fleet", worker.child, task_id, self.world.time)
        run.worker = worker
        self.jobs[task_id].deliveries.append(run)
        worker.receive(message, run)

    def _tell(self, choose):
        run = choose(self._waiting())
        order = choose(["succeed"] * 4 + ["fail", "fail", "retry", "progress", "look"])
        if fault := choose([None] * 6 + list(FAULTS)):
            self.plan_fault(run.worker.name, fault, choose(range(3)))
        self._order(run, order)

    def _order(self, run, order):
        self._move(order, f"in {run.name}")
        run.orders.append(order)
        self.world.run(next(thread for thread in self.world.threads() if thread.act is run))

    def _wait(self, choose):
        self.pass_time(choose([0.1, 0.5, 0.5, 0.5, 1, 3, 3, 7, 15]))

    def _cancel(self, choose):
        job, action = choose(self.jobs.values()), choose(["cancel", "cancel", "forget"])
        if job.touched_at < math.inf:  # a second delete would free the id
            raise Impossible
        target = internals.look_at(self._observer, job.task_id)

        def act():
            job.touched_at = self.world.time
            (result,) = internals.carry_out(self._operators_app.backend.store, None, action, target)
            if result.reason is None and target.state not in ("SUCCESS", "FAILURE", "REVOKED"):
                job.cancelled_at = self.world.time

        self._move(action, job.task_id)
        self._start(Act(action, action, self._operator, job.task_id, self.world.time), act)

    def _failures(self):
        targets = (internals.look_at(self._observer, task_id) for task_id in self.jobs)
        return [each for each in targets if each.state == "FAILURE" and not each.never_ran]

    def _rerun(self, choose):
        """Retry a failure. The operator may meet a fault, and be killed while that lasts."""
        target = choose(self._failures())
        if fault := choose([None, None, *FAULTS]):
            self.plan_fault("operator", fault, choose(range(5)))
        self._retry(target)
        if fault and choose([False, True]):
            self._replace_operator()

    def _rerun_twice(self, choose):
        """Kill an operator just after its sending, and have another retry the same failure."""
        target = choose(self._failures())
        self.broker.doomed = self._operator
        self._retry(target)
        self.pass_time(_RECEIPT_LAPSES)
        self._replace_operator()
        self._retry(target)

    def _retry(self, target):
        app = self._operators_app
        self._move("rerun", target.task_id)
        act = Act("rerun", "rerun", self._operator, target.task_id, self.world.time)
        self._start(act, lambda: internals.carry_out(app.backend.store, app, "retry", target))

    def _replace_operator(self):
        self._move("kill", "the operator")
        self._operator.killed = True
        self._operator = Process("operator", self._skews["operator"])
        self._operators_app = self._new_app(self._operator)

    def _kill_after_sending(self, choose):
        """Kill a child between its sending of a next step and the storing of its result."""
        run = choose(run for run in self._waiting() if self.jobs[run.task_id].later)
        if (worker := run.worker).main.paused:
            raise Impossible
        self.broker.doomed = worker.child
        self._order(run, "succeed")
        self._lose_child(worker)

    def _cut_off(self, choose):
        self.outage(choose([PROCESSES, PROCESSES, WORKERS, WORKERS[:1], WORKERS[1:]]))

    def _recover(self, choose):
        if not self.network.cut_off:
            raise Impossible
        self.recover()

    def _deliver(self, choose):
        self.deliver(choose(self.network.held))

    def _pause(self, choose):
        worker = choose(self.workers.values())
        self._move("resume" if worker.main.paused else "pause", worker.name)
        worker.pause_or_resume()

    def _kill_child(self, choose):
        self._lose_child(choose(self._awake()))

    def _lose_child(self, worker):
        self._move("kill the child", f"of {worker.name}")
        self._note_losses(run for run in worker.runs if run.ended_at == math.inf)
        worker.lose_child()

    def _note_losses(self, runs):
        for run in runs:
            self.jobs[run.task_id].was_lost = True

    def _kill(self, choose):
        self._replace(choose(self._awake()), is_graceful=False)

    def _stop(self, choose):
        """Stop a worker as Kubernetes does."""
        worker = choose(self._awake())
        self._move("stop", worker.name)
        worker.begin_shutdown()
        self.pass_time(_GRACE)
        self._replace(worker, is_graceful=True)

    def _replace(self, worker, is_graceful):
        self._move("kill", f"{worker.name}, and delete its disk")
        is_enrolled = worker.is_enrolled(self._observer)
        self._note_losses(worker.runs)
        for run in worker.runs:
            job, meta = self.jobs[run.task_id], self._observer.get_task_meta(run.task_id)
            is_copied = run.ended_at + 0.5 < self.world.time and worker.has_answered_since(
                run.ended_at
            )
            is_safe = job.is_late or is_copied or (is_graceful and run.returned_at < math.inf)
            if run.process is not worker.child:  # Celery acknowledges a lost child's task at once
                is_safe = is_graceful or (job.is_late and run.ended_at < math.inf)
            has_retried = run.returned_at < self.world.time - _GRACE and not run.has_outcome
            run.has_gone_on = has_retried and is_graceful and run.process is worker.child
            run.has_outcome &= is_safe or (meta.ready and meta.error_type != "TaskStuck")
            # No sweep fails a late task, so one that was acknowledged is only shown as lost.
            is_stored = is_enrolled and worker.is_known(run, meta)
            is_known = (is_stored or worker.has_announced(run)) and not job.is_late
            run.is_unknown = not (is_safe or is_known)
            if run.is_unknown:
                job.runs += [run] * (run not in job.runs)
        worker.kill()
        shutil.rmtree(self._folder / worker.name, ignore_errors=True)
        self._boot_worker(worker.name)

    # The end.

    def finish(self):
        self._move("settle")
        self.network.mend()
        for worker in self.workers.values():
            if worker.main.paused:
                worker.pause_or_resume()
        while self.network.held:
            self.deliver(self.network.held[0])
        quiet_for = 0
        while quiet_for < _TO_SETTLE and not (quiet_for > 3 * LEASE and not self._open_jobs()):
            quiet_for = 0 if self.broker.queued or self._waiting() else quiet_for + 2
            for message in list(self.broker.queued):
                self._deliver_to(self.workers["w1"], message)
            for run in self._waiting():
                self._order(run, "succeed")
            self.world.pass_time(2)
        self._check_ends()
        for thread in self.world.threads():
            thread.process.killed = True
        self.world.pass_time(30 * 86400)
        self._observer.purge_expired()
        left = [name[:40] for name in self._store.contents()]
        self.model.check("expiry", not left, f"{left} stayed")

    def _open_jobs(self):
        metas = self._observer.get_many(self.jobs)
        # Of a task that had ended, a delete leaves nothing.
        return [
            job
            for job in self.jobs.values()
            if (meta := metas[job.task_id]).exists or (job.runs and job.touched_at == math.inf)
            if not meta.ready
        ]

    def _check_ends(self):
        self.model.check("arrives", not self.broker.relayed, "the relay was not drained")
        still_open = self._open_jobs()
        for job in self.jobs.values():
            is_unknown = any(run.is_unknown for each in job.workflow for run in each.runs)
            text = f"{'a later step' if job is not job.workflow[0] else 'a task'} never ended"
            meta, excuse = self._observer.get_task_meta(job.task_id), is_unknown and "unknown run"
            self.model.check("ends", job not in still_open, text, excuse)
            has_failed = any(each.runs and each.runs[-1].ending == "fail" for each in job.workflow)
            if self._is_undisturbed(job.workflow) and meta.exists and not has_failed:
                self.model.check(
                    "resume", meta.status == "SUCCESS", f"a step ended in {meta.status}"
                )
            # A retry may have been lost with its worker before it reached its function.
            is_last = job.runs and not (job.was_lost and job.deliveries[-1] is not job.runs[-1])
            if is_last and job.runs[-1].has_outcome and job.touched_at == math.inf:
                has_arrived = meta.ready and meta.error_type != "TaskStuck"
                self.model.check("arrives", has_arrived, f"an outcome was lost, for {meta.status}")


_WEIGHTS = {"send": 4, "receive": 9, "tell": 8, "wait": 9, "cancel": 2, "cut_off": 2, "recover": 3}
_WEIGHTS |= {"rerun": 4, "rerun_twice": 1, "kill_after_sending": 1}
_WEIGHTS |= dict.fromkeys(["deliver", "pause", "kill_child", "kill", "stop"], 1)
_MOVES = [name for name, weight in _WEIGHTS.items() for _ in range(weight)]

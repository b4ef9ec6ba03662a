"""One run of the simulation: its processes, the moves that can be made, and its end."""

import os
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from result_backends import Backend, DecodeError
from tests.simulation import internals
from tests.simulation.actors import OFFLOAD_OVER, STORE_ERRORS, Actor
from tests.simulation.celery_apps import Broker
from tests.simulation.model import LEASE, RECOVERY, TASK_IDS, Model
from tests.simulation.network import ATTEMPT_TIMEOUT, Network
from tests.simulation.world import Process, World

WORKERS = "w1", "w2"
PROCESSES = *WORKERS, "sender", "operator"
#: Seconds within which all work must end, once nothing fails any more.
_LONGEST_SETTLING = 120
#: Seconds after which a hot tier holds no stale copy.
_STALE_FOR = 4
#: Where a run keeps its files, if it can spare the wait for a disk.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_LARGE = "x" * (OFFLOAD_OVER + 1)


class Store(NamedTuple):
    """The store behind the network."""

    #: Given a run's own folder, return the URL of an empty store.
    url: Callable[[Path], str]
    #: Return all that it holds, expired or not. None is for a store with a clock of its own, on
    #: which nothing expires and no lease lapses as the world's time passes.
    contents: Callable[[], list[str]] | None = None


MEMORY = Store(lambda folder: "memory://store", internals.left_in_memory)


class Simulation:
    _actor_class = Actor

    def __init__(self, features, store=MEMORY):
        self.features, self._store = features, store
        #: What has happened, in words, and how often each kind of thing has.
        self.trace, self.events = [str(features)], Counter()
        self.world = World(self._crashed)
        self.network = Network(self.world, self._note)
        self.model = self._new_model()
        self.broker = Broker(self.world, self.model.sent)
        self.actors, self._backends = {}, []
        self._stack = ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir=_IN_MEMORY)))
        self._stack.enter_context(
            internals.running_in(self.world, self.network, self.model, self._folder, self._crashed)
        )
        #: What the operator has been shown: each target, with the write that it stands for.
        self.shown = []
        self._url = self._tiered_url = store.url(self._folder)
        if "tiers" in features.switches:
            self._tiered_url = f"{internals.HOT_URL};{self._url}"

    def _new_model(self):
        return Model(self.world, self.network, self.features, self._note)

    def boot(self):
        #: It reaches the store directly, and so shows what is really there.
        self._observer = self._stack.enter_context(Backend.from_url(self._url, **self._settings()))
        self._cached_observer = Backend.from_url(self._tiered_url, **self._settings())
        self._backends.append(self._cached_observer)
        for name, skew in zip(PROCESSES, self.features.skews, strict=True):
            self._boot(Process(name, skew))
        self._neighbour = None
        if self._store.contents and "offload" in self.features.switches:
            self._neighbour = internals.on_another_machine(self._url, **self._settings())
            self._neighbour.store_result("theirs", _LARGE, "SUCCESS", expires=None)

    def close(self):
        with self._stack:
            self.world.end()
            for backend in self._backends:
                internals.disconnect(backend)

    def _settings(self):
        features = self.features
        settings = {
            "final_states": features.final_states,
            "expires": features.expires,
            "history": "history" in features.switches,
            "attempt_timeout": ATTEMPT_TIMEOUT,
        }
        if "offload" in features.switches:
            settings |= {"offload": self._folder / "objects", "offload_over": OFFLOAD_OVER}
        return settings

    def _boot(self, process):
        actor = self._actor_class(process, self.world, self.model, self.features)
        self.actors[process.name] = actor
        spool = {"off": False, "named": self._folder / process.name, "default": None}
        settings = {**self._settings(), "spool": spool[self.features.spool]}

        def boot():
            actor.open(self._tiered_url, settings, self.broker)
            self._backends.append(actor.backend)
            if process.name in WORKERS:
                internals.start_worker(actor.backend)

        self.world.run(self.world.spawn("boot", process, boot))

    @contextmanager
    def reporting_errors(self):
        """Count an error outside any thread as a crash, so that a long search goes on."""
        try:
            yield
        except Exception as error:
            self.trace.append(traceback.format_exc())
            self._crashed(f"a move raised {error!r}")

    def _crashed(self, text):
        self.model.check("crash", False, text)

    def _note(self, event, text):
        self.events[event] += 1
        self.trace.append(f"{self.world.time:8.2f}      {event}: {text}")

    def _move(self, move, text=""):
        self.events[move] += 1
        self.trace.append(f"{self.world.time:8.2f}  {move} {text}".rstrip())

    def _start(self, act, call):
        def target():
            with suppress(*STORE_ERRORS):
                call()

        self.world.run(self.world.spawn(act.name, act.process, target, act))

    def _act(self, kind, name, task_id, call, text=None, **fields):
        self._move(kind, f"{text or task_id or 'all'}, by {name}")
        self._start(self.model.new_act(kind, self.actors[name].process, task_id, **fields), call)

    # What there is to choose from.

    def awake(self, names=PROCESSES):
        return [name for name in names if not self.actors[name].process.paused]

    def children(self):
        """Return the Celery runs whose process could die before it has finished with them."""
        actors = [self.actors[name] for name in self.awake(WORKERS)]
        return [run for actor in actors for run in actor.received if not run.ended]

    def waiting_runs(self):
        return [run for name in self.awake(WORKERS) for run in self.actors[name].waiting]

    # The moves of the actors.

    def send(self, task_id):
        self._act("send", "sender", task_id, partial(self.actors["sender"].send, task_id))

    def start(self, name, kind, task_id):
        actor, claims = self.actors[name], kind in ("claim", "leased tracker")
        run = self.model.new_run(kind, actor.process, task_id, claims=claims, leased=claims)
        self._move(f"start {kind}", f"of {task_id} on {name}, as {run.name}")
        self._start(run, actor.perform)

    def receive(self, name, message):
        self.broker.queued.remove(message)
        self.broker.delivered.append(message)
        actor, leased = self.actors[name], "heartbeat" in self.features.switches
        fields = {"series": message.series, "attempt": message.attempt, "leased": leased}
        run = self.model.new_run("celery", actor.process, message.task_id, **fields)
        self._move("start celery", f"of {run.task_id} on {name}, as {run.name}, try {run.attempt}")
        self._start(run, partial(actor.perform, message))

    def redeliver(self, message):
        self._move("redeliver", f"{message.task_id}, try {message.attempt}")
        self.broker.queued.append(message.again())

    def tell(self, run, order):
        self._move(order, f"in {run.name}")
        self.actors[run.process.name].waiting[run].append(order)
        self.world.run(next(thread for thread in self.world.threads() if thread.act is run))

    def sweep(self, name, age):
        text = "lapsed leases" if age is None else f"older than {age} s"
        self._act("sweep", name, None, partial(self.actors[name].sweep, age), text)

    def forget(self, name, task_id):
        self._act("forget", name, task_id, partial(self.actors[name].forget, task_id))

    def cancel(self, task_id):
        backend = self.actors["operator"].backend
        self._act("cancel", "operator", task_id, partial(backend.mark_as_revoked, task_id))

    def show(self, task_id):
        self._move("show", f"{task_id} to the operator")
        target = internals.look_at(self._observer, task_id)
        self.shown.append((target, target.state and self.model.stored[task_id]))

    def carry_out(self, action, target, seen):
        call = partial(self.actors["operator"].carry_out, action, target)
        text = f"{target.task_id}, seen as {seen}"
        self._act(f"{action} action", "operator", target.task_id, call, text, seen=seen)

    def write_briefly(self, task_id):
        if self._store.contents:  # a real store's millisecond is not the world's
            call = partial(self.actors["sender"].write_briefly, task_id, self._cached_observer)
            self._act("brief write", "sender", task_id, call)

    def purge(self):
        self._act("purge", "operator", None, self.actors["operator"].backend.purge_expired)

    def search(self, field, value):
        self._move("search", f"for {field} {value}")
        metas = self._observer.get_many(TASK_IDS).values()
        attribute = {"state": "status", "tag": "tags"}.get(field, field)
        values = {meta.task_id: getattr(meta, attribute) for meta in metas if meta.exists}
        wanted = [k for k, v in values.items() if value in (v if field == "tag" else [v])]
        found = sorted(meta.task_id for meta in self._observer.list_tasks(**{field: value}).items)
        count = self._observer.count_tasks(**{field: value})
        text = f"{field} {value} found {found} and counted {count}, and not {wanted}"
        self.model.check("search", (found, count) == (wanted, len(wanted)), text)

    # The moves of the world.

    def outage(self, names):
        self._move("outage", f"for {', '.join(names)}")
        self.network.cut_off.update(names)

    def recover(self):
        self._move("recover")
        self.network.cut_off.clear()

    def plan_fault(self, name, fault, after):
        self._move("plan", f"for {name}: {fault}, after {after} writes")
        self.network.plan(name, fault, after)

    def deliver(self, packet):
        self._move("deliver", f"{packet.process.name}'s {packet.label}")
        self.network.deliver(packet)

    def kill(self, name):
        """Kill a worker, and start another in its place, with the same disk."""
        self._move("kill", name)
        process = self.actors[name].process
        process.killed = True
        self._boot(Process(name, process.skew))

    def lose_child(self, run):
        """Kill a run's process. The one in its place plays the main process, and reports that."""
        name = run.process.name
        message, request = self.actors[name].received[run]
        self.kill(name)
        actor, fields = self.actors[name], {"series": run.series, "attempt": run.attempt}
        report = self.model.new_run("report", actor.process, run.task_id, child=run, **fields)
        self._move("report", f"the loss of {run.name}, as {report.name}")
        self._start(report, partial(actor.report_lost, message, request))

    def pause_or_resume(self, name):
        process = self.actors[name].process
        self._move("resume" if process.paused else "pause", name)
        process.paused, process.hindered_until = not process.paused, self.world.time

    def pass_time(self, seconds):
        self._move("wait", f"{seconds} s")
        self.world.pass_time(seconds)

    def step(self):
        self._move("step", "the thread that is due first")
        self.world.step()

    # The end.

    def finish(self):
        """Mend every fault and let all work end. Then check what is there, and what stays."""
        self._move("settle")
        self._mend()
        self._try_healthy_runs()
        self._drain()
        self.model.check_outcomes()
        self.world.pass_time(_STALE_FOR if "tiers" in self.features.switches else 0)
        for actor in self.actors.values():
            self.world.run(self.world.spawn("read", actor.process, partial(self._read, actor)))
        if self._store.contents:
            self._check_expiry()

    def _mend(self):
        self.network.mend()
        for name in WORKERS:
            if self.actors[name].process.paused:
                self.pause_or_resume(name)
        while self.network.held:
            self.deliver(self.network.held[0])

    def _try_healthy_runs(self):
        """Random moves seldom leave a run in peace for long enough to call it healthy."""
        if not (runs := [run for run in self.waiting_runs() if run.kind != "plain"]):
            return
        for run in runs:
            self.tell(run, "look")
        self.pass_time(RECOVERY + 1 if any(run.leased for run in runs) else 1)
        self.sweep("operator", None)
        self.pass_time(LEASE / 2 + 1)
        for run in runs:
            self.tell(run, "look")

    def _drain(self):
        for _ in range(_LONGEST_SETTLING):
            self.world.pass_time(1)
            for run in self.waiting_runs():
                self.tell(run, "succeed")
            busy = [thread.name for thread in self.world.threads() if thread.act]
            if not (busy := busy or internals.spooled_files(self._folder)):
                break
        self.model.check("crash", not busy, f"{busy} never ended")

    def _read(self, actor):
        for task_id, meta in actor.backend.get_many(TASK_IDS).items():
            self.model.check_read(actor.process, meta, self._observer.get_task_meta(task_id).exists)

    def _check_expiry(self):
        """Let every record expire, or forget each where none does, and look at what is left."""
        for actor in self.actors.values():
            actor.process.killed = True
        if self.features.expires is None:
            for task_id in TASK_IDS:
                self._cached_observer.forget(task_id)
        self.world.pass_time(30 * 86400)
        internals.purge_long_after(self._observer)
        if "tiers" in self.features.switches:
            Backend.from_url(internals.HOT_URL).purge_expired()
        if self._neighbour:
            is_whole = False
            with suppress(DecodeError):
                is_whole = self._neighbour.get_task_meta("theirs").result == _LARGE
            self.model.check("purge", is_whole, "another store's offloaded result is gone")
            self._neighbour.forget("theirs")
        objects = [path.name for path in self._folder.glob("objects/*/*")]
        left = [name[:40] for name in (*self._store.contents(), *objects)]
        self.model.check("expiry", not left, f"{left} stayed")

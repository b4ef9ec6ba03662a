"""Seeded clients that race to write, read and wait, and keep a history."""

import itertools
import random
import threading
from time import monotonic

from result_backends import Write
from tests.support.history import FINAL, Step, violations
from tests.support.servers import eventually


class Client:
    """Round n ends the task ``shared-n``, as every other client does, and one of its own."""

    def __init__(self, backend, name, seed, patience):
        self._patience = patience
        self.history = []
        self.rounds = 0
        self._backend = backend
        self._name = name
        self._random = random.Random(f"{seed} {name}")
        self._values = (f"{name}/{n}" for n in itertools.count())
        self._waits = []

    def run(self, stopped):
        while not stopped.wait(0.01):
            self._round(f"shared-{self.rounds}", f"{self._name}-{self.rounds}")
            self.rounds += 1
        for thread in self._waits:
            thread.join(self._patience + 5)

    def _round(self, shared, own):
        chance = self._random
        if chance.random() < 0.3:
            self._waits.append(threading.Thread(target=self._wait, args=[shared], daemon=True))
            self._waits[-1].start()
        self._write({chance.choice([shared, own]): "STARTED"})
        ends = {shared: chance.choice(FINAL), own: chance.choice(FINAL)}
        if chance.random() < 0.3:
            self._write(ends)
        else:
            for task_id, state in ends.items():
                self._write({task_id: state})
        near = [f"shared-{max(0, self.rounds + chance.randint(-5, 2))}" for _ in range(3)]
        self._read(chance.choice([[own], near[:1], sorted({own, *near})]))

    def _record(self, kind, task_ids, call):
        """Returns each step with its share of what ``call`` returned: None if it raised."""
        steps = [Step(kind, task_id, monotonic()) for task_id in task_ids]
        self.history += steps
        try:
            outcomes, error = call(), None
        except Exception as exc:
            outcomes, error = [None] * len(steps), repr(exc)
        for step in steps:
            step.end, step.error = monotonic(), error
        return zip(steps, outcomes, strict=True)

    def _write(self, states):
        writes = [Write(task_id, next(self._values), state) for task_id, state in states.items()]

        def call():
            if len(writes) > 1:
                return self._backend.store_many(writes)
            return [self._backend.store_result(**vars(writes[0]))]

        recorded = self._record("write", states, call)
        for write, (step, accepted) in zip(writes, recorded, strict=True):
            step.state, step.value, step.accepted = write.state, write.result, accepted

    def _read(self, task_ids):
        def call():
            if len(task_ids) > 1:
                return list(self._backend.get_many(task_ids).values())
            return [self._backend.get_task_meta(task_ids[0])]

        self._see("read", task_ids, call)

    def _wait(self, task_id):
        self._see("wait", [task_id], lambda: [self._backend.wait(task_id, self._patience)])

    def _see(self, kind, task_ids, call):
        for step, meta in self._record(kind, task_ids, call):
            if meta is not None:
                step.state, step.value = meta.status, meta.result


def judge(backend, history, **options):
    """The violations in a history, given what the store now holds."""
    metas = backend.get_many({step.task_id for step in history})
    return violations(history, {i: (m.status, m.result) for i, m in metas.items()}, **options)


class Load:
    """Clients on threads. The block begins and ends with every one of them making progress.

    ``patience`` is each wait's timeout: far longer than any fault, so that only a hang meets it.
    """

    def __init__(self, backend, clients=3, name="c", seed=0, patience=100):
        self._backend = backend
        self._clients = [Client(backend, f"{name}{n}", seed, patience) for n in range(clients)]
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=client.run, args=[self._stopped], daemon=True)
            for client in self._clients
        ]

    def progress(self, rounds=3):
        goals = {client: client.rounds + rounds for client in self._clients}
        eventually(lambda: all(client.rounds >= goal for client, goal in goals.items()))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        try:
            self.progress()
        except BaseException:
            self._stopped.set()
            raise
        return self

    def __exit__(self, error, *rest):
        try:
            if error is None:
                self.progress()
        finally:
            self._stopped.set()
        if error is None:
            for thread in self._threads:
                thread.join()

    @property
    def history(self):
        return [step for client in self._clients for step in client.history]

    def violations(self, others=(), **options):
        """``others`` is the history of any other load on the same records."""
        return judge(self._backend, [*self.history, *others], **options)


class Retries:
    """An ``on_event`` observer that keeps the retries, to show that a fault was felt."""

    def __init__(self):
        self.causes = []

    def __call__(self, event):
        if event.kind == "retry":
            self.causes.append(event.cause)

    def felt(self, count=1):
        """Wait for that many more."""
        goal = len(self.causes) + count
        eventually(lambda: len(self.causes) >= goal)

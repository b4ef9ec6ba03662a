"""Several processes under load, while seeded faults come and go."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor

from tests.support.fronts import FRONTS, open_front
from tests.support.load import Load, Retries
from tests.support.servers import eventually

_FAULTS = "killed", "paused", "resetting", "silent", "refusing", "read_only", "locked"
_PROCESSES = 3
_ready = _over = None


def _share(*signals):
    global _ready, _over
    _ready, _over = signals


def _work(url, number, seed, sabotage):
    retries = Retries()
    with open_front(FRONTS[number % 2], url, on_event=retries) as backend:
        if sabotage:
            sabotage(getattr(backend, "sync", backend))
        with Load(backend, clients=2, name=f"p{number}c", seed=seed) as load:
            _ready.release()
            _over.wait(150)
    return load.history, retries.causes


def run(site, seed, faults=8, sabotage=None):
    """The history of every process, and the causes of their retries.

    The seed fixes the calls and the faults, though not how they interleave. Each process first
    passes its backend to ``sabotage``.
    """
    context = multiprocessing.get_context("spawn")
    ready, over = context.Semaphore(0), context.Event()
    with ProcessPoolExecutor(_PROCESSES, context, _share, (ready, over)) as pool:
        ends = [pool.submit(_work, site.url(), n, seed, sabotage) for n in range(_PROCESSES)]
        try:
            for _ in ends:
                eventually(lambda: ready.acquire(False) or any(end.done() for end in ends))
            for fault, lasting, calm in _schedule(site, seed, faults):
                with getattr(site, fault)():
                    time.sleep(lasting)
                time.sleep(calm)
        finally:
            over.set()
        histories, causes = zip(*(end.result() for end in ends), strict=True)
    return [step for steps in histories for step in steps], [c for each in causes for c in each]


def _schedule(site, seed, count):
    """Each kind in turn, shuffled, with the seconds that it lasts and those until the next."""
    chance = random.Random(seed)
    kinds = [kind for kind in _FAULTS if hasattr(site, kind) and (site.durable or kind != "killed")]
    order = chance.sample(kinds, len(kinds)) + chance.choices(kinds, k=count)
    return [(kind, chance.uniform(0.1, 1.4), chance.uniform(0.1, 0.6)) for kind in order[:count]]

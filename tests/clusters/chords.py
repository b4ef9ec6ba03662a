"""Celery chords, run by a real worker while the result store fails."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from celery import chord

from tests.clusters.groups import namespaced
from tests.support.celery_workers import broker_config, worker
from tests.support.fronts import PATIENT
from tests.support.servers import eventually

_MEMBERS = 5


def check_chords(broker, url, settings, fault):
    """Run chords before, during and after ``fault``. Each must call back once, with its values."""
    config = {
        **broker_config(broker),
        "result_backend": f"rb+{namespaced(url)}",
        "result_backend_transport_options": {**PATIENT, **settings},
        "result_chord_retry_interval": 0.1,
    }
    numbers, over, finished = itertools.count(), threading.Event(), []

    def stream():
        app.set_current()
        while not over.is_set():
            first = next(numbers) * _MEMBERS
            values = list(range(first, first + _MEMBERS))
            header = [app.signature("echo", args=[value]) for value in values]
            result = chord(header, app.signature("once", args=["callback"]), app=app).delay()
            assert result.get(timeout=100) == values
            finished.append(first)

    def progress():
        goal = len(finished) + 4
        eventually(lambda: len(finished) >= goal or any(each.done() for each in streams))

    with worker(config) as app:
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(stream) for _ in range(3)]
            try:
                progress()
                fault()
                progress()
            finally:
                over.set()
        for each in streams:
            each.result()
        store = app.backend.store
        if "listing" in store.capabilities:
            runs = store.list_tasks(name="callback", limit=10_000).items
            assert Counter(meta.result[0] for meta in runs) == Counter(finished)

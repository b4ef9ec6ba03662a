"""Celery end to end, with real workers: its own backend beside ours."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from celery import chord, group, shared_task
from celery.app.task import Context

from benchmarks.measure import interleaved, new_ids
from benchmarks.rivals import stock_url
from tests.support.celery_tasks import app, make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.servers import Redis

__all__ = ["app"]  # for the workers, which load this module

TASKS = 200


@shared_task(name="nap")
def nap(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def _throughput(client: Any, turn: int) -> None:
    many = group([client.signature("echo", args=[n]) for n in range(TASKS)], app=client)
    assert many.delay().get(120) == list(range(TASKS))


def _latency(client: Any, turn: int) -> None:
    assert client.signature("nap", args=[0.05]).delay().get(60) == 0.05


def _chord(client: Any, turn: int) -> None:
    header = [client.signature("echo", args=[n]) for n in range(10)]
    assert chord(header, client.signature("echo"), app=client).delay().get(60) == list(range(10))


def end_to_end(url: str, broker: Redis) -> dict[str, dict[str, float]]:
    """Seconds for a group of 200 tasks, for one task of 50 ms, and for a chord of ten."""
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(
                worker({**broker_config(broker), "result_backend": backend}, module=__name__)
            )
            for name, backend in [("ours", f"rb+{url}"), ("celery", stock_url(url))]
        }

        def race(job: Callable[[Any, int], None], rounds: int) -> dict[str, float]:
            def run(client: Any, turn: int) -> None:
                client.set_current()
                job(client, turn)

            return interleaved({name: partial(run, c) for name, c in clients.items()}, rounds)

        rounds = 31 if url.startswith("redis") else 5
        return {
            "group": race(_throughput, rounds // 2 + 1),
            "get": race(_latency, rounds),
            "chord": race(_chord, rounds),
        }


def chord_growth(url: str) -> float:
    """The backend's cost for each member of a 10,000-member chord, over a 1,000-member one's."""
    client = make_app(result_backend=f"rb+{url}")
    backend, callback = client.backend, client.signature("echo")

    def seconds_a_member(size: int) -> float:
        (group_id,) = new_ids(1)
        started = time.perf_counter()
        backend.set_chord_size(group_id, size)
        for index, task_id in enumerate(new_ids(size)):
            request = Context(id=task_id, group=group_id, group_index=index, chord=callback)
            backend.mark_as_done(task_id, index, request)
        elapsed = time.perf_counter() - started
        assert backend.rb_chord(group_id).group.confirmed()
        return elapsed / size

    with backend.store:
        seconds_a_member(10)
        before, large, after = map(seconds_a_member, (1000, 10_000, 1000))
    return large / ((before + after) / 2)

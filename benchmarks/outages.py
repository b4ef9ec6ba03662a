"""Spooling, draining, recovery and a slow link: the figures of docs/reliability.md.

Run it from the checkout: python -m benchmarks.outages. It starts its own servers.
"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from celery import shared_task

from benchmarks.measure import VALUE, new_ids, table
from benchmarks.rivals import stock_url
from result_backends import Backend, Write
from tests.support.celery_tasks import app, make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS, Redis, Server
from tests.support.workers import until

__all__ = ["app"]  # for the workers, which load this module

STORES = "redis", "postgresql", "mongodb"
TASKS = 1000


@shared_task(name="tick")
def tick(path: str) -> dict[str, Any]:
    """Counts itself in a file, since a store that is down cannot say when it ran."""
    with open(path, "ab") as tally:
        tally.write(b".")
    return VALUE


def _tasks_a_second(client: Any, folder: str) -> float:
    (tally := Path(folder, "tally")).write_bytes(b"")
    os.killpg(client.pid, signal.SIGSTOP)  # so that sending does not compete with it
    for _ in range(TASKS):
        client.send_task("tick", [str(tally)])
    os.killpg(client.pid, signal.SIGCONT)
    started = time.perf_counter()
    until(lambda: tally.stat().st_size == TASKS)
    return TASKS / (time.perf_counter() - started)


def spooling(server: Server) -> str:
    """Two like workers take turns. One of them has lost its store."""
    with ExitStack() as stack:
        broker, proxy = stack.enter_context(Redis()), stack.enter_context(Proxy(server.port))
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(url: str, name: str) -> Any:
            backend = f"rb+{url}?namespace={name}&spool={folder}"
            config = {**broker_config(broker), "result_backend": backend}
            return stack.enter_context(worker(config, module="benchmarks.outages"))

        clients = start(server.url(), "healthy"), start(server.url(proxy.port), "down")
        with proxy.refusing():
            _, *rounds = ([_tasks_a_second(each, folder) for each in clients] for _ in range(6))
    healthy, down = map(statistics.median, zip(*rounds, strict=True))
    return f"{down:,.0f} / {healthy:,.0f} ({down / healthy:.2f})"


def draining(server: Server) -> str:
    """From the store's return until the spool is empty, beside one ``store_many`` of as many."""
    with Proxy(server.port) as proxy, tempfile.TemporaryDirectory() as folder:
        backend = Backend.from_url(server.url(proxy.port), spool=folder, namespace="drain")
        with backend:
            with proxy.refusing():
                for task_id in new_ids(10_000):
                    backend.mark_as_done(task_id, VALUE)
            started = time.perf_counter()
            until(lambda: not any(Path(folder).glob("*/*.entry")))
            drained = time.perf_counter()
            backend.store_many([Write(task_id, VALUE, "SUCCESS") for task_id in new_ids(10_000)])
            direct = time.perf_counter() - drained
            assert backend.count_by_state() == {"SUCCESS": 20_000}
    return f"{drained - started:.1f} / {direct:.1f} s"


def recovery(server: Server) -> str:
    """200 writes sleep through a 20 s outage. Timed from the first success to the last."""
    log = BufferingHandler(10**6)
    log.setLevel(logging.WARNING)
    logging.getLogger("result_backends").addHandler(log)
    with Proxy(server.port) as proxy, ThreadPoolExecutor(200) as pool:
        backend = Backend.from_url(server.url(proxy.port), call_timeout=60)

        def write(task_id: str) -> float:
            assert backend.mark_as_done(task_id, VALUE)
            return time.perf_counter()

        with backend:
            with proxy.refusing():
                calls = pool.map(write, new_ids(200))
                time.sleep(20)
            ends = sorted(calls)
    logging.getLogger("result_backends").removeHandler(log)
    return f"{ends[-1] - ends[0]:.1f} s; {len(log.buffer)} log lines"


def slow_link(server: Server) -> str:
    """1,000 results of 100 kB, over 100 Mbit/s with a round trip of 10 ms."""
    seconds = []
    with Proxy(server.port) as proxy:
        for url in f"rb+{server.url(proxy.port)}", stock_url(server.url(proxy.port)):
            client, task_ids = make_app(result_backend=url), new_ids(1000)
            client.set_current()
            for task_id in task_ids:
                client.backend.mark_as_done(task_id, "x" * 100_000)
            results = client.ResultSet([client.AsyncResult(task_id) for task_id in task_ids])
            with proxy.slow(0.01, 100 * 10**6 // 8):
                started = time.perf_counter()
                assert len(results.get(timeout=600)) == 1000
                seconds.append(time.perf_counter() - started)
            del results  # Celery's results say goodbye to their server
    return "{:.0f} / {:.0f} s".format(*seconds)


PARTS = {part.__name__: part for part in (spooling, draining, recovery, slow_link)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    options = parser.parse_args()
    logging.getLogger("result_backends").addHandler(logging.NullHandler())
    rows = []
    for store in options.stores:
        with SERVERS[store]() as server:
            rows.append([store, *(PARTS[part](server) for part in options.parts)])
    print(table(["", *options.parts], rows))


if __name__ == "__main__":
    main()

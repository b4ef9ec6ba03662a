"""``result-backends demo``: real jobs in worker processes, on any store."""

from __future__ import annotations

import json
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import date
from typing import Any
from urllib.parse import quote

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from result_backends.backend import Backend
from result_backends.cli import options
from result_backends.meta import TaskMeta, Write

_WORKERS = 2


def count_primes(below: int) -> int:
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, below))


def common_words(text: str) -> list[tuple[str, int]]:
    return Counter(text.split()).most_common(2)


def summarise(values: list[float]) -> dict[str, float]:
    return {"mean": statistics.mean(values), "max": max(values)}


def next_leap_day(after: date) -> date:
    days = map(date.fromordinal, range(after.toordinal() + 1, date.max.toordinal()))
    return next(day for day in days if (day.month, day.day) == (2, 29))


def parse_order(text: str) -> Any:
    return json.loads(text)


_JOBS: list[tuple[Callable[[Any], Any], Any]] = [
    (count_primes, 100_000),
    (common_words, "to be or not to be"),
    (summarise, [2.5, 4.0, 7.0]),
    (next_leap_day, date(2026, 1, 1)),
    (parse_order, '{"items": [1, 2'),
]


def _work(backend: Backend, task_id: str, job: Callable[[Any], Any], argument: Any) -> bool:
    """Run one job as a worker would, and return whether its outcome was stored."""
    extra = {"worker": os.getpid()}
    backend.mark_as_started(task_id, extra=extra)
    try:
        result = job(argument)
    except Exception as exc:
        return backend.mark_as_failure(task_id, exc, extra=extra)
    return backend.mark_as_done(task_id, result, extra=extra)


def _table(metas: list[TaskMeta]) -> Table:
    table = Table("task", "job", "state", "worker", "result", box=None, pad_edge=False)
    for meta in metas:
        failed = meta.status != "SUCCESS"
        table.add_row(
            meta.task_id,
            meta.name,
            Text(meta.status, "red" if failed else "green"),
            str(meta.extra["worker"]),
            Text(f"{type(meta.result).__name__}: {meta.result}" if failed else repr(meta.result)),
        )
    return table


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Take the first SIGTERM as Ctrl-C, and let no later one cut the tidying up short."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield


def _serve_a_shop(url: str, port: int | None) -> None:
    from result_backends.cli.demo_jobs import Shop
    from result_backends.cli.web import serve

    with Backend.from_url(url) as probe:
        history = "journal" in probe.capabilities
    rerunning = {"SUCCESS", "REVOKED"}
    with Backend.from_url(url, expires=3600, history=history, final_states=rerunning) as backend:
        shop = Shop(options.check(backend))
        with shop.open():
            serve(backend, shop, port=port, period="5m")


@click.command()
@click.argument("url", required=False)
@click.option("--web", is_flag=True, help="Keep jobs running, and serve the dashboard.")
@click.option("--port", type=click.IntRange(0, 65535), help="The dashboard's port.")
def demo(url: str | None, web: bool, port: int | None) -> None:
    """Run a few jobs in worker processes and read their states back.

    With no URL it uses a temporary SQLite file. It removes its records afterwards.
    """
    with _interrupted_by_sigterm(), ExitStack() as stack:
        if url is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            url = f"sqlite:///{quote(folder)}/demo.db"
        if web:
            _serve_a_shop(url, port)
            return
        backend = stack.enter_context(Backend.from_url(url, expires=3600, call_timeout=3))
        click.echo(f"Store: {backend.as_uri()}\n")
        run = uuid.uuid4().hex[:6]
        jobs = {f"demo-{run}-{n}": job for n, job in enumerate(_JOBS, 1)}
        backend.store_many(
            Write(i, None, "PENDING", name=job.__name__) for i, (job, _) in jobs.items()
        )
        for task_id in jobs:
            stack.callback(backend.forget, task_id)

        pool: Executor = (
            ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("spawn"))
            if backend.rb_engine.store.traits.shareable
            else ThreadPoolExecutor(_WORKERS)
        )
        stack.enter_context(pool)
        for work in [pool.submit(_work, backend, task_id, *job) for task_id, job in jobs.items()]:
            work.result()
        first = next(iter(jobs))
        stored = pool.submit(_work, backend, first, count_primes, 10).result()

        metas = backend.get_many(jobs)
        Console(highlight=False).print(_table(list(metas.values())))
        click.echo(
            f"\nA late duplicate of {first} reported {count_primes(10)}. It was "
            f"{'stored' if stored else 'refused'}, and the result is {metas[first].result}."
        )

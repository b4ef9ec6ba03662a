"""The jobs of ``demo --web``: a small shop's, on threads, with faults of their own."""

from __future__ import annotations

import hashlib
import json
import random
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

from result_backends._actions.results import Refused
from result_backends._actions.retrying import Sending
from result_backends._runs.task import current_task
from result_backends.backend import Backend
from result_backends.cli.demo_pipeline import Pipeline
from result_backends.meta import TaskMeta
from result_backends.retry.policy import RetryPolicy
from result_backends.tracking import Tracker

_JOBS_FOR_A_PIPELINE = 300
_over = threading.Event()


def export_orders(customer: int, pages: int) -> dict[str, Any]:
    task, digest = current_task(), hashlib.sha256()
    for page in range(1, pages + 1):
        if _over.wait(random.uniform(0.2, 0.6)) or not task.progress(
            {"done": page, "total": pages}
        ):
            break
        digest.update(f"{customer}/{page}".encode())
        task.emit(f"Wrote page {page} of {pages}")
    return {
        "file": f"orders-{customer}.csv",
        "rows": 500 * pages,
        "sha256": digest.hexdigest()[:12],
    }


def send_receipt(customer: int) -> str:
    _over.wait(random.uniform(0.05, 0.3))
    if random.random() < 0.35:
        raise ConnectionError("the mail server closed the connection")
    return f"receipt sent to customer {customer}"


def price_basket(customer: int, currency: str) -> float:
    rates = {"EUR": 1.0, "USD": 1.08, "GBP": 0.85}
    _over.wait(random.uniform(0.01, 0.1))
    return round((19.9 + customer) * rates[currency], 2)


def import_feed(customer: int, feed: str) -> int:
    _over.wait(random.uniform(0.2, 1.2))
    return len(json.loads(feed)["items"])


_JOBS: dict[str, Callable[..., Any]] = {}
for _job in export_orders, send_receipt, price_basket, import_feed:
    _job.__module__ = "shop"  # a tracker names a task after its module and function
    _JOBS[f"shop.{_job.__name__}"] = _job


def _any_job() -> tuple[Callable[..., Any], dict[str, Any]]:
    feed = '{"items": [1, 2, 3]}'
    jobs: list[tuple[Callable[..., Any], dict[str, Any]]] = [
        (export_orders, {"pages": random.randint(5, 40)}),
        (send_receipt, {}),
        (price_basket, {"currency": random.choices(["EUR", "USD", "CHF"], [8, 5, 1])[0]}),
        (import_feed, {"feed": feed if random.random() < 0.85 else feed[:-4]}),
    ]
    return random.choices(jobs, [1, 6, 8, 3])[0]


class Shop:
    """Runs the demo's jobs. It is its own ``Broker``, so the dashboard can retry them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tracker = Tracker(backend, RetryPolicy(2, retry_on=ConnectionError), lease=10)
        self._pool = ThreadPoolExecutor(12)
        self._task_ids: list[str] = []
        self._pipelines: dict[str, Pipeline] = {}

    def _add(self) -> None:
        (job, kwargs), task_id, customer = _any_job(), str(uuid.uuid4()), random.randint(1, 20)
        extra = {"args": [customer], "kwargs": kwargs, "queue": "default"}
        tags = [f"customer:{customer}"] * ("tags" in self._backend.capabilities)
        self._task_ids.append(task_id)
        self._backend.store_result(
            task_id, None, "PENDING", name=f"shop.{job.__name__}", extra=extra, tags=tags
        )
        self._pool.submit(self._tracker.run, task_id, job, customer, **kwargs)

    def _submit(self, task_id: str, job: Callable[..., Any], *args: Any) -> Future[Any]:
        return (
            Future()
            if _over.is_set()
            else self._pool.submit(self._tracker.run, task_id, job, *args)
        )

    def _add_pipeline(self) -> None:
        pipeline = Pipeline(self._backend.rb_engine, self._submit, _over)
        self._task_ids += pipeline.task_ids
        self._pipelines |= dict.fromkeys(pipeline.task_ids, pipeline)
        pipeline.start()

    def _keep_adding(self) -> None:
        for number in count():
            if number % _JOBS_FOR_A_PIPELINE == 0:
                self._add_pipeline()
            self._add()
            if _over.wait(random.expovariate(3) if number > 12 else 0):
                return

    @contextmanager
    def open(self) -> Iterator[None]:
        _over.clear()
        adding = self._pool.submit(self._keep_adding)
        try:
            yield
        finally:
            _over.set()
            adding.result()
            self._pool.shutdown(cancel_futures=True)
            for task_id in self._task_ids:
                self._backend.forget(task_id)

    def connect(self, dry_run: bool) -> nullcontext[Shop]:
        return nullcontext(self)  # the pool is always there

    def sending(self, meta: TaskMeta) -> Sending:
        if meta.task_id not in self._task_ids:
            raise Refused("it is not one of the demo's jobs")
        if pipeline := self._pipelines.get(meta.task_id):
            return partial(pipeline.resume, meta.task_id)
        job = _JOBS[str(meta.name)]
        run = partial(self._tracker.run, meta.task_id, job, *meta.extra["args"])
        return partial(self._pool.submit, run, **meta.extra["kwargs"])

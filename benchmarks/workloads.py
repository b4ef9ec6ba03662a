"""Times calls on request, for ``benchmarks.revisions``. It uses only what every release offers.

Its argument is a URL. For each workload named on a line of its input, it prints the seconds.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import uuid
from collections.abc import Callable
from time import perf_counter

from celery import Celery
from taskiq import TaskiqResult

from result_backends import AsyncBackend, Backend, Write
from result_backends.integrations.taskiq import TaskiqBackend

VALUE = {"status": "ok", "pages": 3, "ratio": 0.75, "tags": ["a", "b"]}
_CALLS, _LISTED = 200, 5000

url = sys.argv[1]
backend = Backend.from_url(url)
#: Each prepares one round, and returns what is to be timed.
WORKLOADS: dict[str, Callable[[], Callable[[], object]]] = {}


def workload(name: str) -> Callable[[Callable[[], Callable[[], object]]], object]:
    return lambda prepare: WORKLOADS.setdefault(name, prepare)


def new_ids(count: int = _CALLS) -> list[str]:
    return [str(uuid.uuid4()) for _ in range(count)]


def stored(state: str, count: int = _CALLS) -> list[str]:
    task_ids = new_ids(count)
    backend.store_many(Write(task_id, VALUE, state) for task_id in task_ids)
    return task_ids


def each(call: Callable[[str], object], task_ids: list[str]) -> Callable[[], None]:
    def run() -> None:
        for task_id in task_ids:
            assert call(task_id)

    return run


def claim_and_finish(task_id: str) -> bool:
    task = backend.claim(task_id)
    assert task is not None
    with task:
        return task.done(VALUE)


done, claimed = stored("SUCCESS", 1000), new_ids(1000)
each(claim_and_finish, claimed)()
workload("write")(lambda: each(lambda i: backend.mark_as_done(i, VALUE), new_ids()))
workload("overwrite")(lambda: each(lambda i: backend.mark_as_done(i, VALUE), stored("STARTED")))
workload("read")(lambda: each(lambda i: backend.get_task_meta(i).result, done[:_CALLS]))
workload("read 1,000")(lambda: lambda: [meta.result for meta in backend.get_many(done).values()])
workload("read 1,000 claimed")(
    lambda: lambda: [meta.result for meta in backend.get_many(claimed).values()]
)
workload("store_many")(lambda: lambda: stored("SUCCESS", 500))
workload("claim and finish")(lambda: each(claim_and_finish, new_ids()))


@workload("64 awaited reads")
def awaited_reads() -> Callable[[], object]:
    async def read() -> None:
        awaited = AsyncBackend(backend)
        for start in range(0, 256, 64):
            await asyncio.gather(*map(awaited.get_task_meta, done[start : start + 64]))

    return lambda: asyncio.run(read())


taskiq = TaskiqBackend[object](url, spool=False)


@workload("Taskiq's write")
def taskiq_writes() -> Callable[[], object]:
    async def write() -> None:
        result = TaskiqResult(is_err=False, return_value=VALUE, execution_time=0.1)
        for task_id in new_ids():
            await taskiq.set_result(task_id, result)

    return lambda: asyncio.run(write())


app = Celery(broker="memory://", backend=f"rb+{url}")
app.conf.update(task_store_eager_result=True, result_cache_max=-1)


@app.task(name="trivial", store_eager_result=True)
def trivial() -> object:
    return VALUE


workload("Celery's task")(lambda: each(lambda i: trivial.apply(task_id=i), new_ids()))

if "journal" in backend.capabilities:
    noting = Backend.from_url(url, history=True)
    workload("emit")(lambda: each(lambda i: backend.emit(i, VALUE), stored("STARTED", 1) * _CALLS))
    workload("write with history")(
        lambda: each(lambda i: noting.mark_as_started(i, VALUE), new_ids(1) * _CALLS)
    )

if "listing" in backend.capabilities:
    listed = Backend.from_url(url, namespace=backend.settings.namespace + "_listed")
    listed.store_many(
        Write(i, VALUE, "SUCCESS", name=f"n{n % 7}", tags=[f"t{n % 50}"], extra={"worker": "w"})
        for n, i in enumerate(new_ids(_LISTED))
    )
    workload("page by tag")(lambda: lambda: listed.list_tasks(tag="t1", limit=50))
    workload("count_by_state")(lambda: listed.count_by_state)
    workload("stats")(lambda: listed.stats)

print("\t".join(WORKLOADS), flush=True)
for line in sys.stdin:
    timed = WORKLOADS[line.rstrip("\n")]()
    gc.collect()
    started = perf_counter()
    timed()
    print(perf_counter() - started, flush=True)

"""What a step costs, what resuming costs, and a job of ten steps beside DBOS."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from benchmarks.measure import VALUE, Cost, costs, new_ids
from result_backends import Backend, current_task
from tests.support.proxy import Proxy

_CALLERS = 1, 8
_ROUNDS, _CALLS, _JOBS = 7, 50, 16
_IN_A_JOB, _RESUMED = 10, 1000
#: By default DBOS pings each connection that it takes from its pool. We do not.
_DBOS_SETTINGS = {"its defaults": {}, "no `pool_pre_ping`": {"pool_pre_ping": False}}

Job = Callable[[str], object]


def _work() -> object:
    return VALUE


def _take_steps(count: int, fun: Callable[[], object] = _work) -> object:
    task = current_task()
    return [task.step(f"step {n}", fun) for n in range(count)][-1]


def beside_a_write(url: str) -> dict[str, Cost]:
    """The cost of a step, and of ``mark_as_done`` with a new id and the same value."""
    ids = [new_ids(_CALLS) for _ in range(_ROUNDS + 1)]
    with Backend.from_url(url) as backend:
        tasks = [backend.claim(task_id, lease="1h") for task_id in new_ids(_ROUNDS + 1)]

        def write(turn: int) -> None:
            for task_id in ids[turn]:
                assert backend.mark_as_done(task_id, VALUE)

        def step(turn: int) -> None:
            for name in ids[turn]:
                assert tasks[turn].step(name, _work)

        return costs({"write": write, "step": step}, _ROUNDS, _CALLS)


# Resuming.


class _Interrupted(Exception):
    pass


def _never() -> None:
    raise AssertionError("a stored step was called again")


def _attempt(
    backend: Backend, count: int, fun: Callable[[], object], meter: Callable[[], float]
) -> list[float]:
    """How far ``meter`` moves in a job's steps, and in the whole call with its claim and outcome.

    The job fails after its last step, so that the next call resumes it.
    """
    moved = []

    @backend.once(key=str, name="resumed")
    def job(count: int) -> None:
        before = meter()
        assert _take_steps(count, fun) == VALUE
        moved.append(meter() - before)
        raise _Interrupted

    before = meter()
    with suppress(_Interrupted):
        job(count)
    return [*moved, meter() - before]


def resuming(url: str) -> dict[str, Any]:
    """The seconds to resume 1,000 steps and, if the store is a server, the round trips."""
    round_trips = None
    with Backend.from_url(url) as backend:
        _attempt(backend, _RESUMED, _work, perf_counter)
        if port := urlsplit(url).port:
            with (
                Proxy(port) as proxy,
                Backend.from_url(url.replace(f":{port}/", f":{proxy.port}/")) as counted,
            ):
                for fun in _work, _never:  # opens the connections
                    _attempt(counted, 1, fun, perf_counter)
                round_trips = _attempt(counted, _RESUMED, _never, lambda: proxy.round_trips)
        seconds = [_attempt(backend, _RESUMED, _never, perf_counter)[1] for _ in range(5)]
    return {"resume": statistics.median(seconds), "round trips": round_trips}


# Beside DBOS.


def _check_durable(connection: Any) -> None:
    """Raise unless this session's commits wait for the disk, whichever table they write to."""
    for setting in "fsync", "synchronous_commit":
        assert connection.exec_driver_sql(f"SHOW {setting}").scalar() == "on", setting
    unlogged = "SELECT relname FROM pg_class WHERE relpersistence = 'u'"
    assert not connection.exec_driver_sql(unlogged).all()


@contextmanager
def _ours(url: str) -> Iterator[Job]:
    with Backend.from_url(url) as backend:
        yield backend.once(key=str, name="job")(lambda key: _take_steps(_IN_A_JOB))


@contextmanager
def _dbos(url: str, engine_options: dict[str, Any]) -> Iterator[Job]:
    """A workflow that is called directly, which is the quickest way, as it passes no queue."""
    from dbos import DBOS, SetWorkflowID

    # With no Conductor key and no telemetry, it talks to PostgreSQL alone.
    config = {"name": "benchmark", "system_database_url": url, "log_level": "ERROR"}
    dbos = DBOS(config=config | {"enable_otlp": False, "db_engine_kwargs": engine_options})
    step = DBOS.step()(_work)

    @DBOS.workflow()
    def workflow(key: str) -> object:
        return [step() for _ in range(_IN_A_JOB)][-1]

    def job(key: str) -> object:
        with SetWorkflowID(key):
            return workflow(key)

    try:
        DBOS.launch()
        (key,) = new_ids(1)
        job(key)
        assert len(DBOS.list_workflow_steps(key)) == _IN_A_JOB
        with dbos._sys_db.engine.connect() as connection:
            _check_durable(connection)
        yield job
    finally:
        DBOS.destroy(destroy_registry=True)


def _run_jobs(pool: Executor, job: Job, _: int) -> None:
    assert list(pool.map(job, new_ids(_JOBS))) == [VALUE] * _JOBS


def beside_dbos(url: str) -> dict[tuple[str, int], dict[str, Cost]]:
    """The cost of a job of ten steps, by DBOS's settings and the calling threads, then by rival."""
    found = {}
    for settings, engine_options in _DBOS_SETTINGS.items():
        with _ours(url) as ours, _dbos(url, engine_options) as theirs:
            field = {"ours": ours, "DBOS": theirs}
            for callers in _CALLERS:
                with ThreadPoolExecutor(callers) as pool:
                    rivals = {name: partial(_run_jobs, pool, job) for name, job in field.items()}
                    found[settings, callers] = costs(rivals, _ROUNDS, _JOBS)
    return found

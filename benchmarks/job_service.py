"""Pushes jobs through examples/job_service on Redis and MongoDB, and checks that none is lost.

Run it as ``python -m benchmarks.job_service [JOBS]``.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import table
from result_backends import Backend
from tests.support.job_service import Service
from tests.support.servers import MongoDB, Redis

CLIENTS = 4
#: One job in this many has a bad cell, and must fail.
BAD_EVERY = 100
#: Seconds without one step finishing, after which those still open count as lost.
PATIENCE = 120


def is_bad(number: int) -> bool:
    return number % BAD_EVERY == BAD_EVERY - 1


def submit(service: Service, number: int) -> tuple[str, float]:
    """The run's id, and how long the request took. The job's mean is its own number."""
    text = f"n\n{number - 1}\n{'oops' if is_bad(number) else number + 1}\n"
    started = time.perf_counter()
    return service.submit(csv=text, column="n", resamples=10), time.perf_counter() - started


def drain(store: Backend) -> None:
    fewest, since = sys.maxsize, time.monotonic()
    while fewest and time.monotonic() - since < PATIENCE:
        time.sleep(1)
        counts = store.count_by_state()
        if (left := counts.get("PENDING", 0) + counts.get("STARTED", 0)) < fewest:
            fewest, since = left, time.monotonic()


def is_right(service: Service, number: int, run_id: str, listed: dict[str, list[str]]) -> bool:
    if listed.get(run_id) != ["FAILURE" if is_bad(number) else "SUCCESS"] * 3:
        return False
    last = service.get(f"/task/result/{run_id}-report")
    return bool("'oops'" in last["error"] if is_bad(number) else last["result"]["mean"] == number)


def measure(jobs: int) -> dict[str, float]:
    with (
        Redis() as redis,
        MongoDB() as mongodb,
        tempfile.TemporaryDirectory() as folder,
        Backend.from_url(mongodb.url()) as durable,
        Service(
            Path(folder),
            RESULT_BACKEND_URL=f"{redis.url()};{mongodb.url()}",
            JOBS_BROKER_URL=redis.url(),
        ) as service,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        service.start()
        service.until_health("healthy")
        started = time.perf_counter()
        sent = list(clients.map(lambda number: submit(service, number), range(jobs)))
        accepted = time.perf_counter() - started
        drain(durable)
        done = time.perf_counter() - started
        listed = {
            run["run_id"]: [step["status"] for step in run["steps"].values()]
            for run in service.runs()
        }
        right = sum(clients.map(lambda n: is_right(service, n, sent[n][0], listed), range(jobs)))
    return {
        "jobs sent": jobs,
        "runs listed": len(listed),
        "lost or wrong": jobs - right,
        "seconds until all were accepted": round(accepted, 1),
        "seconds until all had finished": round(done, 1),
        "jobs a second": round(jobs / done, 1),
        "median POST, ms": round(1000 * statistics.median(seconds for _, seconds in sent), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="?", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    if jobs < 1:
        parser.error("jobs must be at least 1")
    figures = measure(jobs)
    print(table(["Job service", ""], figures.items()))
    sys.exit(bool(figures["lost or wrong"]) or figures["runs listed"] != jobs)


if __name__ == "__main__":
    main()

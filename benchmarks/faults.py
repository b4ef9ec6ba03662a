"""This library and Celery's own backends under the same faults: ``python -m benchmarks.faults``.

Name stores on the command line to run those alone. Every setting is at its default, except in the
column that says otherwise.
"""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks import rivals
from benchmarks.measure import VALUE, table
from result_backends import Backend
from tests.support.sites import SERVED, Sites
from tests.support.timing import timed

FAULTS = {
    "killed": "kill -9 and restart",
    "paused": "paused",
    "resetting": "connections reset",
    "silent": "silent",
    "read_only": "read-only",
    "full": "too many clients",
}
#: Each writer has a write due every PACE seconds. The fault lasts from BEFORE to BEFORE + OUTAGE.
WRITERS, WRITES, PACE, BEFORE, OUTAGE = 4, 50, 0.1, 1.0, 3.0
#: When a call is counted as never ending.
CUT_OFF = 45


def in_background(job: Callable[..., Any], *args: Any) -> Future[Any]:
    """On a thread that is left behind if the job never ends."""
    future: Future[Any] = Future()
    threading.Thread(target=lambda: future.set_result(job(*args)), daemon=True).start()
    return future


def celery(url: str, always_retry: bool = False) -> rivals.Rival:
    place, _, query = url.partition("?")
    theirs = [pair for pair in query.split("&") if not pair.startswith("namespace=")]
    place = place.replace("mariadb://", "db+mariadb+pymysql://")
    rival = rivals.celery(place + "?" * bool(theirs) + "&".join(theirs))
    if always_retry:
        backend = rival.write.__self__  # type: ignore[attr-defined]
        backend.always_retry, backend.max_retries = True, math.inf
    return rival


def contestants(stack: ExitStack, url: str) -> list[Callable[[], rivals.Rival]]:
    """What opens one thread's backend: ours, Celery's, and Celery's with its retries on."""
    backend = stack.enter_context(Backend.from_url(url))
    retrying = partial(celery, url, always_retry=True)
    return [partial(rivals.ours, backend), partial(celery, url), retrying]


def write(rival: rivals.Rival) -> str:
    task_id = str(uuid.uuid4())
    rival.write(task_id, VALUE, "SUCCESS")
    return task_id


def warm(rival: rivals.Rival) -> rivals.Rival:
    write(rival)
    return rival


def write_steadily(rival: rivals.Rival, start: float, stored: list[str], failed: list[int]) -> None:
    for turn in range(WRITES):
        time.sleep(max(0, start + turn * PACE - time.monotonic()))
        try:
            stored.append(write(rival))
        except Exception:
            failed.append(turn)


def short_outage(site: Any, fault: str) -> list[str]:
    """For each contestant, how many writes raised, never ended, or were acknowledged and lost."""
    with ExitStack() as stack:
        openers = contestants(stack, site.url())
        teams = [[warm(open_one()) for _ in range(WRITERS)] for open_one in openers]
        tallies: list[tuple[list[str], list[int]]] = [([], []) for _ in teams]
        start = time.monotonic()
        running = [
            in_background(write_steadily, rival, start, *tally)
            for team, tally in zip(teams, tallies, strict=True)
            for rival in team
        ]
        time.sleep(BEFORE)
        with getattr(site, fault)():
            time.sleep(OUTAGE)
        wait(running, CUT_OFF - BEFORE - OUTAGE)
        cells = []
        for open_one, (stored, failed) in zip(openers, tallies, strict=True):
            reader = open_one()
            lost = sum(reader.read(task_id) != VALUE for task_id in list(stored))
            blocked = WRITERS * WRITES - len(stored) - len(failed)
            notes = [f"{n} {what}" for n, what in [(blocked, "blocked"), (lost, "lost")] if n]
            cells.append(", ".join([str(len(failed)), *notes]))
        return cells


def ending(call: Future[tuple[Any, float]]) -> str:
    if not call.done():
        return f"blocked at {CUT_OFF} s"
    outcome, seconds = call.result()
    what = f"`{type(outcome).__name__}`" if isinstance(outcome, Exception) else "stored"
    return f"{what}, {seconds:.2f} s"


def silence(seconds: float, site: Any) -> list[str]:
    with ExitStack() as stack:
        ready = [warm(open_one()) for open_one in contestants(stack, site.url())]
        with site.silent():
            calls = [in_background(timed, write, rival) for rival in ready]
            wait(calls, seconds)
        wait(calls, CUT_OFF - seconds)
        return list(map(ending, calls))


def wrong_password(site: Any) -> list[str]:
    cells = []
    with ExitStack() as stack:
        for open_one in contestants(stack, site.with_wrong_password()):
            before = site.proxy.connections
            call = in_background(timed, lambda open_one=open_one: write(open_one()))
            wait([call], CUT_OFF)
            count = site.proxy.connections - before
            cells.append(f"{ending(call)}, {count} connection{'s' * (count != 1)}")
    return cells


LONG_FAULTS: dict[str, Callable[[Any], list[str]]] = {
    "silent for 25 s": partial(silence, 25),
    "silent for good": partial(silence, CUT_OFF),
    "wrong password": wrong_password,
}


def main(stores: list[str]) -> None:
    if unknown := set(stores) - set(SERVED):
        sys.exit(f"no store {unknown.pop()!r}; choose from {', '.join(SERVED)}")
    logging.disable(logging.CRITICAL)
    short, long = [], []
    with Sites() as sites:
        for store in stores:
            for fault, label in FAULTS.items():
                with sites.site(store) as site:
                    if hasattr(site, fault):
                        short.append([store, label, *short_outage(site, fault)])
                        print(*short[-1], sep=" | ", file=sys.stderr)
        # Last, since what Celery leaves running would disturb the rest. They mostly wait.
        for label, meet in LONG_FAULTS.items():
            with ExitStack() as stack, ThreadPoolExecutor(len(stores)) as pool:
                places = {store: stack.enter_context(sites.site(store)) for store in stores}
                if meet is wrong_password:
                    places.pop("memcached", None)
                ends = zip(places, pool.map(meet, places.values()), strict=True)
                long += [[store, label, *cells] for store, cells in ends]
    header = ["Store", "Fault", "Ours", "Celery", "Celery, unlimited retries"]
    print(f"Writes that raised, of {WRITERS * WRITES}, around a {OUTAGE:g} s fault:\n")
    print(table(header, short))
    print("How one write ends:\n")
    print(table(header, long))


if __name__ == "__main__":
    main(sys.argv[1:] or SERVED)

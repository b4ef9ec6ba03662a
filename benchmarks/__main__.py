"""Starts the servers, measures, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks import celery_tasks, chart, floors, report, running, steps, stores, waking
from benchmarks.growth import growth
from benchmarks.measure import one_core
from benchmarks.start_up import start_up
from tests.support.servers import SERVERS, LoneReplicaSet, Redis

REPLICA_SET = "MongoDB replica set"
NAMES = {name.lower(): name for name in ("Redis", "PostgreSQL", "MongoDB", "SQLite", "Memcached")}
NAMES["replica-set"] = REPLICA_SET
NAMES["mariadb"] = "MariaDB"


@contextmanager
def serving(store: str) -> Iterator[str]:
    """The URL of an empty store."""
    if store == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/results.db"
    else:
        with SERVERS.get(store, LoneReplicaSet)() as server:
            yield server.url()


def races(store: str) -> dict[str, stores.Race]:
    with serving(store) as url:
        found = {NAMES[store]: stores.basics(url)}
        if store == "redis":
            found["Taskiq, 1 caller"] = stores.taskiq(url, 1)
            found["Taskiq, 64 callers"] = stores.taskiq(url, 64)
        return found


def calls(store: str) -> dict[str, Any]:
    if store == "replica-set":
        return {}
    with one_core():
        found: dict[str, Any] = {"pinned": races(store)}
    found["unpinned"] = races(store)
    if store == "redis":
        with serving(store) as url:
            found |= {"bulk": stores.bulk_writes(url), "async": stores.async_reads(url)}
    return found


def floor(store: str) -> dict[str, Any]:
    if store not in floors.DRIVERS:
        return {}
    with one_core(), serving(store) as url:
        return {"floor": floors.floor(store, url)}


def waits(store: str) -> dict[str, Any]:
    with serving(store) as url:
        found = {"short": waking.short_waits(url), "long": waking.long_waits(url)}
        return {**found, "crowd": waking.crowd(url), "writers": waking.beside_writers(url)}


def sizes(store: str) -> dict[str, Any]:
    with serving(store) as url:
        return {"growth": growth(url)}


def celery(store: str) -> dict[str, Any]:
    if store in ("memcached", "replica-set"):
        return {}
    with serving(store) as url, Redis() as broker:
        found = celery_tasks.end_to_end(url, broker)
        return {"celery": found, "chord growth": celery_tasks.chord_growth(url)}


def starting(store: str) -> dict[str, Any]:
    return {"start-up": start_up()} if store == "sqlite" else {}


def jobs(store: str) -> dict[str, Any]:
    if store in ("memcached", "replica-set"):
        return {}
    with serving(store) as url:
        found: dict[str, Any] = {"death": running.leases_to_find_a_death(url)}
        found |= running.in_writes(url)
        found["state"] = None if store == "mongodb" else running.megabytes_for_a_state(url)
        return {"running": found}


def stepping(store: str) -> dict[str, Any]:
    if store in ("memcached", "replica-set"):
        return {}
    with serving(store) as url:
        found = {"dbos": steps.beside_dbos(url)} if store == "postgresql" else {}
        return found | {"steps": steps.beside_a_write(url) | steps.resuming(url)}


PARTS = {"calls": calls, "waits": waits, "growth": sizes, "celery": celery, "start-up": starting}
PARTS |= {"running": jobs, "floor": floor, "steps": stepping}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--store", action="append", choices=NAMES, type=str.lower)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite the measured rows, and the chart"
    )
    arguments = parser.parse_args()
    results: dict[str, dict[str, Any]] = {NAMES[store]: {} for store in arguments.store or NAMES}
    for part in arguments.part or PARTS:
        for store in arguments.store or NAMES:
            if store == "mariadb" and part != "steps":
                continue
            print(f"measuring {part} on {NAMES[store]}", file=sys.stderr)
            results[NAMES[store]] |= PARTS[part](store)
    sections = report.sections(results)
    print("\n".join(sections.values()))
    if arguments.update_docs:
        report.update_pages(sections)
        if "ratios" in sections:
            chart.draw(report.published_rows("ratios"), report.PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()

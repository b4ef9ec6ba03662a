"""Starts the servers, measures, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

from benchmarks import celery_tasks, report, stores, waking
from tests.support.servers import SERVERS, Redis

NAMES = {name.lower(): name for name in ("Redis", "MongoDB", "PostgreSQL", "SQLite", "Memcached")}


def measure(store: str) -> dict[str, Any]:
    with ExitStack() as stack:
        if store == "sqlite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/results.db"
        else:
            url = stack.enter_context(SERVERS[store]()).url()
        found = {"basics": stores.basics(url), "latency": waking.latency(url)}
        found |= {"crowd": waking.crowd(url), "growth": stores.growth(url)}
        if store == "redis":
            found |= {"bulk": stores.bulk_writes(url), "async": stores.async_reads(url)}
        if store != "memcached":
            found["celery"] = celery_tasks.end_to_end(url, stack.enter_context(Redis()))
            found["chord growth"] = celery_tasks.chord_growth(url)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--store", action="append", choices=NAMES, type=str.lower)
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite the tables and the chart"
    )
    arguments = parser.parse_args()
    if arguments.store and arguments.update_docs:
        parser.error("the docs take every store; leave out --store")
    results = {}
    for store in arguments.store or NAMES:
        print(f"measuring {NAMES[store]}", file=sys.stderr)
        results[NAMES[store]] = measure(store)
    print("\n".join(report.sections(results).values()))
    if arguments.update_docs:
        report.update_page(results)


if __name__ == "__main__":
    main()

"""Listing, purging and scanning at a million records, and tiers whose hot one is down.

Run it from the checkout: python -m benchmarks.upkeep. It starts its own servers.
"""

import argparse
import itertools
import logging
import multiprocessing
import signal
import statistics
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.measure import interleaved, table
from result_backends import Backend
from tests.support import bulk
from tests.support.servers import SERVERS, MongoDB, Redis

INDEXED = ["sqlite", "postgresql", "mariadb", "mongodb"]
SMALL = 10_000


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    print(table(columns, []), end="")


def timed(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def medians(jobs, calls, rounds=15):
    """Each job's seconds for one call: the median of rounds that they take in turns."""
    rivals = {n: lambda _, job=job: [job() for _ in range(calls)] for n, job in enumerate(jobs)}
    return [seconds / calls for seconds in interleaved(rivals, rounds).values()]


@contextmanager
def url_of(store):
    if store == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/results.db"
    else:
        # MongoDB's own removal of expired records would compete with the purge.
        arguments = ["--setParameter", "ttlMonitorEnabled=false"] if store == "mongodb" else []
        with SERVERS[store](*arguments) as server:
            yield server.url()


def filled(url, count, **options):
    namespace = f"n{count}"
    with Backend.from_url(url, namespace=namespace, attempt_timeout=900) as loader:
        bulk.fill(loader, count, **options)
    return Backend.from_url(url, namespace=namespace)


def page(backend, count, deep, filters):
    """A job that reads 50 tasks, from the top or from six tenths of the way down."""
    cursor = bulk.cursor_at(count * 4 // 10) if deep else None

    def read():
        assert len(backend.list_tasks(limit=50, cursor=cursor, **filters).items) == 50

    return read


def pages(stores, large):
    title = f"A page of 50: ms from {SMALL:,} records, ms from {large:,} (ratio)"
    heading(title, "Store", "Page", *bulk.FILTERS)
    counts = []
    for store in stores:
        with url_of(store) as url, filled(url, SMALL) as few, filled(url, large) as many:
            for deep in False, True:
                cells = []
                for filters in bulk.FILTERS.values():
                    jobs = page(few, SMALL, deep, filters), page(many, large, deep, filters)
                    small, big = medians(jobs, 10)
                    cells.append(f"{small * 1e3:.2f}, {big * 1e3:.2f} ({big / small:.2f})")
                row(store, "deep" if deep else "first", *cells)
            assert sum(many.count_by_state().values()) == large
            counts.append((store, medians([few.count_by_state, many.count_by_state], 1, 3)))
    heading("count_by_state, ms", "Store", f"{SMALL:,} records", f"{large:,} records")
    for store, seconds in counts:
        row(store, *(f"{each * 1e3:.0f}" for each in seconds))


def _write_until_told(backend, pipe):
    ids = (f"w{n}" for n in itertools.count())
    backend.mark_as_done(next(ids))
    while pipe.recv():
        times = []
        while not pipe.poll():
            times.append(timed(partial(backend.mark_as_done, next(ids), {"pages": 3})))
        pipe.recv()
        pipe.send(times)


@contextmanager
def writer(backend):
    """Yields ``during(job)``: the seconds of each write that another process made meanwhile."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_write_until_told, args=(backend, theirs), daemon=True)
    process.start()
    theirs.close()

    def during(job):
        ours.send(True)
        job()
        ours.send(True)
        return sorted(ours.recv())

    during(lambda: None)  # returns once the process has started
    yield during
    ours.send(False)
    process.join()


def latencies(times):
    picked = statistics.median(times), times[len(times) * 99 // 100], times[-1]
    return f"{len(times) / sum(times):,.0f}/s; " + ", ".join(f"{t * 1e3:.1f}" for t in picked)


def purge_one(store, large):
    with url_of(store) as url, filled(url, large, expired=True) as backend:
        removed = []
        with writer(backend) as during:
            started = time.perf_counter()
            busy = during(lambda: removed.append(backend.purge_expired()))
            seconds = time.perf_counter() - started
            calm = during(partial(time.sleep, 5))
        assert backend._count_expired() == 0
        assert backend.count_by_state()["SUCCESS"] > len(busy) + len(calm)
        row(store, f"{seconds:.0f}", f"{removed[0]:,}", latencies(busy), latencies(calm))


def purge(stores, large):
    title = f"Purging {large:,} expired records. Writes: rate; median, 99th percentile, worst ms"
    heading(title, "Store", "Seconds", "Removed by the call", "Writes during", "Writes after")
    for store in stores:
        purge_one(store, large)


def scan_one(server, count):
    with filled(server.url(), count) as backend, server.client() as client:
        resting, usage = client.info("memory")["used_memory"], []
        scan = backend._scan

        def watched(cursor):
            usage.append(client.info("memory")["used_memory"])
            return scan(cursor)

        seconds = timed(page(backend, count, False, {}))
        backend._scan = watched
        tracemalloc.start()
        page(backend, count, False, {})()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        del backend._scan
        with writer(backend) as during:
            busy = during(page(backend, count, False, {}))
            calm = during(partial(time.sleep, 2))
        sizes = (f"{size / 2**20:.1f}" for size in (peak, max(usage) - resting))
        row(f"{count:,}", f"{seconds:.2f}", *sizes, latencies(busy), latencies(calm))


def scan(stores, large):
    memory = "Client's peak, MiB", "Server's growth, MiB"
    heading("A page from Redis", "Records", "Seconds", *memory, "Writes during", "Writes after")
    for count in SMALL, large:
        with Redis() as server:
            scan_one(server, count)


def tiers_one(state, durable, number):
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        alone = stack.enter_context(Backend.from_url(durable))
        both = stack.enter_context(Backend.from_url(f"{redis.url()};{durable}"))
        both.mark_as_done(f"{state} connected")
        if number:
            redis.signal(number)
        first = timed(partial(both.get_task_meta, f"{state} connected"))
        ids = (f"{state}{n}" for n in itertools.count())
        writes = [lambda each=each: each.mark_as_done(next(ids), 3) for each in (alone, both)]
        reads = [partial(each.get_task_meta, f"{state} connected") for each in (alone, both)]
        cells = [
            f"{one * 1e3:.2f}, {two * 1e3:.2f} ({two / one:.2f})"
            for one, two in (medians(writes, 200), medians(reads, 200))
        ]
        row(state, *cells, f"{first * 1e3:.0f}")


def tiers(stores, large):
    title = "Redis before MongoDB: ms on MongoDB alone, ms through the tiers (ratio)"
    heading(title, "Hot tier", "Write", "Read", "First call, ms")
    with MongoDB() as mongodb:
        for state, number in ("up", None), ("killed", signal.SIGKILL), ("silent", signal.SIGSTOP):
            tiers_one(state, mongodb.url(), number)


PARTS = {part.__name__: part for part in (pages, purge, scan, tiers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--stores", nargs="+", choices=INDEXED, default=INDEXED)
    parser.add_argument("--records", type=int, default=1_000_000)
    options = parser.parse_args()
    if not SMALL < options.records < 10**7:
        parser.error(f"--records is over {SMALL:,} and under ten million")
    logging.disable(logging.WARNING)
    for part in options.parts:
        PARTS[part](options.stores, options.records)


if __name__ == "__main__":
    main()

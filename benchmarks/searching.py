"""Searches and the dashboard at a million records, and what Redis's index costs.

Run it from the checkout: python -m benchmarks.searching. It starts its own servers.
"""

import argparse
import statistics
import tracemalloc
from functools import partial

from starlette.testclient import TestClient

from benchmarks import django_admin
from benchmarks.measure import VALUE, new_ids, table
from benchmarks.upkeep import INDEXED, SMALL, medians, timed, url_of
from result_backends import Backend, Write
from result_backends._search.walking import batched
from result_backends.web import create_app
from tests.support.servers import Redis

STORES = [*INDEXED, "redis"]
#: Each matches 100 tasks, spread evenly over the store whatever its size.
FILTERS = {
    "state": "FAILURE",
    "name": "rare",
    "tag": "rare",
    "error_type": "KeyError",
    "worker": "rare",
    "queue": "rare",
}
PAGES = "/", "/tasks", "/tasks?tag=rare", "/task?id=t0000001"
ADMIN_PAGES = "", "?state=FAILURE", "?tag=rare", "detail/?id=t0000001"


def _write(n, count):
    rare = n % (count // 100) == 0
    word = "rare" if rare else f"usual {n % 7}"
    outcome = (KeyError(n), "FAILURE") if rare else (VALUE, "SUCCESS")
    extra = {"worker": word, "queue": word}
    return Write(f"t{n:07d}", *outcome, name=word, tags=[word], extra=extra)


def filled(url, count, **settings):
    backend = Backend.from_url(url, namespace=f"n{count}", attempt_timeout=120, **settings)
    for batch in batched(range(count), 5000):
        backend.store_many(_write(n, count) for n in batch)
    return backend


def _page(backend, **filters):
    assert len(backend.list_tasks(limit=50, **filters).items) == 50


def _peak(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def measure(store, large):
    settings = {"index": True} if store == "redis" else {}
    with (
        url_of(store) as url,
        filled(url, SMALL, **settings) as few,
        filled(url, large, **settings) as many,
    ):
        pages = []
        for name, value in FILTERS.items():
            small, big = medians([partial(_page, each, **{name: value}) for each in (few, many)], 5)
            pages.append(f"{big * 1e3:.1f} ({big / small:.2f})")
        client = TestClient(create_app(many, authorize=lambda request: True))
        shown = medians(
            [lambda path=path: client.get(path).raise_for_status() for path in PAGES], 1
        )
        with django_admin.showing(f"{url}?namespace=n{large}{'&index=true' * bool(settings)}"):
            in_admin = medians([partial(django_admin.get, page) for page in ADMIN_PAGES], 1)
        calls = partial(many.count_tasks, tag="usual 1"), many.failures, many.stats
        totals = [f"{timed(call):.2f}" for call in calls]
        return [store, *pages], [
            store,
            *(f"{max(times) * 1e3:.0f}" for times in (shown, in_admin)),
            *totals,
            f"{_peak(many.stats):.1f}",
        ]


def index_cost(rounds=15, tasks=2000):
    """The server's CPU for a task's writes with the index over that without, and bytes a record."""
    facts = {"name": "render", "tags": ["customer:42"], "extra": {"worker": "w", "queue": "q"}}
    rows = []
    for kind, options in ("A name", {"name": "render"}), ("A name, tag, worker and queue", facts):
        with Redis() as server, server.client() as admin:
            costs = {False: [], True: []}
            backends = [Backend.from_url(server.url(), index=i, namespace=str(i)) for i in costs]

            def used(admin=admin):
                info = admin.info()
                return info["used_cpu_user"] + info["used_cpu_sys"], info["used_memory"]

            for _ in range(rounds):
                for indexed, backend in zip(costs, backends, strict=True):
                    before = used()
                    for task_id in new_ids(tasks):
                        backend.mark_as_started(task_id, **options)
                        backend.mark_as_done(task_id, VALUE, **options)
                    costs[indexed].append([b - a for a, b in zip(before, used(), strict=True)])
            plain, indexed = (
                [*map(statistics.median, zip(*c, strict=True))] for c in costs.values()
            )
            rows.append(
                [kind, f"{indexed[0] / plain[0]:.2f}", f"{(indexed[1] - plain[1]) / tasks:.0f}"]
            )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--records", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.records <= SMALL:
        parser.error(f"--records is over {SMALL:,}")
    pages, totals = zip(*(measure(store, options.records) for store in options.stores), strict=True)
    print(table(["Store", *FILTERS], pages))
    calls = "count_tasks, s", "failures, s", "stats, s", "Peak of stats, MiB"
    print(table(["Store", "Dashboard, ms", "Admin, ms", *calls], totals))
    if "redis" in options.stores:
        print(table(["Each task has", "Server's CPU", "More bytes a record"], index_cost()))


if __name__ == "__main__":
    main()

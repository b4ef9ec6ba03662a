"""What Prometheus's scrapes cost a store of a million tasks, and how long they take.

Run it from the checkout: python -m benchmarks.scraping. It starts its own servers.
"""

import argparse
import math
import statistics
import time

from starlette.testclient import TestClient

from benchmarks.measure import VALUE
from benchmarks.upkeep import INDEXED, filled, heading, row, url_of
from result_backends import Backend, Write
from result_backends._runtime import deadline
from result_backends.web import create_app
from tests.support.scrapes import figures_in, records_sent

STORES = [*INDEXED, "redis"]
RECENT, QUEUED, NAMES = 10_000, 1_000, 10
_LONGEST_RUN = 1800


def _add_live_tasks(backend):
    def writes(prefix, count, *outcome):
        return [Write(f"{prefix}{n}", *outcome, name=f"live {n % NAMES}") for n in range(count)]

    backend.store_many(writes("recent", RECENT, None, "STARTED"))
    backend.store_many(writes("recent", RECENT, VALUE, "SUCCESS"))
    backend.store_many(writes("queued", QUEUED, None, "PENDING"))


def measure(store, records):
    """Scrape once a second, from the start of one reading of the tasks to the end of the next."""
    deadline.start(math.inf)  # the loader must not get the last store's
    with url_of(store) as url:
        filled(url, records).close()
        with Backend.from_url(url, namespace=f"n{records}", attempt_timeout=60) as backend:
            _add_live_tasks(backend)
            client = TestClient(create_app(backend, authorize=lambda request: True))
            with records_sent() as sent:
                return _scrape(client, sent, records + RECENT + QUEUED)


def _scrape(client, sent, expected):
    seconds, first = [], None
    for _ in range(_LONGEST_RUN):
        started = time.monotonic()
        response = client.get("/metrics")
        ended, figures = time.monotonic(), figures_in(response)
        seconds.append(ended - started)
        if figures["reading_ok", "tasks"]:
            assert sum(n for key, n in figures.items() if key[0] == "tasks") == expected
            began = ended - figures["reading_age_seconds", "tasks"]
            took = figures["reading_duration_seconds", "tasks"]
            first = first or (began, took, sum(sent))
            if took != first[1]:
                cycle, median = began - first[0], statistics.median(seconds) * 1e3
                costs = f"{first[2]:,}", f"{first[1]:.1f}", f"{cycle:.0f}"
                return *costs, f"{first[1] / cycle:.1%}", f"{median:.0f}", f"{max(seconds):.1f}"
        time.sleep(1)
    raise TimeoutError("the tasks were not read twice")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--records", type=int, default=1_000_000)
    options = parser.parse_args()
    reading = "Records sent", "A reading, s", "Between readings, s", "Share of the time"
    heading("Scrapes", "Store", *reading, "Median scrape, ms", "Slowest scrape, s")
    for store in options.stores:
        row(store, *measure(store, options.records))


if __name__ == "__main__":
    main()

"""What reading a large chord costs, in a small store and in one of a million tasks.

Run it from the checkout: python -m benchmarks.workflows. It starts its own servers.
"""

import argparse
import math
from functools import partial

from celery import Celery, chord

from benchmarks.measure import VALUE
from benchmarks.upkeep import INDEXED, filled, heading, medians, row, url_of
from result_backends import Write
from result_backends._display.workflow import WorkflowView
from result_backends._runtime import deadline

STORES = [*INDEXED, "redis"]
SMALL, MEMBERS = 1_000, 10_000


def _send_chord(url, backend, members):
    """Send a chord through Celery, let its members succeed, and return its callback's id."""
    options = {"namespace": backend.settings.namespace}
    app = Celery(broker="memory://", backend=f"rb+{url}", result_backend_transport_options=options)
    with app.backend.store:
        header = [app.signature("member", [n]) for n in range(members)]
        result = chord(header, app.signature("callback")).delay()
        assert len(app.backend.store.workflow(result.id, payload=False).tasks) == members + 1
    backend.store_many(Write(each.id, VALUE, "SUCCESS") for each in result.parent.results)
    return result.id


def measure(store, records):
    with url_of(store) as url:
        jobs = []
        for count in SMALL, records:
            deadline.start(math.inf)  # the loader must not get an earlier call's
            backend = filled(url, count)
            large, tiny = (_send_chord(url, backend, size) for size in (MEMBERS, 10))
            jobs += [partial(backend.workflow, task_id) for task_id in (large, tiny)]
        jobs.append(partial(WorkflowView, backend.rb_engine, large))
        small, small_tiny, big, big_tiny, page = medians(jobs, 1, rounds=7)
    of_large = f"{big * 1e3:.0f}", f"{big / small:.2f}"
    return *of_large, f"{big_tiny * 1e3:.1f}", f"{big_tiny / small_tiny:.2f}", f"{page / big:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--records", type=int, default=1_000_000)
    options = parser.parse_args()
    ratio = "Of that in the small store"
    heading("Workflows", "Store", "10,000 members, ms", ratio, "10 members, ms", ratio, "Its page")
    for store in options.stores:
        row(store, *measure(store, options.records))


if __name__ == "__main__":
    main()

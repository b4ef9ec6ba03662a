"""Airflow's bulk state fetch of 1,000 tasks, on Celery's own backend and on ours.

In tox's applications environment: python -m benchmarks.airflow_fetch
"""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Callable

from benchmarks.measure import interleaved, table
from tests.support.celery_tasks import make_app
from tests.support.servers import SERVERS

STOCK = {"redis": "{}", "postgresql": "db+{}", "mongodb": "{}"}


def fetching(url: str) -> Callable[[int], None]:
    from airflow.providers.celery.executors.celery_executor_utils import BulkStateFetcher

    app = make_app(result_backend=url, result_cache_max=-1)
    app.set_current()
    task_ids = [str(uuid.uuid4()) for _ in range(1000)]
    for task_id in task_ids:
        app.backend.mark_as_done(task_id, None)
    fetcher, results = BulkStateFetcher(2, app), list(map(app.AsyncResult, task_ids))

    def fetch(turn: int) -> None:
        app.set_current()
        assert list(fetcher.get_many(results).values()) == [("SUCCESS", None)] * 1000

    return fetch


def main() -> None:
    rows = []
    for store, stock in STOCK.items():
        with SERVERS[store]() as server:
            url = server.url().replace("postgresql:", "postgresql+psycopg:")
            rivals = {"ours": fetching(f"rb+{url}"), "stock": fetching(stock.format(url))}
            ours, theirs = interleaved(rivals, 5 if store == "mongodb" else 31).values()
            rows.append([store, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.2f}"])
            del rivals  # Celery's results say goodbye to their server
    print(table(["", "ours, ms", "Celery's, ms", "times faster"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"AIRFLOW_HOME": home, "AIRFLOW__CELERY__RESULT_BACKEND": "rb+memory://"}
        main()

"""A Celery sender and worker on default settings, beside Celery's own backend on its defaults."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.measure import interleaved, table
from benchmarks.rivals import stock_url
from tests.support.celery_tasks import make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS, Redis

STORES = "redis", "postgresql", "mongodb"
TASKS, ROUNDS = 1000, 7


def _send_and_finish(app: Any, turn: int) -> None:
    """Send tasks one by one, and wait for the last few without either backend's own waiting."""
    app.set_current()
    echo, last = app.tasks["echo"], deque[str](maxlen=8)
    for number in range(TASKS):
        last.append(echo.delay(number).id)
    while last:
        if app.backend.get_state(last[-1]) == "SUCCESS":
            last.pop()
        else:
            time.sleep(0.01)


def _stored_bytes(server: Any) -> int:
    if server.name == "redis":
        with server.client() as client:
            return sum(client.memory_usage(key) or 0 for key in client.scan_iter(count=1000))
    if server.name == "mongodb":
        import pymongo

        with pymongo.MongoClient[Any](server.url()) as client:
            client.admin.command("fsync")
            names = set(client.list_database_names()) - {"admin", "config", "local"}
            found = [client[name].command("dbStats") for name in names]
            return int(sum(each["dataSize"] + each["indexSize"] for each in found))
    import psycopg

    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute("VACUUM FULL")
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(next(connection.execute(query))[0])


def rates_and_sizes(store: str, broker: Redis) -> list[str]:
    """Return a row of the table. Each rival has a server of its own, so that its size shows."""
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(SERVERS[store]()) for name in ("ours", "bare", "stock")
        }
        stock = servers["stock"].url()
        configs = {
            "ours": {"result_backend": f"rb+{servers['ours'].url()}"},
            "bare": {
                "result_backend": f"rb+{servers['bare'].url()}",
                "result_backend_transport_options": {"tracking": False},
            },
            "stock": {"result_backend": stock if store == "mongodb" else stock_url(stock)},
        }
        apps = {
            name: stack.enter_context(worker({**broker_config(broker), **config}))
            for name, config in configs.items()
        }
        seconds = interleaved(
            {k: partial(_send_and_finish, app) for k, app in apps.items()}, ROUNDS
        )
        sizes = [
            _stored_bytes(servers[name]) / (TASKS * (ROUNDS + 1)) for name in ("ours", "stock")
        ]
    return [
        store,
        *(f"{TASKS / seconds[name]:.0f}" for name in ("ours", "stock")),
        *(f"{seconds['stock'] / seconds[name]:.2f}" for name in ("ours", "bare")),
        *(f"{size:.0f}" for size in sizes),
    ]


def sending_in_an_outage(store: str, broker: Redis) -> list[str]:
    """Return the time of ``delay()`` with the store refusing and silent, over that with it up."""
    with SERVERS[store]() as server, ExitStack() as stack:
        apps = {}
        for name in "up", "refusing", "silent":
            proxy = stack.enter_context(Proxy(server.port))
            url = f"rb+{server.url(proxy.port if name != 'up' else None)}"
            apps[name] = make_app(**broker_config(broker), result_backend=url)
            if name != "up":
                stack.enter_context(getattr(proxy, name)())
            stack.callback(apps[name].backend.store.close)
        slowest: dict[str, list[float]] = {name: [] for name in apps}

        def send(name: str, turn: int) -> None:
            echo, longest = apps[name].tasks["echo"], 0.0
            for number in range(300):
                started = time.perf_counter()
                echo.delay(number)
                longest = max(longest, time.perf_counter() - started)
            slowest[name].append(longest)

        seconds = interleaved({name: partial(send, name) for name in apps}, 15)
    ratios = (f"{seconds[name] / seconds['up']:.2f}" for name in ("refusing", "silent"))
    return [store, *ratios, f"{statistics.median(slowest['silent']) * 1000:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("--store", action="append", choices=STORES)
    stores = parser.parse_args().store or STORES
    with Redis() as broker:
        header = ["", "our tasks a second", "Celery's", "ratio", "ratio with `tracking=False`"]
        header += ["our bytes a task", "Celery's bytes"]
        print(table(header, [rates_and_sizes(store, broker) for store in stores]))
        header = ["", "store refuses", "store is silent", "slowest of 300 when silent, ms"]
        print(table(header, [sending_in_an_outage(store, broker) for store in stores]))


if __name__ == "__main__":
    main()

"""Several processes on one store: races, forks, first starts and kill -9."""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from result_backends import Backend
from result_backends.testing.contract.helpers import in_processes

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_late_started_never_replaces_success_across_processes(backend):
    ids = [f"t{n}" for n in range(1000)]
    states = "SUCCESS", "STARTED"
    accepted = in_processes(2, lambda n: sum(backend.store_result(i, n, states[n]) for i in ids))
    assert accepted[0] == 1000
    assert {meta.status for meta in backend.get_many(ids).values()} == {"SUCCESS"}


def test_twenty_processes_meet_an_empty_database(backend):
    assert in_processes(20, lambda n: backend.mark_as_done(f"t{n}", n)) == [True] * 20
    assert [m.result for m in backend.get_many(f"t{n}" for n in range(20)).values()] == [*range(20)]


def exercise(backend, who):
    for n in range(100):
        backend.mark_as_done(f"{who}-{n}", [who, n])
        assert backend.get_task_meta(f"{who}-{n}").result == [who, n]
    return backend.wait(f"{who}-0", 20).result


def check_fork_after_use(backend):
    exercise(backend, "before")
    child = fork.Process(target=lambda: (exercise(backend, "child"), backend.close()))
    child.start()
    exercise(backend, "parent")
    child.join(60)
    assert child.exitcode == 0
    assert exercise(backend, "after") == ["after", 0]
    assert backend.get_task_meta("child-99").exists


def test_both_sides_of_a_fork_have_their_own_connections(url, opened):
    check_fork_after_use(opened(url, max_retries=0))


def test_a_ready_client_or_engine_is_safe_for_fork_too(store, url, shared_server):
    import pymemcache
    import sqlalchemy

    plain = Backend.from_url(url)
    if store in ("redis", "mongodb"):
        ready = {"client": shared_server(store).client()}
    elif store == "memcached":
        ready = {
            "client": pymemcache.PooledClient(
                ("127.0.0.1", shared_server(store).port), no_delay=True
            )
        }
    else:
        address = url.partition("?")[0].replace("mariadb:", "mariadb+pymysql:")
        ready = {
            "engine": sqlalchemy.create_engine(
                address.replace("postgresql:", "postgresql+psycopg:")
            )
        }
    with plain, type(plain)(namespace=plain.settings.namespace, max_retries=0, **ready) as backend:
        check_fork_after_use(backend)
        assert plain.get_task_meta("after-99").exists
        assert not backend.mark_as_started("after-99")
        assert "s3cr3t" not in repr(backend)
    for resource in ready.values():
        resource.dispose() if "engine" in ready else resource.close()


def test_a_childs_sqlite_writes_outlive_the_parents_close(tmp_path):
    backend = Backend.from_url(f"sqlite:///{tmp_path}/r.db")
    backend.mark_as_done("parent")
    opened, closed = fork.Event(), fork.Event()

    def child():
        backend.mark_as_done("early")
        opened.set()
        closed.wait(60)
        backend.mark_as_done("late")
        os._exit(0)

    process = fork.Process(target=child)
    process.start()
    opened.wait(60)
    backend.close()
    closed.set()
    process.join(60)
    with backend:
        assert backend.count_by_state() == {"SUCCESS": 3}


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_a_child_inherits_no_sqlite_connection_from_threads_that_keep_reading(tmp_path):
    def open_files():
        return [fd for fd in Path("/proc/self/fd").iterdir() if tmp_path in fd.resolve().parents]

    def read():
        while not done.is_set():
            backend.get_task_meta("t")
            reading.set()

    reading, done, inherited = threading.Event(), threading.Event(), []
    with Backend.from_url(f"sqlite:///{tmp_path}/r.db") as backend, ThreadPoolExecutor(3) as pool:
        backend.mark_as_done("t")
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for _ in range(20):
                reading.clear()
                assert reading.wait(60)
                child = fork.Process(target=lambda: os._exit(len(open_files())))
                child.start()
                child.join(60)
                inherited.append(child.exitcode)
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None] * 3
    assert inherited == [0] * 20


def test_an_acknowledged_sqlite_write_survives_kill_9(tmp_path):
    url = f"sqlite:///{tmp_path}/r.db"
    script = f"""
import itertools, result_backends
backend = result_backends.Backend.from_url({url!r})
for n in itertools.count():
    backend.mark_as_done(str(n), n)
    print(n, flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(300)]
        writer.send_signal(signal.SIGKILL)
        acknowledged = [line.strip() for line in [*acknowledged, *writer.stdout] if "\n" in line]
    with Backend.from_url(url) as backend:
        results = [meta.result for meta in backend.get_many(acknowledged).values()]
    assert results == list(range(max(300, len(acknowledged))))
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)

"""examples/resumable_jobs.py, served by real uvicorn processes."""

import os
import re
import signal
import sqlite3
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from result_backends import Write
from tests.support.servers import eventually, free_port
from tests.support.workers import PATIENCE, quick_on, until, worker

KEY = "6f1c2a9e-3b7d-4c58-9e04-a1d5b8c7f230"
JOB = f"order:{KEY}"
CHARGE, SHIP = f"{JOB}:charge", f"{JOB}:ship"
TEA = {"item": "tea", "cents": 450}
STORES = quick_on("sqlite", among=["sqlite", "redis", "postgresql"])


class Server:
    def __init__(self, stack, folder, app):
        port = free_port()
        self._log = folder / f"{port}.log"
        stack.enter_context(worker(self._log, "uvicorn", app, "--port", str(port)))
        self.client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)
        )
        eventually(lambda: self.client.get("/openapi.json"))
        self.pid = int(re.search(r"Started server process \[(\d+)", self.log())[1])

    def log(self):
        return self._log.read_text()

    def post(self, order=TEA, key=KEY):
        return self.client.post("/orders", json=order, headers={"Idempotency-Key": key})

    def status(self):
        return self.client.get(f"/orders/{KEY}").json()

    def outcome(self):
        until(lambda: self.status()["status"] not in ("PENDING", "STARTED"))
        return self.status()


class Shop:
    """Starts servers on one store, and controls the service that their jobs call."""

    def __init__(self, stack, folder, monkeypatch):
        self._stack, self._folder, self._monkeypatch = stack, folder, monkeypatch
        (folder / "calls").touch()
        monkeypatch.setenv("ORDERS_FOLDER", str(folder))

    def serve(self, lease=600, app="tests.docs.gated_orders:app"):
        """The default lease outlasts the test, so that nothing passes by waiting for its end."""
        self._monkeypatch.setenv("ORDERS_LEASE", str(lease))
        return Server(self._stack, self._folder, app)

    def answer(self, *actions):
        for action in actions:
            (self._folder / action).touch()

    def calls(self):
        return (self._folder / "calls").read_text().split()

    def ship_halfway(self, server):
        self.answer("charge")
        assert server.post().status_code == 202
        until(lambda: self.calls() == [CHARGE, SHIP])


@pytest.fixture
def store():
    return "sqlite"


@pytest.fixture
def shop(url, tmp_path, monkeypatch):
    monkeypatch.setenv("RESULT_BACKEND_URL", url)
    with ExitStack() as stack:
        yield Shop(stack, tmp_path, monkeypatch)


def success(charged_by, shipped_by):
    result = {"payment": f"charge by {charged_by.pid}", "parcel": f"ship by {shipped_by.pid}"}
    return {"status": "SUCCESS", "result": result, "error": None}


@pytest.mark.slow
def test_the_unchanged_example_resumes_after_a_kill_and_a_restart(shop):
    first = shop.serve(app="examples.resumable_jobs:app")
    assert first.post().status_code == 202
    until(lambda: SHIP in first.log())
    os.kill(first.pid, signal.SIGKILL)
    second = shop.serve(app="examples.resumable_jobs:app")
    assert second.outcome()["result"] == {"payment": "charge done", "parcel": "ship done"}
    assert [second.log().count(key) for key in (CHARGE, SHIP)] == [0, 1]


def test_a_repeated_post_gives_the_same_job_and_another_body_is_refused(shop):
    server = shop.serve()
    first = server.post()
    until(shop.calls)
    assert server.client.get(first.headers["Location"]).json()["status"] == "STARTED"
    repeats, others = [server.post(key=KEY.upper())], [server.post(TEA | {"cents": 1})]
    shop.answer("charge", "ship")
    assert server.outcome() == success(server, server)
    repeats.append(server.post(dict(reversed(TEA.items()))))
    others.append(server.post(TEA | {"item": "coffee"}))
    for reply in first, *repeats:
        assert (reply.status_code, reply.headers["Location"]) == (202, first.headers["Location"])
    assert repeats[-1].json() == success(server, server)
    for reply in others:
        assert (reply.status_code, "another order" in reply.json()["detail"]) == (422, True)
    assert shop.calls() == [CHARGE, SHIP]


def test_a_bad_request_stores_nothing_and_an_unknown_id_is_not_found(shop, backend):
    server = shop.serve()
    replies = [server.post(key=key) for key in ("", "1", "../x", KEY * 10)]
    replies += [server.client.post("/orders", json=TEA), server.post({"item": "tea"})]
    assert [reply.status_code for reply in replies] == [422] * 6
    assert backend.count_tasks() == 0
    backend.mark_as_done(KEY, "another kind of task")
    assert [server.client.get(f"/orders/{key}").status_code for key in (KEY, "x")] == [404, 404]


@pytest.mark.parametrize("store", STORES)
def test_posts_that_reach_two_servers_at_once_run_one_job(shop, backend):
    servers, barrier = [shop.serve(), shop.serve()], threading.Barrier(8)
    keys = [str(uuid.uuid4()) for _ in range(5)]
    shop.answer("charge", "ship")

    def post(n, key):
        barrier.wait(PATIENCE)
        return servers[n % 2].post(TEA | {"cents": 1 + n // 4}, key).status_code

    for key in keys:
        with ThreadPoolExecutor(8) as pool:
            codes = list(pool.map(post, range(8), [key] * 8))
        job = backend.wait(f"order:{key}", PATIENCE)
        accepted = job.extra["order"]["cents"]
        assert codes == [202 if 1 + n // 4 == accepted else 422 for n in range(8)]
        assert job.status == "SUCCESS"
    assert shop.calls() == [f"order:{key}:{step}" for key in keys for step in ("charge", "ship")]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_job_resumes_at_once_after_a_shutdown(shop, how):
    first = shop.serve()
    shop.ship_halfway(first)
    os.kill(first.pid, how)
    until(lambda: "Finished server process" in first.log())
    shop.answer("ship")
    second = shop.serve()
    assert second.outcome() == success(first, second)
    assert shop.calls() == [CHARGE, SHIP, SHIP]
    assert "Traceback" not in first.log() + second.log()


@pytest.mark.parametrize("store", STORES)
def test_a_server_that_found_a_job_held_takes_it_over_after_a_kill(shop):
    first = shop.serve(lease=5)
    shop.ship_halfway(first)
    second = shop.serve(lease=1)
    assert second.post().json()["status"] == "STARTED"
    assert shop.calls() == [CHARGE, SHIP]
    os.kill(first.pid, signal.SIGKILL)
    until(lambda: len(shop.calls()) == 3)
    shop.answer("ship")
    assert second.outcome() == success(first, second)
    assert shop.calls() == [CHARGE, SHIP, SHIP]


def test_jobs_that_were_accepted_and_never_begun_run_after_a_restart(shop, backend):
    ids = [f"order:{uuid.uuid4()}" for _ in range(101)]  # more than a page
    backend.store_many(Write(i, None, "PENDING", name="order", extra={"order": TEA}) for i in ids)
    backend.store_result("other", None, "PENDING", name="report")
    shop.answer("charge", "ship")
    shop.serve()
    until(lambda: backend.count_by_state() == {"SUCCESS": 101, "PENDING": 1})
    assert sorted(shop.calls()) == sorted(f"{i}:{step}" for i in ids for step in ("charge", "ship"))


def test_a_failed_job_shows_its_error_and_does_not_run_again(shop):
    server, order = shop.serve(), TEA | {"item": "unicorn"}
    shop.answer("charge", "ship")
    server.post(order)
    failure = {"status": "FAILURE", "result": None, "error": "LookupError"}
    assert server.outcome() == server.post(order).json() == failure
    assert shop.calls() == [CHARGE, SHIP]


def test_a_cancelled_job_takes_no_further_step(shop, backend):
    server = shop.serve()
    server.post()
    until(shop.calls)
    backend.mark_as_revoked(JOB)
    shop.answer("charge", "ship")
    until(lambda: f"{JOB} has stopped" in server.log())
    assert server.post().json()["status"] == "REVOKED"
    assert shop.calls() == [CHARGE]


def test_a_job_resumes_after_an_outage_of_its_store(shop, url, tmp_path, monkeypatch):
    monkeypatch.setenv("RESULT_BACKEND_URL", f"{url}&call_timeout=2")
    server = shop.serve(lease=4)
    shop.ship_halfway(server)
    with closing(sqlite3.connect(tmp_path / "r.db", timeout=PATIENCE)) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        shop.answer("ship")
        until(lambda: "will resume" in server.log())
    assert server.outcome() == success(server, server)
    assert shop.calls() == [CHARGE, SHIP, SHIP]

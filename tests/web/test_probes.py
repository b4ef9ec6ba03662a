"""Who gets ``/healthz`` and ``/metrics``, and what a probe is told."""

import threading
from unittest.mock import patch

import pytest
from starlette.testclient import TestClient

from result_backends._display.viewer import Viewer
from result_backends._runtime import clock
from result_backends.testing.contract.helpers import eventually, together
from result_backends.web import monitoring
from result_backends.web.standalone import standalone_app
from result_backends.web.visit import Site
from tests.support.scrapes import scraped
from tests.support.servers import STORES, Redis
from tests.web.dashboards import client_for

TOKEN = "a lông secret token"
BEARER = {"Authorization": f"Bearer {TOKEN}".encode()}


def standalone(backend, host="dashboard.monitoring.svc"):
    app = standalone_app(Site(Viewer(backend), None, False), TOKEN, 5556, [])
    return TestClient(app, f"http://{host}:5556")


def probed(client, status):
    eventually(lambda: client.get("/healthz").status_code == status, 60)


@pytest.mark.parametrize("kind", STORES)
def test_a_probe_needs_no_login_and_no_known_host(url_of, opened, kind):
    backend = opened(url_of(kind))
    for client in standalone(backend), client_for(backend, lambda request: 1 / 0):
        probed(client, 200)
    assert standalone(backend).get("/tasks").status_code == 400


@pytest.mark.parametrize("fault", ["killed", "paused"])
def test_a_probe_learns_of_an_outage_and_of_nothing_else(own_server, opened, fault):
    server = own_server(Redis())
    client = standalone(opened(server.url(), attempt_timeout=600))
    probed(client, 200)
    with getattr(server, fault)():
        probed(client, 503)
        answer = client.get("/healthz")
        assert (answer.text, answer.headers["cache-control"]) == ("unavailable\n", "no-store")
    probed(client, 200)


def test_any_number_of_probes_make_one_ping_a_second(backend):
    client, store = standalone(backend), backend.rb_engine.store
    store.ping()
    with (
        patch.object(clock, "monotonic", return_value=clock.monotonic()) as stopped,
        patch.object(store, "ping", wraps=store.ping) as ping,
    ):
        for pings in 1, 2:
            assert together(20, lambda _: client.get("/healthz").text) == ["ok\n"] * 20
            assert ping.call_count == pings
            stopped.return_value += 1.1


def test_a_store_that_is_slower_than_a_probe_is_judged_by_the_check_before(backend, monkeypatch):
    monkeypatch.setattr(monitoring, "_FOR_A_PROBE", 0.0)
    client, answers = standalone(backend), threading.Semaphore(0)
    with patch.object(backend.rb_engine.store, "ping", side_effect=answers.acquire) as ping:
        assert client.get("/healthz").status_code == 503
        answers.release()
        probed(client, 200)
        eventually(lambda: client.get("/healthz") and ping.call_count == 2)
        assert client.get("/healthz").status_code == 200
        answers.release()


def test_metrics_are_for_a_bearer_of_the_token_under_any_host(backend):
    client = standalone(backend)
    for wrong in b"", b"Bearer", b"Bearer wrong", b"Bearer \xff", f"Basic {TOKEN}".encode():
        answer = client.get("/metrics", headers={"Authorization": wrong})
        assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert "result_backends_store_up" in client.get("/metrics", headers=BEARER).text


def test_a_bearer_gets_no_page_and_a_signed_in_browser_gets_the_metrics(backend):
    client = standalone(backend, "localhost")
    assert client.get("/tasks", headers=BEARER).status_code == 401
    assert client.get("/", params={"token": TOKEN}).status_code == 200
    assert scraped(client)["store_up",] == 1
    assert client.get("/metrics", headers={"Host": "elsewhere.example"}).status_code == 400


def test_authorize_guards_mounted_metrics_before_the_store_is_asked(backend):
    async def authorize(request):
        return request.headers.get("authorization") == "Bearer mine"

    client = client_for(backend, authorize)
    with patch.object(backend.rb_engine.store, "ping") as ping:
        assert client.get("/metrics").status_code == 403
    assert not ping.called
    client.headers["Authorization"] = "Bearer mine"
    assert scraped(client)["store_up",] == 1

"""health(), events, logging and Prometheus metrics."""

import asyncio
import importlib
import logging
import pickle
import signal
import sys
import threading
from unittest.mock import patch

import pytest
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from result_backends import AsyncBackend, Backend, BackendStoreError, ConfigurationError, Write
from result_backends._engine.hook_store import HookStore
from result_backends.prometheus import PrometheusObserver
from result_backends.testing import inject_failures
from tests.support.servers import PASSWORD, SERVERS, Redis, eventually, free_port


def test_a_working_store_is_healthy(backend):
    for report in backend.health(20), asyncio.run(AsyncBackend(backend).health("20s")):
        assert (report.status, report.store, report.cause) == ("healthy", backend.store_name, None)
        assert report
        assert report.latency > 0


@pytest.mark.parametrize("store", SERVERS)
def test_a_dead_server_is_unhealthy_at_the_first_try(store, opened):
    events = []
    url = SERVERS[store]().url(free_port())
    backend = opened(url, attempt_timeout=0.3, on_event=events.append)
    with patch.object(backend, "_ping", wraps=backend._ping) as ping:
        report = backend.health(20)
    assert (report.status, bool(report), ping.call_count, events) == ("unhealthy", False, 1, [])
    assert "refused" in report.cause
    assert PASSWORD not in repr(report)


@pytest.mark.parametrize("store", ["redis", "postgresql", "mariadb"])
def test_a_wrong_password_is_the_cause(url, opened):
    report = opened(url.replace(PASSWORD, "n0t-it")).health(20)
    assert report.status == "unhealthy"
    assert "password" in report.cause
    assert "n0t-it" not in report.cause


def test_a_server_that_will_not_say_how_it_is_set_up_is_healthy(opened):
    backend, over = opened("sqlite://"), threading.Event()
    assert backend.health(20)
    with patch.object(HookStore, "risks", side_effect=PermissionError):
        assert (backend.health(20).status, backend.health(20).warnings) == ("healthy", ())
    with patch.object(HookStore, "risks", side_effect=lambda: [over.wait(60)]):
        assert eventually(lambda: backend.health(0.2)).warnings == ()
    over.set()


def test_each_tier_is_warned_of_what_matters_in_its_role(opened):
    def risks(self, as_cache=False):
        return ["it brings them back" if as_cache else "it loses results"]

    with patch.object(HookStore, "risks", risks):
        report = opened("memory://;sqlite://").health(20)
    assert report.status == "healthy"
    assert report.warnings == ("it loses results", "hot tier: it brings them back")


def test_health_follows_a_server_through_a_pause_and_a_restart(own_server, opened):
    redis = own_server(Redis())
    backend = opened(redis.url())
    assert backend.health(20)
    redis.signal(signal.SIGSTOP)
    assert backend.health(0.1).cause == "no answer within 0.1 s"
    redis.signal(signal.SIGCONT)
    assert backend.health(20)
    redis.kill()
    redis.start()
    assert backend.health(20), "a connection that died while idle is no fault of the store"


def test_tiers_are_checked_side_by_side(opened):
    backend, meeting = opened("memory://;sqlite://"), threading.Barrier(2)
    with (
        patch.object(backend.hot, "_ping", lambda: meeting.wait(20)),
        patch.object(backend.durable, "_ping", lambda: meeting.wait(20)),
    ):
        report = backend.health(20)
    assert [(each.store, each.status) for each in (report, *report.tiers)] == [
        *(("tiered", "healthy"), ("memory", "healthy"), ("sqlite", "healthy"))
    ]


def test_a_failing_hot_tier_is_degraded_and_still_true(opened):
    report = opened(f"{Redis().url()};sqlite://").health(20)
    assert (report.status, bool(report), report.cause[:9]) == ("degraded", True, "hot tier:")


def test_a_bad_timeout_is_named():
    with pytest.raises(ValueError, match="bad value for timeout"):
        Backend.from_url("memory://").health(0)


def test_each_retry_is_one_event_and_one_log_line(caplog):
    events = []
    backend = Backend.from_url("memory://", on_event=events.append, max_retries=1)
    caplog.set_level(logging.INFO, "result_backends")
    with inject_failures(backend, 2), pytest.raises(BackendStoreError):
        backend.mark_as_done("t")
    assert [(e.kind, e.attempt) for e in events] == [("retry", 1), ("give_up", 2), ("call", 2)]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_a_broken_observer_fails_no_call_and_no_other_observer(caplog):
    events = []
    backend = Backend.from_url("memory://", on_event=[lambda event: 1 / 0, events.append])
    assert backend.mark_as_done("t")
    assert (len(events), caplog.messages) == (1, ["an on_event observer failed"])


@pytest.fixture
def registry():
    return CollectorRegistry()


def sample(registry, name, **labels):
    return registry.get_sample_value(f"result_backends_{name}", labels)


def test_metrics_count_calls_retries_give_ups_and_refusals(registry):
    backend = Backend.from_url("memory://", on_event=PrometheusObserver(registry), max_retries=2)
    with inject_failures(backend, 1):
        backend.mark_as_done("t")
    with inject_failures(backend, None), pytest.raises(BackendStoreError):
        backend.mark_as_done("u")
    asyncio.run(AsyncBackend(backend).mark_as_started("t"))
    backend.store_many([Write("t", 1, "RETRY"), Write("u", 1, "RETRY"), Write("t", 1, "RETRY")])
    one = {"store": "memory", "operation": "store_result"}
    assert [sample(registry, "calls_total", **one, outcome=o) for o in ("ok", "error")] == [2, 1]
    names = "retries_total", "give_ups_total", "refusals_total", "call_seconds_count"
    assert [sample(registry, name, **one) for name in names] == [3, 1, 1, 3]
    assert sample(registry, "refusals_total", store="memory", operation="store_many") == 2


def test_metrics_count_each_write_that_is_taken_once_by_its_state(registry, opened, tmp_path):
    backend = opened("memory://", on_event=PrometheusObserver(registry), spool=tmp_path)
    for n in range(50):
        backend.mark_as_failure(f"failed {n}", KeyError(n))
    backend.store_many([Write("a", 1, "SUCCESS"), Write("b", 1, "row 1"), Write("b", 1, "row 2")])
    assert not backend.mark_as_started("a")
    backend.forget("b")
    with inject_failures(backend, None):
        asyncio.run(AsyncBackend(backend).mark_as_done("spooled"))
    backend.wait("spooled", timeout=30)
    samples = [each for metric in registry.collect() for each in metric.samples]
    writes = {s.labels["state"]: s.value for s in samples if s.name.endswith("writes_total")}
    assert writes == {"FAILURE": 50, "SUCCESS": 2, "(other)": 2}


def test_latency_includes_the_backoff(registry):
    backend = Backend.from_url("memory://", on_event=PrometheusObserver(registry), backoff=[3])
    with inject_failures(backend, 1):
        backend.get_task_meta("t")
    call = {"store": "memory", "operation": "get_task_meta"}
    assert [sample(registry, "call_seconds_bucket", **call, le=le) for le in ("2.5", "+Inf")] == [
        0,
        1,
    ]


def test_metrics_count_hits_by_tier_and_hold_no_task_text(registry, opened):
    backend = opened("memory://;sqlite://", on_event=PrometheusObserver(registry))
    backend.durable.mark_as_done("private", name="private")
    backend.get_many(["private", "unknown"])
    backend.get_task_meta("private")
    asyncio.run(AsyncBackend(backend).get_task_meta("private"))
    hits = [sample(registry, "hits_total", store="tiered", source=s) for s in ("memory", "sqlite")]
    assert hits == [2, 1]
    assert b"private" not in generate_latest(registry)


def test_observers_share_a_registry_and_travel_with_their_backend(url_of, opened, registry):
    labels = {"store": "sqlite", "operation": "forget", "outcome": "ok"}
    before = sample(REGISTRY, "calls_total", **labels) or 0
    backend = opened(url_of("sqlite"), on_event=PrometheusObserver())
    with pickle.loads(pickle.dumps(backend)) as twin:
        twin.forget("t")
    backend.forget("t")
    assert sample(REGISTRY, "calls_total", **labels) == before + 2
    with pytest.raises(TypeError, match="default registry"):
        pickle.dumps(PrometheusObserver(registry))


def test_the_class_in_place_of_an_observer_is_explained(caplog):
    Backend.from_url("memory://", on_event=PrometheusObserver).forget("t")
    assert "with the parentheses" in caplog.text


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "result_backends.prometheus")
    with pytest.raises(ConfigurationError, match="'prometheus' extra"):
        importlib.import_module("result_backends.prometheus")

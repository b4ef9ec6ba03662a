"""A hot tier in front of a durable one, with either of them failing."""

import asyncio
import logging
import pickle
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from result_backends import (
    AsyncBackend,
    Backend,
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    TieredBackend,
    Write,
)
from result_backends._engine import changes
from result_backends._engine.layers import breaker
from result_backends._engine.layers import tiers as tiered
from result_backends._model import FIRST_OPTIONAL, Record
from result_backends._runtime import clock
from result_backends.stores.memory import MemoryBackend
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually
from tests.support.servers import PASSWORD, Redis, free_port

#: A busy test machine must not pass for a silent hot tier.
PATIENT = "attempt_timeout=5"


class Awaited:
    """An AsyncBackend whose every call is run to its end, so that one test serves both fronts."""

    def __init__(self, backend):
        self.front = AsyncBackend(backend)

    def __getattr__(self, name):
        return lambda *args, **options: asyncio.run(getattr(self.front, name)(*args, **options))


@pytest.fixture(params=["sync", "async"])
def front(request):
    return Awaited if request.param == "async" else lambda backend: backend


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(tiered, "_BRIEF", 0.3)
    monkeypatch.setattr(breaker, "_PROBE_EVERY", 0.02)


@pytest.fixture
def tiers(url_of, opened):
    return opened(f"{url_of('redis')}&{PATIENT};{url_of('mongodb')}")


@pytest.fixture
def redis(own_server):
    return own_server(Redis())


@pytest.fixture
def behind(redis, url_of, opened):
    """``behind()``: MongoDB behind a Redis that the test may break. Each is as a new process."""
    durable = url_of("mongodb")
    return lambda hot=PATIENT, **settings: opened(f"{redis.url()}?{hot};{durable}", **settings)


def seen(backend, task_id="t"):
    meta = backend.get_task_meta(task_id)
    return meta.status, meta.result, meta.source


@contextmanager
def overtaken(backend, action):
    """Run ``action`` between the next read of the durable tier and its refill."""
    read = backend.durable._read

    def slow(task_ids):
        records = read(task_ids)
        if spy.call_count == 1:
            action()
        return records

    with patch.object(backend.durable, "_read", side_effect=slow) as spy:
        yield


@contextmanager
def clock_ahead():
    """Yields a function that moves the tiers' clock on."""
    real, ahead = clock.monotonic, []
    with patch.object(clock, "monotonic", lambda: real() + sum(ahead)):
        yield ahead.append


def lifetime(redis, task_id):
    with redis.client() as client:
        (key,) = client.keys(f"*:{task_id}")
        return client.pttl(key) / 1000


def test_the_hot_copy_is_the_durable_record(tiers, front):
    backend = front(tiers)
    backend.mark_as_started("t", name="render")
    backend.mark_as_done("t", {"pages": 3})
    assert not backend.mark_as_failure("t", ValueError("late"))
    assert seen(backend) == ("SUCCESS", {"pages": 3}, "redis")
    assert tiers.hot.get_task_meta("t") == tiers.durable.get_task_meta("t")
    assert backend.get_task_meta("t").name == "render"


def test_a_copy_lives_no_longer_than_its_tier_its_record_or_its_state_allows(redis, behind):
    backend = behind(f"{PATIENT}&expires=600", expires=None)
    backend.mark_as_done("for ever")
    backend.mark_as_done("short", expires=100)
    backend.mark_as_started("running")
    assert 100 < lifetime(redis, "for ever") <= 600
    assert 3 < lifetime(redis, "short") <= 100
    assert 0 < lifetime(redis, "running") <= 3


def test_an_expired_copy_is_read_from_the_durable_tier(url_of, opened, front):
    backend = front(opened(f"{url_of('redis')}&expires=0.2;{url_of('mongodb')}&expires=0"))
    backend.mark_as_done("t", 1)
    eventually(lambda: seen(backend) == ("SUCCESS", 1, "mongodb"))
    eventually(lambda: seen(backend) == ("SUCCESS", 1, "redis"))


def test_a_flushed_hot_tier_is_refilled_and_the_guard_holds(redis, behind, front):
    backend = front(behind())
    backend.store_many([Write(task_id, 1, "SUCCESS") for task_id in "abc"])
    with redis.client() as client:
        client.flushall()
    assert not backend.mark_as_started("a")
    for expected in ["redis", "mongodb", "mongodb", None], ["redis", "redis", "redis", None]:
        assert [meta.source for meta in backend.get_many(list("abcd")).values()] == expected


def test_a_killed_hot_tier_costs_no_retry_and_is_used_again(redis, behind, front, quick, caplog):
    events = []
    backend = front(behind(on_event=events.append))
    backend.mark_as_done("before", 1)
    redis.kill()
    with caplog.at_level(logging.INFO, "result_backends"):
        assert backend.mark_as_done("t", 2)
        assert seen(backend, "before") == ("SUCCESS", 1, "mongodb")
        assert backend.wait("t", 20).result == 2
        redis.start()
        eventually(lambda: seen(backend) == ("SUCCESS", 2, "redis"))
    assert {(event.kind, event.attempt) for event in events} == {("call", 1)}
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert PASSWORD not in caplog.text


def test_a_silent_hot_tier_holds_up_one_call(redis, behind, front):
    tiers = behind("attempt_timeout=0.2")
    backend = front(tiers)
    redis.signal(signal.SIGSTOP)
    with patch.object(tiers.hot, "_read", wraps=tiers.hot._read) as read:
        for n in range(10):
            assert not backend.get_task_meta(f"t{n}").exists
            assert backend.mark_as_done(f"t{n}", n)
            assert seen(backend, f"t{n}") == ("SUCCESS", n, "mongodb")
        assert backend.wait("t9", 20).result == 9
    asked = [call.args[0][0] for call in read.call_args_list]
    assert [task_id for task_id in asked if task_id.startswith("t")] == ["t0"]


def test_a_copy_that_a_paused_server_applies_late_is_not_served(redis, behind):
    backend = behind("attempt_timeout=0.3")
    backend.mark_as_done("connected")
    with clock_ahead() as wait:
        redis.signal(signal.SIGSTOP)
        backend.mark_as_started("t")  # its copy waits in the server's socket
        backend.mark_as_done("t", 1)
        wait(60)
        redis.signal(signal.SIGCONT)
        eventually(backend._rb_layer._breaker.get().works)
        assert backend.hot.get_task_meta("t").status == "STARTED"
        assert seen(backend) == ("SUCCESS", 1, "mongodb")


def test_a_hot_tier_that_returns_with_stale_data(redis, behind, front, monkeypatch):
    monkeypatch.setattr(tiered, "_BRIEF", 1.5)
    writer = front(behind())
    writer.mark_as_started("t")
    with redis.client() as client:
        client.save()
    redis.kill()
    writer.mark_as_done("t", 1)
    redis.start()
    reader = front(behind())
    assert seen(writer)[:2] == ("SUCCESS", 1)
    assert not reader.mark_as_failure("t", ValueError("the stale copy must not decide"))
    assert seen(reader) == ("SUCCESS", 1, "redis")


@pytest.mark.parametrize("hot", ["redis", "memcached"])
def test_a_write_that_expires_at_once_leaves_no_earlier_copy(url_of, opened, hot):
    backend = opened(f"{url_of(hot)}&{PATIENT};{url_of('sqlite')}", final_states=["SUCCESS"])
    backend.mark_as_started("t")
    read = backend.durable._read

    def once_expired(task_ids):
        eventually(lambda: not read(task_ids))
        return []

    with patch.object(backend.durable, "_read", once_expired):
        assert backend.mark_as_done("t", 1, expires=0.001)
    assert seen(backend) == ("PENDING", None, None)


def test_a_slow_refill_does_not_outlast_a_short_lived_write(tiers):
    def write_and_wait():
        tiers.mark_as_done("t", 1, expires=0.2)
        eventually(lambda: not tiers.get_task_meta("t").exists)

    tiers.durable.mark_as_started("t")
    with overtaken(tiers, write_and_wait):
        assert seen(tiers) == ("STARTED", None, "mongodb")
    assert seen(tiers) == ("PENDING", None, None)


def copy_and_original(backend, task_id="t"):
    return [tier.rb_engine.read(task_id, "test") for tier in (backend.hot, backend.durable)]


@pytest.fixture
def lasting(monkeypatch):
    """No copy expires while a busy machine runs the test."""
    monkeypatch.setattr(tiered, "_BRIEF", 60)


@pytest.mark.parametrize("hot", ["redis", "memcached", "mongodb"])
def test_a_copy_follows_a_run_and_a_rewrite_that_keeps_the_times(url_of, opened, hot, lasting):
    backend = opened(f"{url_of(hot)}&{PATIENT};{url_of('sqlite')}")
    backend.store_result("t", None, "PENDING", tags=["a"])
    with backend.claim("t") as run:
        copy, original = copy_and_original(backend)
        assert (copy, copy.tags, copy.run.claimed) == (original, ("a",), True)
        run.done(1)
    old = copy_and_original(backend)[1]
    assert backend.rb_engine.write(changes.rewriting(old, old._replace(queue="q"), 600), "test")
    copy, original = copy_and_original(backend)
    assert (copy, copy.queue) == (original, "q")


def test_an_outcome_replaces_the_copy_of_a_sweeps_failure(tiers, lasting):
    tiers.mark_as_started("t")
    assert tiers.fail_stuck(0) == ["t"]
    copy, original = copy_and_original(tiers)
    assert (copy, copy.provisional) == (original, True)
    assert tiers.mark_as_done("t", 1)
    assert seen(tiers) == ("SUCCESS", 1, "redis")


def test_a_guarded_deletion_takes_the_copy_only_with_the_record(tiers):
    tiers.mark_as_started("t")
    engine = tiers.rb_engine
    earlier = engine.read("t", "test")
    tiers.mark_as_done("t", 1)
    assert not engine.write(changes.deleting("t", earlier, lasts=True), "test")
    assert seen(tiers)[:2] == ("SUCCESS", 1)
    assert engine.write(changes.deleting("t", engine.read("t", "test"), lasts=True), "test")
    assert seen(tiers) == ("PENDING", None, None)


class KeepsNoOptionalFields(MemoryBackend):
    store_name = "own"
    _whole_records = False

    def _read(self, task_ids):
        return [Record(*record[:FIRST_OPTIONAL]) for record in super()._read(task_ids)]


@pytest.mark.parametrize(
    ("write", "source"),
    [
        (lambda backend: backend.mark_as_done("t", 1), "own"),
        (lambda backend: backend.mark_as_failure("t", KeyError("k")), "own"),
        (lambda backend: backend.mark_as_done("t", 1, tags="a"), "sqlite"),
        (lambda backend: backend.claim("t").done(1), "sqlite"),
        (lambda backend: backend.fail_stuck(0), "sqlite"),
    ],
    ids=["plain", "failure", "tags", "run", "provisional"],
)
def test_a_hot_store_without_whole_records_serves_only_what_it_keeps(
    url_of, opened, lasting, write, source
):
    with TieredBackend(KeepsNoOptionalFields(), opened(url_of("sqlite"))) as backend:
        backend.mark_as_started("t")
        assert write(backend)
        meta, original = backend.get_task_meta("t"), backend.durable.get_task_meta("t")
        assert meta.source == source
        for field in "status", "tags", "worker", "error_type", "run_started_at":
            assert getattr(meta, field) == getattr(original, field)


def test_a_missed_copy_is_stale_only_briefly(behind, front, quick):
    reader = behind()
    reader.mark_as_started("t")
    reader.durable.mark_as_done("t", 1)
    assert front(reader).wait("t", 20).result == 1


def test_a_full_hot_tier_is_reported_once_and_skipped(redis, behind, quick, caplog):
    backend = behind()
    with redis.client() as client:
        client.config_set("maxmemory", 1)
        with patch.object(backend.hot, "_ping", wraps=backend.hot._ping) as ping:
            eventually(lambda: backend.mark_as_started("t") and ping.call_count >= 3)
        assert len(caplog.records) == 1
        report = backend.health(20)
        assert (report.status, "maxmemory" in report.cause) == ("degraded", True)
        client.config_set("maxmemory", 0)
    eventually(lambda: seen(backend) == ("STARTED", None, "redis"))


def test_with_the_durable_tier_down_only_hot_reads_work(redis, url_of, opened, front):
    hot = f"{url_of('redis')}&{PATIENT}"
    backend = front(opened(f"{hot};{redis.url()}", max_retries=2))
    backend.mark_as_done("t", 1)
    redis.kill()
    assert seen(backend) == ("SUCCESS", 1, "redis")
    with pytest.raises(BackendGetMetaError):
        backend.get_task_meta("a miss is an error, not PENDING")
    with pytest.raises(BackendStoreError) as caught:
        backend.mark_as_done("new", 2)
    assert (caught.value.attempts, caught.value.transient) == (3, True)
    assert PASSWORD not in str(caught.value)
    assert not opened(hot).get_task_meta("new").exists
    report = backend.health(20)
    assert (report.status, report.cause[:13]) == ("unhealthy", "durable tier:")
    redis.start()
    assert backend.mark_as_done("new", 2)


def test_a_lost_reply_from_the_durable_tier_still_reaches_the_hot_one(tiers):
    tiers.mark_as_started("t")
    lost = inject_failures(tiers.durable, on="write", lose_reply=True)
    with lost as failures:
        assert tiers.mark_as_done("t", 1)
    assert failures.failed == 1
    assert seen(tiers) == ("SUCCESS", 1, "redis")


def test_a_refill_loses_to_a_write(tiers, front):
    tiers.durable.mark_as_started("t")
    with overtaken(tiers, lambda: tiers.mark_as_done("t", 1)):
        assert seen(front(tiers)) == ("STARTED", None, "mongodb")
    assert seen(tiers) == ("SUCCESS", 1, "redis")


def test_a_slow_refill_does_not_prolong_a_stale_state(redis, behind):
    backend = behind()
    backend.durable.mark_as_started("t")
    with clock_ahead() as wait, overtaken(backend, lambda: wait(2)):
        backend.get_task_meta("t")
    assert lifetime(redis, "t") <= 1


def test_a_refill_loses_to_forget(tiers, front):
    tiers.durable.mark_as_done("t", 1)
    with overtaken(tiers, lambda: tiers.forget("t")):
        assert seen(front(tiers)) == ("SUCCESS", 1, "mongodb")
    assert seen(tiers) == ("PENDING", None, None)
    assert tiers.mark_as_done("t", 2, if_absent=True)
    assert seen(tiers)[:2] == ("SUCCESS", 2)


def test_a_refill_that_outlasts_the_tombstone_is_dropped(tiers):
    def forget_long_ago():
        tiers.forget("t")
        tiers.hot.forget("t")
        wait(tiered._TOMBSTONE)

    tiers.durable.mark_as_done("t", 1)
    with clock_ahead() as wait, overtaken(tiers, forget_long_ago):
        tiers.get_task_meta("t")
    assert seen(tiers) == ("PENDING", None, None)


def test_forget_raises_and_deletes_nothing_while_the_hot_tier_is_down(redis, behind, front):
    backend = front(behind(max_retries=1))
    backend.mark_as_done("t", 1)
    redis.kill()
    with pytest.raises(BackendError, match="forget failed: hot tier: ConnectionError") as caught:
        backend.forget("t")
    assert (caught.value.attempts, caught.value.transient) == (2, True)
    assert seen(backend) == ("SUCCESS", 1, "mongodb")


def test_each_tier_judges_its_own_errors(opened, tmp_path):
    # PostgreSQL would take another driver's OperationalError for a lost connection.
    postgresql, sqlite = f"postgresql://127.0.0.1:{free_port()}/x", f"sqlite:///{tmp_path}/no/r.db"
    for url in f"{postgresql};{sqlite}", f"{sqlite};{postgresql}":
        backend = opened(url, max_retries=2)
        call = backend.forget if url.startswith("sqlite") else backend.mark_as_done
        with pytest.raises(BackendError, match="there is no folder") as caught:
            call("t")
        assert (caught.value.attempts, caught.value.transient) == (1, False)


def test_a_result_too_large_for_the_hot_tier_displaces_its_copy(url_of, opened):
    backend = opened(f"{url_of('memcached')}&{PATIENT};{url_of('sqlite')}")
    backend.mark_as_started("t")
    assert backend.mark_as_done("t", b"x" * 2**21)
    assert seen(backend) == ("SUCCESS", b"x" * 2**21, "sqlite")
    backend.mark_as_done("small", 1)
    assert seen(backend, "small") == ("SUCCESS", 1, "memcached")


@pytest.mark.parametrize("durable", ["redis", "mongodb"])
def test_upkeep_reads_the_durable_tier_and_fills_no_cache(url_of, opened, durable):
    backend = opened(f"memory://;{url_of(durable)}")
    backend.mark_as_started("t", 1)
    backend.durable.mark_as_started("t", 2)
    backend.durable.mark_as_done("old")
    listed = [(meta.result, meta.source) for meta in backend.list_tasks().items]
    assert listed == [(None, durable), (2, durable)]
    assert not backend.hot.get_task_meta("old").exists
    assert backend.fail_stuck(0) == ["t"]
    assert backend.hot.get_task_meta("t").status == "FAILURE"


def test_settings_in_a_url_go_to_their_tier(opened):
    backend = opened(
        " RB+Redis://:pw-1@127.0.0.1/0?expires=5m ; mongodb://u:pw-2@127.0.0.1/j?namespace=app\n",
        expires=0,
        wait_for_replicas=1,
    )
    hot, durable = backend.hot.settings, backend.durable.settings
    assert (hot.expires, hot.namespace, hot.store) == (300, "app", {"wait_for_replicas": 1})
    assert (durable.expires, backend.settings.expires, durable.attempt_timeout) == (None, None, 5)
    assert backend.as_uri() == (
        "redis://:***@127.0.0.1/0?expires=5m;mongodb://u:***@127.0.0.1/j?namespace=app"
    )
    assert "pw-" not in repr(backend) + backend.rb_engine.store.describe(OSError("pw-1 pw-2"))


def test_a_semicolon_between_hosts_starts_no_tier(opened):
    backend = opened("memcached://127.0.0.1:1;127.0.0.1:2;sqlite://")
    assert (len(backend.hot.url.hosts), backend.durable.store_name) == (2, "sqlite")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memory://;memory://;memory://", "names 3 stores"),
        ("memory://;mongdb://127.0.0.1", "Did you mean 'mongodb'"),
        ("memory://?max_retries=1;memory://", "max_retries belongs in the durable tier"),
        ("memory://?expire=1;memory://", "Did you mean 'expires'"),
        ("memory://one;memory://one", "the same store"),
        ("redis://127.0.0.1/0?expires=60;redis://127.0.0.1/0", "the same store"),
        ("sqlite:///r.db;sqlite:///r.db", "the same store"),
    ],
)
def test_a_bad_url_names_its_fault(url, message):
    with pytest.raises(ConfigurationError, match=message):
        Backend.from_url(url)


def test_bad_arguments_name_their_fault():
    hot, durable = Backend.from_url("memory://"), Backend.from_url("memory://")
    with pytest.raises(ConfigurationError, match="for URLs use from_url"):
        TieredBackend("memory://", durable)
    with pytest.raises(ConfigurationError, match="give namespace to the tier"):
        TieredBackend(hot, durable, namespace="x")
    with pytest.raises(ConfigurationError, match="cannot itself have tiers"):
        TieredBackend(Backend.from_url("memory://"), TieredBackend(hot, durable))


def test_tiers_pickle_with_their_settings(tiers):
    tiers.mark_as_done("t", 1)
    with pickle.loads(pickle.dumps(TieredBackend(tiers.hot, tiers.durable, expires=7))) as twin:
        assert (seen(twin), twin.settings.expires) == (("SUCCESS", 1, "redis"), 7)


def test_a_sweep_keeps_what_the_durable_tier_has_and_not_a_stale_copy(opened, tmp_path):
    url = f"memory://;sqlite:///{tmp_path}/r.db"
    worker, sweeper = opened(url), opened(url)
    worker.mark_as_started("t")
    assert sweeper.get_task_meta("t").extra == {}
    extra = {"args": ["x" * 30_000], "queue": "q"}
    worker.mark_as_started("t", extra=extra)
    assert sweeper.fail_stuck(0) == ["t"]
    swept = worker.durable.get_task_meta("t")
    assert (swept.extra, swept.queue) == (extra, "q")


@pytest.mark.parametrize("state", ["FAILURE", "REVOKED"])
def test_a_reader_keeps_no_copy_for_long_that_a_rerun_may_replace(opened, tmp_path, state):
    durable = f"sqlite:///{tmp_path}/r.db"
    reader, worker = opened(f"memory://;{durable}"), opened(durable, final_states=["SUCCESS"])
    worker.store_result("t", None, state)
    assert reader.get_task_meta("t").status == state
    assert worker.mark_as_done("t", 1)  # as if it could not reach the hot tier
    eventually(lambda: reader.get_task_meta("t").status == "SUCCESS")

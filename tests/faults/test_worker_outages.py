"""Real Celery workers, through outages that last several times ``call_timeout``."""

import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from celery import chord, group

from tests.support.celery_workers import broker_config, worker
from tests.support.functions import runs
from tests.support.servers import PASSWORD
from tests.support.workers import PATIENCE, quick_on, until, until_spooled

on_three_stores = pytest.mark.parametrize(
    "store", quick_on(among=["redis", "postgresql", "mongodb"])
)
on_redis = pytest.mark.parametrize("store", quick_on(among=["redis"]))


@pytest.fixture
def configure(shared_server):
    def config(url, options=None, **settings):
        timeouts = {"call_timeout": 1, "attempt_timeout": 1}
        return {
            **broker_config(shared_server("redis")),
            "result_backend": f"rb+{url}",
            "result_backend_transport_options": {**timeouts, **(options or {})},
            "task_track_started": True,
            "worker_prefetch_multiplier": 1,
            **settings,
        }

    return config


@pytest.fixture
def task(tmp_path):
    """``task(app, value)``: a signature whose runs are counted. Without a value it takes one."""

    def signature(app, *value, gate=None, **options):
        app.set_current()
        keywords = {"folder": str(tmp_path), "gate": gate}
        return app.signature("tallied", args=value, kwargs=keywords, **options)

    return signature


def values(app, results):
    metas = app.backend.store.as_completed([result.id for result in results], PATIENCE)
    by_id = {meta.task_id: meta.unwrap() for meta in metas}
    return [by_id[result.id] for result in results]


def folder(app):
    return app.backend.store.rb_engine.spool.folder


def ran_once(tmp_path, count):
    assert list(runs(tmp_path).values()) == [1] * count


@pytest.mark.parametrize(
    ("store", "fault", "pool"),
    [
        ("redis", "killed", "prefork"),
        pytest.param("postgresql", "killed", "prefork", marks=pytest.mark.slow),
        pytest.param("mongodb", "killed", "prefork", marks=pytest.mark.slow),
        pytest.param("redis", "silent", "threads", marks=pytest.mark.slow),
        pytest.param("postgresql", "read_only", "gevent", marks=pytest.mark.slow),
    ],
)
def test_tasks_chains_and_chords_end_as_they_should(site, fault, pool, configure, task, tmp_path):
    with worker(configure(site.url(), task_acks_late=True), pool, concurrency=6) as app:
        begun = chord([task(app, n, gate="open") for n in range(2)], task(app)).delay()
        until(lambda: len(runs(tmp_path)) == 2)
        with getattr(site, fault)():
            (tmp_path / "open").touch()
            alone = [task(app, n).delay() for n in range(30)]
            failed = task(app, "fail").delay()
            chained = (task(app, "first") | task(app) | task(app)).delay()
            # The worker that runs the first step begins this chord, while the store is down.
            later = (task(app, 7) | group(task(app), task(app)) | task(app)).delay()
            until_spooled(app.backend.store, 2 + 30 + 1 + 3)
        assert values(app, alone) == list(range(30))
        assert values(app, [begun, chained, later]) == [[0, 1], "first", [7, 7]]
        assert isinstance(failed.get(PATIENCE, propagate=False), KeyError)
        until(lambda: not folder(app).has_entries())
        assert app.backend.store.count_by_state() == {"SUCCESS": 41, "FAILURE": 1}
        ran_once(tmp_path, 41)
        log = app.worker_log.read_text()
    assert "BackendStoreError" not in log
    assert PASSWORD not in log
    assert log.count(f" on {app.backend.store.store_name}: ") < 30


@on_three_stores
def test_a_worker_that_is_killed_delivers_after_its_restart(site, configure, task, tmp_path):
    config = configure(site.url(), task_acks_late=True)
    # The outage ends after the worker has been killed.
    with ExitStack() as outage, worker(config, concurrency=3) as app:
        outage.enter_context(site.killed())
        spooled = [task(app, n).delay() for n in range(20)]
        until_spooled(app.backend.store, 20)
        running = [task(app, n, gate="open").delay() for n in range(2)]
        until(lambda: len(runs(tmp_path)) == 22)
    torn = min(folder(app).path.glob("*.entry"))
    torn.with_name("0" + torn.name[1:21] + "0" * 16 + "-9.entry").write_bytes(b"rbs1\0\0")
    (tmp_path / "open").touch()
    config["broker_transport_options"]["visibility_timeout"] = 0.001
    with worker(config, concurrency=3) as app:
        assert values(app, [*spooled, *running]) == [*range(20), 0, 1]
        until(lambda: not folder(app).has_entries())
        assert folder(app).damaged() == 1
    assert {runs(tmp_path)[result.id] for result in spooled} == {1}


@on_redis
def test_children_that_come_and_go_share_a_spool(site, configure, task, tmp_path):
    config = configure(site.url(), worker_max_tasks_per_child=3)
    with worker(config, concurrency=4) as app:
        with site.refusing():
            results = [task(app, n).delay() for n in range(40)]
            until_spooled(app.backend.store, 40)
        assert values(app, results) == list(range(40))
    ran_once(tmp_path, 40)


@on_redis
@pytest.mark.parametrize("disk", ["full", "unwritable"])
def test_a_worker_holds_its_task_when_the_spool_takes_nothing(
    site, configure, task, tmp_path, disk
):
    (tmp_path / "file").touch()
    options = {"spool_max_bytes": "8KiB"} if disk == "full" else {"spool": f"{tmp_path}/file/spool"}
    with worker(configure(site.url(), options)) as app:
        with site.refusing():
            results = [task(app, n).delay() for n in range(10)]
            complaint = r"(ForkPoolWorker-\d+).*cannot be used"
            until(lambda: len(set(re.findall(complaint, app.worker_log.read_text()))) == 2)
            assert len(runs(tmp_path)) < 10
        assert values(app, results) == list(range(10))
    ran_once(tmp_path, 10)


@on_redis
def test_two_apps_on_one_machine_keep_their_results_apart(site, configure, task):
    address = site.url().replace("/0?", "?")
    configs = [configure(address, redis_db=number) for number in (1, 2)]
    with (
        ExitStack() as outage,
        worker(configs[0], "solo") as one,
        worker(configs[1], "solo") as two,
    ):
        outage.enter_context(site.refusing())
        for app, value in (one, "one"), (two, "two"):
            task(app, value).apply_async(task_id="same")
            until_spooled(app.backend.store, 1)
    with worker(configs[0], "threads") as one:
        assert one.AsyncResult("same").get(PATIENCE) == "one"
        assert (two.AsyncResult("same").state, folder(two).count().entries) == ("PENDING", 1)
    with worker(configs[1], "solo") as two:
        assert two.AsyncResult("same").get(PATIENCE) == "two"


@on_redis
def test_a_soft_time_limit_during_the_wait_does_not_undo_a_success(site, configure, task):
    config = configure(site.url(), {"call_timeout": 4}, task_track_started=False)
    with worker(config) as app:
        with site.refusing():
            result = app.signature("echo", args=["done"], soft_time_limit=1).delay()
            until(lambda: "SoftTimeLimitExceeded" in app.worker_log.read_text())
            until(folder(app).has_entries)
        assert result.get(PATIENCE) == "done"


@on_redis
def test_a_success_is_spooled_before_a_hard_time_limit_kills_its_process(site, configure):
    config = configure(site.url(), {"call_timeout": 30}, task_track_started=False)
    with worker(config) as app:
        with site.refusing():
            result = app.signature("echo", args=["done"], time_limit=15).delay()
            until(folder(app).has_entries)
        assert result.get(PATIENCE) == "done"


@on_redis
def test_a_chord_hears_of_a_child_that_died_in_the_outage(site, configure, task, tmp_path):
    with worker(configure(site.url()), concurrency=1) as app:
        result = chord([task(app, 1, gate="never")], task(app)).delay()
        until(lambda: runs(tmp_path))
        with site.refusing():
            (child,) = Path(f"/proc/{app.pid}/task/{app.pid}/children").read_text().split()
            os.kill(int(child), signal.SIGKILL)
            until_spooled(app.backend.store, 1)
            other = task(app, 2).delay()  # the main process is not held up
            until(lambda: other.id in runs(tmp_path))
        assert "WorkerLostError" in str(app.backend.store.wait(result.id, PATIENCE).result)

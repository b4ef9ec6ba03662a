"""The spool of a plain backend. tests/faults/test_worker_outages.py has real workers."""

import asyncio
import errno
import gc
import logging
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import sqlalchemy
from prometheus_client import CollectorRegistry

from result_backends import (
    AsyncBackend,
    Backend,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    ResultTooLarge,
    Write,
)
from result_backends._runs.callers import AWAITED, run_now
from result_backends._runs.keeper import Keeper
from result_backends._runtime.files import sync_folder, write_whole
from result_backends._spool.locating import folder_of
from result_backends.integrations._backends import open_backend
from result_backends.prometheus import PrometheusObserver
from result_backends.stores.sql import SQLBackend
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually, together
from result_backends.testing.faults import InjectedFault
from tests.support import ROOT
from tests.support.commands import run, run_json
from tests.support.fronts import FRONTS, Awaited
from tests.support.servers import PASSWORD, Memcached, Redis
from tests.support.spools import down, drained, files, left_behind, worker_run


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def file_url(tmp_path):
    return f"sqlite:///{tmp_path}/r.db"


@pytest.fixture
def spooling(file_url, directory, opened):
    return opened(file_url, spool=directory)


@pytest.mark.parametrize("front", FRONTS)
def test_outcomes_outlast_an_outage(url, opened, directory, front):
    backend = opened(url, spool=directory)
    backend.mark_as_started("done", name="render")
    with backend if front == "sync" else Awaited(backend) as writer:
        with down(backend):
            assert writer.mark_as_done("done", (1, 2), extra={"a": 1})
            assert writer.mark_as_failure("failed", KeyError("k"), "trace", expires=None)
            assert writer.store_many([Write("x\ud800/../y", "why", "REVOKED")]) == [True]
            assert writer.health().backlog == 3
            with pytest.raises(BackendGetMetaError):
                writer.get_task_meta("done")
        done, failed, revoked = (
            drained(backend).get_many(["done", "failed", "x\ud800/../y"]).values()
        )
    assert (done.result, done.name, done.extra) == ((1, 2), "render", {"a": 1})
    assert (failed.result.args, failed.traceback, failed.expires_at) == (("k",), "trace", None)
    assert (revoked.status, revoked.result) == ("REVOKED", "why")


def test_it_retries_for_two_seconds_and_then_spools_at_once(spooling):
    with down(spooling) as seen:
        spooling.mark_as_done("first")
        assert 1 < sum(seen.sleeps) <= 2
        seen.sleeps.clear()
        spooling.mark_as_done("second")
        assert seen.sleeps == []
    drained(spooling).mark_as_done("third")
    assert spooling.get_task_meta("third").ready


def test_a_store_that_answers_reads_alone_is_still_down(spooling):
    with down(spooling, on="write") as seen:
        spooling.mark_as_done("first")
        seen.sleeps.clear()
        assert not spooling.get_task_meta("first").exists
        spooling.mark_as_done("second")
        assert not spooling.get_task_meta("second").exists
        assert run_now(worker_run(spooling, "third").progress("dropped"))
        assert seen.sleeps == []
    assert drained(spooling).count_by_state() == {"SUCCESS": 2}


def test_a_child_forked_in_an_outage_stops_spooling_when_the_store_answers(spooling, directory):
    def child():
        store_is_back.wait(60)
        spooling.mark_as_started("child's")
        spooling.mark_as_done("child's")
        os._exit(0 if spooling.get_task_meta("child's").ready else 1)

    context = multiprocessing.get_context("fork")
    store_is_back, process = context.Event(), context.Process(target=child)
    with down(spooling):
        spooling.mark_as_done("first")
    with patch.object(spooling.rb_engine.spool, "replay"):
        spooling.mark_as_done("second")
        process.start()
    store_is_back.set()
    process.join(60)
    assert process.exitcode == 0


@contextmanager
def first_write_stalled(backend):
    """It lands, and then keeps its thread until the block ends. Yields all that is sent."""
    sent, write, over = [], backend._write, threading.Event()

    def stalling(changes):
        first = not sent
        sent.extend(changes)
        accepted = write(changes)
        assert not first or over.wait(60)
        return accepted

    with patch.object(backend, "_write", stalling):
        yield sent
        over.set()


def test_an_overdue_awaited_outcome_is_spooled_as_it_was_sent(file_url, directory, opened):
    backend = opened(file_url, spool=directory, attempt_timeout=0.5, history=True, final_states=[])
    with first_write_stalled(backend) as sent:
        assert asyncio.run(AsyncBackend(backend).mark_as_failure("t", "no", tags=iter(["a"])))
        drained(backend)
    # The replay knows the entry by its token, so it does not send it again.
    assert [change.record.task_id for change in sent].count("t") == 1
    assert (backend.get_task_meta("t").tags, len(backend.history("t"))) == (["a"], 1)


def test_a_claims_awaited_outcome_is_not_cut_short_for_the_spool(spooling):
    task, write, due = spooling.claim("t"), spooling._write, threading.Event()

    def slow(changes):
        assert due.wait(60)
        return write(changes)

    async def finish():
        asyncio.get_running_loop().call_later(0.3, due.set)
        return await task.done_async("good")

    brief = patch("result_backends._engine.aio.dispatch.BRIEFLY", 0.01)
    with patch.object(spooling, "_write", slow), brief:
        assert asyncio.run(finish())
    assert spooling.get_task_meta("t").result == "good"


@contextmanager
def one_entry_stuck(backend):
    write = backend._write

    def picky(changes):
        if any(change.record.task_id == "stuck" for change in changes):
            raise ValueError("not this one")
        return write(changes)

    with patch.object(backend, "_write", picky):
        assert backend.mark_as_done("stuck")
        eventually(lambda: not backend.rb_engine.spool.store_is_down())
        yield
        assert backend.health().backlog == 1


def test_an_entry_that_is_stuck_keeps_no_other_tasks_lease(spooling):
    keeper = spooling.rb_engine.service(Keeper).get()
    with one_entry_stuck(spooling):
        with spooling.claim("claimed"):
            pass
        assert spooling.claim("claimed")
        beating = worker_run(spooling, "beating", lease=30)
        assert run_now(beating.start())
        assert keeper.has(beating.lease)
        assert run_now(beating.finish("SUCCESS", 1))
        run_now(beating.end_now())
        assert not keeper.has(beating.lease)


@pytest.mark.parametrize(("started", "ends_as"), [("before", "REVOKED"), ("after", "STARTED")])
def test_a_cancellation_stops_the_run_that_it_met(url, opened, directory, started, ends_as):
    backend = opened(url)
    backend.store_result("t", None, "PENDING")
    task = backend.claim("t") if started == "before" else None
    with left_behind(url, directory) as gone:
        gone.mark_as_revoked("t")
    assert (task or backend.claim("t")).progress("half")
    assert opened(url, final_states=["SUCCESS"]).mark_as_started("t")  # its next try
    assert drained(opened(url, spool=directory)).get_task_meta("t").status == ends_as


def test_the_failure_of_a_result_that_is_too_large_has_its_type(spooling):
    write = spooling._write

    def small(changes):
        if any(len(change.record.payload) > 5000 for change in changes):
            raise ResultTooLarge("too large")
        return write(changes)

    with patch.object(spooling, "_write", small):
        with down(spooling):
            spooling.mark_as_done("t", bytes(10_000), tags=["a"], extra={"worker": "w"})
        (meta,) = drained(spooling).list_tasks(error_type="ResultTooLarge").items
    assert (meta.tags, meta.worker) == (["a"], "w")


class OwnEnsure(SQLBackend):
    def ensure(self, fun, args, **policy):
        return super().ensure(fun, args, **policy)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("kind", [SQLBackend, OwnEnsure])
@pytest.mark.parametrize("options", [{}, {"tags": ["a"]}])
def test_a_store_that_is_down_is_not_tried_for_each_outcome(
    file_url, directory, front, kind, options
):
    backend, tried = kind(file_url, spool=directory), []

    def write(changes):
        tried.extend(change.record.task_id for change in changes)
        raise InjectedFault

    with backend if front == "sync" else Awaited(backend) as writer, down(backend):
        with patch.object(backend.rb_engine.store, "write", write):
            assert writer.mark_as_done("first")
            assert writer.mark_as_done("second", **options)
        assert {"first", "second"} & set(tried) == {"first"}
        assert backend.rb_engine.outage.ended == 0


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    "write",
    [
        {"state": "STARTED"},
        {"state": "SUCCESS", "if_absent": True},
        {"state": "FAILURE", "if_state": "STARTED"},
    ],
)
def test_progress_and_conditional_writes_are_never_spooled(spooling, directory, write, front):
    with spooling if front == "sync" else Awaited(spooling) as writer, down(spooling):
        writer.mark_as_done("other")
        with pytest.raises(BackendStoreError):
            writer.store_result("t", 1, **write)
        assert len(files(directory)) == 1


def test_a_backend_without_the_setting_raises_and_has_no_thread(file_url, opened):
    backend = opened(file_url)
    with down(backend), pytest.raises(BackendStoreError):
        backend.mark_as_done("t")
    assert backend.rb_engine.spool is None


def test_a_replayed_write_keeps_its_time_and_expiry(file_url, directory, opened):
    with left_behind(file_url, directory) as gone:
        gone.mark_as_done("kept", expires=3600)
        gone.mark_as_done("expired", expires=0.001)
    started = opened("memory://")
    started.mark_as_done("now")
    kept, expired = (
        drained(opened(file_url, spool=directory)).get_many(["kept", "expired"]).values()
    )
    assert kept.date_done < started.get_task_meta("now").date_done
    assert (kept.expires_at - kept.date_done).total_seconds() == 3600
    assert not expired.exists


@pytest.mark.parametrize(
    ("spooled", "meanwhile", "ends_as"),
    [
        ("FAILURE", "STARTED", "STARTED"),
        ("REVOKED", "RETRY", "RETRY"),
        ("FAILURE", "PENDING", "FAILURE"),
        ("FAILURE", "SUCCESS", "SUCCESS"),
        ("SUCCESS", "STARTED", "SUCCESS"),
        ("SUCCESS", "FAILURE", "SUCCESS"),
    ],
)
def test_a_failure_gives_way_to_a_rerun(url, opened, directory, spooled, meanwhile, ends_as):
    opened(url).store_result("t", None, "PENDING")
    with left_behind(url, directory, final_states=["SUCCESS"]) as gone:
        gone.store_result("t", None, spooled)
    opened(url, final_states=["SUCCESS"]).store_result("t", None, meanwhile)
    # The guard is the writer's, and not that of whoever replays.
    assert drained(opened(url, spool=directory)).get_task_meta("t").status == ends_as


def test_replaying_an_entry_twice_changes_nothing(url, opened, directory):
    with left_behind(url, directory, final_states=["SUCCESS"]) as gone:
        gone.mark_as_done("done")
        gone.mark_as_failure("failed", "no")
    copies = {path: path.read_bytes() for path in files(directory)}
    backend = drained(opened(url, spool=directory))
    before = {i: meta.updated_at for i, meta in backend.get_many(["done", "failed"]).items()}
    for path, data in copies.items():
        path.with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").rename(path)
    assert {i: meta.updated_at for i, meta in drained(backend).get_many(before).items()} == before


@pytest.mark.parametrize("keep", [0, 5, -1])
def test_a_torn_entry_is_set_aside_and_holds_up_no_other(file_url, directory, opened, caplog, keep):
    with left_behind(file_url, directory) as gone:
        gone.mark_as_done("torn")
        gone.mark_as_done("whole")
    torn = files(directory)[0]
    torn.write_bytes(torn.read_bytes()[:keep])
    (old := torn.with_name("crashed.tmp")).write_bytes(b"rbs1")
    os.utime(old, (0, 0))
    backend = drained(opened(file_url, spool=directory))
    assert [meta.ready for meta in backend.get_many(["torn", "whole"]).values()] == [False, True]
    assert files(directory, "*.bad") == [torn.with_suffix(".bad")]
    assert torn.name in caplog.text
    eventually(lambda: not old.exists())


def test_a_result_that_the_store_finds_too_large_becomes_a_failure(url_of, opened, directory):
    backend = opened(url_of("memcached"), spool=directory)
    with pytest.raises(ResultTooLarge):
        backend.mark_as_done("large", bytes(2**21))
    with down(backend):
        for task_id in "before", "large", "after":
            backend.mark_as_done(task_id, bytes(2**21 if task_id == "large" else 1))
    metas = drained(backend).get_many(["before", "large", "after"])
    assert [meta.status for meta in metas.values()] == ["SUCCESS", "FAILURE", "SUCCESS"]
    assert isinstance(metas["large"].result, ResultTooLarge)


@pytest.mark.parametrize("error", [ValueError("not this one"), InjectedFault("it resets the link")])
def test_an_entry_that_the_store_rejects_stays_and_holds_up_no_other(spooling, directory, error):
    write = spooling._write

    def picky(changes):
        if any(change.record.task_id == "3" for change in changes):
            raise error
        return write(changes)

    transient = patch.object(
        spooling, "exception_safe_to_retry", lambda e: type(e) is InjectedFault
    )
    with patch.object(spooling, "_write", picky), transient:
        with down(spooling):
            spooling.store_many([Write(str(n), n, "SUCCESS") for n in range(8)])
        eventually(lambda: len(files(directory)) == 1)
        assert spooling.count_by_state() == {"SUCCESS": 7}
    assert drained(spooling).get_task_meta("3").result == 3


def test_a_full_spool_raises_and_names_its_limit(file_url, directory, opened):
    backend = opened(file_url, spool=directory, spool_max_bytes="100KiB")
    with down(backend):
        with pytest.raises(BackendStoreError, match=r"spool_max_bytes is 100\.0 KiB") as caught:  # noqa: PT012
            for number in range(20):
                backend.mark_as_done(str(number), os.urandom(10_000))
        assert caught.value.transient
        assert sum(path.stat().st_size for path in files(directory)) <= 100 * 1024
    assert drained(backend).count_by_state() == {"SUCCESS": number}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("front", FRONTS)
def test_a_disk_that_takes_nothing_raises_and_leaves_nothing(spooling, directory, code, front):
    refusal = patch("os.fsync", side_effect=OSError(code, os.strerror(code)))
    with spooling if front == "sync" else Awaited(spooling) as writer, down(spooling), refusal:
        with pytest.raises(BackendStoreError, match=f"injected fault.*{os.strerror(code)}"):
            writer.mark_as_done("t")
        assert files(directory) == []
        eventually(lambda: not files(directory, "*.tmp"))


def test_a_refused_login_is_an_outage_and_an_error(own_server, directory, opened, caplog):
    url = own_server(Redis()).url()
    wrong = opened(url.replace(PASSWORD, "wr0ng-Pw"), spool=directory)
    assert all(wrong.mark_as_done(str(number)) for number in range(50))
    (error,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "AuthenticationError" in error.message
    for path in directory.rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"wr0ng-Pw" not in path.read_bytes()
    assert drained(opened(url, spool=directory)).count_by_state() == {"SUCCESS": 50}


def test_a_store_that_is_out_of_memory_counts_as_down(own_server, directory, opened):
    server = own_server(Redis())
    backend = opened(server.url(), spool=directory)
    with server.client() as admin:
        admin.config_set("maxmemory", 1)
        assert backend.mark_as_done("t", 1)
        assert (backend.get_task_meta("t").exists, backend.health().backlog) == (False, 1)
        admin.config_set("maxmemory", 0)
    assert backend.wait("t", 20).result == 1


@pytest.mark.parametrize("dead", range(2))
def test_a_server_that_is_down_holds_back_only_its_own_ids(own_server, directory, opened, dead):
    servers = [own_server(Memcached()) for _ in range(2)]
    url = "memcached://" + ";".join(f"127.0.0.1:{server.port}" for server in servers)
    backend, task_ids = opened(url, spool=directory, max_retries=0), list(map(str, range(60)))
    shares = Counter(map(backend._shard, task_ids)).values()
    with servers[dead].killed():
        assert all(map(backend.mark_as_done, task_ids))
        eventually(lambda: len(files(directory)) in shares)
    assert all(meta.ready for meta in drained(backend).get_many(task_ids).values())


def place(url, **settings):
    return folder_of(Backend.from_url(url, **settings).rb_engine).path


def test_each_store_has_its_own_entries(tmp_path, monkeypatch):
    places = [
        *map(place, ["redis://a", "redis://b", "redis://a:1", "redis://a/1", "redis://a?db=2"]),
        place("redis://a", driver_options={"db": 3}),
        place("redis://a", namespace="app"),
        *(place(f"sentinel://a:6379?master_name={name}") for name in "xy"),
        *map(place, ["postgresql://a/x", "postgresql://a/y", "postgresql://u@a", "mysql://a/x"]),
        *(place(f"postgresql:///x?host=/{name}") for name in "xy"),
        place("postgresql://a/x", driver_options={"connect_args": {"port": 1}}),
        place("postgresql://a/x?options=-csearch_path%3Dother"),
        *map(place, ["mongodb://a", "mongodb://a/x", "memcached://a", "sqlite:///r.db"]),
    ]
    monkeypatch.chdir(tmp_path)
    places.append(place("sqlite:///r.db"))
    assert len(set(places)) == len(places)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("redis://:old@A", "rediss://user:new@a:6379/0?socket_timeout=9&expires=1h"),
        ("redis://a/3", "redis://a?db=3"),
        ("postgresql://u:p@a/x", "memory://;postgresql+psycopg2://v:q@a:5432/x"),
        ("mongodb://a,b/x", "mongodb://b:27017,a/x?w=1"),
    ],
)
def test_entries_are_found_after_a_change_of_password_or_spelling(one, other):
    assert place(one) == place(other)


def test_a_change_of_working_folder_changes_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = Backend.from_url("sqlite:///r.db")
    monkeypatch.chdir(ROOT)
    assert folder_of(backend.rb_engine).path == place(f"sqlite:///{tmp_path}/r.db")


def test_a_success_that_is_not_final_gives_way_to_a_later_one(file_url, directory, opened):
    with left_behind(file_url, directory, final_states=[]) as gone:
        gone.mark_as_done("t", "old")
    opened(file_url).mark_as_done("t", "new")
    assert drained(opened(file_url, spool=directory)).get_task_meta("t").result == "new"


def test_a_store_in_memory_has_no_default_spool():
    assert open_backend("memory://", {}).rb_engine.spool is None
    with pytest.raises(ConfigurationError, match="name a directory"):
        Backend.from_url("memory://", spool=True)


@pytest.mark.parametrize("value", ["", "s3://bucket/spool", 3, "none", "disabled", "$NO_SUCH/x"])
def test_a_bad_spool_is_refused(value):
    with pytest.raises(ConfigurationError, match="bad value for spool"):
        Backend.from_url("memory://", spool=value)


def test_a_directory_that_cannot_be_used_is_logged_at_the_start(file_url, opened, tmp_path, caplog):
    (tmp_path / "file").touch()
    opened(file_url, spool=tmp_path / "file/spool")
    eventually(lambda: "cannot be used: Not a directory" in caplog.text)


def test_a_drivers_pool_is_no_misspelt_spool():
    assert Backend.from_url("postgresql://a/x?pool=1").url.query == (("pool", "1"),)


def test_a_clean_exit_delivers_what_waits(file_url, directory, opened):
    program = f"""
from result_backends import Backend
from result_backends._spool import replayer
from result_backends.testing import inject_failures
replayer._PAUSE = 600, 600
backend = Backend.from_url({file_url!r}, spool={str(directory)!r})
with inject_failures(backend, times=None):
    backend.mark_as_done("t", 1)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=60)
    assert opened(file_url).get_task_meta("t").result == 1


def test_a_backend_that_is_dropped_takes_its_thread_with_it(file_url, directory):
    before = set(threading.enumerate())
    backend = Backend.from_url(file_url, spool=directory)
    (thread,) = eventually(
        lambda: [t for t in set(threading.enumerate()) - before if t.name.endswith("spool")]
    )
    with pickle.loads(pickle.dumps(backend)) as twin:
        assert twin.settings.spool == directory
    del backend
    eventually(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_threads_and_coroutines_spool_side_by_side(spooling):
    async def many(front):
        return await asyncio.gather(*(front.mark_as_done(f"a{n}") for n in range(100)))

    with down(spooling):
        assert all(together(8, lambda n: spooling.mark_as_done(f"t{n}")))
        assert all(asyncio.run(many(AsyncBackend(spooling))))
    assert drained(spooling).count_by_state() == {"SUCCESS": 108}


def test_health_events_and_metrics_show_the_backlog(file_url, directory, opened):
    events, registry = [], CollectorRegistry()
    observers = [PrometheusObserver(registry), events.append]
    backend = opened(f"memory://;{file_url}", spool=directory, on_event=observers)

    def metric(name):
        return registry.get_sample_value(f"result_backends_{name}", {"store": "tiered"})

    with down(backend):
        backend.store_many([Write(task_id, 1, "SUCCESS") for task_id in "ab"])
        (call,) = [e for e in events if (e.kind, e.operation) == ("call", "store_many")]
        assert (call.error, call.spooled, call.backlog) == (None, 2, 2)
        report = backend.health()
        assert (report.backlog, metric("backlog"), metric("spooled_total")) == (2, 2, 2)
        eventually(lambda: metric("backlog_age_seconds") > report.backlog_age > 0)
    eventually(lambda: (metric("backlog"), metric("backlog_age_seconds")) == (0, 0))
    assert (backend.health().backlog, backend.health().backlog_age) == (0, None)


def test_the_command_shows_every_store_and_drains_one(file_url, directory, opened):
    for namespace in "one", "two":
        with left_behind(f"{file_url}?namespace={namespace}", directory) as gone:
            gone.mark_as_done("t", namespace)
    url = f"{file_url}?namespace=one&spool={directory}"
    assert run("spool", "--url", url).stdout.count("r.db") == 2
    assert [each["backlog"] for each in run_json("spool", "--dir", directory)["spools"]] == [1, 1]
    after = run_json("spool", "--drain", "--url", url)
    assert after["drained"] == {"stored": 1}
    assert [each["store"].endswith("(namespace two)") for each in after["spools"]] == [True]
    assert "another store" in run("spool", "--drain", "--url", url, code=2).stderr
    assert opened(file_url, namespace="one").get_task_meta("t").result == "one"


def test_the_command_keeps_entries_while_the_store_is_down(directory):
    url = f"redis://:{PASSWORD}@127.0.0.1:1"
    with left_behind(url, directory) as gone:
        gone.mark_as_done("t")
    run("spool", "--drain", "--url", url, "--dir", directory, code=1)
    assert len(files(directory)) == 1


@pytest.mark.parametrize("supported", [True, False])
def test_on_macos_an_entry_is_flushed_past_the_disks_cache(tmp_path, monkeypatch, supported):
    full_sync = Mock(side_effect=None if supported else OSError(errno.ENOTSUP, "not supported"))
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", full_sync)
    with patch("sys.platform", "darwin"), patch("os.fsync") as fsync:
        write_whole(tmp_path / "entry", tmp_path / "draft", [b"x"])
        sync_folder(tmp_path)
    assert [call.args[1] for call in full_sync.call_args_list] == [51, 51]
    assert fsync.call_count == (0 if supported else 2)


class TestInAWorker:
    @pytest.fixture
    def worker(self, file_url):
        backends = []

        def record(**settings):
            backends.append(open_backend(file_url, settings))
            return backends[-1], worker_run(backends[-1])

        yield record
        for backend in backends:
            backend.close()

    def test_the_default_spool_waits_for_the_retries_to_give_up(self, worker):
        backend, record = worker()
        with down(backend) as seen:
            assert run_now(record.finish("SUCCESS", 1))
            assert sum(seen.sleeps) > 25
            with pytest.raises(BackendStoreError):
                backend.mark_as_done("not a worker's")
        assert backend.wait("t", 20).result == 1

    def test_a_write_that_is_cancelled_in_an_outage_is_spooled(self, worker):
        async def cancelled(backend):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.5):
                    await worker_run(backend).finish("SUCCESS", 1, AWAITED)

        backend, _ = worker(call_timeout=10**9)
        with down(backend):
            asyncio.run(cancelled(backend))
        assert backend.wait("t", 20).result == 1

    @pytest.mark.parametrize("error", [None, PermissionError("wrong password")])
    def test_one_who_chose_to_wait_without_limit_waits(self, worker, error):
        backend, record = worker(call_timeout=None)
        with inject_failures(backend, times=500, error=error):
            assert run_now(record.finish("SUCCESS", 1))
            assert backend.health().backlog == 0

    def test_spool_false_turns_it_off(self, worker):
        backend, record = worker(spool=False)
        with down(backend), pytest.raises(BackendStoreError):
            run_now(record.finish("SUCCESS", 1))

    def test_progress_is_dropped_at_once_until_the_store_is_back(self, worker, caplog):
        backend, record = worker()
        with down(backend) as seen:
            assert all(run_now(record.progress(number)) for number in range(1000))
            assert sum(seen.sleeps) <= 2
        assert len([r for r in caplog.records if r.levelno >= logging.WARNING]) <= 3
        eventually(lambda: run_now(record.progress("back")) and backend.count_by_state())

    @pytest.mark.parametrize("awaited", [False, True])
    def test_it_holds_its_task_while_the_disk_takes_nothing(
        self, worker, tmp_path, caplog, awaited
    ):
        (file := tmp_path / "file").touch()
        backend, record = worker(spool=file / "spool", max_retries=2)
        with inject_failures(backend, times=300, on="write"):
            if awaited:
                assert asyncio.run(worker_run(backend).finish("SUCCESS", 1, AWAITED))
            else:
                assert run_now(record.finish("SUCCESS", 1))
        assert backend.get_task_meta("t").result == 1
        assert caplog.text.count("cannot be used: Not a directory") == 1

    @pytest.mark.parametrize(
        ("lack", "cause"),
        [
            ("home", "needs a home folder"),
            ("address", "needs a URL that says where the store is"),
            ("folder", "is no folder that this user may write"),
        ],
    )
    def test_one_with_no_usable_spool_says_so_at_its_start_and_holds_its_task(
        self, file_url, tmp_path, monkeypatch, caplog, lack, cause
    ):
        monkeypatch.chdir(tmp_path)
        if lack == "home":
            monkeypatch.delenv("XDG_STATE_HOME")
            monkeypatch.delenv("HOME", raising=False)
            monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
        elif lack == "folder":
            (tmp_path / "file").touch()
            monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}/file")
        ready = SQLBackend(engine=sqlalchemy.create_engine(file_url), final_states=["SUCCESS"])
        with open_backend(ready if lack == "address" else file_url, {}) as backend:
            assert cause in caplog.text
            with inject_failures(backend, times=300, on="write") as seen:
                assert run_now(worker_run(backend).finish("SUCCESS", 1))
            assert sum(seen.sleeps) > backend.settings.call_timeout
            assert backend.get_task_meta("t").result == 1
        assert not list(tmp_path.rglob("store.txt"))

    def test_a_time_limit_in_the_wait_does_not_cost_the_outcome(self, worker):
        class TimeLimit(Exception):
            pass

        def interrupt(event):
            if event.kind == "retry":
                raise TimeLimit

        backend, record = worker(on_event=interrupt, pass_through=TimeLimit)
        with down(backend), pytest.raises(TimeLimit):
            run_now(record.finish("SUCCESS", 1))
        assert backend.wait("t", 20).result == 1

"""Large results: in object storage, and left on the server by those who do not need them."""

import os
import shutil
import signal
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from unittest.mock import patch

import pytest

from result_backends import (
    Backend,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    DecodeError,
    ResultTooLarge,
    WaitTimeout,
    Write,
)
from result_backends._engine import changes
from result_backends._engine.layers import offload_of
from result_backends._engine.layers.objects import ObjectFault, Objects
from result_backends._model import Change, digest, new_record
from result_backends._waiting.waiting import Wait
from result_backends._waiting.watcher import Watcher
from result_backends.codec.payload import POINTER
from result_backends.stores.memory import MemoryBackend
from result_backends.testing import BackendContract, inject_failures
from result_backends.testing.contract.helpers import eventually
from result_backends.testing.faults import InjectedFault
from tests.support.actions import forget_as_an_operator
from tests.support.commands import run, run_json
from tests.support.proxy import Proxy
from tests.support.runs import script
from tests.support.servers import S3, STORES, Redis, started

LARGE = b"x" * 2**21
HUGE = 200 * 10**6


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "objects"


def objects(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def age(folder):
    for path in objects(folder):
        os.utime(path, (time.time() - 90_000,) * 2)


@pytest.fixture(scope="module")
def s3():
    with ExitStack() as stack:
        yield started(stack, S3())


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URL of an empty prefix, and the proxy through which it is reached."""
    with Proxy(s3.port) as proxy:
        for name, value in s3.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield f"s3://bucket/{uuid.uuid4().hex}", proxy


class TestContract(BackendContract):
    """With all but the smallest payloads offloaded."""

    @pytest.fixture
    def url(self, url_of, folder):
        return f"{url_of('redis')}&offload={folder}&offload_over=40&max_result_bytes=64MiB"


def test_a_large_result_is_an_object_until_it_is_forgotten(url, opened, folder):
    backend = opened(url, offload=folder)
    assert backend.store_many(
        [Write("t", LARGE, "SUCCESS", extra={"a": 1}), Write("s", 1, "SUCCESS")]
    )
    assert not backend.mark_as_done("t", LARGE + b"late")
    assert len(objects(folder)) == 1
    assert backend.wait("t", 20).result == backend.get_many(["t", "s"])["t"].result == LARGE
    assert backend.get_task_meta("t").extra == {"a": 1}
    if "listing" in backend.capabilities:
        assert {meta.result for meta in backend.list_tasks().items} == {LARGE, 1}
    without = opened(url).get_task_meta("t")
    with pytest.raises(DecodeError, match="Set offload"):
        without.unwrap()
    assert (without.status, opened(url).get_task_meta("s").result) == ("SUCCESS", 1)
    backend.forget("t")
    assert objects(folder) == []


@pytest.mark.parametrize("forget", [Backend.forget, forget_as_an_operator])
@pytest.mark.parametrize("used_again", [False, True])
def test_a_forget_whose_reply_is_lost_removes_the_object(url, opened, folder, forget, used_again):
    def lose_the_first_reply(batch):
        accepted = write(batch)
        if written.call_count == 1:
            if used_again:
                other.mark_as_done("t", LARGE + b"new")
            raise InjectedFault
        return accepted

    backend, other = opened(url, offload=folder), opened(url, offload=folder)
    backend.mark_as_done("t", LARGE)
    write = backend._write
    with (
        inject_failures(backend, times=0),  # its own lost reply comes after the object has gone
        patch.object(backend, "_write", side_effect=lose_the_first_reply) as written,
    ):
        forget(backend, "t")
    left = (LARGE + b"new", 1) if used_again else (None, 0)
    assert written.called
    assert (backend.get_task_meta("t").result, len(objects(folder))) == left


@pytest.mark.parametrize("tiered", [False, True])
def test_a_forget_removes_the_object_of_a_write_that_overtakes_it(url, opened, folder, tiered):
    def write_after_another(batch):
        if written.call_count == 1:
            assert other.mark_as_done("t", LARGE)
        return write(batch)

    backend = opened(f"memory://{uuid.uuid4().hex};{url}" if tiered else url, offload=folder)
    other, durable = opened(url, offload=folder), backend.durable if tiered else backend
    backend.mark_as_started("t", LARGE + b"earlier")
    write = durable._write
    with patch.object(durable, "_write", side_effect=write_after_another) as written:
        backend.forget("t")
    assert (backend.get_task_meta("t").exists, objects(folder)) == (False, [])


def test_a_store_with_no_tombstones_removes_it_although_the_id_is_used_at_once(folder):
    class Deleting(MemoryBackend):
        def _delete(self, task_ids):
            super()._delete(task_ids)
            self.mark_as_done("t", "new")

    with Deleting(offload=folder) as backend:
        backend.mark_as_done("t", LARGE)
        backend.forget("t")
        assert (backend.get_task_meta("t").result, objects(folder)) == ("new", [])


def test_a_forget_during_the_upload_holds(url, opened, folder):
    def forget_and_put(*args, put=Objects.put):
        backend.forget("t")
        return put(*args)

    backend = opened(url, offload=folder)
    with patch.object(Objects, "put", forget_and_put):
        assert not backend.mark_as_done("t", LARGE)
    assert (backend.get_task_meta("t").exists, objects(folder)) == (False, [])


def test_the_stores_own_limit_applies_where_it_is_lower(url_of, opened, folder):
    backend = opened(url_of("memcached"), offload=folder, offload_over="50MiB")
    assert backend.mark_as_done("t", LARGE)
    assert backend.get_task_meta("t").result == LARGE


def test_tiers_hold_pointers(url_of, opened, folder):
    backend = opened(f"{url_of('memcached').partition('?')[0]};{url_of('mongodb')}", offload=folder)
    backend.mark_as_done("t", LARGE)
    meta = backend.get_task_meta("t")
    assert (meta.result, meta.source, len(objects(folder))) == (LARGE, "memcached", 1)


def test_a_lost_reply_keeps_the_object_of_a_write_that_won(opened, folder):
    backend = opened("memory://", offload=folder)
    with inject_failures(backend, on="write", lose_reply=True):
        assert backend.mark_as_done("t", LARGE)
    assert backend.get_task_meta("t").result == LARGE


def test_a_purge_removes_old_objects_that_nothing_points_to(opened, folder, tmp_path):
    backend, neighbour = (opened(tmp_path / f"{name}.db", offload=folder) for name in "ab")
    neighbour.mark_as_done("theirs", LARGE)
    backend.mark_as_started("作业", LARGE + b"replaced")
    backend.mark_as_done("作业", LARGE)
    backend.mark_as_done("expired", LARGE, expires=0.01)
    stranger = objects(folder)[0].with_name("notes.txt")
    stranger.write_text("not ours")
    eventually(lambda: backend.purge_expired())
    assert len(objects(folder)) == 5
    age(folder)
    backend.purge_expired()
    assert (len(objects(folder)), stranger.exists()) == (3, True)
    assert backend.get_task_meta("作业").result == neighbour.get_task_meta("theirs").result == LARGE


def test_a_purge_spares_another_store_at_the_same_address(opened, folder):
    ours, theirs = opened("memory://", offload=folder), opened("memory://", offload=folder)
    theirs.mark_as_done("t", LARGE)
    ours.mark_as_started("t", LARGE + b"replaced")
    ours.mark_as_done("t", 1)
    age(folder)
    ours.purge_expired()
    assert (theirs.get_task_meta("t").result, len(objects(folder))) == (LARGE, 1)


@pytest.mark.parametrize("how", ["dump", "copy"])
def test_a_purge_of_a_duplicate_spares_the_original(opened, folder, tmp_path, how):
    source, duplicate = (f"sqlite:///{tmp_path}/{name}.db?offload={folder}" for name in "ab")
    with opened(source) as original:
        original.mark_as_done("before", LARGE)
    if how == "dump":
        shutil.copy(tmp_path / "a.db", tmp_path / "b.db")
    else:
        run("copy", source, duplicate)
    original.mark_as_done("after", LARGE)
    age(folder)
    opened(duplicate).purge_expired()
    assert opened(duplicate).get_task_meta("before").result == LARGE
    assert [meta.result for meta in original.get_many(["before", "after"]).values()] == [LARGE] * 2


def test_a_writer_follows_a_store_that_was_emptied(own_server, opened, folder):
    redis = own_server(Redis())
    writer = opened(redis.url(), offload=folder)
    writer.mark_as_done("lost", LARGE)
    (lost,) = objects(folder)
    with redis.client() as client:
        client.flushall()
    writer.mark_as_started("t", LARGE)
    writer.mark_as_done("t", 1)
    age(folder)
    opened(redis.url(), offload=folder).purge_expired()
    assert objects(folder) == [lost]


def store_as_format_2(backend, folder, task_id):
    """Write an object as format 2 did, and return its path and the change that points to it."""
    record = new_record(
        task_id, "STARTED", backend.rb_engine.codec.encode(task_id, LARGE, None, None), None
    )
    store = digest(backend.rb_engine.store.address())[:32]
    path = folder / store / f"{digest(task_id)[:32]}-{record.token:016x}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(task_id).to_bytes(2) + task_id.encode() + record.payload)
    pointer = POINTER + f"{store}/{path.name} {len(record.payload)}".encode()
    return path, Change(record._replace(payload=pointer), None)


@pytest.mark.parametrize("store", ["sqlite", "memcached"])
def test_migrate_adopts_only_the_old_objects_that_the_store_points_to(url, opened, folder):
    url = f"{url}{'&' if '?' in url else '?'}offload={folder}"
    backend, paths = opened(url), {}
    for task_id in "kept", "replaced", "forgotten":
        paths[task_id], change = store_as_format_2(backend, folder, task_id)
        backend.rb_engine.write(change, "test")
    # Another store at this address has a task of the same id.
    paths["theirs"], _ = store_as_format_2(backend, folder, "replaced")

    def left_by_a_purge():
        age(folder)
        backend.purge_expired()
        return {name for name, path in paths.items() if path.exists()}

    assert left_by_a_purge() == set(paths)
    for _ in range(2):
        run("migrate", "--url", url)
    assert left_by_a_purge() == set(paths)
    backend.mark_as_done("replaced", 1)
    backend.forget("forgotten")
    assert not paths["forgotten"].exists()
    assert left_by_a_purge() == {"kept", "theirs"}
    assert backend.get_task_meta("kept").result == LARGE
    backend.forget("kept")
    assert (left_by_a_purge(), objects(folder)) == ({"theirs"}, [paths["theirs"]])


@pytest.mark.parametrize("sender", ["the same process", "another"])
def test_a_refused_retry_keeps_the_object_of_an_attempt_that_lands_later(opened, folder, sender):
    url, held = f"memory://{uuid.uuid4().hex}", []
    backend = opened(url, offload=folder, final_states=["SUCCESS"], max_retries=0)
    backend.mark_as_started("t", LARGE)
    change = changes.state(backend.rb_engine, "t", LARGE + b"late", "SUCCESS", if_state="RETRY")

    def hold_back(batch):
        held.extend(batch)
        raise TimeoutError

    with patch.object(backend, "_write", hold_back), pytest.raises(BackendStoreError):
        backend.rb_engine.write(change, "test")
    retrying = opened(url, offload=folder) if sender == "another" else backend
    assert not retrying.rb_engine.write(change, "test")
    backend.mark_as_retry("t")
    assert backend._write(held) == [True]
    assert backend.get_task_meta("t").result == LARGE + b"late"


def test_a_guarded_deletion_takes_the_object_only_with_the_record(opened, folder):
    url = f"memory://{uuid.uuid4().hex}"
    backend, other = opened(url, offload=folder), opened(url)
    engine, write = backend.rb_engine, backend._write

    def overtaken(batch):
        other.mark_as_retry("t")
        return write(batch)

    backend.mark_as_started("t", LARGE)
    with patch.object(backend, "_write", overtaken):
        assert not engine.write(changes.deleting("t", engine.read("t", "test"), lasts=True), "test")
    (kept,) = objects(folder)  # a copy of its write may still be on its way
    backend.mark_as_done("t", LARGE)
    assert engine.write(changes.deleting("t", engine.read("t", "test"), lasts=True), "test")
    assert objects(folder) == [kept]


def test_a_pointer_leads_only_to_its_own_tasks_object(opened, folder, tmp_path):
    backend, plain = opened("memory://p", offload=folder), opened("memory://p")
    backend.mark_as_done("victim", LARGE)
    (tmp_path / "secret").write_bytes(b"\0\1t" + b"rb1 json - value 1\n7")
    stolen = plain.rb_engine.read("victim", "test").payload
    for payload in stolen, POINTER + b"../secret 20", POINTER + f"{tmp_path}/secret 20".encode():
        plain.rb_engine.write(Change(new_record("t", "SUCCESS", payload, None), None), "test")
        with pytest.raises(DecodeError):
            backend.get_task_meta("t").unwrap()
        backend.forget("t")
    assert (tmp_path / "secret").exists()
    assert backend.get_task_meta("victim").result == LARGE


@pytest.mark.parametrize("damage", [os.remove, partial(os.truncate, length=100)])
def test_a_lost_object_fails_only_its_own_result(opened, folder, damage):
    backend = opened("memory://", offload=folder)
    backend.store_many([Write("t", LARGE, "SUCCESS"), Write("s", 1, "SUCCESS")])
    damage(objects(folder)[0])
    lost, small = backend.get_many(["t", "s"]).values()
    assert (lost.status, small.result) == ("SUCCESS", 1)
    with pytest.raises(DecodeError, match="lost"):
        lost.unwrap()


def test_the_spool_holds_the_payload(opened, folder, tmp_path):
    backend = opened("memory://", offload=folder, spool=tmp_path / "spool")
    with inject_failures(backend, times=None):
        assert backend.mark_as_done("t", LARGE)
        assert max(path.stat().st_size for path in objects(tmp_path / "spool")) > len(LARGE)
    assert backend.wait("t", 20).result == LARGE


def test_a_copy_copies_objects(opened, tmp_path):
    plain = [f"sqlite:///{tmp_path}/{name}.db" for name in "ab"]
    source, destination = (f"{url}?offload={tmp_path}/{n}" for n, url in enumerate(plain))
    opened(source).mark_as_done("t", LARGE)
    assert "offload" in run_json("copy", *plain, code=1)["failed"]["t"]
    run("copy", source, destination)
    opened(source).forget("t")
    assert opened(destination).get_task_meta("t").result == LARGE
    assert len(objects(tmp_path / "1")) == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (True, "expected a folder"),
        ("true", "expected a folder"),
        ("s3:/bucket", "expected a folder"),
        ("$NO_SUCH_VARIABLE/objects", "expected a folder"),
        ("nosuch://bucket", "nosuch"),
        ("s3://key:s3cret@bucket", "password"),
    ],
)
def test_a_bad_place_is_named(opened, value, words):
    with pytest.raises(ConfigurationError, match=words) as raised:
        opened("memory://", offload=value)
    assert "s3cret" not in str(raised.value)


def test_a_permanent_fault_is_one_attempt_and_the_old_record_stays(opened, tmp_path, bucket):
    (tmp_path / "file").touch()
    for place in tmp_path / "file", "s3://no-such-bucket/prefix":
        backend = opened("memory://", offload=place)
        backend.mark_as_started("t")
        with pytest.raises(BackendStoreError, match=r"offload: .*1 attempt"):
            backend.mark_as_done("t", LARGE)
        assert backend.get_task_meta("t").status == "STARTED"


def test_max_result_bytes_still_applies(opened, folder):
    assert opened("memory://", offload=folder).settings.max_result_bytes == 2**30
    with pytest.raises(ResultTooLarge):
        opened("memory://", offload=folder, max_result_bytes="1MiB").mark_as_done("t", LARGE)


@pytest.mark.parametrize("fault", ["refusing", "silent"])
def test_faults_of_s3_are_retried_like_any_other(opened, bucket, fault):
    (place, proxy), retried = bucket, threading.Semaphore(0)
    observer = lambda event: event.kind == "retry" and retried.release()  # noqa: E731
    backend = opened("memory://", offload=place, offload_over=100, on_event=observer)
    backend.mark_as_done("first", b"x" * 200)
    quick = backend.using(call_timeout=90)
    with ThreadPoolExecutor() as pool:
        with getattr(proxy, fault)():
            write = pool.submit(quick.mark_as_done, "t", b"y" * 200)
            read = pool.submit(quick.get_task_meta, "first")
            assert all(retried.acquire(timeout=60) for _ in range(2))
        assert (write.result(), read.result().result) == (True, b"x" * 200)
    assert backend.get_task_meta("t").result == b"y" * 200


def test_forget_and_purge_on_s3(opened, bucket, monkeypatch):
    backend = opened("memory://", offload=bucket[0])
    for task_id in "kept", "forgotten":
        backend.mark_as_started(task_id, LARGE + b"replaced")
        backend.mark_as_done(task_id, LARGE)
    backend.forget("forgotten")
    store = offload_of(backend.rb_engine.store, backend.settings)
    assert store.old_objects() == []
    monkeypatch.setattr("result_backends._engine.layers.offload._UNUSED_AFTER", -60)
    assert len(store.old_objects()) == 3
    backend.purge_expired()
    assert len(store.old_objects()) == 1
    assert backend.get_task_meta("kept").result == LARGE


@pytest.mark.slow
@pytest.mark.parametrize(("store", "place"), [("memcached", "s3"), ("mongodb", "folder")])
def test_200_mb_pass_through_a_small_store(url, opened, place, bucket, folder):
    backend = opened(url, offload=bucket[0] if place == "s3" else folder)
    value = os.urandom(1000) * (HUGE // 1000)
    assert backend.mark_as_done("t", value)
    assert backend.wait("t", 150).result == value
    assert peak_bytes(partial(backend.get_task_meta, "t", payload=False)) < 5 * 10**6
    backend.forget("t")


KILLED = """
import os, signal, sys
from result_backends import Backend

backend, steps = Backend.from_url(sys.argv[1]), iter(range(int(sys.argv[2])))
backend.mark_as_started("warm", b"x" * 200)

def step(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "store"):
        if event != "open" or "objects" in str(arguments[0]):
            if next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

def audited(hook):
    def call(*arguments):
        sys.audit("store")
        result = hook(*arguments)
        sys.audit("store")
        return result
    return call

backend._write, backend._delete = audited(backend._write), audited(backend._delete)
sys.addaudithook(step)
backend.mark_as_started("t", b"a" * 200)
backend.mark_as_done("t", b"b" * 200)
backend.mark_as_done("t", b"c" * 200)
backend.forget("t")
"""


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_no_pointer_without_its_object(url_of, opened, folder):
    url, seen = f"{url_of('redis')}&offload={folder}&offload_over=100", set()
    backend = opened(url)
    for steps in range(100):
        with script(KILLED, url, str(steps)) as process:
            if process.wait(60) != -signal.SIGKILL:
                break
        seen.add(backend.get_task_meta("t").result)
        backend.forget("t")
    assert (process.returncode, seen) == (0, {None, b"a" * 200, b"b" * 200})
    age(folder)
    backend.purge_expired()
    assert len(objects(folder)) == 1  # that of "warm"


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("store", "size"),
    [
        *((store, 7 * 10**6) for store in STORES if store != "memcached"),
        *(pytest.param(s, HUGE, marks=pytest.mark.slow) for s in ("sqlite", "redis", "postgresql")),
    ],
)
def test_whoever_needs_no_payload_fetches_none(url, opened, size):
    writer, backend = opened(url, max_result_bytes="1GiB", attempt_timeout=60), opened(url)
    writer.mark_as_started("running", b"x" * size)
    writer.mark_as_done("done", b"x" * size)

    def wait():
        with suppress(WaitTimeout):
            backend.wait("running", 0.3)

    calls = {
        "get_task_meta": partial(backend.get_task_meta, "done", payload=False),
        "get_many": partial(backend.get_many, ["done", "running"], payload=False),
        "list_tasks": partial(backend.list_tasks, payload=False),
        "wait": wait,
        "claim": partial(backend.claim, "done"),
        "sweep by lease": backend.fail_stuck,
        "sweep by age": partial(run, "sweep", "--older-than", "0", "--dry-run", "--url", url),
        "list": partial(run, "list", "--url", url),
        "stats": partial(run, "stats", "--stuck-after", "0", "--url", url),
    }
    for call in calls.values():
        call()  # so that no import is counted
    peaks = {name: peak_bytes(call) for name, call in calls.items()}
    assert {name: peak for name, peak in peaks.items() if peak > 5 * 10**6} == {}
    assert peak_bytes(partial(backend.get_task_meta, "done")) > size
    assert "(large)" in run("list", "--url", url).stdout
    for task_id in "running", "done":
        run("forget", task_id, "--url", url)


@pytest.mark.parametrize("transient", [False, True])
def test_an_object_that_cannot_be_read_holds_up_no_other_wait(url_of, opened, folder, transient):
    def unreadable(name, *part):
        if digest("large")[:32] not in name:
            return get(name, *part)
        failures.append(1)
        raise ObjectFault(TimeoutError() if transient else PermissionError())

    backend, failures = opened(url_of("sqlite"), offload=folder), []
    backend.mark_as_done("large", LARGE)
    heard = {"large": [], "queued": [], **{f"readable {n}": [] for n in range(20)}}
    backend.store_many(Write(i, LARGE, "SUCCESS") for i in heard if "readable" in i)
    engine = backend.rb_engine
    stored = offload_of(engine.store, engine.settings)._objects
    get, stored.get = stored.get, unreadable
    watcher = engine.service(Watcher).get()
    for task_id, news in heard.items():  # before its thread starts, so that one read has all
        wait = Wait(engine, [task_id], None, follow=False)
        wait.post = news.append
        wait.begin()
        watcher._add(wait)
    watcher._thread.wake()
    eventually(lambda: heard["large"] and len(failures) >= (4 if transient else 1))
    usual, *_ = watcher._backlogs.values()
    assert usual._failing is None
    backend.mark_as_done("queued", 1)
    assert isinstance(heard.pop("large")[0], BackendGetMetaError) != transient
    eventually(lambda: all(map(any, heard.values())))
    assert {record.state for news in heard.values() for _, record in filter(None, news)} == {
        "SUCCESS"
    }

"""What a spooled outcome may replace, and what a sweep or a ``forget`` does to it."""

import json
import os
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import msgpack
import pytest

from result_backends import Backend, BackendError, TaskStuck, Write
from result_backends._engine import changes
from result_backends._engine.options import BRIEFLY
from result_backends._engine.requests import REFUSED, SPOOLED, STORED
from result_backends._model import OPTIONAL_FIELDS, Change, RunInfo, new_record
from result_backends._model.order import Place
from result_backends._runs.callers import run_now
from result_backends._runs.keeper import Keeper
from result_backends._runtime import clock
from result_backends._spool import entries, forgetting
from result_backends.testing.contract.helpers import eventually
from tests.support.actions import forget_as_an_operator
from tests.support.commands import run
from tests.support.servers import PASSWORD, Redis
from tests.support.spools import down, files, no_background_replay, worker_run

HOUR = 3600
COSMOS = pytest.param("cosmos", marks=pytest.mark.slow)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/r.db"


@pytest.fixture
def url_on(request, url_of):
    def on(store):
        if store == "cosmos":
            return f"{request.getfixturevalue('cosmos_url')}&namespace=t{uuid.uuid4().hex[:12]}"
        return url_of(store)

    return on


@pytest.fixture
def spooling(url, tmp_path, opened):
    """A backend whose entries wait until the test delivers them. Only its SUCCESS is final."""
    with no_background_replay():
        yield opened(url, spool=tmp_path, final_states=["SUCCESS"])


@pytest.fixture
def other(url, opened):
    """A process on another machine."""
    return opened(url, final_states=["SUCCESS"])


def delivered(backend, task_id="t"):
    backend.rb_engine.spool.deliver()
    assert backend.health().backlog == 0
    return backend.get_task_meta(task_id)


def spool(backend, state, task_id="t"):
    with down(backend):
        assert backend.store_result(task_id, "spooled", state)
    a_moment_later()


def a_moment_later():
    """Wait until the store's clock tells what comes next from what has been done."""
    until = time.time() + 0.25
    eventually(lambda: time.time() > until)


@contextmanager
def clock_ahead(seconds):
    with patch.object(clock, "now", lambda now=clock.now: now() + round(seconds * 1e6)):
        yield


def test_a_write_says_that_it_was_spooled(spooling):
    engine = spooling.rb_engine
    assert engine.write(changes.state(engine, "a", 1, "SUCCESS"), "test") is STORED
    assert engine.write(changes.state(engine, "a", 2, "SUCCESS"), "test") is REFUSED
    with down(spooling):
        assert engine.write(changes.state(engine, "b", 1, "SUCCESS"), "test") is SPOOLED


def test_an_entry_carries_every_field(spooling):
    fields = {name: f"{name} \ud800" for name in OPTIONAL_FIELDS} | {"run": RunInfo(1, 2, 3, 4)}
    record = new_record("t", "SUCCESS", b"payload", 60, "name")._replace(**fields)
    change = changes.late(spooling.rb_engine, record, 60, frozenset({"SUCCESS"}))
    assert entries.load(entries.dump(change))[:2] == (record, change.never)


def test_an_entry_need_not_say_how_long_its_call_tried():
    record = new_record("t", "SUCCESS", b"payload", 60)
    body = msgpack.packb(msgpack.unpackb(entries.dump(Change(record, 60))[8:])[:3])
    assert entries.load(b"rbs3" + zlib.crc32(body).to_bytes(4) + body) == (
        record,
        frozenset(),
        0,
        None,
    )


class TestSweep:
    def test_it_first_delivers_its_own_spool(self, spooling):
        task_ids = list(map(str, range(20)))
        spooling.store_many([Write(task_id, None, "STARTED") for task_id in task_ids])
        with down(spooling):
            spooling.store_many([Write(task_id, 1, "SUCCESS") for task_id in task_ids])
        with patch.object(clock, "sleep"):
            assert spooling.fail_stuck(0) == []
        assert spooling.count_by_state() == {"SUCCESS": 20}

    @pytest.mark.parametrize("state", ["SUCCESS", "FAILURE"])
    @pytest.mark.parametrize("has_run", [False, True])
    def test_an_outcome_replaces_anothers_task_stuck(self, url, tmp_path, opened, state, has_run):
        with no_background_replay():
            worker, sweeper = opened(url, spool=tmp_path), opened(url)
            run = worker_run(worker)
            assert run_now(run.start()) if has_run else worker.mark_as_started("t")
            with down(worker):
                assert (
                    run_now(run.write(state, "own"))
                    if has_run
                    else worker.store_result("t", "own", state)
                )
            assert sweeper.fail_stuck(0) == ["t"]
            meta = delivered(worker)
        assert (meta.status, meta.result) == (state, "own")

    def test_a_failure_leaves_the_task_stuck_of_a_later_run(self, spooling, other):
        other.mark_as_started("t")
        spool(spooling, "FAILURE")
        other.mark_as_started("t")
        assert other.fail_stuck(0) == ["t"]
        assert isinstance(delivered(spooling).result, TaskStuck)


class TestForget:
    def test_a_forgotten_outcome_does_not_come_back(self, spooling, tmp_path):
        for task_id, state in ("t", "FAILURE"), ("t", "SUCCESS"), ("kept", "SUCCESS"):
            spool(spooling, state, task_id)
        spooling.forget("t")
        assert len(files(tmp_path)) == 1
        assert not delivered(spooling).exists
        assert spooling.get_task_meta("kept").result == "spooled"

    def test_it_drops_what_an_earlier_process_left(self, spooling, url, tmp_path, opened):
        spool(spooling, "SUCCESS")
        opened(url, spool=tmp_path).forget("t")
        assert files(tmp_path) == []

    @pytest.mark.parametrize("by_another", [False, True])
    @pytest.mark.parametrize("replays_first", [False, True])
    def test_the_new_result_wins(self, spooling, other, by_another, replays_first):
        spool(spooling, "SUCCESS")
        backend = other if by_another else spooling
        backend.forget("t")
        task = backend.claim("t")
        if replays_first:
            assert delivered(spooling).status == "STARTED"
        assert task.done("new")
        assert delivered(spooling).result == "new"

    def test_a_heartbeat_does_not_let_its_outcome_into_a_newer_record(self, spooling, other):
        task = worker_run(spooling, lease=30)
        assert run_now(task.start())
        with down(spooling):
            assert run_now(task.finish("SUCCESS", "forgotten"))
        other.forget("t")
        other.mark_as_started("t")
        with patch.object(clock, "monotonic", lambda now=clock.monotonic: now() + 11):
            spooling.rb_engine.service(Keeper).get().step()  # a renewal is due
        assert delivered(spooling).status == "STARTED"
        task.lease.drop()

    def test_an_outcome_in_backoff_is_not_spooled_after_its_forget(self, spooling, tmp_path):
        def forget_and_fail(changes, write=spooling._write):
            if changes[0].deletes:
                return write(changes)
            spooling.forget("t")
            raise PermissionError("the login is refused")

        with patch.object(spooling, "_write", forget_and_fail):
            assert not spooling.mark_as_done("t")
        assert files(tmp_path) == []

    def test_it_lists_no_folder_for_each_id(self, spooling, tmp_path):
        with down(spooling), patch("os.fsync"):
            spooling.store_many([Write(str(n), n, "SUCCESS") for n in range(300)])
        seconds = [0.0]

        def slow_listing(path, scandir=os.scandir):
            seconds[0] += 1
            return scandir(path)

        with (
            patch.object(clock, "monotonic", lambda: seconds[0]),
            patch("os.scandir", slow_listing),
        ):
            for number in range(300):
                spooling.forget(str(number))
            assert seconds == [1]
            spool(spooling, "SUCCESS")  # this comes after the listing
            spooling.forget("t")
        assert files(tmp_path) == []

    def test_an_entry_that_the_replay_has_read_is_not_sent(self, spooling):
        spool(spooling, "SUCCESS")
        read = spooling._read_heads

        def read_and_forget(task_ids):
            heads = list(read(task_ids))
            spooling.forget("t")
            return heads

        with patch.object(spooling, "_read_heads", read_and_forget):
            assert not delivered(spooling).exists

    def test_it_waits_for_an_entry_that_is_on_its_way(self, spooling):
        spool(spooling, "SUCCESS")
        write, on_its_way, waiting = spooling._write, threading.Event(), threading.Event()

        def slow_write(changes):
            if changes[0].record.task_id == "t":
                on_its_way.set()
                eventually(lambda: waiting.is_set() or forgotten.done())
            return write(changes)

        def forget():
            assert on_its_way.wait(60)
            spooling.forget("t")

        sleep = patch.object(forgetting.clock, "sleep", lambda seconds: waiting.set())
        with ThreadPoolExecutor(1) as pool, patch.object(spooling, "_write", slow_write), sleep:
            forgotten = pool.submit(forget)
            spooling.rb_engine.spool.deliver()
            forgotten.result(60)
        assert not spooling.get_task_meta("t").exists


class TestRecordsThatCameLater:
    @pytest.mark.parametrize("state", ["STARTED", "RETRY", "FAILURE"])
    def test_an_outcome_never_lands_on_one(self, spooling, other, state, caplog):
        spool(spooling, "SUCCESS")
        other.store_result("t", None, state)
        assert delivered(spooling).status == state
        assert "dropped the spooled SUCCESS of 't'" in caplog.text

    @pytest.mark.parametrize("had_record", [False, True])
    def test_a_state_from_minutes_later_is_no_senders_note(self, spooling, other, had_record):
        if had_record:
            other.store_result("t", None, "PENDING")
        with down(spooling):
            assert run_now(worker_run(spooling).write("FAILURE", never=frozenset({"FAILURE"})))
        in_step = patch.object(type(other), "_server_time", lambda *args: (clock.now(),) * 2)
        with in_step, clock_ahead(changes.TOMBSTONE_LIFETIME):
            other.store_result("t", None, "HALF")
            assert delivered(spooling).status == "HALF"

    def test_a_pending_stays_on_a_store_with_no_tombstones(self, url, tmp_path, opened, other):
        with patch.object(type(other), "_tombstones", False), no_background_replay():
            worker, sender = opened(url, spool=tmp_path), opened(url)
            spool(worker, "SUCCESS")
            sender.forget("t")
            sender.store_result("t", None, "PENDING")
            assert delivered(worker).status == "PENDING"

    def test_a_pending_replaces_an_outcome_that_is_not_final(self, spooling, other):
        spool(spooling, "FAILURE")
        other.store_result("t", None, "PENDING")
        assert delivered(spooling).status == "PENDING"

    @pytest.mark.parametrize("had_record", [False, True])
    def test_one_that_comes_during_the_replay_is_left_too(self, spooling, other, had_record):
        if had_record:
            other.mark_as_started("t")
        spool(spooling, "SUCCESS")
        read, reads = spooling._read_heads, []

        def read_and_send_anew(task_ids):
            reads.append(list(read(task_ids)))
            if len(reads) == 1:
                other.forget("t")
                other.store_result("t", None, "PENDING")
            return reads[-1]

        with patch.object(spooling, "_read_heads", read_and_send_anew):
            assert delivered(spooling).status == "PENDING"

    @pytest.mark.parametrize("had_tombstone", [False, True])
    def test_a_forget_during_the_replay_holds(self, spooling, other, had_tombstone):
        if had_tombstone:
            other.forget("t")
        spool(spooling, "SUCCESS")
        write = spooling._write

        def forget_and_write(batch):
            if batch[0].record.task_id == "t":
                other.forget("t")
            return write(batch)

        with patch.object(spooling, "_write", forget_and_write):
            assert not delivered(spooling).exists

    def test_a_tasks_entries_land_in_order(self, spooling):
        for state in "FAILURE", "REVOKED", "SUCCESS":
            spool(spooling, state)
        assert delivered(spooling).status == "SUCCESS"


class TestAFullRedis:
    @pytest.fixture
    def server(self, own_server):
        return own_server(Redis())

    @pytest.fixture
    def url(self, server):
        return server.url()

    @contextmanager
    def full(self, server):
        with server.client() as admin:
            admin.config_set("maxmemory", 1)
            yield
            admin.config_set("maxmemory", 0)

    @pytest.mark.parametrize("skew", [0, HOUR, -HOUR])
    @pytest.mark.parametrize("has_written", [False, True])
    @pytest.mark.parametrize("used_again", [False, True])
    def test_a_forget_holds(self, server, spooling, other, skew, has_written, used_again):
        if has_written:
            spooling.mark_as_started("t")
        with self.full(server):
            assert spooling.mark_as_done("t", "spooled")
            a_moment_later()
            with clock_ahead(skew):
                other.forget("t")
        if used_again:
            other.store_result("t", None, "PENDING")
        meta = delivered(spooling)
        assert (meta.exists, meta.status) == (used_again, "PENDING")

    @pytest.mark.parametrize("forget", [Backend.forget, forget_as_an_operator])
    @pytest.mark.parametrize("used_again", [False, True])
    def test_so_does_one_of_a_success_whose_reply_was_lost(
        self, server, spooling, other, forget, used_again, caplog
    ):
        with down(spooling, lose_reply=True):
            assert spooling.mark_as_done("t", "spooled")
        assert (other.get_task_meta("t").status, spooling.health().backlog) == ("SUCCESS", 1)
        with self.full(server):
            forget(other, "t")
        if used_again:
            other.store_result("t", None, "PENDING")
        meta = delivered(spooling)
        assert (meta.exists, meta.status) == (used_again, "PENDING")
        assert "was stored before" in caplog.text

    def user_without(self, server, right):
        with server.client() as admin:
            admin.execute_command("ACL", "SETUSER", "plain", "on", ">pw", "~*", "+@all", right)
        return server.url().replace(f":{PASSWORD}@", "plain:pw@")

    def test_without_scripts_it_makes_room_and_raises(self, server, spooling, other, opened):
        with down(spooling, lose_reply=True):
            assert spooling.mark_as_done("t", "spooled")
        plain = opened(self.user_without(server, "-@scripting"))
        with self.full(server), pytest.raises(BackendError, match="maxmemory"):
            plain.forget("t")
        assert not other.get_task_meta("t").exists
        plain.forget("t")
        other.store_result("t", None, "PENDING")
        assert delivered(spooling).status == "PENDING"

    def test_the_script_deletes_for_no_other_reason(self, server, other, opened):
        other.mark_as_done("t")
        plain = opened(self.user_without(server, "-set"))
        with pytest.raises(BackendError, match=r"(can't|permissions to) run"):
            forget_as_an_operator(plain, "t")
        assert other.get_task_meta("t").exists


class TestSendersOnEveryStore:
    @pytest.fixture(params=["sqlite", "redis", "postgresql", "mongodb", "memcached", COSMOS])
    def url(self, request, url_on):
        return url_on(request.param)

    @pytest.mark.parametrize("state", ["PENDING", "SENT"])
    @pytest.mark.parametrize("forgot_first", [False, True])
    def test_a_slow_sender_does_not_cost_the_outcome(self, spooling, other, state, forgot_first):
        if forgot_first:
            other.forget("t")
        spool(spooling, "SUCCESS")
        other.store_result("t", None, state)
        assert delivered(spooling).result == "spooled"

    @pytest.mark.parametrize("used_again", [False, True])
    @pytest.mark.parametrize("has_written", [False, True])
    def test_a_forget_just_after_the_outcome_holds(self, spooling, other, used_again, has_written):
        if has_written:
            spooling.mark_as_started("t")
        spool(spooling, "SUCCESS")
        other.forget("t")
        if used_again:
            other.store_result("t", None, "PENDING")
        meta = delivered(spooling)
        assert (meta.exists, meta.status) == (used_again, "PENDING")

    def test_so_does_one_of_a_record_that_keeps_changing(self, spooling, other):
        def write_after_another(batch, write=other._write):
            assert all(write([changes.state(other.rb_engine, "t", None, "HALF")]))
            return write(batch)

        spool(spooling, "SUCCESS")
        with patch.object(other, "_write", write_after_another):
            other.forget("t")
        assert not other.get_task_meta("t").exists
        other.store_result("t", None, "PENDING")
        assert delivered(spooling).status == "PENDING"

    @pytest.mark.parametrize("used_again", [False, True])
    def test_so_does_one_that_must_first_make_room(self, spooling, other, used_again):
        def write_if_there_is_room(batch, write=other._write):
            if list(other._read(["t"])):
                raise ValueError("the store is full")
            return write(batch)

        with down(spooling, lose_reply=True):
            assert spooling.mark_as_done("t", "spooled")
        with patch.object(other, "_write", write_if_there_is_room):
            other.forget("t")
        if used_again:
            other.store_result("t", None, "PENDING")
        meta = delivered(spooling)
        assert (meta.exists, meta.status) == (used_again, "PENDING")

    def test_one_that_leaves_no_tombstone_raises(self, other):
        other.mark_as_done("succeeded")
        other.mark_as_started("running")
        task_ids = "succeeded", "running", "unknown"
        with patch.object(other, "_write", side_effect=ValueError("the store is full")):
            for task_id in task_ids:
                with pytest.raises(BackendError, match="the store is full"):
                    other.forget(task_id)
        assert not any(meta.exists for meta in other.get_many(task_ids).values())

    def test_a_forget_came_before_its_record_whatever_its_clock(self, spooling, other, url, opened):
        with clock_ahead(30):
            opened(url).forget("t")
        other.store_result("t", None, "PENDING")
        spool(spooling, "SUCCESS")
        assert delivered(spooling).result == "spooled"


SKEWS = [(3, 0), (0, -3), (HOUR, -HOUR), (-HOUR, HOUR)]


@pytest.mark.parametrize(("theirs", "ours"), SKEWS)
class TestSkewedClocksOnEveryStore:
    """Another machine's clock and the spool's are each ahead by so many seconds."""

    @pytest.fixture(params=["sqlite", "redis", "postgresql", "mariadb", "mongodb", COSMOS])
    def url(self, request, url_on):
        return url_on(request.param)

    @pytest.mark.parametrize("was_sent", [False, True])
    def test_it_lands_after_an_earlier_forget(self, spooling, other, theirs, ours, was_sent):
        with clock_ahead(theirs):
            other.forget("t")
            if was_sent:
                other.store_result("t", None, "PENDING")
        a_moment_later()
        with clock_ahead(ours):
            spool(spooling, "SUCCESS")
            assert delivered(spooling).result == "spooled"

    def test_an_outcome_lands_on_an_earlier_record(self, spooling, other, theirs, ours):
        cases = [(s, o) for s in ("PENDING", "RETRY", "FAILURE") for o in ("SUCCESS", "FAILURE")]
        with clock_ahead(theirs):
            for number, (state, _) in enumerate(cases):
                other.store_result(str(number), None, state)
        a_moment_later()
        with clock_ahead(ours):
            with down(spooling):
                spooling.store_many(Write(str(n), "spooled", o) for n, (_, o) in enumerate(cases))
            metas = [delivered(spooling, str(number)) for number in range(len(cases))]
        assert [meta.result for meta in metas] == ["spooled"] * len(cases)

    @pytest.mark.parametrize("used_again", [False, True])
    def test_it_gives_way_to_a_later_forget(self, spooling, other, theirs, ours, used_again):
        with clock_ahead(ours):
            spool(spooling, "SUCCESS")
        with clock_ahead(theirs):
            other.forget("t")
            if used_again:
                other.store_result("t", None, "PENDING")
        with clock_ahead(ours):
            meta = delivered(spooling)
        assert (meta.exists, meta.status) == (used_again, "PENDING")


@pytest.mark.parametrize(
    ("theirs", "ours", "steps"),
    [
        (*skews, steps)
        for skews in [*SKEWS, (0.5, 0), (1, -1), (6, 0), (HOUR + 0.5, HOUR - 0.5)]
        for steps in ["send", "forget", "forget send", "forget send start"]
    ],
)
def test_a_clock_of_whole_seconds_costs_no_outcome(url_of, tmp_path, opened, theirs, ours, steps):
    url = url_of("memcached")
    with no_background_replay():
        worker = opened(url, spool=tmp_path)
        with clock_ahead(theirs):
            sender = opened(url)
            if "forget" in steps:
                sender.forget("t")
            if "send" in steps:
                sender.store_result("t", None, "PENDING")
        with clock_ahead(ours):
            if "start" in steps:
                worker.mark_as_started("t")
            outcome = changes.state(worker.rb_engine, "t", "spooled", "SUCCESS")
            with clock_ahead(BRIEFLY):  # for which it has tried the store
                with down(worker):
                    worker.rb_engine.write(outcome, "test")
                meta = delivered(worker)
    # A skew that the clock cannot show, and that outlasts the call, turns the two around.
    if files(tmp_path, "*.doubtful"):
        assert (theirs, ours) in SKEWS[:2]
        assert steps in ("forget", "forget send")
        run("spool", "--drain", "--doubtful", "--dir", tmp_path, "--url", url)
        meta = worker.get_task_meta("t")
    assert meta.result == "spooled"


class TestADoubtfulEntry:
    """Memcached's clock cannot show whether a ``forget`` really came a moment after the outcome."""

    @pytest.fixture
    def url(self, url_of):
        return url_of("memcached")

    @pytest.fixture(autouse=True)
    def drain(self, spooling, other, url, tmp_path):
        spool(spooling, "SUCCESS")
        other.forget("t")
        assert not delivered(spooling).exists

        def drain(*options):
            command = "spool", "--json", "--drain", *options, "--dir", tmp_path, "--url", url
            return json.loads(run(*command).stdout)

        return drain

    def test_it_waits_for_a_person(self, spooling, drain, caplog):
        (warning,) = [each for each in caplog.get_records("setup") if "'t'" in each.message]
        assert "spool --drain --doubtful" in warning.message
        shown = drain()
        assert (shown["drained"], shown["spools"][0]["doubtful"]) == ({}, 1)
        assert not delivered(spooling).exists
        assert drain("--doubtful") == {"drained": {"stored": 1}, "spools": []}
        assert spooling.get_task_meta("t").result == "spooled"

    @pytest.mark.parametrize("state", ["STARTED", "RETRY", "FAILURE"])
    def test_it_never_replaces_a_run_that_surely_came_later(self, other, drain, state):
        def server_time(backend, task_id):
            return clock.now(), clock.now() + 4 * 10**6

        other.store_result("t", None, "PENDING")
        with clock_ahead(20), patch.object(type(other), "_server_time", server_time):
            other.store_result("t", None, state)
            assert drain("--doubtful") == {"drained": {"refused": 1}, "spools": []}
        assert other.get_task_meta("t").status == state

    @pytest.mark.parametrize("state", ["STARTED", "RETRY", "FAILURE"])
    @pytest.mark.parametrize("outcome", ["SUCCESS", "FAILURE"])
    def test_an_earlier_run_that_seems_later_costs_no_outcome(
        self, spooling, other, drain, state, outcome
    ):
        with clock_ahead(0.5):
            other.store_result("rerun", None, state)
        spool(spooling, outcome, "rerun")
        with clock_ahead(0.5):
            delivered(spooling, "rerun")
            drain("--doubtful")
        assert spooling.get_task_meta("rerun").result == "spooled"

    def test_a_forget_removes_it(self, spooling, drain):
        spooling.forget("t")
        assert drain()["spools"] == []

    def test_a_forget_removes_one_that_it_has_listed_under_its_old_name(
        self, spooling, other, drain
    ):
        spool(spooling, "SUCCESS", "listed")
        other.forget("listed")
        with patch.object(forgetting, "LISTING_SHARE", 1e-9):
            spooling.forget("t")
        assert not delivered(spooling, "listed").exists
        spooling.forget("listed")
        assert drain()["spools"] == []

    def test_it_takes_up_room(self, drain):
        assert drain()["spools"][0]["bytes"] == 4096

    def test_a_drain_for_another_store_says_so(self, url_of, tmp_path):
        command = "spool", "--drain", "--doubtful", "--dir", tmp_path, "--url", url_of("sqlite")
        assert "another store" in run(*command, code=2).stderr

    def test_it_goes_when_its_result_expires(self, spooling, tmp_path):
        assert len(files(tmp_path, "*.doubtful")) == 1
        with clock_ahead(spooling.settings.expires):
            assert not delivered(spooling).exists
        assert files(tmp_path, "*.doubtful") == []


class TestSkewedClocks:
    def test_a_clock_that_is_set_while_an_outcome_waits_does_not_cost_it(self, spooling, other):
        other.store_result("t", None, "PENDING")
        with clock_ahead(-HOUR):
            spooling.mark_as_done("another")
            spool(spooling, "SUCCESS")
        assert delivered(spooling).result == "spooled"

    def test_a_store_that_does_not_tell_its_time_costs_no_outcome(self, spooling, other):
        with patch.object(type(other), "_server_time", lambda backend, task_id: None):
            other.store_result("t", None, "PENDING")
            with clock_ahead(-HOUR):
                spool(spooling, "SUCCESS")
            assert delivered(spooling).result == "spooled"

    def test_a_newer_run_stays_on_a_store_that_does_not_tell_its_time(self, spooling, other):
        with patch.object(type(other), "_server_time", lambda backend, task_id: None):
            spool(spooling, "SUCCESS")
            other.mark_as_started("t")
            assert delivered(spooling).status == "STARTED"

    def test_a_clock_that_agrees_adds_nothing_and_is_compared_once(self, other):
        with patch.object(other, "_server_time", wraps=other._server_time) as asked:
            other.mark_as_started("first")
            asked.reset_mock()
            other.mark_as_done("t")
            assert not asked.called
        (record,) = other._read(["t"])
        assert (record.past, record.first_made_at, record.made_at) == (None, None, None)

    def test_a_claim_and_a_later_outcome_stay(self, spooling, other):
        spool(spooling, "SUCCESS", "claimed")
        spool(spooling, "FAILURE", "failed")
        with clock_ahead(-HOUR):
            task = other.claim("claimed")
            other.mark_as_failure("failed", "later")
        assert delivered(spooling, "failed").result == "later"
        assert task.done("new")

    @pytest.mark.parametrize(
        ("attempt", "skew", "ends_as"), [(1, 60, "FAILURE"), (3, -60, "STARTED")]
    )
    def test_within_one_sending_no_clock_counts(self, spooling, other, attempt, skew, ends_as):
        with clock_ahead(skew):
            assert run_now(worker_run(other, place=Place(7, attempt)).start())
        with down(spooling):
            assert run_now(worker_run(spooling, place=Place(7, 2)).finish("FAILURE", KeyError()))
        with clock_ahead(HOUR):
            assert delivered(spooling).status == ends_as


def test_a_cancellation_does_not_undo_a_forget(spooling, other):
    spool(spooling, "SUCCESS")
    other.forget("t")
    other.store_result("t", None, "REVOKED")
    assert delivered(spooling).status == "REVOKED"


@pytest.mark.parametrize("state", ["REVOKED", "ABORTED"])
def test_a_caller_who_gives_up_and_cancels_does_not_cost_the_result(spooling, other, state):
    spool(spooling, "SUCCESS")
    other.store_result("t", None, state)
    assert delivered(spooling).result == "spooled"

"""What earlier releases stored reads whole and goes on working, before and after ``migrate``.

golden_files.py says where the data comes from, and sample.py what it holds.
"""

import itertools
import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pandas as pd
import pytest
from celery.result import GroupResult

from result_backends import Backend, TaskStuck
from result_backends._engine.engine import Engine
from result_backends._model import DELETED
from result_backends.testing.contract.helpers import listed
from tests.release import golden_files, sample
from tests.release.databases import DATABASES, Database
from tests.release.golden_files import GOLDEN as GOLDEN  # other tests read format1.sql
from tests.release.releases import FORMATS
from tests.support.commands import run
from tests.support.servers import MYSQL


def stores_of(commit):
    return [MYSQL if store == "mysql" else store for store in golden_files.stores_of(commit)]


def needs(backend, capability):
    if capability not in backend.capabilities:
        pytest.skip(f"this store lacks {capability}")


def kept(backend, tag):
    """Return what the release kept of this tag. On Memcached it kept none."""
    return [] if backend.store_name == "memcached" else [tag]


def items(backend, task_id):
    return [entry.value for entry in backend.history(task_id) if entry.kind == "item"]


class Killed(BaseException):
    pass


def killed_after(steps):
    """Stop the process's work, with no chance to clean up, after so many calls of its store."""
    numbers, finish = itertools.count(), Engine.finish

    def finish_or_die(engine, request):
        if next(numbers) >= steps:
            raise Killed
        return finish(engine, request)

    return patch.object(Engine, "finish", finish_or_die)


class Loaded(NamedTuple):
    database: Database
    folder: Path
    backend: Backend
    is_migrated: bool


class TestFormat1:
    """The tests that take ``loaded`` share it, so each changes tasks of its own."""

    commit = "a09005b"

    @pytest.fixture(scope="class", params=stores_of(commit))
    @classmethod
    def store(cls, request):
        return request.param

    @pytest.fixture(scope="class", params=["as stored", "migrated"])
    @classmethod
    def loaded(cls, request, store, shared_server, tmp_path_factory):
        folder = tmp_path_factory.mktemp("golden")
        with ExitStack() as stack:
            database = DATABASES[store](stack, shared_server, folder)
            golden_files.load(cls.commit, store, database, folder)
            if is_migrated := request.param == "migrated":
                run("migrate", "--url", database.url)
            backend = Backend.from_url(database.url, **sample.settings(FORMATS[cls.commit], folder))
            yield Loaded(database, folder, stack.enter_context(backend), is_migrated)

    @pytest.fixture
    def backend(self, loaded):
        return loaded.backend

    def test_all_reads_as_the_release_read_it(self, store, database_of, opened, tmp_path):
        database, number = database_of(store), FORMATS[self.commit]
        expected = golden_files.load(self.commit, store, database, tmp_path)
        backend = opened(database.url, **sample.settings(number, tmp_path))
        assert sample.read(number, backend) == expected
        run("migrate", "--url", database.url)
        assert sample.read(number, backend) == expected
        run("migrate", "--url", database.url)
        later = opened(database.url, **sample.settings(number, tmp_path))
        assert sample.read(number, later) == expected

    @pytest.mark.slow
    def test_a_migration_that_is_killed_at_any_step_loses_nothing(
        self, store, database_of, opened, tmp_path
    ):
        database, number = database_of(store), FORMATS[self.commit]
        expected = golden_files.load(self.commit, store, database, tmp_path)
        settings = sample.settings(number, tmp_path)
        offload = f"&offload={settings['offload']}" if "offload" in settings else ""
        url = database.url + (offload if "?" in database.url else offload.replace("&", "?"))
        for steps in itertools.count():
            with suppress(Killed), killed_after(steps):
                run("migrate", "--url", url)
                break
            with opened(database.url, **settings) as backend:
                assert sample.read(number, backend) == expected
        assert steps > 0 or store == "memcached"  # which has nothing to convert
        assert sample.read(number, opened(database.url, **settings)) == expected

    def test_values_keep_their_types(self, backend):
        done, failed, *encoded = backend.get_many(["done", "failed", *sample.ENCODINGS]).values()
        assert repr(done.result) == repr(sample.VALUE)
        assert (type(failed.result), failed.result.filename) == (FileNotFoundError, "a.txt")
        assert [meta.result for meta in encoded] == ["ab" * 500] * 3

    def test_a_worker_and_an_error_are_found(self, loaded, backend):
        meta = backend.get_task_meta("of-a-worker")
        assert (meta.worker, meta.queue, meta.attempt) == ("w1", "é", 3)
        assert meta.error_type == "KeyError"
        is_searchable = loaded.is_migrated or FORMATS[self.commit] > 1
        if "listing" in backend.capabilities and is_searchable:
            assert listed(backend, worker="w1", queue="é", error_type="KeyError") == ["of-a-worker"]

    def test_a_final_state_stays(self, backend):
        assert not backend.mark_as_started("done")
        assert not backend.mark_as_done("failed")
        assert backend.claim("done") is None

    def test_an_unfinished_task_is_finished(self, backend):
        before = backend.get_task_meta(sample.ODD_ID)
        assert backend.mark_as_done(
            sample.ODD_ID, 100, if_state="进度", tags=sample.tags(backend, "new")
        )
        after = backend.get_task_meta(sample.ODD_ID)
        assert (after.result, after.tags, after.created_at) == (
            100,
            ["new"],
            before.created_at,
        )

    def test_an_expired_id_is_free(self, backend):
        assert backend.mark_as_started("expired", if_absent=True)
        assert backend.mark_as_done("expired", 2)

    def test_a_saved_group_is_restored(self, loaded):
        app = sample.celery_app(loaded.database.url)
        with app.backend.store:
            group = GroupResult.restore("saved", app=app)
            assert [member.id for member in group.results] == ["member-0", "member-1"]
            group.delete()
            assert app.backend.restore_group("saved", cache=False) is None

    def test_an_open_chord_is_finished_once(self, loaded):
        needs(loaded.backend, "groups")
        app, calls = sample.celery_app(loaded.database.url), []
        app.conf.task_always_eager = True

        @app.task(name="callback", shared=False)
        def callback(values):
            calls.append(values)

        with app.backend.store:
            for _ in "delivered", "redelivered":
                sample.report(app, 0, "first")
                assert calls == [["first", ["second", 2]]]


class TestFormat2(TestFormat1):
    commit = "46522a6"

    @pytest.fixture(scope="class", params=stores_of(commit))
    @classmethod
    def store(cls, request):
        return request.param

    def test_arrays_frames_and_offloaded_results_open(self, backend):
        assert repr(backend.get_task_meta("arrays").result) == repr(sample.ARRAYS)
        pd.testing.assert_frame_equal(backend.get_task_meta("frame").result, sample.FRAME)
        assert backend.get_task_meta("offloaded").result == sample.LARGE

    def test_a_plain_write_kept_the_tags_and_not_the_worker(self, backend):
        passed_by, sent = backend.get_many(["passed-by", "tagged-when-sent"]).values()
        assert (passed_by.tags, passed_by.error_type) == (kept(backend, "a:1"), "OSError")
        assert (passed_by.worker, passed_by.queue, passed_by.attempt) == (None, None, None)
        assert (sent.status, sent.tags) == ("SUCCESS", kept(backend, "é"))

    def test_a_reused_id_takes_nothing_from_its_expired_record(self, backend):
        assert backend.mark_as_done("reused", 1)
        meta = backend.get_task_meta("reused")
        assert (meta.name, meta.tags, meta.worker) == (None, [], None)
        if "listing" in backend.capabilities:
            assert listed(backend, tag="gone") == []
        if "journal" in backend.capabilities:
            assert backend.history("reused") == []

    @pytest.mark.parametrize("task_id", ["running", "{braces}"])
    def test_a_plain_outcome_keeps_tags_and_journal(self, backend, task_id):
        before, has_journal = backend.get_task_meta(task_id), "journal" in backend.capabilities
        if has_journal:
            entries = sample.journal(backend, task_id)
            assert all(backend.emit(task_id, n) for n in range(sample.LONG_JOURNAL))
        assert backend.mark_as_done(task_id, 1)
        after = backend.get_task_meta(task_id)
        assert (after.status, after.name, after.tags) == ("SUCCESS", "render", kept(backend, "a:1"))
        assert after.worker is None
        for time in "created_at", "started_at", "run_started_at":
            assert after[time] == before[time]
        if "listing" in backend.capabilities:
            assert task_id in listed(backend, tag="a:1", state="SUCCESS")
        if has_journal:
            assert sample.journal(backend, task_id)[: len(entries)] == entries
            numbers = [entry.seq for entry in backend.stream(task_id, timeout=30)]
            assert numbers == list(range(1, len(entries) + sample.LONG_JOURNAL + 1))

    def test_a_queued_task_is_claimed_and_keeps_its_tags(self, backend):
        with backend.claim("queued") as running:
            assert running.done(1)
        meta = backend.get_task_meta("queued")
        assert (meta.result, meta.name, meta.tags, meta.attempt) == (
            1,
            "render",
            kept(backend, "a:1"),
            1,
        )

    def test_only_lapsed_leases_are_taken_over_or_swept(self, backend):
        assert backend.claim("live-claim") is None
        with backend.claim("to-take-over") as running:
            assert running.attempt == 2
            assert running.done(1)
        assert backend.get_task_meta("to-take-over").tags == kept(backend, "a:1")
        if "listing" in backend.capabilities:
            assert sorted(backend.fail_stuck()) == ["lapsed-claim", "lapsed-heartbeat"]
            assert backend.fail_stuck() == []
            swept = backend.get_task_meta("lapsed-claim")
            assert (type(swept.result), swept.name, swept.tags) == (
                TaskStuck,
                "render",
                kept(backend, "a:1"),
            )
        if "journal" in backend.capabilities:
            assert items(backend, "lapsed-claim") == items(backend, "to-take-over") == [0, 1]
        assert backend.get_task_meta("live-claim").status == "STARTED"

    def test_spooled_outcomes_are_delivered(self, loaded, backend):
        spool = loaded.folder / "spool"
        run("spool", "--drain", "--dir", spool, "--url", loaded.database.url)
        done, failed = backend.get_many(["spooled-success", "spooled-failure"]).values()
        assert (repr(done.result), done.name, done.tags) == (
            repr(sample.VALUE),
            "render",
            kept(backend, "é"),
        )
        assert (repr(failed.result), failed.traceback) == ("ValueError('bad')", "the traceback")
        assert (failed.tags, failed.error_type) == (kept(backend, "late"), "ValueError")
        assert (failed.worker, failed.queue, failed.attempt) == ("w3", "q", 4)
        assert (failed.date_done - done.started_at).total_seconds() < 60  # the writer's own times
        assert list(spool.rglob("*.entry")) == []

    def test_only_a_tombstone_is_left_of_a_forgotten_task(self, loaded, backend):
        def times_in_the_store():
            # Until it is trimmed, the release's index has members that no record tells of.
            parts = loaded.database.dump()
            is_untrimmed = "index=" in loaded.database.url and not loaded.is_migrated
            dump = json.dumps([key for key in parts if key[1] != "zset"] if is_untrimmed else parts)
            return dump.count("to-forget") + dump.count(b"to-forget".hex())

        assert times_in_the_store()
        backend.forget("to-forget")
        assert not backend.get_task_meta("to-forget").exists
        (tombstone,) = backend._read(["to-forget"])
        assert (tombstone.state, tombstone.name, tombstone.tags) == (DELETED, None, None)
        assert times_in_the_store() == (2 if backend.store_name == "cosmos" else 1)
        objects = [path.read_bytes() for path in loaded.folder.glob("objects/*/*")]
        assert [b"offloaded" in data for data in objects] == [True]

        assert backend.mark_as_done("to-forget", 1)
        assert backend.get_task_meta("to-forget").tags == []
        if "listing" in backend.capabilities:
            assert listed(backend, tag="dropped") == []
        if "journal" in backend.capabilities:
            assert backend.history("to-forget") == []


def test_a_backend_without_the_index_reads_what_one_with_it_stored(database_of, opened, tmp_path):
    database = database_of("redis-index")
    expected = golden_files.load("46522a6", "redis-index", database, tmp_path)
    backend = opened(database.url, index=False, **sample.settings(2, tmp_path))
    assert sample.read(2, backend) == expected


def test_an_id_keeps_its_memcached_server(opened):
    memcached = opened("memcached://a;b:11212;c")
    assert [memcached._shard(f"t{n}") for n in range(12)] == [0, 2, 0, 2, 0, 1, 2, 0, 2, 1, 0, 0]


def test_a_namespace_keeps_its_table(database_of, opened):
    database = database_of("sqlite")
    assert opened(database.url, namespace="My app").mark_as_done("t")
    assert 'INSERT INTO "rb_tasks_my_app__ff8c504595d64bfa"' in "".join(database.dump())

"""MongoDB's round trips, its schema, its older documents and its purge."""

import itertools
import signal
import uuid
from contextlib import ExitStack
from datetime import datetime
from unittest.mock import patch

import pytest
from pymongo.collection import Collection
from pymongo.monitoring import CommandListener

from result_backends import ConfigurationError, Write
from result_backends._groups.groups import Group
from result_backends._upkeep.migrating import convert_old_records
from result_backends.stores.mongodb import journal, queries, schema
from result_backends.testing.contract.helpers import listed
from tests.release import golden_files, sample
from tests.release.databases import DATABASES
from tests.stores.test_moving_tasks import BOTH, IDS, moving, paged
from tests.stores.test_moving_tasks import restless_mongodb as restless_mongodb
from tests.support import bulk
from tests.support.commands import run
from tests.support.runs import script
from tests.support.servers import PASSWORD, MongoDB

LONG_AGO = datetime(2001, 1, 1)


@pytest.fixture
def store():
    return "mongodb"


def connection(backend):
    return backend._rb_server.attempt(lambda db: db)


def index_names(backend):
    return set(connection(backend).tasks.index_information())


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


class Commands(CommandListener):
    """Lists the commands that name the task "t"."""

    def __init__(self):
        self._seen = []

    def started(self, event):
        if "'_id': 't'" in str(event.command):
            self._seen.append(event.command_name)

    def succeeded(self, event):
        pass

    failed = succeeded

    def take(self):
        seen, self._seen = self._seen, []
        return seen


class TestRoundTrips:
    @pytest.fixture
    def commands(self):
        return Commands()

    @pytest.fixture
    def backend(self, url, opened, commands):
        return opened(url, driver_options={"event_listeners": [commands]})

    def test_each_plain_write_is_one(self, backend, commands):
        assert backend.mark_as_started("t", tags=["a"], extra={"worker": "w"})
        assert backend.store_result("t", 1, "PROGRESS", if_state="STARTED")
        assert backend.mark_as_done("t")
        assert commands.take() == ["update"] * 3

    @pytest.mark.parametrize("is_queued", [False, True])
    def test_a_claim_is_a_read_and_each_of_its_writes_is_one(self, backend, commands, is_queued):
        if is_queued:
            backend.store_result("t", None, "PENDING")
            commands.take()
        with backend.claim("t", lease=600) as task:
            assert commands.take() == ["find", "update"]
            task.progress(1)
            assert task.done(2)
            assert commands.take() == ["update", "update"]

    def test_a_plain_outcome_over_a_claim_is_one(self, backend, commands):
        with backend.claim("t", lease=600) as task:
            commands.take()
            assert backend.mark_as_done("t", 1)
            assert commands.take() == ["update"]
            assert not task.done(2)


class TestSchema:
    def test_the_first_write_records_the_version_where_no_listing_sees_it(self, backend):
        backend.mark_as_done("t")
        assert connection(backend).tasks.count_documents({"version": schema.VERSION}) == 1
        assert (listed(backend), backend.count_by_state()) == (["t"], {"SUCCESS": 1})

    def test_a_newer_version_is_an_error(self, backend, url, opened, monkeypatch):
        monkeypatch.setattr(schema, "_CHECK_EVERY", 0)
        backend.mark_as_done("t")
        connection(backend).tasks.update_one({"version": 3}, {"$set": {"version": 4}})
        for call in backend.mark_as_done, opened(url).mark_as_done, opened(url).get_task_meta:
            with pytest.raises(ConfigurationError, match=r"schema version 4.*Upgrade"):
                call("new")
        assert "schema version 4" in run("migrate", "--url", url, code=1).stderr

    def test_a_large_collection_is_left_to_migrate(self, url, opened, monkeypatch, caplog):
        monkeypatch.setattr(schema, "_MOST_ON_FIRST_USE", 20)
        monkeypatch.setattr(queries, "_SPAN", 7)
        states = itertools.cycle(["SUCCESS", "RETRY", "FAILURE", "SUCCESS", "uploading"])
        tasks = {f"t{n:02}": state for n, state in zip(range(50), states, strict=False)}
        opened(url, create_schema=False).store_many(Write(i, None, s) for i, s in tasks.items())
        backend = opened(url)
        assert backend.mark_as_done("a") and backend.mark_as_done("b")  # noqa: PT018
        (warning,) = warnings(caplog)
        assert "`result-backends migrate`" in warning
        assert index_names(backend) == {"_id_", "evict_at_1"}
        for _ in "without the indexes", "with them":
            for wanted in ["RETRY", "uploading"], ["FAILURE", "uploading"]:
                expected = [i for i in reversed(tasks) if tasks[i] in wanted]
                assert paged(backend, 6, state=wanted) == expected
            run("migrate", "--url", url)
        assert index_names(backend) > set(schema.STATE_FILTERS)

    @pytest.mark.slow
    def test_a_user_who_may_not_index_loses_nothing(self, own_server, opened, caplog):
        server = own_server(MongoDB("--auth"))
        with server.client() as client:
            client.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        rights = {
            "resource": {"db": "results", "collection": "rb_tasks"},
            "actions": ["find", "insert", "update", "remove"],
        }
        with server.client(username="root", password=PASSWORD) as client:
            client.results.command("createRole", "writer", privileges=[rights], roles=[])
            client.results.command("createUser", "app", pwd=PASSWORD, roles=["writer"])
        url = server.url().replace("//", f"//app:{PASSWORD}@")
        backend = opened(url)
        assert backend.mark_as_started("a", tags=["x"])
        assert backend.mark_as_done("b", 1)
        assert listed(backend, tag="x") == listed(backend, state=BOTH) == ["a"]
        assert {"`result-backends migrate`" in each for each in warnings(caplog)} == {True}
        run("migrate", "--url", url.replace("//app", "//root") + "?authSource=admin")
        caplog.clear()
        assert opened(url).mark_as_done("a", 2)
        assert warnings(caplog) == []


class TestOlderDocuments:
    @pytest.fixture
    def database(self, shared_server, tmp_path):
        with ExitStack() as stack:
            yield DATABASES["mongodb"](stack, shared_server, tmp_path)

    @pytest.fixture
    def as_released(self, database, opened, tmp_path):
        """Load what 46522a6 stored. Return a backend, and a check that all still reads the same."""
        expected = golden_files.load("46522a6", "mongodb", database, tmp_path)
        backend = opened(database.url, **sample.settings(2, tmp_path))

        def fixed_parts():
            live = {"evict_at": {"$not": {"$lte": datetime.now()}}, "version": None}
            return list(database.db.rb_tasks.find(live, {"format": 0, "latest": 0}).sort("_id"))

        before = fixed_parts()

        def check():
            assert fixed_parts() == before
            assert sample.read(2, backend) == expected

        return backend, check

    def count_old(self, database):
        old = [{"format": {"$ne": 3}}, {"latest.token": {"$exists": True}}]
        return database.db.rb_tasks.count_documents({"$or": old})

    def test_a_migration_may_stop_after_any_step(self, database, as_released, monkeypatch):
        backend, check = as_released
        monkeypatch.setattr(schema, "_CONVERT_BATCH", 12)
        assert self.count_old(database) > 24

        def stopping(method):
            def call(*args, **keywords):
                result = method(*args, **keywords)
                if next(steps) == last_step:
                    raise KeyboardInterrupt
                return result

            return call

        for last_step in itertools.count():  # noqa: B007
            steps = itertools.count()
            with ExitStack() as stack:
                for name in "create_indexes", "update_one", "bulk_write":
                    method = stopping(getattr(Collection, name))
                    stack.enter_context(patch.object(Collection, name, method))
                try:
                    backend.rb_engine.store.schema.migrate(True)
                    list(convert_old_records(backend.rb_engine))
                    break
                except KeyboardInterrupt:
                    pass
            check()
        assert (last_step > 4, self.count_old(database)) == (True, 0)
        check()

    @pytest.mark.slow
    def test_a_migration_that_is_killed_can_be_run_again(self, database, as_released):
        source = """if True:
            import sys
            from result_backends.cli import main
            from result_backends.stores.mongodb import schema

            def one_batch(db, cursor, convert=schema.convert):
                print(convert(db, cursor)[0], flush=True)
                input()

            schema._CONVERT_BATCH, schema.convert = 10, one_batch
            main(["migrate", "--url", sys.argv[1]])
        """
        _, check = as_released
        with script(source, database.url) as process:
            assert int(process.stdout.readline()) > 0
        assert process.returncode == -signal.SIGKILL
        assert self.count_old(database) > 0
        check()
        run("migrate", "--url", database.url)
        assert self.count_old(database) == 0
        check()

    def test_a_conversion_does_not_undo_a_write_made_since_it_read(self, database, as_released):
        backend, bulk_write = as_released[0], Collection.bulk_write

        def after_a_write(*args, **keywords):
            assert backend.mark_as_done("running", extra={"worker": "late"})
            return bulk_write(*args, **keywords)

        with patch.object(Collection, "bulk_write", after_a_write):
            backend.rb_engine.store.schema.convert(None)
        assert listed(backend, worker="late") == ["running"]

    @pytest.mark.parametrize("has_format", [False, True])
    def test_searches_go_by_the_last_write_only(self, backend, has_format):
        """An older writer leaves ``format`` in place, if it finds one."""
        tasks = connection(backend).tasks
        for task_id, token in ("current", 7), ("stale", 8):
            backend.mark_as_failure(task_id, "?", tags=["a"])
            latest = {"token": token, "worker": "w", "queue": "q", "error_type": "KeyError"}
            tasks.update_one({"_id": task_id}, {"$set": {"token": 7, "latest": latest}})
        if not has_format:
            tasks.update_many({}, {"$unset": {"format": ""}})
        for _ in "as they are", "converted":
            for filters in {"worker": "w"}, {"queue": "q"}, {"error_type": "KeyError"}:
                assert listed(backend, **filters) == ["current"]
                assert backend.count_tasks(**filters) == 1
            assert listed(backend, tag="a") == ["stale", "current"]
            assert [backend.get_task_meta(i).worker for i in ("current", "stale")] == ["w", None]
            backend.rb_engine.store.schema.convert(None)


@pytest.mark.parametrize("damage", [{"latest": 1}, {"run": {"id": 1}}, {"latest": {"new": 1}}])
def test_damaged_or_unknown_optional_fields_leave_the_result_readable(backend, damage):
    backend.mark_as_done("t", 1)
    connection(backend).tasks.update_one({"_id": "t"}, {"$set": damage})
    assert backend.get_task_meta("t").result == 1


def test_a_server_that_cannot_measure_payloads_gives_heads_without_any(backend, monkeypatch):
    monkeypatch.setitem(queries._HEAD, "payload", {"$unknownBefore4_4": "$payload"})
    backend.mark_as_done("t", 1, tags=["a"])
    meta = backend.get_task_meta("t", payload=False)
    assert (meta.status, meta.tags) == ("SUCCESS", ["a"])
    assert not connection(backend).computes_fields


def test_a_purge_removes_every_expired_journal_and_member(url, opened):
    backend = opened(url, create_schema=False)  # so that the server removes nothing by itself
    db, ids = connection(backend), [f"t{n}" for n in range(1200)]
    backend.store_many(Write(task_id, None, "STARTED") for task_id in ["kept", *ids[:3]])
    for task_id in "kept", ids[0]:
        backend.emit(task_id, "x" * 10_000)
    Group(backend.rb_engine, "chord").report("member", b"value")
    # The other tasks are gone already, as they are once a TTL index has removed them.
    entry = db.journal.find_one({"task": ids[0]})
    db.journal.insert_many(
        entry | {"_id": journal._id(key, entry["first_token"], 1), "task": key} for key in ids[3:]
    )
    db.members.insert_many({"_id": f"group:{key}"} for key in ids)
    db.journal.update_many({}, {"$set": {"check_at": LONG_AGO}})
    db.members.update_many({}, {"$set": {"evict_at": LONG_AGO}})
    db.tasks.update_many({"_id": {"$in": ids}}, {"$set": {"evict_at": LONG_AGO}})
    db.has_journals = False
    assert backend.purge_expired() == 3
    assert [each["task"] for each in db.journal.find()] == ["kept"]
    assert db.members.count_documents({}) == 0


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], ["FAILURE"], ["SUCCESS"]])
def test_old_tasks_that_keep_moving_are_each_listed_once(restless_mongodb, opened, others):
    backend = opened(restless_mongodb.url(), namespace=f"t{uuid.uuid4().hex[:12]}")
    with moving(backend):
        backend.store_many(Write(str(n), n, "REVOKED") for n in range(1100))
        for _ in range(10):
            assert sorted(listed(backend, state=[*BOTH, *others])) == IDS


def test_a_page_of_several_states_looks_at_no_other_outcomes(own_server, opened):
    backend = opened(own_server(MongoDB()).url())  # since the count is the whole server's
    bulk.fill(backend, 5000)
    backend.mark_as_retry("t", OSError())
    admin = connection(backend).client.admin

    def examined():
        return admin.command("serverStatus")["metrics"]["queryExecutor"]["scannedObjects"]

    for states in BOTH, ["uploading", "RETRY"], ["FAILURE", "RETRY"]:
        before = examined()
        assert backend.list_tasks(state=states, limit=10).items[0].task_id == "t"
        assert examined() - before < 50

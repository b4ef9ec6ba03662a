"""What each real server does beyond the contract: round trips, logins, schemas and limits."""

import itertools
import os
import sqlite3
import threading
import traceback
from contextlib import closing, contextmanager, nullcontext
from unittest.mock import patch

import pytest
from redis.connection import AbstractConnection

from result_backends import (
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    DecodeError,
    ResultTooLarge,
    Write,
)
from result_backends._runtime import clock
from result_backends.stores.memcached import MemcachedBackend
from result_backends.stores.sql import store as sql
from result_backends.stores.sql.backend import database_class
from result_backends.stores.sql.compiling import Statement
from result_backends.testing.contract.helpers import eventually, expired
from tests.support.servers import PASSWORD, SERVERS, free_port

SQL = ["sqlite", "postgresql", "mariadb"]


@contextmanager
def counting(store):
    """A mock whose calls are the requests sent to the server."""
    import pymemcache
    from pymongo.synchronous.pool import Connection

    owner, names = {
        "redis": (AbstractConnection, ["send_packed_command"]),
        "mongodb": (Connection, ["receive_message"]),
        "memcached": (pymemcache.Client, ["_fetch_cmd", "_store_cmd"]),
    }.get(store, (Statement, ["run"]))
    reader = database_class(store) if store in SQL else None
    calls, others = [], set(threading.enumerate()) - {threading.current_thread()}

    def spy(method):
        def counted(self, *args, **keywords):
            is_request = not getattr(self, "performed_handshake", False) or self.is_sdam is False
            if is_request and threading.current_thread() not in others:  # an earlier test's
                calls.append(method.__name__)
            return method(self, *args, **keywords)

        return counted

    with (
        patch.multiple(owner, **{name: spy(getattr(owner, name)) for name in names}),
        patch.object(reader, "fetch", spy(reader.fetch)) if reader else nullcontext(),
    ):
        yield calls


def test_round_trips(store, backend, monkeypatch):
    monkeypatch.setattr(sql, "_PURGE_EVERY", 1e9)
    ids = [f"t{n}" for n in range(1000)]
    backend.store_many(Write(task_id, 1, "STARTED") for task_id in ids)
    counts = []
    for call in [
        lambda: backend.mark_as_started("new"),
        lambda: backend.mark_as_done("new"),
        lambda: backend.mark_as_started("new"),
        lambda: backend.get_task_meta("new"),
        lambda: backend.get_many(ids),
    ]:
        with counting(store) as calls:
            call()
        counts.append(len(calls))
    expected = {"memory": [1] * 5, "redis": [1] * 5, "memcached": [1, 2, 2, 1, 1]}
    assert counts == expected.get(store, [1, 1, 2, 1, 1])


def test_a_claim_of_a_new_id_and_its_outcome_are_two_writes(store, backend, monkeypatch):
    monkeypatch.setattr(sql, "_PURGE_EVERY", 1e9)
    backend.store_result("queued", None, "PENDING", extra={"user": 7})
    assert backend.claim("first", lease=600).done(1)
    with counting(store) as calls:
        assert backend.claim("second", lease=600).done(1)
    assert len(calls) == {"memcached": 3}.get(store, 2)
    assert backend.claim("first", lease=600) is None
    assert backend.claim("third", lease=600).done(1)
    assert backend.claim("queued", lease=600).done(1)
    assert backend.get_task_meta("queued").extra["user"] == 7


@pytest.mark.parametrize("store", ["mongodb"])
def test_a_run_of_new_ids_costs_the_next_old_one_a_round_trip(store, backend):
    new_ids = map(str, itertools.count())

    def after_a_run(call):
        for task_id in itertools.islice(new_ids, 20):
            with counting(store) as calls:
                assert backend.mark_as_done(task_id, 1, name="new")
            assert len(calls) == 1
        meta = backend.get_task_meta(task_id)
        assert (meta.status, meta.result, meta.name) == ("SUCCESS", 1, "new")
        with counting(store) as calls:
            return call(), len(calls)

    backend.mark_as_started("t", name="old")
    backend.mark_as_done("brief", expires=0.05)
    expired(backend, "brief")
    assert after_a_run(lambda: backend.mark_as_done("t", 2)) == (True, 2)
    assert after_a_run(lambda: backend.mark_as_done("t", 3)) == (False, 3)
    assert after_a_run(lambda: backend.mark_as_done("none", if_state="STARTED")) == (False, 2)
    assert after_a_run(lambda: backend.mark_as_started("brief"))[0]
    meta = backend.get_task_meta("t")
    assert (meta.result, meta.name) == (2, "old")
    with counting(store) as calls:
        for n in range(20):
            assert backend.mark_as_started(f"t{n}")
            assert backend.mark_as_done(f"t{n}")
    assert len(calls) == 40


@pytest.mark.parametrize("store", ["redis", "mongodb"])
def test_a_batch_of_writes_is_one_round_trip(store, backend):
    backend.mark_as_done("warm")
    with counting(store) as calls:
        backend.store_many(Write(f"t{n}", 1, "SUCCESS") for n in range(500))
    assert len(calls) == 1


@pytest.mark.parametrize("store", ["redis", "mongodb", "postgresql", "mariadb"])
def test_a_wrong_password_is_one_attempt_and_never_shows(store, url, opened, caplog):
    wrong = (
        url.replace(PASSWORD, "wr0ng-pw") if PASSWORD in url else url.replace("//", "//u:wr0ng-pw@")
    )
    with pytest.raises(BackendStoreError, match=r"(?i)password|denied|authentication") as raised:
        opened(wrong).mark_as_done("t")
    error = raised.value
    assert (error.attempts, error.transient, error.outcome_unknown) == (1, False, False)
    assert "wr0ng-pw" not in "".join(traceback.format_exception(error)) + caplog.text
    assert opened(
        wrong.replace("//u:wr0ng-pw@", "//"), password=PASSWORD if PASSWORD in url else None
    ).health()


@pytest.mark.parametrize("name", SERVERS)
def test_a_closed_port_is_transient_and_nothing_has_landed(name, opened):
    backend = opened(SERVERS[name]().url(free_port()), max_retries=2, attempt_timeout=0.1)
    with pytest.raises(BackendStoreError) as raised:
        backend.mark_as_done("t")
    error = raised.value
    assert (error.attempts, error.transient, error.outcome_unknown) == (3, True, False)
    assert backend.health().status == "unhealthy"


def test_namespaces_keep_records_apart(url, opened):
    base = url.partition("?")[0]
    suffix = url[-8:]
    names = [f"{name}{suffix}" for name in ("a", "A", "a*", "a b'\"[é", "x" * 90)]
    backends = [opened(base, namespace=name) for name in names]
    assert all(
        backend.mark_as_done("t", name) for name, backend in zip(names, backends, strict=True)
    )
    for name, backend in zip(names, backends, strict=True):
        assert backend.get_task_meta("t").result == name
        if "listing" in backend.capabilities:
            assert backend.count_by_state() == {"SUCCESS": 1}


@pytest.mark.parametrize("store", ["redis", "mongodb", *SQL])
def test_expiry_follows_the_servers_clock(backend):
    with patch.object(clock, "now", return_value=clock.now() - 3600 * 10**6):
        backend.mark_as_done("slow clock", expires=600)
    with patch.object(clock, "now", return_value=clock.now() + 3600 * 10**6):
        backend.mark_as_done("fast clock", expires=0.1)
    expired(backend, "fast clock")
    assert backend.get_task_meta("slow clock").exists


@pytest.mark.parametrize("store", SQL)
def test_sql_removes_expired_rows_by_itself_in_batches(backend, monkeypatch):
    backend.store_many(Write(f"t{n}", 1, "SUCCESS", expires=0.5) for n in range(25))
    backend.mark_as_done("kept", expires=None)
    eventually(lambda: backend._count_expired() == 25)
    monkeypatch.setattr(sql, "_PURGE_ROWS", 10)
    backend._rb_store.purge_at = 0
    backend.mark_as_started("busy")
    assert backend._count_expired() == 15
    eventually(lambda: backend.mark_as_started("busy") and backend._count_expired() == 0)
    assert backend.get_task_meta("kept").exists


@pytest.mark.parametrize("store", ["postgresql", "mariadb"])
def test_a_user_who_may_not_create_tables(store, url, opened, shared_server):
    owner = opened(url)
    name = owner.settings.namespace
    limited = url.replace("tester", name)
    with closing(shared_server(store).client()) as admin:
        login = "PASSWORD" if store == "postgresql" else "IDENTIFIED BY"
        admin.cursor().execute(f"CREATE USER {name} {login} '{PASSWORD}'")
        tables = "ALL TABLES IN SCHEMA public" if store == "postgresql" else "results.*"
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {name}"
        admin.cursor().execute(grant)
        with pytest.raises(ConfigurationError, match=f"has no table rb_tasks_{name}"):
            opened(limited, create_schema=False).mark_as_done("t")
        with pytest.raises(ConfigurationError, match=r"denied.*result-backends migrate"):
            opened(limited).mark_as_done("t")
        assert owner.health()
        admin.cursor().execute(grant)
    assert opened(limited).mark_as_done("t")


def test_an_unknown_option_is_a_configuration_error(url, opened):
    with pytest.raises(ConfigurationError, match="ttl"):
        opened(f"{url}{'&' if '?' in url else '?'}ttl=5").mark_as_done("t")


def test_one_members_bad_certificate_does_not_end_retries_in_an_election(opened):
    from pymongo.errors import ServerSelectionTimeoutError

    error = ServerSelectionTimeoutError(
        "No primary available for writes, Timeout: 5s, "
        "Topology Description: <CERTIFICATE_VERIFY_FAILED>"
    )
    assert opened("mongodb://127.0.0.1:1").exception_safe_to_retry(error)


def test_sqlite_paths_that_cannot_work(tmp_path, opened):
    (tmp_path / "text.db").write_text("not a database " * 100)
    for path, settings, reason in [
        ("no/r.db", {}, "there is no folder"),
        ("r.db", {"create_schema": False}, "there is no file"),
        ("text.db", {}, "not a database"),
    ]:
        with pytest.raises(BackendGetMetaError, match=reason) as raised:
            opened(f"sqlite:///{tmp_path}/{path}", **settings).get_task_meta("t")
        assert raised.value.attempts == 1
    assert os.listdir(tmp_path) == ["text.db"]


def test_sql_has_real_indexed_columns(tmp_path, opened):
    opened(f"sqlite:///{tmp_path}/r.db").mark_as_started("job 1", name="render")
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        row = db.execute("SELECT task_id, state, name, started_at = created_at FROM rb_tasks")
        assert row.fetchall() == [("job 1", "STARTED", "render", 1)]
        leading = """SELECT i.name FROM pragma_index_list('rb_tasks') l, pragma_index_info(l.name) i
                     WHERE seqno = 0"""
        assert {name for (name,) in db.execute(leading)} >= {
            "task_id",
            "state",
            "name",
            "created_at",
            "evict_at",
        }


@pytest.mark.parametrize("store", ["mongodb"])
def test_mongodb_has_real_indexed_fields_and_a_ttl_index(backend, shared_server):
    backend.mark_as_started("job 1", name="render")
    with shared_server("mongodb").client() as client:
        tasks = client.results[f"rb_tasks_{backend.settings.namespace}"]
        assert tasks.find_one({"state": "STARTED", "name": "render"})["_id"] == "job 1"
        indexes = {i["key"][0][0]: i for i in tasks.index_information().values()}
    assert indexes.keys() >= {
        "_id",
        "tags",
        "latest.worker",
        "state",
        "name",
        "created_at",
        "evict_at",
    }
    assert indexes["evict_at"]["expireAfterSeconds"] == 0


@pytest.mark.parametrize(
    ("store", "size", "limit"),
    [
        ("memcached", 2 * 2**20, "'t' is 2.0 MiB; this Memcached accepts 1.0 MiB"),
        ("mariadb", 9 * 2**20, "'t' is 9.0 MiB; this database accepts 8.0 MiB.*max_allowed_packet"),
        ("mongodb", 20 * 2**20, "'t' is 20.0 MiB; MongoDB accepts 16 MiB"),
    ],
)
def test_a_stores_own_limit_is_named_and_compression_gets_under_it(url, opened, size, limit):
    with pytest.raises(ResultTooLarge, match=limit):
        opened(url).mark_as_done("t", bytes(size))
    opened(url, compression=True).mark_as_done("t", bytes(size))
    assert len(opened(url).get_task_meta("t").result) == size


@pytest.mark.parametrize("store", ["redis"])
def test_a_damaged_value_fails_only_its_own_reader(backend, shared_server):
    backend.mark_as_done("good", 1)
    with shared_server("redis").client() as client:
        client.set(f"{backend.settings.namespace}:rb:task:bad", b"{not ours}")
        client.script_flush()
    metas = backend.get_many(["good", "bad"])
    assert (metas["good"].result, metas["bad"].status) == (1, "UNREADABLE")
    with pytest.raises(DecodeError):
        backend.wait("bad", 20)
    assert backend.mark_as_done("bad", 2)


def test_memcached_refuses_clients_that_would_mislead():
    import pymemcache

    for client in pymemcache.Client("127.0.0.1"), pymemcache.HashClient([]):
        with pytest.raises(ConfigurationError, match="PooledClient"):
            MemcachedBackend(client=client)

"""Servers and drivers that are set up in less usual ways, or changed while in use."""

import gc
import os
import re
import socket
import ssl
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing
from ctypes import CDLL

import dns.resolver
import psycopg
import pymongo
import pymysql
import pytest
import redis
import sqlalchemy
from pymongo.client_session import ClientSession
from pymongo.monitoring import CommandListener
from pymongo.server_api import ServerApi
from redis.cache import CacheConfig

from result_backends import Backend, BackendError, ConfigurationError, Write
from result_backends.stores._shared.sockets import forget_tls_errors
from result_backends.stores.mongodb import backend as mongodb
from result_backends.stores.mongodb import schema as mongodb_schema
from result_backends.stores.redis import RedisBackend
from result_backends.stores.sql import SQLBackend
from result_backends.testing.contract.helpers import eventually, together
from tests.support.proxy import Proxy
from tests.support.servers import MariaDB, PostgreSQL, Redis, program, started


def holds_its_guard(backend):
    assert backend.mark_as_started("t", name="render")
    assert backend.mark_as_done("t", "")
    assert not backend.mark_as_started("t")
    writes = [Write(task_id, 1, "FAILURE") for task_id in "tuv"]
    assert backend.store_many(writes) == [False, True, True]
    meta = backend.get_task_meta("t")
    assert (meta.status, meta.result, meta.name) == ("SUCCESS", "", "render")
    assert backend.count_by_state() == {"SUCCESS": 1, "FAILURE": 2}


def query(server, *statements):
    with closing(server.client()) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return cursor.description and cursor.fetchall()


def unique():
    return f"t{uuid.uuid4().hex[:12]}"


class TestMariaDB:
    @pytest.fixture(scope="class")
    def server(self):
        with ExitStack() as stack:
            yield started(stack, MariaDB("--innodb-default-row-format=compact"))

    @pytest.mark.parametrize("mode", ["SIMULTANEOUS_ASSIGNMENT", "ORACLE", "ANSI", "MSSQL", ""])
    @pytest.mark.parametrize("table", ["new", "existing"])
    @pytest.mark.parametrize("engine", ["ours", "ready"])
    def test_every_sql_mode_works(self, server, opened, mode, table, engine):
        url, namespace = server.url(), unique()
        query(server, "SET GLOBAL sql_mode = DEFAULT")
        if table == "existing":
            opened(url, namespace=namespace).forget("t")
        query(server, f"SET GLOBAL sql_mode = '{mode}'")
        if engine == "ours":
            holds_its_guard(opened(url, namespace=namespace))
            return
        ready = sqlalchemy.create_engine(url.replace("mariadb", "mysql+pymysql"), pool_size=1)
        holds_its_guard(SQLBackend(engine=ready, namespace=namespace))
        with ready.connect() as connection:
            assert mode in connection.exec_driver_sql("SELECT @@sql_mode").scalar()
        ready.dispose()


@pytest.mark.parametrize("code", [1047, 2005, 2026, 3032, 3101])
def test_mysql_errors_that_pass(code):
    backend = Backend.from_url("mysql://127.0.0.1:1/x")
    assert backend.exception_safe_to_retry(pymysql.OperationalError(code, "later"))
    assert not backend.exception_safe_to_retry(pymysql.OperationalError(2026, "bad certificate"))


def certify(server):
    server.run(
        *(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2),
        *("-subj", "/CN=results", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", "key.pem", "-out", "cert.pem"),
    )


class SecureMariaDB(MariaDB):
    def initialise(self):
        super().initialise()
        certify(self)
        self.arguments += [f"--ssl-{kind}={self.folder}/{kind}.pem" for kind in ("cert", "key")]


class TLSOnlyPostgreSQL(PostgreSQL):
    def initialise(self):
        super().initialise()
        certify(self)
        self.write("data/pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256")
        self.arguments += [
            "-l",
            *(f"--ssl_{k}_file={self.folder}/{k}.pem" for k in ("cert", "key")),
        ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SecureMariaDB, TLSOnlyPostgreSQL])
def test_a_reset_at_any_step_of_tls_is_retried(own_server, opened, kind):
    server = own_server(kind())
    query = f"?ssl_ca={server.folder}/cert.pem" if kind is SecureMariaDB else ""
    with Proxy(server.port) as proxy:
        for step in range(8):
            backend = opened(server.url(proxy.port) + query)
            with proxy.losing_reply(skip=step):
                assert backend.mark_as_done(f"t{step}", step)
            proxy.reset()
            assert backend.mark_as_started("large", bytes(2**20))  # it meets a broken pipe
            assert backend.get_task_meta(f"t{step}").result == step
        assert proxy.lost == 8


def test_openssls_old_errors_are_forgotten():
    """OpenSSL 3.6 takes an error that is left in the thread's queue for a later call's."""
    library = CDLL(ssl._ssl.__file__)
    library.BIO_new_file(b"/no/such/file", b"r")
    assert library.ERR_peek_error()
    forget_tls_errors()
    assert not library.ERR_peek_error()


def test_an_engines_schema_is_obeyed_unless_records_are_elsewhere(shared_server, opened):
    server, schema, fresh, old = shared_server("postgresql"), unique(), unique(), unique()
    query(server, f"CREATE SCHEMA {schema}")
    opened(server.url(), namespace=old).mark_as_done("before", 1)
    engine = sqlalchemy.create_engine(
        server.url().replace("postgresql", "postgresql+psycopg"),
        execution_options={"schema_translate_map": {None: schema}},
    )
    holds_its_guard(SQLBackend(engine=engine, namespace=fresh))
    assert query(server, f"SELECT count(*) FROM {schema}.rb_tasks_{fresh}") == [(3,)]
    # Nor does it share the default schema's table with the engines of other schemas.
    with pytest.raises(ConfigurationError, match=f"Move our tables to {schema}"):
        SQLBackend(engine=engine, namespace=old).get_task_meta("before")
    opened(server.url(), namespace=fresh).mark_as_done("another's")
    assert not SQLBackend(engine=engine, namespace=fresh).get_task_meta("another's").exists
    query(server, *(f"ALTER TABLE rb_{t}_{old} SET SCHEMA {schema}" for t in ("tasks", "members")))
    assert SQLBackend(engine=engine, namespace=old).get_task_meta("before").result == 1
    engine.dispose()


@pytest.mark.parametrize(
    ("driver", "arguments"),
    [("psycopg", {}), ("psycopg", {"cursor_factory": psycopg.ClientCursor}), ("psycopg2", {})],
)
def test_every_postgresql_cursor_reads_odd_ids_in_bulk(shared_server, driver, arguments):
    url = shared_server("postgresql").url().replace("postgresql", f"postgresql+{driver}")
    engine = sqlalchemy.create_engine(url, connect_args=arguments)
    backend = SQLBackend(engine=engine, namespace=unique())
    task_ids = ["plain", "a,b", "\x01,", "\0", "%s", "{}", "NULL", "é\ud800"]
    backend.store_many(Write(task_id, [task_id, b"\0\xff"], "SUCCESS") for task_id in task_ids)
    found = backend.get_many([*task_ids, "a"])
    assert [meta.result for meta in found.values()] == [*([i, b"\0\xff"] for i in task_ids), None]
    engine.dispose()


def test_postgresql_keeps_no_plan_for_a_bulk_statement(shared_server):
    """One made while the table was small takes seconds once it has grown."""
    url = shared_server("postgresql").url().replace("postgresql", "postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, pool_size=1, isolation_level="AUTOCOMMIT")
    backend = SQLBackend(engine=engine, namespace=unique())
    for _ in range(10):
        backend.store_many(Write(task_id, 1, "STARTED") for task_id in "ab")
        backend.get_many(["a", "b"])
        backend.get_task_meta("a")
    with engine.connect() as connection:
        kept = connection.exec_driver_sql("SELECT statement FROM pg_prepared_statements").scalars()
        reads = ["ANY" in text for text in kept if text.startswith("SELECT rb_tasks")]
    assert reads == [False]
    engine.dispose()


def test_a_closed_connection_in_a_ready_engines_pool_is_replaced(shared_server):
    url = shared_server("postgresql").url().replace("postgresql", "postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0, pool_reset_on_return=None)
    with closing(engine.raw_connection()) as connection:
        connection.dbapi_connection.close()
    assert SQLBackend(engine=engine, namespace=unique(), max_retries=1).mark_as_done("t")
    assert engine.pool.checkedout() == 0
    engine.dispose()


@pytest.mark.parametrize("store", ["redis", "memcached"])
def test_eventlets_sockets_work(url_of, store):
    script = """
import eventlet; eventlet.monkey_patch()
import sys, result_backends
with result_backends.Backend.from_url(sys.argv[1], max_retries=0) as backend:
    backend.mark_as_done("t", 7)
    backend.close()
    print(backend.get_task_meta("t").result)
"""
    assert subprocess.check_output([sys.executable, "-c", script, url_of(store)]) == b"7\n"


def test_a_result_crosses_the_wire_from_postgresql_at_its_own_size(shared_server, opened):
    server, value = shared_server("postgresql"), bytes(100_000)
    with Proxy(server.port) as proxy:
        backend = opened(server.url(port=proxy.port), namespace=unique())
        backend.mark_as_done("t", value)
        before = proxy.received
        assert backend.get_task_meta("t").result == value
        assert len(value) < proxy.received - before < 1.1 * len(value)


class Redis6(Redis):
    def __init__(self):
        super().__init__()
        self._account = {}  # it may be installed where only its owner can read it

    def command(self):
        return [program("redis-server-6"), *super().command()[1:]]


def test_redis_6_that_turns_read_only_is_retried(own_server, opened):
    server = own_server(Redis6())
    with server.client() as admin, socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        events = []

        def mend(event):
            events.append(event)
            admin.replicaof("no", "one")

        backend = opened(server.url(), on_event=mend)
        admin.replicaof(*nobody.getsockname())
        assert backend.mark_as_done("t")
    assert "READONLY" in events[0].cause or "read only" in events[0].cause


def test_redis_6_takes_a_tombstone_when_it_is_full(own_server, opened):
    server = own_server(Redis6())
    backend = opened(server.url())
    backend.mark_as_done("t")
    with server.client() as admin:
        admin.config_set("maxmemory", 1)
        backend.forget("t")
    assert [record.task_id for record in backend.rb_engine.store.tombstones(["t"])] == ["t"]


def test_a_cluster_behind_one_address_works(own_server, opened):
    server = own_server(Redis("--cluster-enabled", "yes"))
    with server.client() as admin:
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: admin.cluster("info")["cluster_state"] == "ok")
    backend = opened(server.url())
    holds_its_guard(backend)
    assert all(meta.ready for meta in backend.get_many(["t", "u", "v"]).values())


def test_foreign_keys_under_our_redis_prefix_are_passed_over(shared_server, opened):
    server, namespace = shared_server("redis"), unique()
    with server.client() as other:
        other.hset(f"{namespace}:rb:task:hash", "a", 1)
        other.set(f"{namespace}:rb:task:".encode() + b"\xff", 1)
    backend = opened(server.url(), namespace=namespace)
    holds_its_guard(backend)
    assert len(backend.list_tasks().items) == 3


def test_a_redis_user_is_told_which_keys_to_be_granted(shared_server, opened):
    server = shared_server("redis")
    url = f"redis://narrow:pw@127.0.0.1:{server.port}"
    with server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "narrow", "reset", "on", ">pw", "~app_*", "+@all")
        with pytest.raises(BackendError, match=r"the keys ~app:rb:\* and") as caught:
            opened(url, namespace="app").mark_as_done("t")
        advice = re.findall(r"~\S+|\+@\w+|allchannels", str(caught.value))
        admin.execute_command("ACL", "SETUSER", "narrow", "reset", "on", ">pw", *advice)
    holds_its_guard(opened(url, namespace="app"))


@pytest.mark.skipif(not hasattr(ClientSession, "bind"), reason="sessions cannot be bound")
def test_an_applications_bound_mongodb_session_is_left_to_it(url_of, opened, shared_server):
    with shared_server("mongodb").client() as client, client.start_session().bind():
        holds_its_guard(opened(url_of("mongodb")))


def test_an_applications_mongodb_timeout_is_left_to_it(url_of, opened):
    with pymongo.timeout(1e-6):
        holds_its_guard(opened(url_of("mongodb"), max_retries=0))


def test_mongodb_sessions_are_shared_by_no_two_calls_and_all_ended(url_of, opened):
    class Sessions(CommandListener):
        def started(self, event):
            ended.extend(each["id"] for each in event.command.get("endSessions", ()))
            if event.command_name in ("find", "insert", "update"):
                busy[event.request_id] = session = event.command["lsid"]["id"]
                shared.append(list(busy.values()).count(session) > 1)
                used.add(session)

        def succeeded(self, event):
            busy.pop(event.request_id, None)

        failed = succeeded

    def work(number):
        for turn in range(25):
            assert backend.mark_as_done(f"{number}-{turn}")
            assert not backend.mark_as_started(f"{number}-{turn}")
            assert backend.get_task_meta(f"{number}-{turn}").ready

    busy, shared, used, ended = {}, [], set(), []
    with opened(url_of("mongodb"), driver_options={"event_listeners": [Sessions()]}) as backend:
        backend.mark_as_done("connected")
        together(4, work)
    assert not any(shared)
    assert 0 < len(used) <= 8
    assert used <= set(ended)


def test_backends_that_are_dropped_keep_no_session_of_a_ready_client(shared_server):
    def session_of_a_call():
        mongodb.MongoBackend("mongodb:///results", client=client).get_task_meta("t")
        with client.start_session() as next_in_the_pool:
            return next_in_the_pool.session_id["id"]

    with shared_server("mongodb").client() as client:
        assert session_of_a_call() == session_of_a_call()


def test_mongodbs_strict_stable_api_works(url_of, opened):
    options = {"server_api": ServerApi("1", strict=True)}
    holds_its_guard(opened(url_of("mongodb"), driver_options=options))


def test_a_dropped_collection_gets_its_indexes_back(shared_server, opened, monkeypatch):
    monkeypatch.setattr(mongodb_schema, "_CHECK_EVERY", 0)
    server, namespace = shared_server("mongodb"), unique()
    backend = opened(server.url(), namespace=namespace)
    backend.mark_as_done("t")
    with server.client() as client:
        collection = client.results[f"rb_tasks_{namespace}"]
        before = set(collection.index_information())
        collection.drop()
        backend.mark_as_done("t")
        assert set(collection.index_information()) == before > {"_id_"}


def test_a_failed_srv_lookup_is_retried(opened, monkeypatch):
    def no_answer(*args, **keywords):
        raise dns.resolver.NoNameservers

    monkeypatch.setattr(dns.resolver, "resolve", no_answer)
    backend = opened("mongodb+srv://cluster.results.invalid/x", max_retries=2, attempt_timeout=1)
    with pytest.raises(BackendError) as caught:
        backend.get_task_meta("t")
    assert (caught.value.attempts, caught.value.transient) == (3, True)


def test_a_deleted_sqlite_file_is_made_again(tmp_path, opened):
    url = f"sqlite:///{tmp_path}/r.db"
    backend = opened(url)
    backend.mark_as_done("before")
    for path in tmp_path.iterdir():
        path.unlink()
    backend.mark_as_done("after", 1)
    assert opened(url).get_task_meta("after").result == 1


def test_sqlite_backends_that_are_dropped_free_their_descriptors(tmp_path):
    def ours():
        gc.collect()
        paths = (os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))
        return [path for path in paths if path.startswith(str(tmp_path))]

    backends = [Backend.from_url(f"sqlite:///{tmp_path}/r.db") for _ in range(20)]
    assert all(backend.mark_as_started("t") for backend in backends)
    assert len(ours()) >= 20
    backends.clear()
    eventually(lambda: not ours())


def test_a_pre_ping_to_a_silent_server_ends_with_the_attempt(own_server, opened):
    server = own_server(PostgreSQL())
    backend = opened(server.url(), driver_options={"pool_pre_ping": True})
    assert backend.mark_as_started("t")
    with server.paused(), pytest.raises(BackendError) as raised:
        backend.using(call_timeout=0.5).get_task_meta("t")
    assert raised.value.transient


def test_a_ready_redis_client_with_its_own_cache(shared_server, monkeypatch):
    monkeypatch.setattr(redis.connection.CacheProxyConnection, "MIN_ALLOWED_VERSION", "6.0.0")
    url, namespace = shared_server("redis").url(), f"t{uuid.uuid4().hex}"
    with redis.Redis.from_url(url, protocol=3, cache_config=CacheConfig()) as client:
        client.set(namespace, "the user's")
        client.get(namespace)
        holds_its_guard(RedisBackend(client=client, namespace=namespace))

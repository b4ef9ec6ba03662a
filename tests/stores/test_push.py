"""Waits that only push can end, and what push leaves alone."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from unittest.mock import patch

import pytest
import sqlalchemy as sa

from result_backends import Backend, TieredBackend, UnsupportedOperation, Write
from result_backends._waiting import watcher
from result_backends.stores.mongodb import MongoBackend, changes
from result_backends.stores.sql import SQLBackend, file_watch, notifications
from result_backends.testing.contract.helpers import PATIENCE, eventually, together
from result_backends.testing.contract.push import PushContract
from tests.support.servers import PASSWORD, LoneReplicaSet, PostgreSQL, started

pytestmark = pytest.mark.timeout(90)
BRIEF = "result_backends._engine.layers.tiers._BRIEF"


@pytest.fixture(scope="module")
def replica_set():
    with ExitStack() as stack:
        yield started(stack, LoneReplicaSet())


@pytest.fixture
def url_for(url_of, request):
    def url(store):
        if store == "replica set":
            return f"{request.getfixturevalue('replica_set').url()}?namespace=t{uuid.uuid4().hex}"
        if store == "psycopg2":
            return url_of("postgresql").replace("postgresql:", "postgresql+psycopg2:")
        return url_of(store)

    return url


@pytest.fixture(params=["redis", "sqlite", "postgresql", "psycopg2", "replica set"])
def url(request, url_for):
    return url_for(request.param)


@pytest.fixture
def waiting(monkeypatch):
    """``waiting(backend, ids)``: a wait that never polls, once push is in effect."""
    monkeypatch.setattr(watcher, "_FASTEST", 1e6)
    monkeypatch.setattr(watcher, "_SLOWEST", 1e6)
    woken, wake = set(), watcher.Watcher._wake
    monkeypatch.setattr(watcher.Watcher, "_wake", lambda w, i: (wake(w, i), woken.update(i)))

    def begin(backend, task_ids):
        future = pool.submit(lambda: list(backend.as_completed(task_ids, PATIENCE)))
        watched = backend.rb_engine.service(watcher.Watcher).get()._watched
        eventually(lambda: woken >= set(task_ids))
        eventually(lambda: all(not watched[i].reading and watched[i].due for i in task_ids))
        return future

    with ThreadPoolExecutor(4) as pool:
        yield begin


class TestReplicaSet(PushContract):
    @pytest.fixture
    def url(self, url_for):
        return url_for("replica set")

    @pytest.fixture
    def another_backend(self, url, opened):
        return lambda: opened(url)


def test_push_alone_wakes_a_waiter(url, opened, waiting):
    wait = waiting(opened(url), ["t\0"])
    opened(url).mark_as_done("t\0", 1)
    assert [meta.result for meta in wait.result()] == [1]


def test_an_earlier_wait_still_hears_once_another_has_joined(url, opened, waiting):
    backend, writer = opened(url), opened(url)
    first, second = waiting(backend, ["a"]), waiting(backend, ["b"])
    writer.mark_as_done("b", 2)
    assert second.result()[0].result == 2
    third = waiting(backend, ["c"])
    writer.store_many([Write("a", 1, "SUCCESS"), Write("c", 3, "SUCCESS")])
    assert [wait.result()[0].result for wait in (first, third)] == [1, 3]


def test_no_write_of_many_at_once_goes_unannounced(url, opened, waiting):
    task_ids, writer = [f"t{n}" for n in range(1200)], opened(url)
    assert len(task_ids) > changes._MOST_IN_A_FILTER
    wait = waiting(opened(url), task_ids)
    writer.store_many(Write(task_id, 1, "SUCCESS") for task_id in task_ids[160:])
    together(16, lambda n: [writer.mark_as_done(task_id) for task_id in task_ids[n:160:16]])
    assert len(wait.result()) == len(task_ids)


def test_one_slow_look_does_not_silence_sqlite(url_of, opened, waiting, monkeypatch):
    """As when a large process collects its garbage during it."""
    cpu_seconds = itertools.chain([0], itertools.repeat(10))
    monkeypatch.setattr(file_watch, "thread_time", cpu_seconds.__next__)
    backend = opened(url_of("sqlite"))
    wait = waiting(backend, ["t"])
    backend.mark_as_done("t", 1)
    assert wait.result()[0].result == 1


@pytest.mark.parametrize("hot", ["memory", "sqlite"])
def test_a_woken_waiter_reads_past_the_hot_tier(hot, url_of, opened, waiting):
    durable = opened(url_of("postgresql"))
    tiers = TieredBackend(opened(f"{hot}://"), durable)
    with patch(BRIEF, 1000):
        tiers.mark_as_started("t")
        wait = waiting(tiers, ["t"])
        durable.mark_as_done("t", 1)  # as a writer that has yet to copy it
        assert wait.result()[0].result == 1
    assert (tiers.get_task_meta("t").status, tiers.get_task_meta("t").source) == ("SUCCESS", hot)
    tiers.close()


def test_a_woken_read_goes_through_a_subclass_of_the_tiers(url_of, opened, waiting):
    class Naming(TieredBackend):
        def _read(self, task_ids):
            return (record._replace(name="seen") for record in super()._read(task_ids))

    durable = opened(url_of("sqlite"))
    with Naming(opened("memory://"), durable) as tiers, patch(BRIEF, 1000):
        tiers.mark_as_started("t")
        wait = waiting(tiers, ["t"])
        durable.mark_as_done("t")
        assert wait.result()[0].name == "seen"


def test_a_ready_hot_copy_ends_a_wait_without_the_durable_tier(url_of, opened, waiting):
    tiers = TieredBackend(opened(url_of("redis")), opened("memory://"))
    with tiers:
        wait = waiting(tiers, ["t"])
        with patch.object(tiers.durable, "_read", side_effect=AssertionError):
            tiers.hot.mark_as_done("t", 1)
            assert wait.result()[0].source == "redis"


def test_streams_leave_most_of_a_shared_pool_free(replica_set):
    with replica_set.client(maxPoolSize=10) as client, ExitStack() as stack:
        first, second, third = (MongoBackend(client=client, namespace=name) for name in "abc")
        stack.callback(first._subscribe().close)
        with closing(second._subscribe()), pytest.raises(UnsupportedOperation, match="maxPoolSize"):
            third._subscribe()
        stack.callback(third._subscribe().close)


def test_a_watch_never_steps_back_to_a_cached_state(opened):
    hot, durable = opened("memory://"), opened("memory://")
    tiers = TieredBackend(hot, durable)
    tiers.mark_as_started("t", 1)
    (first,) = tiers.rb_engine.store.read(["t"])
    durable.mark_as_started("t", 2)
    (second,) = durable.rb_engine.store.read(["t"])
    durable.mark_as_done("t", 3)
    (third,) = durable.rb_engine.store.read(["t"])
    with patch.object(tiers._rb_layer, "heads", side_effect=[[second], [first], [third]]):
        assert [meta.result for meta in tiers.watch("t", PATIENCE)] == [2, 3]


def test_a_server_without_push_is_asked_once(url_of, opened):
    backend = opened(url_of("mongodb"))
    with (
        ThreadPoolExecutor() as pool,
        patch.object(backend, "_subscribe", wraps=backend._subscribe) as subscribe,
    ):
        service = backend.rb_engine.service(watcher.Watcher).get()
        for task_id in "ab":
            wait = pool.submit(backend.wait, task_id, PATIENCE)
            eventually(lambda: service._watched and not service._push)
            backend.mark_as_done(task_id, 1)
            assert wait.result().result == 1
    assert subscribe.call_count == 1


def test_a_change_stream_outlives_its_collection(url_for, replica_set, opened, waiting):
    backend = opened(url_for("replica set"))
    backend.mark_as_started("t")
    with patch.object(backend, "_subscribe", wraps=backend._subscribe) as subscribe:
        wait = waiting(backend, ["t"])
        with replica_set.client() as client:
            client.drop_database("results")
        eventually(lambda: subscribe.call_count > 1)
    backend.mark_as_done("t", 1)
    assert wait.result()[0].result == 1


class TestPostgreSQL:
    @pytest.fixture
    def url(self, url_of):
        return url_of("postgresql")

    def test_a_write_notifies_only_if_it_is_awaited(self, url, opened, waiting):
        writer = opened(url)
        with patch.object(notifications, "notify", wraps=notifications.notify) as notify:
            writer.mark_as_started("a")
            wait = waiting(opened(url), ["a"])
            writer.mark_as_done("b")
            assert not notify.called
            writer.mark_as_done("a")
            assert notify.call_count == len(wait.result()) == 1

    def test_a_listener_holds_few_locks_and_leaves_none(self, url, opened, shared_server):
        backend = opened(url)
        space = notifications.mark(f"rb_tasks_{backend.settings.namespace}")
        locks = f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND classid = {space}"
        task_ids = [f"t{n}" for n in range(5000)]
        with shared_server("postgresql").client() as admin, closing(backend._subscribe()) as push:
            for count, held in (96, 96), (5000, 1), (2, 2), (0, 0):
                push.remove(task_ids)
                push.add(task_ids[:count])
                assert push.poll(0) == task_ids[:count]
                backend.mark_as_started("not awaited")
                assert admin.execute(locks).fetchone() == (held,)

    def test_a_ready_engine_of_one_connection_pushes(self, shared_server, waiting):
        url = shared_server("postgresql").url().replace("postgresql:", "postgresql+psycopg:")
        engine = sa.create_engine(url, pool_size=1, max_overflow=0)
        sa.event.listen(engine, "checkout", lambda driver, *_: driver.execute("SELECT 1"))
        with SQLBackend(engine=engine, namespace=f"t{uuid.uuid4().hex[:12]}") as backend:
            wait = waiting(backend, ["t"])
            backend.mark_as_done("t", 1)
            assert wait.result()[0].result == 1
        engine.dispose()

    @pytest.mark.parametrize("pool", [sa.StaticPool, sa.QueuePool])
    def test_a_ready_engine_keeps_its_connection_as_it_was(self, pool, shared_server):
        url = shared_server("postgresql").url().replace("postgresql:", "postgresql+psycopg:")
        engine = sa.create_engine(url, poolclass=pool)

        def session():
            with closing(engine.raw_connection()) as connection:
                return connection.dbapi_connection.info.backend_pid, connection.autocommit

        before = session()
        with suppress(UnsupportedOperation):
            SQLBackend(engine=engine)._subscribe().close()
        assert session() == before
        engine.dispose()

    def test_the_server_is_told_to_end_an_abandoned_listener(self, url, opened):
        with closing(opened(url)._subscribe()) as push:
            assert push._ask("SHOW idle_session_timeout") == [("1min",)]

    def test_a_listener_that_is_cut_off_comes_back(self, url, opened, waiting, shared_server):
        wait = waiting(opened(url + "&application_name=cut"), ["t"])
        with shared_server("postgresql").client() as admin:
            admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE application_name = 'cut'"
            )
        opened(url).mark_as_done("t", 1)
        assert wait.result()[0].result == 1

    @pytest.mark.parametrize(
        "function",
        ["pg_try_advisory_lock(int, int)", "pg_advisory_unlock(int, int)", "pg_notify(text, text)"],
    )
    def test_a_role_that_may_not_push_writes_and_waits(self, function, own_server):
        server = own_server(PostgreSQL())
        with server.client() as admin:
            admin.execute(f"CREATE ROLE plain LOGIN PASSWORD '{PASSWORD}'")
            admin.execute("GRANT CREATE ON SCHEMA public TO plain")
            admin.execute(f"REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")
        with Backend.from_url(server.url().replace("tester", "plain")) as backend:
            assert backend.store_many(Write(i, 0, "STARTED") for i in "ab") == [True, True]
            with ThreadPoolExecutor() as pool:
                wait = pool.submit(backend.wait, "a", PATIENCE)
                assert [backend.mark_as_done("a", n) for n in (1, 2)] == [True, False]
                assert wait.result().result == 1

from types import SimpleNamespace

import pytest

from result_backends import BackendStoreError, UnsupportedOperation, Write
from tests.clusters import common
from tests.clusters.chords import check_chords
from tests.clusters.groups import namespaced
from tests.support.load import Load
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, PgBouncer, PostgreSQL, eventually
from tests.support.sites import PostgreSQLSite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def group(start):
    server = start(PostgreSQL())
    bouncer = start(PgBouncer(server))
    return SimpleNamespace(server=server, bouncer=bouncer, url=bouncer.url, settings={})


class TestContract(common.Contract):
    pass


@pytest.mark.parametrize("part", ["server", "bouncer"])
@pytest.mark.parametrize("fault", ["killed", "paused"])
def test_fault_under_load_loses_nothing(group, part, fault, connect, retries):
    with Load(connect(namespaced(group.url())), clients=5) as load:
        load.progress(10)  # past the point where psycopg would prepare a statement
        with getattr(getattr(group, part), fault)():
            retries.felt(3)
    assert load.violations() == []


def test_chords_call_back_once_through_restarts(group, shared_server):
    def restart():
        for part in group.server, group.bouncer:
            part.kill()
            part.start()

    check_chords(shared_server("redis"), group.url(), {}, restart)


def test_shared_sessions_are_left_as_they_were(group, connect):
    backend = connect(namespaced(group.url()))
    for turn in range(10):
        backend.store_many(Write(f"{task_id}{turn}", 1, "SUCCESS") for task_id in "ab")
    with pytest.raises(UnsupportedOperation, match="PgBouncer"):
        backend._subscribe()
    backend.mark_as_done("single")
    with group.bouncer.client() as one, group.bouncer.client() as other:
        for client in one, other:
            client.execute("BEGIN")  # each holds one of the two sessions
            left = "SELECT current_setting('lock_timeout'), count(*) FROM pg_prepared_statements"
            assert client.execute(left).fetchone() == ("0", 0)
            assert not client.execute("SELECT pg_listening_channels()").fetchall()
            assert not client.execute(
                "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"
            ).fetchall()


def test_batch_cut_off_by_a_partition_frees_its_rows(group, connect):
    with Proxy(group.bouncer.port) as proxy:
        backend = connect(namespaced(group.url(proxy.port)), call_timeout=30)
        backend.mark_as_started("a")
        with proxy.losing_reply(1, quietly=True):
            assert backend.store_many(Write(i, 1, "SUCCESS") for i in "ab") == [True, True]
        assert proxy.lost == 1


def test_lock_timeout_on_the_role_ends_abandoned_waits(group, connect):
    site = PostgreSQLSite(group.server, None, "locks")
    with site.session() as run:
        with group.bouncer.killed():  # so that its sessions start again
            run("ALTER ROLE tester SET lock_timeout = '500ms'")
        try:
            connect(group.url(), namespace="locks").mark_as_started("t")
            with site.row_locked("t"):
                with pytest.raises(BackendStoreError):
                    connect(group.url(), namespace="locks", max_retries=1).mark_as_done("t")
                eventually(lambda: not site.waiting_sessions(), 10)
        finally:
            with group.bouncer.killed():
                run("ALTER ROLE tester RESET lock_timeout")


def test_wrong_password_is_one_attempt(group, connect):
    backend = connect(group.url().replace(PASSWORD, "wr0ng-Pw"), attempt_timeout=30)
    with pytest.raises(BackendStoreError, match=r"authentication failed.*1 attempt"):
        backend.mark_as_done("t")

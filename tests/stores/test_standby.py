"""Reading from a PostgreSQL standby."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from result_backends import Backend, BackendGetMetaError, BackendStoreError, ConfigurationError
from result_backends.stores.sql.postgresql import PostgreSQL
from tests.support import schemas
from tests.support.proxy import Proxy
from tests.support.servers import PostgreSQLStandby, eventually, started


@pytest.fixture(scope="module")
def standby(shared_server):
    with ExitStack() as stack:
        yield started(stack, PostgreSQLStandby(shared_server("postgresql")))


@pytest.fixture
def store():
    return "postgresql"


@pytest.fixture
def proxy(standby):
    with Proxy(standby.port) as proxy:
        yield proxy


@pytest.fixture
def reader(backend, standby, proxy):
    """A backend on the standby, which has the primary's running task ``t``."""
    backend.mark_as_started("t")
    settings = {"namespace": backend.settings.namespace, "max_retries": 0}
    with Backend.from_url(standby.url(proxy.port), **settings) as reader:
        eventually(lambda: reader.get_task_meta("t").exists)
        yield reader


def test_a_waiter_polls(backend, reader, caplog):
    caplog.set_level("DEBUG", "result_backends")
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(reader.wait, "t", 90)
        try:
            eventually(lambda: "polling goes on" in caplog.text)
        finally:
            backend.mark_as_done("t", 1)
        assert waited.result().result == 1
    assert "no push, polling goes on: a standby cannot LISTEN" in caplog.text
    assert "push failed" not in caplog.text


def test_a_journal_is_read_before_and_after_it_has_entries(backend, reader, proxy):
    connections = proxy.connections
    assert [reader.history("t") for _ in range(3)] == [[]] * 3
    assert proxy.connections == connections
    backend.emit("t", "entry")
    assert [entry.value for entry in eventually(lambda: reader.history("t"))] == ["entry"]


def test_a_store_whose_tables_do_not_exist_yet_is_empty(backend, standby):
    settings = {"namespace": backend.settings.namespace, "max_retries": 0}
    with Backend.from_url(standby.url(), **settings) as reader:
        assert reader.health(30).status == "healthy"
        assert not reader.get_task_meta("t").exists
        assert reader.history("t") == []
        assert reader.count_by_state() == {}
        assert reader.stats() == []
        for filters in {}, {"tag": "a"}, {"worker": "w"}:
            assert not reader.list_tasks(**filters).items
        with pytest.raises(BackendStoreError, match="read-only"):
            reader.mark_as_done("t", 2)
        backend.mark_as_done("t", 1)
        assert reader.wait("t", 90).result == 1


def test_an_old_table_is_an_error_until_the_primary_upgrades_it(url, backend, standby, opened):
    def error():
        try:
            with Backend.from_url(standby.url(), namespace=backend.settings.namespace) as reader:
                reader.get_task_meta("t")
        except ConfigurationError as exc:
            return str(exc)

    backend.mark_as_done("t", 1, tags=["a"])
    schemas.as_the_second_release_left_it(backend)
    assert "read-only. Run 'result-backends migrate'" in eventually(error)
    opened(url).get_task_meta("t")
    eventually(lambda: not error())
    reader = opened(standby.url(), namespace=backend.settings.namespace)
    assert reader.get_task_meta("t").tags == ["a"]


def test_a_read_that_is_refused_as_a_write_is_not_an_empty_table(reader, monkeypatch):
    def fetch(database, cursor, statement, keys):
        cursor.execute("SELECT txid_current()")  # a standby refuses it, as an audit hook's write

    monkeypatch.setattr(PostgreSQL, "fetch", fetch)
    with pytest.raises(BackendGetMetaError, match="ReadOnly"):
        reader.get_task_meta("t")

"""What the contract cannot say about searches: samples, upgrades and Redis's index."""

import pickle
import sqlite3
from contextlib import closing

import pytest

from result_backends import Backend, UnsupportedOperation, Write
from result_backends._search import statistics
from result_backends.stores.sql.compiling import FACTS
from result_backends.stores.sql.schema import search_indexes
from result_backends.testing.contract.helpers import in_processes, listed
from tests.release.test_golden import GOLDEN
from tests.support import bulk
from tests.support.commands import run

SQL = "sqlite", "postgresql", "mariadb"


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"tags": "a"}, TypeError, "no filter 'tags'. Did you mean 'tag'"),
        ({"tag": ["a"]}, TypeError, "a tag is a string"),
        ({"worker": ""}, ValueError, "worker has 1 to"),
        ({"finished_since": "2 am"}, ValueError, "bad value for finished_since"),
    ],
)
def test_a_bad_filter_is_named(opened, filters, error, message):
    with pytest.raises(error, match=message):
        opened("memory://").count_tasks(**filters)


def test_too_many_tags_are_refused_at_once(opened):
    with pytest.raises(ValueError, match="at most 32 tags"):
        opened("memory://").mark_as_done("t", tags=map(str, range(10**12)))


@pytest.mark.parametrize("store", ["redis", "mongodb", *SQL])
def test_times_come_from_a_sample_and_counts_do_not(backend, monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE_SIZE", 50)
    for state in "STARTED", "SUCCESS":
        backend.store_many(Write(str(n), None, state, name="n") for n in range(400))
    (row,) = backend.stats()
    assert (row.counts, row.run_time.sampled) == ({"SUCCESS": 400}, True)
    assert 0 < row.run_time.tasks < 200


def as_the_release_left_it(url, opened):
    backend = opened(url)
    backend.mark_as_failure("old", KeyError(), extra={"worker": "w"})
    table = backend._SQLBackend__sql.tasks.name
    for name in search_indexes(table, "postgresql"):
        on = f" ON {table}" * (backend.store_name in ("mariadb", "mysql"))
        bulk.sql(backend, f"DROP INDEX IF EXISTS {name}{on}")
    for column in FACTS:
        bulk.sql(backend, f"ALTER TABLE {table} DROP COLUMN {column}")
    backend.close()


@pytest.mark.parametrize("store", SQL)
def test_many_processes_add_the_new_columns_at_once(url, opened):
    as_the_release_left_it(url, opened)

    def write(n):
        return Backend.from_url(url).mark_as_failure(str(n), KeyError(), tags=["a"])

    assert in_processes(20, write) == [True] * 20
    backend = opened(url)
    assert (backend.count_tasks(tag="a"), backend.count_tasks(error_type="KeyError")) == (20, 21)


@pytest.mark.parametrize("store", SQL)
def test_without_the_right_to_add_columns_all_but_tags_works(url, opened):
    as_the_release_left_it(url, opened)
    backend = opened(url, create_schema=False)
    assert backend.mark_as_failure("new", KeyError(), extra={"worker": "w"})
    assert listed(backend, worker="w") == ["new", "old"]
    with pytest.raises(Exception, match="result-backends migrate"):
        backend.mark_as_done("tagged", tags=["a"])
    assert "ADD COLUMN" in run("migrate", "--sql", "--url", url).stdout
    run("migrate", "--url", url)
    assert run("migrate", "--sql", "--url", url).stdout == ""
    assert opened(url, create_schema=False).mark_as_done("tagged", tags=["a"])
    assert listed(opened(url), worker="w") == ["new", "old"]


def test_a_file_of_the_release_is_searched_without_a_change(tmp_path):
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        db.executescript((GOLDEN / "format1.sql").read_text())
        before = list(db.iterdump())
        assert "Error" in run("failures", "--url", f"sqlite:///{tmp_path}/r.db").stdout
        assert list(db.iterdump()) == before


@pytest.fixture
def index_size(shared_server):
    def size(url):
        with shared_server("redis").client() as client:
            keys = client.keys(f"*{url.partition('namespace=')[2]}*index")
            return sum(map(client.zcard, keys))

    return size


def test_redis_index_does_not_outgrow_its_records(url_of, opened, index_size):
    backend = opened(url := url_of("redis"), index=True)

    sizes = []
    for turn in range(30):
        task_ids = [f"{turn}-{n}" for n in range(200)]
        for state in "PENDING", "SUCCESS":
            backend.store_many(Write(each, 1, state, name="n", tags="a") for each in task_ids)
        sizes.append(index_size(url))
        assert backend.count_tasks(tag="a") == 200
        backend._delete(task_ids)
    assert 0 < sizes[-1] < 10 * sizes[0]


def test_migrate_fills_redis_index(url_of, opened):
    plain = opened(url := url_of("redis"))
    plain.mark_as_failure("t", KeyError(), name="n", tags=["a"])
    indexed = opened(url, index=True)
    assert listed(indexed) == []
    run("migrate", "--url", f"{url}&index=true")
    filters = {}, {"tag": "a"}, {"name": "n"}, {"error_type": "KeyError"}
    assert [listed(indexed, **each) for each in filters] == [["t"]] * 4
    plain.forget("t")
    assert indexed.count_tasks(tag="a") == 0


@pytest.mark.parametrize("call", ["count_tasks", "stats", "failures"])
def test_a_store_that_cannot_list_says_so(url_of, opened, call):
    with pytest.raises(UnsupportedOperation, match="list"):
        getattr(opened(url_of("memcached")), call)()


def test_a_pickled_meta_has_its_facts_and_names_no_store(url_of, opened, store):
    backend = opened(url_of(store))
    if "tags" not in backend.capabilities:
        pytest.skip(f"the {store} store has no tags")
    backend.mark_as_done("t", tags=["a"], extra={"queue": "q"})
    data = pickle.dumps(backend.get_task_meta("t"))
    assert b"stores" not in data
    assert (pickle.loads(data).tags, pickle.loads(data).queue) == (["a"], "q")


@pytest.mark.parametrize("keep", [3, 20, 27])
def test_damaged_facts_on_redis_hide_nothing_else(url_of, opened, shared_server, keep):
    backend = opened(url_of("redis"))
    backend.mark_as_done("t", 1, tags=["customer"])
    with shared_server("redis").client() as client:
        (key,) = client.keys(f"{backend.settings.namespace}:rb:group:f*")
        client.set(key, client.get(key)[:keep])
    meta = backend.get_task_meta("t")
    assert (meta.result, meta.tags, meta.worker) == (1, [], None)

"""What the contract cannot say about searches: samples and Redis's index."""

import pickle

import pytest

from result_backends import UnsupportedOperation, Write
from result_backends._display.query import TaskQuery
from result_backends._search import listing, statistics, timings
from result_backends.testing.contract.helpers import listed
from tests.support.commands import run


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


@pytest.mark.parametrize("store", ["redis", "mongodb", "sqlite", "postgresql", "mariadb"])
def test_times_come_from_a_sample_and_counts_do_not(backend, monkeypatch):
    monkeypatch.setattr(timings, "SAMPLE_SIZE", 50)
    for state in "STARTED", "SUCCESS":
        backend.store_many(Write(str(n), None, state, name="n") for n in range(400))
    (row,) = backend.stats()
    assert (row.counts, row.run_time.sampled) == ({"SUCCESS": 400}, True)
    assert 0 < row.run_time.tasks < 200


@pytest.mark.parametrize(
    "kind", ["memory", "redis", "redis&index=true", "mongodb", "sqlite", "postgresql", "mariadb"]
)
def test_the_search_box_finds_the_same_on_every_store(url_of, opened, kind):
    store, more, option = kind.partition("&")
    backend = opened("memory://" if store == "memory" else url_of(store) + more + option)
    tasks = [
        ("add1f00d", "mail.send", ["customer:42"]),
        ("Add1beef", None, ["customer:4", "periodic:Every night"]),
        ("b", "math.add", ["50%_\\[x]", "customer:42"]),
        ("50%_\\[x]\0\ud800!", "ad.d", None),
        ("50x_\\x", "x" * 255, ["add"]),
    ]
    for task_id, name, tags in tasks:
        backend.mark_as_started(task_id, name=name, tags=["old"])
        backend.mark_as_done(task_id, name=name, tags=tags or [])
    for params, numbers in [
        ({"q": "add"}, "42"),
        ({"q": "add1"}, "0"),
        ({"q": "dd1f"}, ""),
        ({"q": "old"}, ""),
        ({"q": "customer:4"}, "1"),
        ({"q": "customer:42"}, "20"),
        ({"q": "Every night"}, "1"),
        ({"q": "50%_\\[x]"}, "32"),
        ({"q": "50%_\\[x]\0\ud800"}, "3"),
        ({"q": "ma*d"}, "20"),
        ({"q": "x" * 255}, "4"),
        ({"q": "add", "tag": "customer:42"}, "2"),
        ({"q": "customer:42", "finished_since": "1h"}, "20"),
        ({"without": "name"}, "1"),
    ]:
        wanted, found, cursor = TaskQuery(params).selection(), [], ""
        while cursor is not None:
            page = listing.list_tasks(backend.rb_engine, wanted, 1, cursor)
            found, cursor = [*found, *(meta.task_id for meta in page.items)], page.next_cursor
        assert found == [tasks[int(n)][0] for n in numbers], params
        assert sum(statistics.count_states(backend.rb_engine, wanted).values()) == len(found)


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


def test_a_pickled_meta_has_its_fields_and_names_no_store(url_of, opened, store):
    backend = opened(url_of(store))
    if "tags" not in backend.capabilities:
        pytest.skip(f"the {store} store has no tags")
    backend.mark_as_done("t", tags=["a"], extra={"queue": "q"})
    data = pickle.dumps(backend.get_task_meta("t"))
    assert b"stores" not in data
    assert (pickle.loads(data).tags, pickle.loads(data).queue) == (["a"], "q")

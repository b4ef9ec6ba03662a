"""Tasks that change state while they are listed or counted are each seen once."""

import itertools
import threading
import uuid
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from result_backends import Write
from result_backends._engine.store import Searcher
from result_backends._search import walking
from result_backends._search.filters import select
from result_backends._search.statistics import count_states
from result_backends._upkeep import sweeping
from result_backends.testing.contract.helpers import listed
from tests.release.test_custom_store import Indexed, Scanned
from tests.support import bulk
from tests.support.proxy import Proxy
from tests.support.servers import MYSQL, MongoDB, started

IDS = [f"m{n:02d}" for n in range(20)]
BOTH = ["STARTED", "RETRY"]
SERVED = ["sqlite", "postgresql", "mariadb", MYSQL, "mongodb", "redis", "redis with index"]


@pytest.fixture(scope="module")
def restless_mongodb():
    """A server whose queries give up their snapshot at every step, and not every 10 ms."""
    with ExitStack() as stack:
        server = started(stack, MongoDB())
        with server.client() as client:
            client.admin.command("setParameter", 1, internalQueryExecYieldIterations=1)
        yield server


@pytest.fixture
def url(store, url_of, request):
    if store == "mongodb":
        server = request.getfixturevalue("restless_mongodb")
        return f"{server.url()}?namespace=t{uuid.uuid4().hex[:12]}"
    if store == "redis with index":
        return url_of("redis") + "&index=true"
    return "memory://" if store == "memory" else url_of(store)


def put(backend, states):
    extra = {"worker": "w"}
    tags = ["a"] if "tags" in backend.capabilities else None
    backend.store_many(
        Write(task_id, None, state, name="n", extra=extra, tags=tags)
        for task_id, state in zip(IDS, states, strict=False)
    )


@contextmanager
def moving(backend):
    stop = threading.Event()

    def move():
        for state in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(BOTH)):
            put(backend, itertools.repeat(state))

    put(backend, itertools.cycle(BOTH))
    mover = threading.Thread(target=move)
    mover.start()
    try:
        yield
    finally:
        stop.set()
        mover.join()


def paged(backend, limit, **filters):
    page = backend.list_tasks(limit=limit, **filters)
    task_ids = [meta.task_id for meta in page.items]
    while page.next_cursor:
        page = backend.list_tasks(limit=limit, cursor=page.next_cursor, **filters)
        task_ids += [meta.task_id for meta in page.items]
    return task_ids


def sightings(backend):
    """How many tasks each way of looking finds."""
    engine, stats = backend.rb_engine, backend.stats()
    return {
        "a page": len(set(paged(backend, 100, state=BOTH))),
        "several pages": len(paged(backend, 7, state=BOTH)),
        "a page of any state": len(paged(backend, 100)),
        "a page of a worker": len(paged(backend, 100, state=BOTH, worker="w")),
        "count_tasks": backend.count_tasks(state=BOTH),
        "count_tasks of a name": backend.count_tasks(state=BOTH, name="n"),
        "count_by_state": sum(backend.count_by_state().values()),
        "stats": sum(n for row in stats for n in row.counts.values()),
        "the dashboard": sum(count_states(engine, select({"since": "1h"})).values()),
        "a sweep": sum(map(len, sweeping._walk(engine, None, None))),
    }


def assert_sees_all(backend):
    seen = sightings(backend)
    assert seen == dict.fromkeys(seen, len(IDS))


@pytest.mark.parametrize("store", [*SERVED, "memory"])
def test_tasks_that_keep_moving_are_each_seen_once(backend):
    with moving(backend):
        for _ in range(12):
            assert_sees_all(backend)


def moving_between_calls(backend):
    """Every task changes its state before each call of the store that searches."""
    states, store = itertools.cycle(BOTH), backend.rb_engine.store

    def after_a_move(method):
        return lambda *args: (put(backend, itertools.repeat(next(states))), method(*args))[1]

    *functions, finder, _ = store.search
    finder = finder and SimpleNamespace(
        find=after_a_move(finder.find), tally=after_a_move(finder.tally)
    )
    put(backend, itertools.cycle(BOTH))
    search = Searcher(*(each and after_a_move(each) for each in functions), finder, lambda _: None)
    return patch.object(store, "search", search)


@pytest.mark.parametrize("store", SERVED)
def test_a_move_between_two_calls_of_the_store_hides_no_task(backend):
    with moving_between_calls(backend):
        assert_sees_all(backend)
        assert len(paged(backend, 7, state=BOTH, tag="a")) == len(IDS)


@pytest.mark.parametrize("kind", [Scanned, Indexed])
def test_nor_does_it_on_a_store_of_ones_own(kind):
    with kind() as backend, moving_between_calls(backend):
        assert_sees_all(backend)


@pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb", "mongodb"])
def test_several_states_are_found_in_order_among_many_tasks(backend):
    bulk.fill(backend, 2600)
    put(backend, itertools.cycle(BOTH))
    failures = [bulk.task_id(n) for n in range(2600, 0, -50)]
    assert paged(backend, 25, state=[*BOTH, "FAILURE"]) == IDS[::-1] + failures
    assert backend.count_tasks(state=["RETRY", "FAILURE"], until="0s") == 10 + len(failures)


@pytest.mark.parametrize("store", ["mongodb"])
def test_old_tasks_that_keep_moving_are_counted_once(backend, monkeypatch):
    monkeypatch.setattr("result_backends.stores.mongodb.queries._SPAN", 30)
    with moving(backend):
        backend.store_many(Write(str(n), n, "SUCCESS") for n in range(100))
        assert {sum(backend.count_by_state().values()) for _ in range(50)} == {120}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["mongodb"])
def test_a_count_may_outlast_an_attempt(backend, restless_mongodb, opened, monkeypatch):
    monkeypatch.setattr("result_backends.stores.mongodb.queries._SPAN", 5)
    backend.store_many(Write(str(n), n, "SUCCESS") for n in range(200))
    settings = {"namespace": backend.settings.namespace, "attempt_timeout": 4}
    with Proxy(restless_mongodb.port) as proxy, proxy.slow(round_trip=0.05):
        distant = opened(restless_mongodb.url(proxy.port), call_timeout=10, **settings)
        assert distant.count_by_state() == {"SUCCESS": 200}


@pytest.mark.parametrize("store", ["sqlite", "mongodb", "redis with index"])
@pytest.mark.parametrize("others", [walking._MOST_STATES - 1, 2000])
def test_any_number_of_states_may_be_asked_for(backend, others):
    put(backend, itertools.cycle(BOTH))
    states = ["RETRY", *map(str, range(others))]
    assert sorted(listed(backend, state=states)) == IDS[1::2]
    assert backend.count_tasks(state=states, name="n") == 10


@pytest.mark.parametrize("store", ["sqlite", "mongodb"])
def test_a_group_of_failures_outlives_the_rerun_of_its_newest(backend):
    for task_id in "old", "new":
        backend.mark_as_failure(task_id, KeyError())
    finder = backend.rb_engine.store.search.finder
    tally = finder.tally
    with patch.object(finder, "tally", lambda *args: (tally(*args), backend.forget("new"))[0]):
        assert [group.example for group in backend.failures()] == ["old"]

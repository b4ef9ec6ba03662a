"""Upkeep at size. Cost is counted in rows that the database examines, never in time."""

import sys
import threading
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from unittest.mock import patch

import pytest

from result_backends import Backend, UnsupportedOperation, Write
from result_backends._groups.groups import Group
from result_backends._runtime import clock
from result_backends.stores.sql.compiling import Statement
from result_backends.testing.contract.records import IDS
from tests.support import bulk
from tests.support.servers import Redis

INDEXED = ["sqlite", "postgresql", "mariadb", "mongodb"]
RECORDS = 20_000


def _sqlite_rows(cursor, run):
    # SQLite counts steps, of which looking at a row takes about five and returning it thirty.
    steps = []
    cursor.connection.set_progress_handler(lambda: steps.append(1), 20)
    run()
    cursor.connection.set_progress_handler(None, 0)
    return len(steps)


def _counted_by(query):
    def rows(cursor, run):
        def total():
            cursor.execute(query)
            return int(cursor.fetchone()[0])

        before = total()
        run()
        return total() - before

    return rows


_ROWS = {
    "sqlite": _sqlite_rows,
    "postgresql": _counted_by(
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ 'rb_tasks'"
    ),
    "mariadb": _counted_by(
        "SELECT SUM(variable_value) FROM information_schema.session_status WHERE variable_name "
        "IN ('HANDLER_READ_NEXT', 'HANDLER_READ_PREV', 'HANDLER_READ_RND_NEXT', "
        "'HANDLER_ICP_ATTEMPTS')"
    ),
}


@contextmanager
def _rehearsed(backend, counts):
    """Run each statement twice, the first time under the counters and rolled back."""
    run = Statement.run

    def twice(statement, cursor, values, **options):
        def whole():
            run(statement, cursor, values, **options)
            return cursor.description and cursor.fetchall()

        cursor.execute("BEGIN")
        counts.append(_ROWS[backend.store_name](cursor, whole))
        cursor.execute("ROLLBACK")
        return run(statement, cursor, values, **options)

    with patch.object(Statement, "run", twice):
        yield


def examined(backend, job):
    """About how many rows or index entries the database looks at for ``job()``."""
    if backend.store_name != "mongodb":
        counts = []
        with _rehearsed(backend, counts):
            job()
        return sum(counts)

    def total():
        status = backend._rb_server.attempt(lambda db: db).client.admin.command("serverStatus")
        return sum(status["metrics"]["queryExecutor"][n] for n in ("scanned", "scannedObjects"))

    before = total()
    job()
    return total() - before


@pytest.fixture(params=INDEXED)
def indexed(request, url_of, opened):
    return opened(url_of(request.param), attempt_timeout=60)


def test_a_page_examines_about_a_page_of_rows(indexed):
    bulk.fill(indexed, RECORDS)
    cases = {
        **bulk.FILTERS,
        "unknown name": {"name": "none"},
        "both": {"state": "SUCCESS", "name": "usual"},
    }
    costs = {}
    for label, filters in cases.items():
        for top in RECORDS + 1, RECORDS // 4:
            wanted = [
                bulk.task_id(n)
                for n in range(top - 1, top - 600, -1)
                if filters.get("state") in (None, "SUCCESS" if n % 50 else "FAILURE")
                and filters.get("name") in (None, "rare" if n % 50 == 1 else "usual")
            ]

            def page(cursor=bulk.cursor_at(top), filters=filters, wanted=wanted[:10]):  # noqa: B008
                items = indexed.list_tasks(limit=10, cursor=cursor, **filters).items
                assert [meta.task_id for meta in items] == wanted

            for _ in range(12):  # enough for PostgreSQL to settle on a prepared plan
                page()
            costs[label, top] = examined(indexed, page)
    assert {case: rows for case, rows in costs.items() if rows > 100} == {}
    # The measure does see a full pass.
    assert examined(indexed, indexed.count_by_state) > RECORDS / 10


def open_chords(backend, count):
    for n in range(count):
        Group(backend.rb_engine, f"g{n}").set_size(2)


def test_open_chords_cost_a_listing_nothing(indexed):
    bulk.fill(indexed, RECORDS)
    open_chords(indexed, 300)
    for _ in range(12):
        assert len(indexed.list_tasks(limit=10).items) == 10
    assert examined(indexed, partial(indexed.list_tasks, limit=10)) < 100


def test_a_redis_listing_reads_no_record_of_an_open_chord(own_server, opened):
    server = own_server(Redis())
    backend = opened(server.url())
    backend.mark_as_done("t")
    open_chords(backend, 300)
    with server.client() as client:
        client.config_resetstat()
        assert backend.count_by_state() == {"SUCCESS": 1}
        assert client.info("commandstats")["cmdstat_getrange"]["calls"] == 1


def test_a_narrow_span_of_time_examines_only_that_span(indexed):
    bulk.fill(indexed, RECORDS)
    span = indexed.get_many([bulk.task_id(9_999), bulk.task_id(10_003)]).values()
    since, until = (meta.created_at for meta in span)
    for filters in bulk.FILTERS.values():
        page = partial(indexed.list_tasks, since=since, until=until, **filters)
        assert all(page().items for _ in range(12))
        assert examined(indexed, page) < 100, filters


def test_sweeping_and_purging_pass_over_finished_and_live_records(indexed):
    bulk.fill(indexed, RECORDS)
    indexed.mark_as_started("stuck")
    assert examined(indexed, indexed.purge_expired) < 100
    failed = []
    assert examined(indexed, lambda: failed.extend(indexed.fail_stuck(0))) < 100
    assert failed == ["stuck"]


@pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb"])
def test_purge_leaves_room_for_writers_between_batches(backend):
    bulk.fill(backend, 1200, expired=True)
    assert backend._count_expired() == 1200
    left = []
    with patch.object(backend, "_sleep", lambda _: left.append(backend._count_expired())):
        assert backend.purge_expired() == 1200
    assert (left, backend._count_expired()) == ([700, 200], 0)


def test_purge_during_writes_removes_only_what_has_expired(indexed):
    bulk.fill(indexed, 3000, expired=True)
    purge = threading.Thread(target=indexed.purge_expired)
    purge.start()
    revived = [bulk.task_id(n) for n in range(1, 3000, 30)]
    assert all(indexed.mark_as_started(task_id, expires=None) for task_id in revived)
    purge.join()
    indexed.purge_expired()
    assert indexed.count_by_state() == {"STARTED": len(revived)}


def test_purge_ends_although_records_keep_expiring():
    backend = Backend.from_url("memory://")
    with patch.object(backend, "_purge", side_effect=[500, 3, 3, 3]):
        assert backend.purge_expired() == 503


@pytest.mark.parametrize("store", ["redis"])
def test_a_redis_page_holds_one_step_of_the_scan_at_a_time(backend):
    bulk.fill(backend, RECORDS)
    scan, blocks = backend._scan, []

    def watched(cursor):
        blocks.append(sys.getallocatedblocks())
        return scan(cursor)

    with patch.object(backend, "_scan", watched):
        items = backend.list_tasks(limit=3).items
    assert [meta.task_id for meta in items] == [bulk.task_id(RECORDS - n) for n in range(3)]
    assert items[0].result == {"pages": 3}
    # A record that was kept would hold five blocks or more.
    assert len(blocks) > 10
    assert max(blocks) - blocks[0] < RECORDS


def test_a_short_page_behind_many_group_records_takes_few_round_trips(url_of, opened):
    backend = opened(url_of("sqlite"))
    backend.mark_as_done("t")
    for n in range(100):
        Group(backend.rb_engine, f"g{n}").set_size(2)
    with patch.object(backend, "_list", wraps=backend._list) as pages:
        assert [meta.task_id for meta in backend.list_tasks(limit=1).items] == ["t"]
    assert pages.call_count <= 4


def test_a_stuck_task_written_under_a_fast_clock_keeps_its_failure():
    backend, start = Backend.from_url("memory://"), clock.now()
    for minutes_ago in 10, 60:
        with patch.object(clock, "now", return_value=start - minutes_ago * 60 * 10**6):
            backend.mark_as_started("t", expires=600)
    assert backend.fail_stuck("5m") == ["t"]
    assert backend.get_task_meta("t").status == "FAILURE"


def test_extreme_bounds_match_nothing(indexed):
    indexed.store_many([Write("t", None, "STARTED")])
    assert indexed.fail_stuck(1e300) == []
    assert indexed.list_tasks(since=datetime.max).items == []
    assert indexed.list_tasks(until=datetime.min).items == []


def test_any_name_finds_its_own_tasks_alone(indexed):
    names = [*IDS, "plumless", "buckeroo"]  # the last two share a CRC
    for n, name in enumerate(names):
        indexed.mark_as_started(f"t{n}", name="before")
        indexed.mark_as_done(f"t{n}", n, name=name)
    for n, name in enumerate(names):
        assert [meta.result for meta in indexed.list_tasks(name=name).items] == [n]


@pytest.mark.parametrize("store", ["memcached"])
def test_memcached_says_that_it_cannot_list(backend):
    with pytest.raises(UnsupportedOperation, match="memcached store cannot list its records"):
        backend.count_by_state()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.list_tasks(limit=0), "limit is a whole number"),
        (lambda b: b.list_tasks(cursor="nonsense"), "bad cursor"),
        (lambda b: b.list_tasks(since=["1h"]), "since is a datetime"),
        (lambda b: b.fail_stuck("soon"), "bad value for older_than"),
        (lambda b: b.fail_stuck(60, "success"), "SUCCESS has finished"),
    ],
)
def test_bad_arguments_name_their_fault(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Backend.from_url("memory://"))

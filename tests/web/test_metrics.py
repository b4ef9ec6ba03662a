"""What ``/metrics`` says, and what it costs the store."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from result_backends import Backend, Write
from result_backends._display.workflow import WorkflowView
from result_backends._engine import changes
from result_backends._model import RunInfo, new_record
from result_backends._monitoring import census, readings
from result_backends._monitoring.census import CensusTaker
from result_backends._monitoring.readings import Reader
from result_backends._runs import queued
from result_backends._runs.leases import SignOfLife
from result_backends._runs.sending_times import stores_time
from result_backends._runtime import clock
from result_backends._upkeep.roster import Member, Roster
from result_backends._workflows import turns
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually
from tests.support.scrapes import figures_in, records_sent, scraped
from tests.support.servers import PASSWORD, Redis
from tests.support.spools import left_behind, no_background_replay
from tests.web.dashboards import client_for

COUNTING = ["sqlite", "postgresql", "mariadb", "mongodb"]
LISTING = [*COUNTING, "redis", "redis with index", pytest.param("cosmos", marks=pytest.mark.slow)]


@pytest.fixture(params=LISTING)
def listing(request, url_of, opened):
    if request.param == "cosmos":
        namespace = url_of("sqlite").rpartition("=")[2]
        return opened(request.getfixturevalue("cosmos_url"), namespace=namespace)
    store, *index = request.param.split(" with ")
    return opened(url_of(store), **dict.fromkeys(index, True))


@pytest.fixture(autouse=True)
def _short_rests(monkeypatch):
    monkeypatch.setattr(readings, "SHORTEST_REST", 0.0)


@pytest.fixture
def now():
    """Stop the clock that records go by, and give its time."""
    with patch.object(clock, "now", return_value=clock.now()) as stopped:
        yield stopped()


def put(backend, task_id, state, name, sent, started=None, ended=None):
    """Store a task that was sent, started and ended so many seconds ago."""
    sent, started, ended = (s and clock.now() - s * 10**6 for s in (sent, started, ended))
    times = {"created_at": sent, "started_at": started, "updated_at": ended or started or sent}
    record = new_record(task_id, state, b"rb1 json - value 4\nnull", 600, name)._replace(**times)
    assert backend.rb_engine.write(changes.copying(record, 600), "copy")


def of(figures, metric):
    """Return one metric's series that are not 0."""
    return {key[1:]: n for key, n in figures.items() if key[0] == metric and n}


def test_tasks_are_counted_and_the_recent_ones_timed(listing, now):
    for n in range(1, 21):
        put(listing, f"done {n}", "SUCCESS", "export", 10 + 3 * n, 10 + n, 10)
    put(listing, "done long ago", "SUCCESS", "export", 9000, 5000, 400)
    put(listing, "sent long ago", "FAILURE", "mail", 7200, 40, 10)
    put(listing, "cancelled", "REVOKED", "mail", 9000, 8000, 10)
    put(listing, "running", "PROGRESS", "mail", 900, 800)
    put(listing, "nameless", "PENDING", None, 5)
    put(listing, "waits", "PENDING", "export", 30)
    put(listing, "waits longer", "PENDING", "export", 70)
    listing.mark_as_done("forgotten", name="gone")
    listing.forget("forgotten")
    figures = scraped(client_for(listing))
    recent = {("export", "SUCCESS"): 20, ("mail", "FAILURE"): 1, ("mail", "REVOKED"): 1}
    assert of(figures, "recent_tasks") == recent
    assert of(figures, "tasks") == recent | {
        ("export", "SUCCESS"): 21,
        ("export", "PENDING"): 2,
        ("mail", "PROGRESS"): 1,
        ("", "PENDING"): 1,
    }
    assert of(figures, "queued_tasks") == {("export",): 2, ("",): 1}
    assert of(figures, "oldest_queued_age_seconds") == {("export",): 70, ("",): 5}
    series = [(name, stat) for name in ("export", "mail") for stat in ("median", "p95")]
    assert [figures["queue_time_seconds", *each] for each in series] == [20, 38, 7160, 7160]
    assert [figures["run_time_seconds", *each] for each in series] == [10, 19, 30, 30]


def test_a_later_step_is_queued_from_when_its_parent_succeeded(listing, now):
    engine = listing.rb_engine
    put(listing, "done", "SUCCESS", "first", 3000, 2000, 40)
    put(listing, "running", "STARTED", "first", 3000, 2000)
    put(listing, "failed", "FAILURE", "first", 3000, 2000, 1000)
    with patch.object(clock, "now", return_value=now - 500 * 10**6):
        parents = "done", "running", "failed", "after done", "expired", None
        steps = [
            queued.unsent(engine, f"after {parent}", "step", clock.now(), {"parent_id": parent})
            for parent in parents
        ]
    assert all(engine.write_many(steps, "store_pending"))
    figures = scraped(client_for(listing))
    assert figures["tasks", "step", "PENDING"] == 6
    assert (figures["queued_tasks", "step"], figures["oldest_queued_age_seconds", "step"]) == (
        1,
        40,
    )


@pytest.mark.parametrize("result", [1, "too large for a head" * 1000], ids=["small", "large"])
@pytest.mark.parametrize("parent", [None, "quick"])
def test_a_callback_is_queued_from_when_it_was_sent(listing, now, result, parent):
    """Its slow member has no record, as when that ignores its result or its PENDING is late."""
    engine, taker = listing.rb_engine, CensusTaker(listing.rb_engine)

    def waits_after(change, ago):
        at = now - ago * 10**6
        record = change.record._replace(created_at=at, updated_at=at)
        assert engine.write(changes.copying(record, 600), "copy")
        return waits()

    def waits_after_mark(mark, ago, *args):
        engine.write(mark(engine, "callback", now - ago * 10**6, *args), "store_pending")
        return waits()

    def waits():
        counted = {name: f.longest_wait / 1e6 for name, f in taker.take().names.items() if f.queued}
        rows = WorkflowView(engine, "callback").rows
        assert counted == {r.name: r.waited for r in rows if r.state == "PENDING" and r.queued_at}
        return counted

    fields = {"root_id": "slow", "parent_id": parent, "extra": {"after_chord": True}}
    assert waits_after(queued.unsent(engine, "callback", "callback", 7, fields), 3000) == {}
    about = {"extra": {"in_chord": True}, "terms": changes.Terms({"root_id": "slow"})}
    assert waits_after(changes.state(engine, "quick", result, "SUCCESS", **about), 900) == {}
    assert waits_after_mark(turns.sent, 4000) == {}  # of an earlier sending
    assert waits_after_mark(turns.sent, 800) == {"callback": 800}
    assert waits_after_mark(turns.replaced, 700, None) == {}
    assert waits_after_mark(turns.sent, 800) == {}  # which is stored late
    assert waits_after_mark(turns.sent, 5) == {"callback": 5}
    assert waits_after_mark(turns.replaced, 4, "next") == {}
    assert waits_after(changes.state(engine, "next", result, "SUCCESS"), 3) == {"callback": 3}


def test_an_id_that_is_forgotten_and_sent_again_at_once_is_queued(listing):
    engine = listing.rb_engine
    assert engine.write(queued.pending(engine, "t", "old", 1, {}), "store_pending")
    assert engine.write(turns.replaced(engine, "t", stores_time(engine, "t"), None), "store")
    assert CensusTaker(engine).take().names["old"].queued == 0
    listing.forget("t")
    assert engine.write(queued.pending(engine, "t", "new", 2, {}, anew=True), "store_pending")
    assert CensusTaker(engine).take().names["new"].queued == 1


def test_an_operators_retry_is_queued_from_then(url, opened, now):
    backend = opened(url, final_states=["SUCCESS"])
    put(backend, "t", "FAILURE", "export", 9000, 8000, 7000)
    engine = backend.rb_engine
    assert engine.write(changes.requeuing(engine, engine.read("t", "retry")), "retry")
    figures = scraped(client_for(backend))
    assert figures["queued_tasks", "export"] == 1
    assert figures["oldest_queued_age_seconds", "export"] == 0


def test_users_text_stays_text(listing):
    names = 'a"} 1\nresult_backends_store_up 0', "back\\slash\\n", "日本語", "\ud800", "\\ud800"
    for name in names:
        listing.store_result(ascii(name), None, 'odd "state"', name=name)
    figures = scraped(client_for(listing))
    expected = dict.fromkeys(names[:3], 1) | {"\\ud800": 2}
    assert of(figures, "tasks") == {(name, 'odd "state"'): n for name, n in expected.items()}
    assert figures["store_up",] == 1


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_labels_are_bounded_and_no_task_goes_uncounted(url_of, opened, kind, monkeypatch):
    monkeypatch.setattr(census, "_MOST_TOLD_APART", 250)
    backend = opened(url_of(kind))
    backend.store_many(Write(f"t{n}", n, f"step {n % 40}", name=f"job {n}") for n in range(400))
    tasks = of(scraped(client_for(backend)), "tasks")
    names, states = ({key[part] for key in tasks} for part in (0, 1))
    assert (len(names), len(states), sum(tasks.values())) == (201, 11, 400)
    assert "(other)" in names & states


def test_the_commonest_names_get_labels_and_keep_them_while_they_have_tasks(backend, monkeypatch):
    monkeypatch.setattr(census, "MOST_NAMES", 2)
    taker = CensusTaker(backend.rb_engine)

    def after_adding(**counts):
        for name, count in counts.items():
            backend.store_many(Write(f"{name}{n}", n, "SUCCESS", name=name) for n in range(count))
        return {name: each.tasks.total() for name, each in taker.take().names.items()}

    assert after_adding(a=1, b=2, c=3) == {"b": 2, "c": 3, "(other)": 1}
    assert after_adding(d=9) == {"b": 2, "c": 3, "(other)": 10}
    backend.forget("b0")
    backend.forget("b1")
    assert after_adding() == {"d": 9, "c": 3, "(other)": 1}


@pytest.mark.parametrize("kind", COUNTING)
def test_a_store_that_counts_sends_only_unfinished_tasks_and_a_sample(url_of, opened, kind):
    backend = opened(url_of(kind))
    start = clock.now()

    def store(prefix, count, state, ago):
        times = (start - ago * 10**6 + n for n in range(count))
        with patch.object(clock, "now", lambda: next(times)):
            records = [new_record(f"{prefix}{n}", state, b"", 9000, "job") for n in range(count)]
        records = [each._replace(started_at=each.created_at - 1) for each in records]
        backend.rb_engine.write_many([changes.copying(each, 600) for each in records], "copy")

    store("old", 300, "SUCCESS", 3600)
    store("new", 200, "SUCCESS", 10)
    store("queued", 7, "PENDING", 10)
    with patch.object(census, "SAMPLE_SIZE", 20), records_sent() as sent:
        (figures,) = CensusTaker(backend.rb_engine).take().names.values()
    assert (figures.tasks["SUCCESS"], figures.finished["SUCCESS"]) == (500, 200)
    assert 19 <= len(figures.times) <= 20  # the times may pass a multiple of the modulus
    assert 7 + 19 <= sum(sent) <= 7 + 21


@pytest.mark.parametrize("kind", COUNTING)
def test_a_store_that_cannot_count_in_time_is_listed(url_of, opened, kind, now):
    backend = opened(url_of(kind), max_retries=0)
    put(backend, "failed", "FAILURE", "export", 30, 20, 10)
    put(backend, "waits", "PENDING", "export", 30)
    counted = CensusTaker(backend.rb_engine).take()
    with inject_failures(backend, on="upkeep", error=TimeoutError()) as seen:
        assert CensusTaker(backend.rb_engine).take() == counted
    assert (seen.failed, counted.names["export"].tasks.total()) == (1, 2)


def test_a_scans_sample_is_bounded_and_from_all_its_tasks(now, monkeypatch):
    monkeypatch.setattr(census, "SAMPLE_SIZE", 100)
    backend = Backend.from_url("memory://")
    for n in range(1000):
        put(backend, f"t{n}", "SUCCESS", "job", 2000, 2 + n, 1)
    ran = [ran / 1e6 for _, ran in CensusTaker(backend.rb_engine).take().names["job"].times]
    assert len(ran) == 100
    assert min(ran) < 250 < 750 < max(ran)


@contextmanager
def passing_time():
    """Stop the monotonic clock, and yield a list whose one item is its time."""
    moment = [clock.monotonic()]
    with patch.object(clock, "monotonic", lambda: moment[0]):
        yield moment


def test_the_window_reaches_back_to_the_census_before(backend):
    put(backend, "t", "FAILURE", "export", 900, 800, 500)
    taker = CensusTaker(backend.rb_engine)
    with passing_time() as moment:
        found = []
        for pause in 0, 600, 15, 86400:
            moment[0] += pause
            taken = taker.take()
            found.append((round(taken.window), taken.names["export"].finished["FAILURE"]))
    assert found == [(300, 0), (600, 1), (300, 0), (300, 0)]


@pytest.mark.parametrize(
    ("took", "fails", "rest"), [(0, False, 1), (2, False, 38), (60, False, 1140), (60, True, 300)]
)
def test_a_reader_rests_for_19_times_as_long_as_it_read(took, fails, rest, monkeypatch):
    monkeypatch.setattr(readings, "SHORTEST_REST", 1.0)
    calls = []

    def read():
        calls.append(True)
        moment[0] += took
        if fails:
            raise OSError("no answer")
        return True

    def calls_after(seconds):
        moment[0] += seconds
        reader.refresh()
        eventually(lambda: reader.busy_since is None)
        return len(calls)

    with passing_time() as moment:
        reader = Reader("tasks", read)
        assert [calls_after(0), calls_after(rest - 0.1), calls_after(0.2)] == [1, 1, 2]
        assert reader.last().value is (None if fails else True)
        moment[0] += 86400
        assert reader.last() is None


def test_scrapes_neither_wait_for_a_slow_census_nor_start_another(backend):
    backend.mark_as_done("t", name="export")
    may_end, calls, take = threading.Event(), [], CensusTaker.take

    def slowly(taker):
        calls.append(True)
        assert may_end.wait(60)
        return take(taker)

    with patch.object(CensusTaker, "take", slowly):
        client = client_for(backend)
    scraped(client, lambda figures: figures["reading_ok", "workers"])
    for _ in range(10):
        figures = figures_in(client.get("/metrics"))
        assert (figures["reading_ok", "tasks"], of(figures, "tasks")) == (0, {})
    may_end.set()
    assert of(scraped(client), "tasks") == {("export", "SUCCESS"): 1}
    assert len(calls) == 1


def enrol(backend, holder, lives, **fields):
    roster = Roster(backend.rb_engine, 60)
    assert roster.store_own(Member(holder, 60, f"node {holder}", "", **fields))
    assert roster.enrol(holder)
    if lives:
        SignOfLife(60, holder).write(backend.rb_engine, "renew")


@pytest.mark.parametrize("kind", ["memcached", *COUNTING, "redis"])
def test_workers_and_their_spools_show_on_every_store(url_of, opened, kind, now):
    backend = opened(url_of(kind))
    enrol(backend, 1, True)
    for holder in 2, 3:  # which share a spool
        enrol(backend, holder, True, backlog=5, backlog_since=now - 90 * 10**6)
    enrol(backend, 4, True, backlog=2, backlog_since=now - 10**6)
    enrol(backend, 5, False, backlog=100, backlog_since=now - 900 * 10**6)
    figures = scraped(client_for(backend), lambda figures: figures["reading_ok", "workers"])
    assert of(figures, "workers") == {("alive",): 4, ("lost",): 1}
    assert (figures["spool_results", "workers"], figures["spool_age_seconds", "workers"]) == (7, 90)
    assert (figures["store_up",], figures["store_can_list",]) == (1, kind != "memcached")


def test_a_dead_worker_is_still_lost_between_its_two_sweeps():
    enrol(backend := Backend.from_url("memory://"), 1, False, sweeps=1)
    figures = scraped(client_for(backend), lambda figures: figures["reading_ok", "workers"])
    assert (of(figures, "workers"), of(figures, "lost_tasks")) == ({("lost",): 1}, {})


def test_a_lapsed_lease_is_a_lost_task_until_it_is_taken_over(listing):
    engine = listing.rb_engine
    dead = changes.Terms({"run": RunInfo(1, 1, 1, 1, lease=50, holder=7, claimed=True)})
    assert engine.write(changes.state(engine, "t", None, "STARTED", name="export", terms=dead), "")
    client = client_for(listing)
    figures = scraped(client, lambda figures: figures.get(("lost_tasks", "export")))
    assert (of(figures, "lost_tasks"), of(figures, "workers")) == ({("export",): 1}, {("lost",): 1})
    with listing.claim("t", name="export"):
        figures = scraped(client, lambda figures: figures.get(("workers", "alive")))
    assert (of(figures, "lost_tasks"), of(figures, "workers")) == ({}, {("alive",): 1})


def test_in_an_outage_only_that_and_this_machines_spool_are_known(own_server, opened, tmp_path):
    server = own_server(Redis())
    with no_background_replay():
        with left_behind(server.url(), tmp_path) as worker:
            worker.mark_as_done("spooled")
        backend = opened(server.url(), spool=tmp_path)
        backend.mark_as_done("t", name="export")
        client = client_for(backend)
        assert of(scraped(client), "tasks") == {("export", "SUCCESS"): 1}
        with server.killed():
            figures = scraped(client, lambda figures: not figures["store_up",])
            assert PASSWORD not in client.get("/metrics").text
        assert of(figures, "reading_ok") == {("spool",): 1}
        assert of(figures, "spool_results") == {("local",): 1}
        assert not {key[0] for key in figures} & {"tasks", "workers", "oldest_queued_age_seconds"}
        assert scraped(client)["store_up",] == 1


def test_a_search_that_fails_is_told_from_an_empty_store(backend, caplog):
    client = client_for(backend)
    with inject_failures(backend, None, on="upkeep"), patch.object(backend.rb_engine.store, "ping"):
        figures = scraped(
            client, lambda f: "figures of the tasks" in caplog.text and f["reading_ok", "workers"]
        )
    assert (figures["store_up",], figures["reading_ok", "tasks"]) == (1, 0)
    assert of(scraped(client), "tasks") == {}

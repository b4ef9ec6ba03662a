"""A result outlives its container, and a chord ends, whatever happens during an outage."""

from contextlib import closing
from pathlib import Path

import pytest
from celery import chord, group

from result_backends._runtime import clock
from result_backends.integrations.celery import connections
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import BROKERS, PATIENCE, fleet_of
from tests.support.outages import in_relay, relay_of, relay_refused, server, values
from tests.support.servers import MariaDB, Redis
from tests.support.workers import quick_on

__all__ = ["fleet_of", "server"]

DAY = 86400
STORES = quick_on(among=["redis", "postgresql", "mongodb"])
POOLS = [
    "prefork",
    *(pytest.param(p, marks=pytest.mark.slow) for p in ("threads", "solo", "gevent")),
]


@pytest.mark.parametrize("broker", BROKERS)
@pytest.mark.parametrize("store", STORES)
def test_results_outlive_a_worker_that_is_stopped_in_an_outage(fleet_of, server, store, broker):
    fleet = fleet_of(server.url(), broker)
    worker = fleet.worker()
    with server.killed():
        tasks = ["step", "late step"] * 5
        results = [fleet.step(str(n), task=task).delay() for n, task in enumerate(tasks)]
        eventually(lambda: len(fleet.notes()) == 10, PATIENCE)
        # A child whose answer comes during a warm shutdown may wait 30 s for that to be read.
        eventually(lambda: fleet.app.control.inspect(limit=1).active() == {worker.name: []})
        assert worker.stop_as_kubernetes_does()
    fleet.worker()
    assert values(fleet, results) == list("0123456789")
    assert sorted(fleet.notes()) == list("0123456789")


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("broker", BROKERS)
def test_results_outlive_kill_9_and_the_loss_of_the_disk(fleet_of, server, broker, pool):
    fleet = fleet_of(server.url(), broker)
    worker = fleet.worker(pool)
    with server.killed():
        results = [fleet.step(str(n)).delay() for n in range(10)]
        eventually(lambda: worker.spooled() == 10, PATIENCE)
        eventually(lambda: in_relay(fleet, "entries") == 10, PATIENCE)
        worker.kill()
    fleet.worker()
    assert values(fleet, results) == list("0123456789")
    assert sorted(fleet.notes()) == list("0123456789")


@pytest.mark.parametrize("pool", POOLS)
def test_a_shutdown_that_a_long_task_holds_up_hands_over_what_the_broker_lacks(
    fleet_of, server, pool
):
    fleet = fleet_of(server.url())
    worker = fleet.worker(pool)
    result = fleet.step("a", gate="go").delay()
    fleet.until(result, "STARTED")
    with server.killed():
        fleet.open("go")
        eventually(lambda: in_relay(fleet, "entries", remove=True), PATIENCE)
        fleet.step("long", gate="never").delay()
        eventually(lambda: "long" in fleet.notes(), PATIENCE)
        assert not worker.stop_as_kubernetes_does(grace=3)
    fleet.worker()
    assert values(fleet, [result]) == ["a"]


def test_a_result_that_the_broker_refuses_is_offered_again_after_its_child_has_gone(
    fleet_of, server
):
    fleet = fleet_of(server.url(), worker_max_tasks_per_child=1)
    worker = fleet.worker()
    result = fleet.step("a", gate="go").delay()
    fleet.until(result, "STARTED")
    child = Path("/proc", (fleet.folder / "a.pid").read_text())
    with server.killed():
        with relay_refused(fleet):
            fleet.open("go")
            eventually(lambda: worker.spooled() and not child.exists(), PATIENCE)
            eventually(lambda: "could not hand" in worker.log(), PATIENCE)
        eventually(lambda: in_relay(fleet, "entries"), PATIENCE)
        worker.kill()
    fleet.worker()
    assert values(fleet, [result]) == ["a"]


def test_a_result_that_is_too_large_for_the_broker_holds_back_no_other(
    fleet_of, server, own_server
):
    fleet = fleet_of(server.url(), own_server(Redis("--proto-max-bulk-len", "1mb")))
    worker = fleet.worker(concurrency=1)
    with server.killed():
        before = fleet.step("before").delay()
        fleet.step("large", 2**21, then="return random bytes").delay()
        after = fleet.step("after").delay()
        eventually(lambda: worker.spooled() == 3 and in_relay(fleet, "entries") == 2, PATIENCE)
        worker.kill()
    fleet.worker()
    assert values(fleet, [before, after]) == ["before", "after"]


def test_what_another_login_has_left_in_the_broker_is_reported_and_goes_once_expired(
    fleet_of, server, caplog, monkeypatch
):
    fleet = fleet_of(f"redis://typo:word@127.0.0.1:{server.port}/0", result_expires=3 * DAY)
    worker = fleet.worker()
    result = fleet.step("a", gate="go").delay()
    eventually(lambda: in_relay(fleet, "starts"), PATIENCE)
    fleet.open("go")
    eventually(lambda: "succeeded" in worker.log() and in_relay(fleet, "ends"), PATIENCE)
    worker.kill()
    broker = {key: value for key, value in fleet.config.items() if key.startswith("broker")}
    other, now = fleet_of(server.url(), result_expires=60, **broker), clock.now
    monkeypatch.setattr(connections, "_logged_at", {})
    for days, are_kept in (0, True), (2, True), (4, False):
        monkeypatch.setattr(clock, "now", lambda days=days: now() + days * DAY * 10**6)
        with closing(relay_of(other)) as relay:
            relay.drain(None)
        assert {in_relay(fleet, kind) > 0 for kind in ("starts", "ends", "entries")} == {are_kept}
    assert "from another login" in caplog.text
    assert not other.meta(result).exists


@pytest.mark.parametrize("broker", BROKERS)
def test_a_late_task_outlives_kill_9_and_the_loss_of_its_disk(fleet_of, server, broker):
    fleet = fleet_of(server.url(), broker)
    worker = fleet.worker(concurrency=1)
    with server.killed():
        ended = fleet.step("ended", task="late step").delay()
        running = fleet.step("running", task="late step", gate="go").delay()
        eventually(lambda: len(fleet.notes()) == 2, PATIENCE)
        worker.kill()
    fleet.open("go")
    fleet.redeliver()
    fleet.worker()
    assert values(fleet, [ended, running]) == ["ended", "running"]
    assert fleet.notes().count("running") == 2


def test_a_late_task_is_not_acknowledged_while_only_the_spool_has_its_result(fleet_of, server):
    fleet = fleet_of(server.url())
    worker = fleet.worker()
    result = fleet.step("a", task="late step", gate="go").delay()
    fleet.until(result, "STARTED")
    with server.killed(), relay_refused(fleet):
        fleet.open("go")
        eventually(lambda: "wait to be acknowledged" in worker.log(), PATIENCE)
        worker.kill()
    fleet.redeliver()
    fleet.worker()
    assert (values(fleet, [result]), fleet.notes()) == (["a"], ["a", "a"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["step", "late step"])
def test_a_spool_that_was_asked_for_is_trusted(fleet_of, server, tmp_path, task):
    fleet = fleet_of(server.url(), options={"spool": str(tmp_path / "volume")})
    fleet.store.close()  # so that only workers deliver
    worker = fleet.worker()
    with server.killed():
        result = fleet.step("a", task=task).delay()
        eventually(lambda: "succeeded" in worker.log(), PATIENCE)
        assert worker.stop_as_kubernetes_does()
    assert in_relay(fleet, "entries") == 0
    fleet.worker()
    assert values(fleet, [result]) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("broker", BROKERS)
@pytest.mark.parametrize("task", ["step", "late step"])
def test_chords_end_after_an_outage_that_their_worker_does_not_outlast(
    fleet_of, server, task, broker
):
    fleet = fleet_of(server.url(), broker, worker_lost_wait=0.1)

    def sent(name, *header):
        return chord(header, fleet.step(name).on_error(fleet.errback())).delay()

    def step(label, **keywords):
        return fleet.step(label, task=task, **keywords)

    good = sent("good", step("a", gate="go"), step("b"))
    died = sent("died", step("c", gate="go", then="die") | step("d"))
    expired = sent("expired", step("e").set(expires=0.01))
    fleet.store.close()
    with server.killed():
        worker = fleet.worker()
        eventually(lambda: {"a", "c"} <= set(fleet.notes()), PATIENCE)
        fleet.open("go")
        eventually(lambda: "WorkerLostError" in worker.log(), PATIENCE)
        assert fleet.app.control.ping(timeout=PATIENCE, limit=1)
        assert worker.stop_as_kubernetes_does()
    fleet.worker()
    assert values(fleet, [good]) == [["a", "b"]]
    assert [fleet.until(each, "FAILURE").error_type for each in (died, expired)] == [
        "ChordError"
    ] * 2
    assert sorted(fleet.notes()) == [*"abc", *["errback ChordError"] * 2, "good"]


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [-3600, 3600])
def test_a_step_arrives_from_a_worker_that_never_compared_its_clock(fleet_of, server, ahead):
    fleet = fleet_of(server.url())
    last = (fleet.step("a") | fleet.step("b")).delay()
    fleet.until(last, "PENDING")
    fleet.store.close()
    with server.killed():
        worker = fleet.worker(ahead=ahead)
        eventually(lambda: in_relay(fleet, "entries") == 2, PATIENCE)
        worker.kill()
    fleet.worker(ahead=-ahead)
    assert values(fleet, [last.parent, last]) == ["a", "a"]


def test_a_failure_that_was_spooled_leaves_a_later_step_cancelled(fleet_of, server):
    fleet = fleet_of(server.url())
    worker = fleet.worker()
    last = (fleet.step("a", gate="go", then="fail") | fleet.step("b") | fleet.step("c")).delay()
    fleet.until(last.parent.parent, "STARTED")
    fleet.store.mark_as_revoked(last.parent.id)
    with server.killed():
        fleet.open("go")
        eventually(lambda: worker.spooled() == 3, PATIENCE)
    eventually(lambda: worker.spooled() == 0, PATIENCE)
    assert [fleet.meta(each).status for each in (last.parent, last)] == ["REVOKED", "FAILURE"]


def test_a_silent_store_does_not_hold_up_the_main_process(fleet_of, server):
    fleet = fleet_of(server.url(), worker_lost_wait=0.1, options={"attempt_timeout": 600})
    worker = fleet.worker()
    result = chord([fleet.step("a", gate="go") | fleet.step("b")], fleet.step("c")).delay()
    fleet.until(result.parent.results[0].parent, "STARTED")
    with server.paused():
        fleet.kill_child_of("a")
        eventually(lambda: "WorkerLostError" in worker.log(), PATIENCE)
        fleet.app.control.revoke([str(n) for n in range(100)])
        assert fleet.app.control.ping(timeout=PATIENCE, limit=1)
    assert fleet.until(result, "FAILURE").error_type == "ChordError"


@pytest.mark.parametrize("store", STORES)
def test_a_chord_whose_members_report_steadily_outlasts_its_lifetime(fleet_of, url):
    fleet = fleet_of(url, result_chord_expires=3)
    fleet.worker()
    header = [fleet.step(str(n)).set(countdown=n) for n in range(7)]
    result = chord(header, fleet.step("callback")).delay()
    eventually(lambda: fleet.store.purge_expired() >= 0 and result.ready(), PATIENCE)
    assert result.result == list("0123456")


def test_a_failure_before_a_nested_group_fails_the_outer_chord(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    fleet.worker()
    a, (b, c, d, e, f) = fleet.step("a", then="fail"), map(fleet.step, "bcdef")
    result = chord([a | group(b, c) | d, e], f).delay()
    assert fleet.until(result, "FAILURE").error_type == "ChordError"
    assert fleet.store.count_by_state() == {"SUCCESS": 1, "FAILURE": 5}


def test_a_member_may_return_more_than_the_server_takes(fleet_of, own_server, tmp_path):
    server = own_server(MariaDB("--max-allowed-packet=2M"))
    fleet = fleet_of(server.url(), options={"offload": str(tmp_path / "objects")})
    fleet.worker()
    header = [fleet.app.signature("sized", args=[size]) for size in (3_000_000, 1)]
    assert chord(header, fleet.app.signature("sized")).delay().get(PATIENCE) == [3_000_000, 1]

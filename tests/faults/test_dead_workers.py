"""A dead worker's tasks end by themselves, and a living task is never failed."""

import signal
import socket
import time

import pytest
from celery import chord

from result_backends import TaskStuck
from result_backends._upkeep.roster import Roster
from result_backends._upkeep.sweeping import with_lapsed_leases
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import BROKERS, PATIENCE, fleet_of
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS, Redis
from tests.support.workers import quick_on

__all__ = ["fleet_of"]

#: Seconds. Tests that are not about the usual lease's own length shorten it to this.
LEASE = 3
ELSEWHERE = {"TEST_OWN_MACHINE": "1"}
slow = pytest.mark.slow


def running_pipeline(fleet, task="step", **keywords):
    """Send a chain with an errback, and return its two results once the first step is running."""
    first = fleet.step("a", *keywords.pop("args", ()), task=task, **{"gate": "go", **keywords})
    last = (first | fleet.step("b")).on_error(fleet.errback()).delay()
    fleet.until(last.parent, "STARTED")
    return last.parent, last


def stays_running(fleet, result, seconds):
    end = time.monotonic() + seconds
    eventually(
        lambda: fleet.meta(result).status != "STARTED" or time.monotonic() > end, seconds + 9
    )
    assert fleet.meta(result).status == "STARTED"


def ends_well(fleet, last):
    fleet.open("go")
    fleet.until(last, "SUCCESS")
    assert fleet.notes() == ["a", "b"]


def lost(fleet):
    return [head.task_id for head, _ in with_lapsed_leases(fleet.store.rb_engine)]


def has_been_swept(fleet):
    silent = Roster(fleet.store.rb_engine, LEASE).silent()
    return any(member and member.sweeps for member in silent.values())


@pytest.mark.parametrize("store", quick_on(among=["redis", "postgresql", "mongodb", "memcached"]))
def test_a_killed_workers_chain_and_chord_fail_and_their_errbacks_run(fleet_of, url):
    fleet = fleet_of(url, lease=LEASE, result_failure_expires=777, result_chord_retry_interval=0.2)
    doomed = fleet.worker(name="same@tests")
    first, last = running_pipeline(fleet, args=[[1]])
    joined = chord([fleet.step("c", gate="go")], fleet.step("d").on_error(fleet.errback())).delay()
    fleet.until(joined.parent.results[0], "STARTED")
    doomed.kill()
    fleet.redeliver()  # the task that polls for a chord on Memcached
    fleet.worker(name="same@tests")  # as a restarted container is called
    meta = fleet.until(first, "FAILURE")
    assert (type(meta.result), meta.extra["args"]) == (TaskStuck, [[1]])
    assert (meta.expires_at - meta.updated_at).total_seconds() == pytest.approx(777, abs=1)
    assert fleet.until(last, "FAILURE").error_type == "TaskStuck"
    assert fleet.until(joined, "FAILURE").error_type == "ChordError"
    eventually(lambda: len(fleet.notes()) == 4)
    eventually(lambda: not Roster(fleet.store.rb_engine, LEASE).silent())
    assert sorted(fleet.notes()) == ["a", "c", "errback ChordError", "errback TaskStuck"]
    fleet.open("go")
    done = fleet.command("retry", first.id, joined.parent.results[0].id, program="plain -A")
    assert fleet.until(last, "SUCCESS").result == [1]
    if "groups" in fleet.store.capabilities:
        assert fleet.until(joined, "SUCCESS").result == ["c"]
    else:
        assert "it ran in a chord, which cannot go on in memcached" in done.stdout


def test_a_cold_shutdown_fails_the_tasks_that_no_broker_will_deliver_again(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    worker = fleet.worker()
    first, last = running_pipeline(fleet)
    late = fleet.step("late", task="late step", gate="go").delay()
    fleet.until(late, "STARTED")
    worker.process.send_signal(signal.SIGQUIT)
    worker.process.wait(PATIENCE)
    assert [fleet.meta(each).error_type for each in (first, last)] == ["WorkerLostError"] * 2
    assert "errback WorkerLostError" in fleet.notes()
    assert not fleet.meta(late).ready


@slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_with_no_setting_a_killed_workers_task_ends_and_can_be_run_again(fleet_of, url_of, broker):
    fleet = fleet_of(url_of("postgresql"), broker)
    doomed = fleet.worker()
    result = fleet.step("a", gate="go").delay()
    fleet.until(result, "STARTED")
    fleet.worker()
    doomed.kill()
    assert fleet.until(result, "FAILURE", patience=120).error_type == "TaskStuck"
    fleet.open("go")
    assert fleet.command("retry", result.id, program="celery").returncode == 0
    assert fleet.until(result, "SUCCESS").result == "a"


def test_a_killed_childs_chain_fails_at_once(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), worker_lost_wait=0.1)
    fleet.worker()
    first, last = running_pipeline(fleet)
    fleet.kill_child_of("a")
    assert fleet.until(last, "FAILURE").error_type == "WorkerLostError"
    assert fleet.meta(first).extra["kwargs"]["label"] == "a"
    eventually(lambda: fleet.notes() == ["a", "errback WorkerLostError"])


def test_a_killed_step_that_ignores_its_result_fails_what_follows_it(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=LEASE)
    doomed = fleet.worker()
    first = fleet.step("a", gate="go").set(ignore_result=True)
    result = chord([first | fleet.step("b")], fleet.step("c").on_error(fleet.errback())).delay()
    eventually(fleet.notes)
    fleet.until(fleet.step("later", gate="go").delay(), "STARTED")  # so both are on the roster
    doomed.kill()
    fleet.worker()
    assert fleet.until(result, "FAILURE").error_type == "ChordError"


def test_a_brokers_second_url_serves_a_sweep(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=LEASE)
    doomed = fleet.worker()
    _, last = running_pipeline(fleet)
    doomed.kill()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"redis://127.0.0.1:{closed.getsockname()[1]}"
        fleet.config["broker_url"] = f"{down};{fleet.config['broker_url']}"
        fleet.worker()
        assert fleet.until(last, "FAILURE").error_type == "TaskStuck"


def test_a_cancelled_task_whose_worker_dies_ends_its_chain(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=LEASE)
    doomed = fleet.worker()
    first, last = running_pipeline(fleet)
    fleet.store.mark_as_revoked(first.id)
    doomed.kill()
    fleet.worker()
    fleet.until(last, "REVOKED")
    assert fleet.notes() == ["a"]


@pytest.mark.parametrize("program", ["plain", "plain -A", "celery"])
def test_a_sweep_by_hand_is_as_any_failure(fleet_of, url_of, program):
    fleet = fleet_of(url_of("redis"), lease=1, result_failure_expires=777)
    doomed = fleet.worker()
    first, last = running_pipeline(fleet)
    doomed.kill()
    eventually(lambda: lost(fleet))
    done = fleet.command("sweep", program=program)
    assert (done.stdout, "Warning" in done.stderr) == (f"{first.id}\n", program == "plain")
    meta = fleet.meta(first)
    assert (meta.expires_at - meta.updated_at).total_seconds() == pytest.approx(777, abs=1)
    if program != "plain":
        assert (last.state, fleet.notes()) == ("FAILURE", ["a", "errback TaskStuck"])
    fleet.worker()
    eventually(lambda: not Roster(fleet.store.rb_engine, 1).silent())
    assert (last.state, fleet.notes()) == ("FAILURE", ["a", "errback TaskStuck"])


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("lease", "seconds"), [(1, 6), pytest.param(None, 180, marks=slow)])
@pytest.mark.parametrize("pool", ["prefork", pytest.param("threads", marks=slow)])
def test_a_task_that_holds_the_interpreters_lock_is_not_failed(
    fleet_of, url_of, pool, lease, seconds
):
    fleet = fleet_of(url_of("redis"), lease=lease)
    fleet.worker(pool, **ELSEWHERE)
    first = fleet.step("a", seconds, gate="go", then="hold the lock")
    last = (first | fleet.step("b")).on_error(fleet.errback()).delay()
    eventually(fleet.notes, PATIENCE)
    fleet.worker()
    if pool == "prefork":  # whose main process stores that
        stays_running(fleet, last.parent, seconds)
    fleet.until(last.parent, "STARTED", seconds + PATIENCE)
    ends_well(fleet, last)


@slow
@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
@pytest.mark.parametrize("heartbeat", [None, LEASE])
def test_where_a_task_could_starve_its_lease_it_is_failed_only_with_heartbeat(
    fleet_of, url_of, pool, heartbeat
):
    fleet = fleet_of(url_of("redis"), lease=LEASE, options={"heartbeat": heartbeat})
    doomed = fleet.worker(pool)
    first, last = running_pipeline(fleet)
    doomed.kill()
    fleet.worker()
    if heartbeat:
        assert fleet.until(last, "FAILURE").error_type == "TaskStuck"
        return
    eventually(lambda: has_been_swept(fleet), PATIENCE)
    assert (fleet.store.fail_stuck(), lost(fleet)) == ([], [first.id])
    assert fleet.store.fail_stuck(older_than=0) == [first.id]
    assert fleet.until(last, "FAILURE").error_type == "TaskStuck"


def test_a_paused_worker_beside_the_sweeper_is_not_failed(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=1)
    worker = fleet.worker()
    first, last = running_pipeline(fleet)
    fleet.worker()
    with worker.paused():
        eventually(lambda: lost(fleet))
        stays_running(fleet, first, 6)
    ends_well(fleet, last)


@slow
@pytest.mark.timeout(400)
def test_a_worker_elsewhere_may_be_paused_for_a_minute(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    worker = fleet.worker(**ELSEWHERE)
    first, last = running_pipeline(fleet)
    fleet.worker()
    with worker.paused():
        stays_running(fleet, first, 65)
    stays_running(fleet, first, 45)
    ends_well(fleet, last)


def test_a_worker_that_comes_back_after_it_was_taken_for_dead_has_the_last_word(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=LEASE)
    worker = fleet.worker(**ELSEWHERE)
    first, last = running_pipeline(fleet)
    fleet.worker()
    with worker.paused():
        fleet.until(last, "FAILURE")
    fleet.open("go")
    assert [fleet.until(each, "SUCCESS").result for each in (first, last)] == ["a", "a"]


@pytest.mark.parametrize("broker", BROKERS)
def test_a_worker_that_answers_on_the_broker_is_alive(fleet_of, own_server, broker):
    server = own_server(Redis())
    fleet = fleet_of(server.url(), broker, lease=1)
    with Proxy(server.port) as proxy:
        direct = fleet.config["result_backend"]
        fleet.config["result_backend"] = f"rb+{server.url(proxy.port)}"
        fleet.worker(**ELSEWHERE)
        first, last = running_pipeline(fleet)
        fleet.config["result_backend"] = direct
        fleet.worker()
        with proxy.refusing():
            eventually(lambda: lost(fleet))
            stays_running(fleet, first, 8)
        ends_well(fleet, last)


@pytest.mark.parametrize("store", quick_on(among=["postgresql", "mongodb"]))
def test_an_outage_longer_than_any_lease_fails_nothing(fleet_of, own_server, store):
    server = own_server(SERVERS[store]())
    # With no remote control, only the wait after an outage speaks for the worker.
    fleet, results = fleet_of(server.url(), lease=LEASE, worker_enable_remote_control=False), []
    for queue in "one", "two":
        fleet.worker(queue=queue, **ELSEWHERE)
        results.append(fleet.step("a", gate="go").apply_async(queue=queue))
        fleet.until(results[-1], "STARTED")
    with server.killed():
        started = time.monotonic()
        eventually(lambda: time.monotonic() > started + 3 * LEASE, PATIENCE)
    eventually(lambda: fleet.store.count_by_state() == {"STARTED": 2}, PATIENCE)
    stays_running(fleet, results[0], 3 * LEASE)
    assert fleet.store.count_by_state() == {"STARTED": 2}
    fleet.open("go")
    assert [fleet.until(result, "SUCCESS").result for result in results] == ["a", "a"]


@slow
@pytest.mark.parametrize("ahead", [-3600, 3600])
def test_clocks_that_are_hours_apart_change_nothing(fleet_of, url_of, ahead):
    fleet = fleet_of(url_of("postgresql"), lease=LEASE, worker_enable_remote_control=False)
    cancelled = fleet.step("cancelled").delay()
    fleet.until(cancelled, "PENDING")
    fleet.store.mark_as_revoked(cancelled.id)
    doomed = fleet.worker(ahead=ahead, **ELSEWHERE)
    first, last = running_pipeline(fleet)
    fleet.worker(ahead=-ahead, **ELSEWHERE)
    stays_running(fleet, first, 4 * LEASE)
    doomed.kill()
    assert fleet.until(last, "FAILURE").error_type == "TaskStuck"
    eventually(lambda: fleet.notes() == ["a", "errback TaskStuck"])


@pytest.mark.parametrize("broker", BROKERS)
def test_a_task_that_the_broker_delivers_again_is_lost_and_not_failed(fleet_of, url_of, broker):
    fleet = fleet_of(url_of("redis"), broker, lease=LEASE)
    doomed = fleet.worker()
    first, last = running_pipeline(fleet, "late step")
    doomed.kill()
    fleet.worker(queue="another")
    eventually(lambda: has_been_swept(fleet), PATIENCE)
    assert (fleet.store.fail_stuck(), lost(fleet)) == ([], [first.id])
    fleet.redeliver()
    fleet.open("go")
    fleet.worker()
    fleet.until(last, "SUCCESS")
    assert fleet.notes() == ["a", "a", "b"]
    eventually(lambda: not Roster(fleet.store.rb_engine, LEASE).silent())


@slow
@pytest.mark.parametrize("store", quick_on(among=["redis", "postgresql", "mongodb", "memcached"]))
def test_only_an_earlier_deliverys_outcome_replaces_a_redeliverys_failure(fleet_of, url):
    fleet = fleet_of(url)
    fleet.worker()
    result = fleet.step("a", task="late step", then="report, unless redelivered").delay()
    fleet.until(result, "STARTED")
    fleet.redeliver()
    fleet.until(result, "FAILURE")
    fleet.open("report")
    eventually(lambda: "reported" in fleet.notes(), PATIENCE)
    assert fleet.meta(result).status == "FAILURE"
    fleet.open("end")
    assert fleet.until(result, "SUCCESS").result == "a"


@slow
@pytest.mark.timeout(600)
def test_of_twenty_workers_one_sweeps(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=10)
    doomed = fleet.worker(concurrency=3)
    lasts = [running_pipeline(fleet)[1] for _ in range(3)]
    others = [worker.ready() for worker in [fleet.start("solo") for _ in range(20)]]
    doomed.kill()
    for last in lasts:
        fleet.until(last, "FAILURE")
    eventually(lambda: not Roster(fleet.store.rb_engine, 10).silent(), PATIENCE)
    assert fleet.notes() == ["a"] * 3 + ["errback TaskStuck"] * 3
    assert sorted(worker.log().count("has died") for worker in others) == [0] * 19 + [3]

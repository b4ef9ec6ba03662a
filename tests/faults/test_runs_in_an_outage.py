"""A run that starts or ends in an outage is judged rightly if its worker dies in it."""

import random
import time
from base64 import b64decode, b64encode
from contextlib import nullcontext

import pytest

from result_backends._upkeep.roster import Roster
from result_backends.integrations.celery import announcer
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import BROKERS, PATIENCE, fleet_of
from tests.support.outages import in_relay, relayed, server, values
from tests.support.servers import Redis
from tests.support.workers import quick_on

__all__ = ["fleet_of", "server"]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["stopped", "killed", "killed with its outcome"])
def test_a_task_that_has_gone_on_in_an_outage_is_not_failed_with_its_worker(fleet_of, server, end):
    is_lost = end == "killed with its outcome"
    fleet = fleet_of(server.url(), lease=3)
    worker = fleet.worker()
    retried = fleet.step("retried", 3600, gate="go", then="retry later")
    steps = fleet.step("a", gate="go"), fleet.step("b", gate="later").set(queue="next")
    results = [each.on_error(fleet.errback()).delay() for each in (retried, steps[0] | steps[1])]
    for result in results[0], results[1].parent:
        fleet.until(result, "STARTED")
    with server.killed():
        fleet.open("go")
        eventually(lambda: "succeeded" in worker.log() and "retry: " in worker.log(), PATIENCE)
        if end == "stopped":
            assert worker.stop_as_kubernetes_does()
        else:
            eventually(lambda: in_relay(fleet, "ends") == 2, PATIENCE)
            eventually(lambda: in_relay(fleet, "entries", remove=is_lost) == 1, PATIENCE)
            worker.kill()
    fleet.worker()
    fleet.until(results[1].parent, "FAILURE" if is_lost else "SUCCESS")
    eventually(lambda: not Roster(fleet.store.rb_engine, 3).silent(), PATIENCE)
    assert [fleet.meta(each).status for each in results] == ["STARTED", "PENDING"]
    assert sorted(fleet.notes()) == ["a", "retried"]


@pytest.mark.parametrize("broker", BROKERS)
@pytest.mark.parametrize("store", quick_on(among=["redis", "postgresql", "mongodb", "memcached"]))
def test_a_task_that_starts_in_an_outage_ends_if_its_worker_dies_in_it(
    fleet_of, server, store, broker
):
    fleet = fleet_of(server.url(), broker, lease=3)
    worker = fleet.worker(concurrency=3)
    with server.killed():
        cut_off, quiet, retried = [
            (first | fleet.step("next")).on_error(fleet.errback()).delay()
            for first in (
                fleet.step("cut off", gate="never"),
                fleet.step("quiet", task="quiet step", gate="never"),
                fleet.step("retried", 3600, gate="go", then="retry later"),
            )
        ]
        eventually(lambda: in_relay(fleet, "starts") == 3, PATIENCE)
        fleet.open("go")
        eventually(lambda: in_relay(fleet, "ends") == 1, PATIENCE)
        worker.kill()
    fleet.worker()
    for result in cut_off, cut_off.parent, quiet.parent:
        assert fleet.until(result, "FAILURE").error_type == "TaskStuck"
    failure = fleet.meta(cut_off.parent)
    assert (failure.name, failure.worker) == ("step", worker.name)
    assert failure.extra["kwargs"]["label"] == "cut off"
    eventually(lambda: not Roster(fleet.store.rb_engine, 3).silent(), PATIENCE)
    assert [fleet.meta(each).status for each in (retried.parent, retried)] == ["PENDING"] * 2
    eventually(lambda: fleet.notes().count("errback TaskStuck") == 2)


@pytest.mark.slow
def test_a_retry_that_starts_in_an_outage_ends_if_its_worker_dies_in_it(fleet_of, server):
    fleet = fleet_of(server.url(), lease=3)
    worker = fleet.worker()
    result = fleet.step("a", gate="go", then="retry").delay()
    fleet.until(result, "STARTED")
    with server.killed():
        fleet.open("go")
        eventually(lambda: in_relay(fleet, "starts") and in_relay(fleet, "ends"), PATIENCE)
        worker.kill()
    fleet.worker()
    failure = fleet.until(result, "FAILURE")
    assert (failure.error_type, failure.attempt) == ("TaskStuck", 2)


@pytest.mark.slow
def test_a_worker_that_reaches_only_the_broker_keeps_its_task(fleet_of, server):
    """With no remote control, nothing but the relay tells the others that it lives."""
    fleet = fleet_of(server.url(), lease=3, worker_enable_remote_control=False)
    with server.client() as client:
        client.execute_command("ACL SETUSER own on >word ~* &* +@all")
        fleet.config["result_backend"] = f"rb+redis://own:word@127.0.0.1:{server.port}/0"
        fleet.worker(TEST_OWN_MACHINE="1")
        first = fleet.step("first", gate="first").delay()
        fleet.until(first, "STARTED")  # which shows that the main process has reached the store
        fleet.open("first")
        assert first.get(PATIENCE) == "first"
        client.execute_command("ACL SETUSER own off")
        client.execute_command("CLIENT KILL USER own")
    result = fleet.step("a", gate="go").delay()
    eventually(lambda: "a" in fleet.notes(), PATIENCE)
    fleet.config["result_backend"] = f"rb+{server.url()}"
    fleet.worker()
    roster, until = Roster(fleet.store.rb_engine, 3), time.monotonic() + 12
    eventually(lambda: fleet.meta(result).ready or time.monotonic() > until, PATIENCE)
    assert (fleet.meta(result).status, len(roster.holders())) == ("PENDING", 2)
    fleet.open("go")
    assert values(fleet, [result]) == ["a"]


@pytest.mark.slow
def test_a_silent_store_keeps_no_news_from_the_broker(fleet_of, server):
    """The monitor's call never ends here."""
    fleet = fleet_of(server.url(), lease=3)
    worker = fleet.worker(TEST_MONITORS_PATIENCE="600")
    retried = fleet.step("retried", 3600, gate="go", then="retry later")
    retried = retried.on_error(fleet.errback()).delay()
    fleet.until(retried, "STARTED")
    with server.paused():
        fleet.open("go")
        eventually(lambda: in_relay(fleet, "ends") == 1, PATIENCE)
        cut_off = fleet.step("cut off", gate="never").delay()
        eventually(lambda: in_relay(fleet, "starts") == 1, PATIENCE)
        worker.kill()
    fleet.worker()
    assert fleet.until(cut_off, "FAILURE").error_type == "TaskStuck"
    eventually(lambda: not Roster(fleet.store.rb_engine, 3).silent(), PATIENCE)
    assert not fleet.meta(retried).ready
    assert "errback TaskStuck" not in fleet.notes()


@pytest.mark.slow
def test_a_slow_errback_hides_the_end_of_no_other_task(fleet_of, server):
    fleet = fleet_of(server.url(), lease=3, worker_lost_wait=0.1)
    worker = fleet.worker()
    quiet = fleet.step("quiet", task="quiet step", gate="go").on_error(fleet.errback()).delay()
    lost = fleet.step("lost", gate="never").on_error(fleet.errback(gate="never")).delay()
    fleet.until(lost, "STARTED")
    fleet.kill_child_of("lost")
    eventually(lambda: "errback WorkerLostError" in fleet.notes(), PATIENCE)
    with server.killed():
        fleet.open("go")
        eventually(lambda: in_relay(fleet, "ends") == 1, PATIENCE)
        worker.kill()
    roster = Roster(fleet.store.rb_engine, 3)
    (dead,) = roster.holders()
    fleet.worker()
    eventually(lambda: dead not in roster.holders(), PATIENCE)
    assert not fleet.meta(quiet).ready
    assert "errback TaskStuck" not in fleet.notes()


@pytest.mark.parametrize("is_down", [False, True], ids=["store up", "store down"])
def test_a_cancellation_outlasts_the_loss_of_its_tasks_process(fleet_of, server, is_down):
    fleet = fleet_of(server.url(), worker_lost_wait=0.1)
    worker = fleet.worker(concurrency=2)
    cancelled, deleted = results = [
        fleet.step(label, gate="go", then="retry and die").delay() for label in "ab"
    ]
    for result in results:
        fleet.until(result, "STARTED")
    fleet.store.mark_as_revoked(cancelled.id)
    assert fleet.command("forget", deleted.id).returncode == 0
    with server.killed() if is_down else nullcontext():
        fleet.open("go")
        eventually(lambda: worker.log().count("raised error: WorkerLostError") == 2, PATIENCE)
        eventually(lambda: not is_down or in_relay(fleet, "entries") == 2, PATIENCE)
    eventually(lambda: not (worker.spooled() or in_relay(fleet, "entries")), PATIENCE)
    assert [fleet.meta(each).status for each in results] == ["REVOKED"] * 2
    assert fleet.meta(deleted).name is None
    fleet.app.control.add_consumer("retries", reply=True, limit=1, timeout=PATIENCE)
    assert fleet.step("last").set(queue="retries").delay().get(PATIENCE) == "last"
    eventually(lambda: fleet.meta(cancelled).attempt == 2, PATIENCE)
    assert sorted(fleet.notes()) == ["a", "b", "last"]


@pytest.mark.slow
def test_a_task_ends_even_if_its_result_is_too_large_for_the_broker(fleet_of, server, own_server):
    fleet = fleet_of(server.url(), own_server(Redis("--proto-max-bulk-len", "1mb")), lease=3)
    worker = fleet.worker()
    with server.killed():
        result = fleet.step("a", 2**21, gate="go", then="return random bytes").delay()
        eventually(lambda: in_relay(fleet, "starts") == 1, PATIENCE)
        fleet.open("go")
        eventually(lambda: worker.spooled() and "could not hand" in worker.log(), PATIENCE)
        worker.kill()
    fleet.worker()
    assert fleet.until(result, "FAILURE").error_type == "TaskStuck"


@pytest.mark.slow
def test_the_broker_gets_only_so_many_bytes_of_arguments(fleet_of, server):
    fleet = fleet_of(server.url(), options={"heartbeat": 3})
    worker = fleet.worker("threads", 40)
    text = b64encode(random.Random(0).randbytes(250_000)).decode()
    with server.killed():
        results = [fleet.step(str(n), text, gate="never").delay() for n in range(40)]
        eventually(lambda: in_relay(fleet, "starts") == 40, PATIENCE)
        sizes = [len(b64decode(one)) for each in relayed(fleet, "starts") for one in each.values()]
        worker.kill()
    assert announcer.MOST_BYTES / 2 < sum(sizes) < announcer.MOST_BYTES + 40 * 2**11
    assert min(sizes) < 2**11
    fleet.worker()
    assert {fleet.until(each, "FAILURE").error_type for each in results} == {"TaskStuck"}

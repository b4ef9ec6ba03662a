"""What ``/metrics`` knows of real workers, which run no exporter."""

from unittest.mock import patch

import pytest
from celery import chord, group

from result_backends._engine import changes
from result_backends._monitoring.census import CensusTaker
from result_backends._spool.locating import folder_of
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import fleet_of
from tests.support.scrapes import scraped
from tests.web.dashboards import client_for

__all__ = ["fleet_of"]


@pytest.mark.slow
def test_a_prefork_workers_queue_tasks_and_death_show(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=3)
    client = client_for(fleet.store)
    last = (fleet.step("a") | fleet.step("b", gate="never") | fleet.step("c")).delay()
    figures = scraped(client, lambda figures: figures.get(("tasks", "step", "PENDING")) == 3)
    assert figures["queued_tasks", "step"] == 1

    worker = fleet.worker()
    fleet.until(last.parent, "STARTED")
    figures = scraped(client, lambda figures: figures.get(("tasks", "step", "STARTED")))
    assert (figures["queued_tasks", "step"], figures["recent_tasks", "step", "SUCCESS"]) == (0, 1)
    assert figures["queue_time_seconds", "step", "median"] > 0
    scraped(client, lambda figures: figures.get(("workers", "alive")) == 1)

    worker.kill()
    figures = scraped(client, lambda figures: figures.get(("lost_tasks", "step")))
    assert (figures["workers", "alive"], figures["workers", "lost"]) == (0, 1)


#: Each makes a callback of steps that no worker takes, and says how many of those it starts with.
CALLBACKS = {
    "task": (lambda late: late(), 1),
    "chain": (lambda late: late() | late(), 1),
    "group": (lambda late: group(late(), late() | late()), 2),
    "chord": (lambda late: chord([late(), late()], late()), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLBACKS)
@pytest.mark.parametrize("in_a_chain", [False, True])
def test_a_callback_is_not_queued_until_it_is_sent(fleet_of, url_of, in_a_chain, kind):
    fleet = fleet_of(url_of("redis"))
    taker, (make, count) = CensusTaker(fleet.store.rb_engine), CALLBACKS[kind]
    slow = fleet.step("slow", task="silent step", gate="go")  # which has no record
    quick = fleet.step("quick")
    callback = make(lambda: fleet.step("sum", task="late step").set(queue="unread"))
    canvas = chord([slow, quick], callback)
    fleet.worker()
    (fleet.step("first") | canvas if in_a_chain else canvas).delay()

    eventually(lambda: fleet.store.count_by_state().get("SUCCESS") == 1 + in_a_chain, 60)
    eventually(lambda: "late step" in taker.take().names, 60)
    assert taker.take().names["late step"].queued == 0
    fleet.open("go")
    eventually(lambda: taker.take().names["late step"].queued == count, 60)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chain", "chord", "chord of a chain"])
@pytest.mark.parametrize("place", ["alone", "step", "callback"])
def test_a_replaced_task_is_not_queued_until_its_last_step_is_sent(fleet_of, url_of, place, kind):
    fleet = fleet_of(url_of("redis"))
    taker = CensusTaker(fleet.store.rb_engine)
    slow, last = fleet.step("slow", gate="go"), fleet.step("last").set(queue="unread")
    body = last if kind == "chord" else fleet.step("body") | last
    canvas = slow | last if kind == "chain" else chord([slow, fleet.step("quick")], body)
    replaced = fleet.step("old", canvas, task="late step", then="replace").set(immutable=True)
    before = fleet.step("a"), fleet.step("b")
    fleet.worker()
    places = {"alone": replaced, "step": before[0] | replaced, "callback": chord(before, replaced)}
    result = places[place].delay()

    def queued():
        return sum(figures.queued for figures in taker.take().names.values())

    eventually(lambda: "slow" in fleet.notes() and fleet.meta(result).exists, 60)
    eventually(lambda: queued() == 0, 60)
    fleet.open("go")
    eventually(lambda: fleet.meta(result).status == "STARTED" or queued() == 1, 60)


@pytest.mark.slow
def test_a_replacement_is_not_taken_for_a_link_of_its_name(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    fleet.worker(concurrency=1)
    canvas = fleet.step("x").set(queue="unread") | fleet.step("y")
    result = fleet.step("old", canvas, then="replace").set(link=fleet.step("link")).delay()
    fleet.step("behind it").delay().get(60)
    assert fleet.meta(result).status in ("PENDING", "STARTED")


@pytest.mark.slow
def test_a_step_is_queued_after_one_that_stores_no_result(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    taker = CensusTaker(fleet.store.rb_engine)
    first = fleet.step("a", gate="go").set(ignore_result=True)
    fleet.worker()
    fleet.until((first | fleet.step("b").set(queue="unread")).delay(), "PENDING")
    assert taker.take().names["step"].queued == 0
    fleet.open("go")
    eventually(lambda: taker.take().names["step"].queued == 1, 60)


@pytest.mark.slow
def test_a_callback_may_have_the_id_of_its_chord(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), result_expires=None)
    taker = CensusTaker(fleet.store.rb_engine)
    callback = fleet.step("sum", task="late step").set(queue="unread")
    fleet.worker()
    chord([fleet.step("a"), fleet.step("b")], callback).apply_async(task_id="both")
    eventually(lambda: taker.take().names["late step"].queued == 1, 60)
    eventually(lambda: not fleet.app.backend.rb_chord("both").group.is_open(), 60)


@pytest.mark.slow
def test_a_resumed_chords_callback_is_queued_once_it_is_sent(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"))
    taker = CensusTaker(fleet.store.rb_engine)
    members = fleet.step("a", then="fail"), fleet.step("b")
    callback = fleet.step("sum", task="late step").set(queue="unread")
    worker = fleet.worker()
    result = (fleet.step("first") | chord(members, callback)).delay()
    fleet.until(result, "FAILURE")
    failure = fleet.store.workflow(result.id).first_failure
    fleet.open("mended a")
    with worker.paused():
        assert fleet.command("retry", failure.task_id, program="plain -A").returncode == 0
        late = taker.take().names["late step"]
        assert (late.tasks, late.queued) == ({"PENDING": 1}, 0)
    eventually(lambda: taker.take().names["late step"].queued == 1, 60)


@pytest.mark.slow
def test_a_workers_backlog_reaches_a_dashboard_on_another_machine(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), lease=3)
    worker, engine = fleet.worker(), fleet.store.rb_engine
    client = client_for(fleet.store)
    with patch.dict("os.environ", XDG_STATE_HOME=str(worker.disk)):
        folder = folder_of(engine)
    folder.create()
    with folder.turn() as is_alone:  # so the worker leaves the delivery to this process
        assert is_alone
        folder.put([changes.state(engine, task_id, 1, "SUCCESS") for task_id in "ab"])
        figures = scraped(client, lambda figures: figures.get(("spool_results", "workers")) == 2)
    assert figures["spool_age_seconds", "workers"] > 0
    assert figures["spool_results", "local"] == 0
    scraped(client, lambda figures: figures.get(("spool_results", "workers")) == 0)

"""What ``/metrics`` knows of real workers, which run no exporter."""

from unittest.mock import patch

import pytest
from celery import chord

from result_backends._engine import changes
from result_backends._spool.locating import folder_of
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


@pytest.mark.slow
@pytest.mark.parametrize("in_a_chain", [False, True])
def test_a_callback_is_not_queued_until_it_is_sent(fleet_of, url_of, in_a_chain):
    fleet = fleet_of(url_of("redis"))
    client = client_for(fleet.store)
    members = fleet.step("slow", gate="go"), fleet.step("quick")
    canvas = chord(members, fleet.step("sum", task="late step").set(queue="unread"))
    fleet.worker()
    (fleet.step("first") | canvas if in_a_chain else canvas).delay()

    def once_done(count):
        def is_so(figures):
            done = figures.get(("tasks", "step", "SUCCESS")) == count + in_a_chain
            return done and ("queued_tasks", "late step") in figures

        return scraped(client, is_so)

    assert once_done(1)["queued_tasks", "late step"] == 0
    fleet.open("go")
    assert once_done(2)["queued_tasks", "late step"] == 1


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

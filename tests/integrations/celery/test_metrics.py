"""What ``/metrics`` knows of real workers, which run no exporter."""

from unittest.mock import patch

import pytest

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

"""Steps under Dramatiq's and Taskiq's real workers."""

import asyncio

import pytest
from taskiq import InMemoryBroker

from result_backends import current_task
from result_backends._display.viewer import Viewer
from result_backends.integrations.taskiq import TaskiqBackend, TrackStarted
from result_backends.testing.contract.helpers import DAY, lifetime_of
from tests.integrations.test_running import SYSTEMS, stub
from tests.support.functions import STEPS, has_run_each_step_once
from tests.support.workers import PATIENCE, quick_on, until

__all__ = ["stub"]

on_each = pytest.mark.parametrize("system", ["dramatiq", "taskiq"])


@pytest.fixture
def started(system, url, configure, log, shared_server, monkeypatch):
    """``started()``: a worker for the length of a block, and a function that sends it a task."""
    configure(url)
    monkeypatch.setenv("TEST_HEARTBEAT", "30")
    monkeypatch.setenv("dramatiq_worker_timeout", "50")
    return lambda: SYSTEMS[system](url, log, shared_server)


@on_each
@pytest.mark.parametrize("store", quick_on("redis", among=["redis", "postgresql", "mongodb"]))
def test_retries_replay_the_stored_steps(started, backend, tmp_path):
    with started() as send:
        send("in_steps", "t", str(tmp_path), "fail")
        until(lambda: backend.get_task_meta("t").status == "SUCCESS")
    assert has_run_each_step_once(tmp_path, backend.get_task_meta("t").result)


@pytest.mark.slow
@on_each
@pytest.mark.parametrize("store", ["redis", "postgresql"])
def test_a_worker_that_is_killed_after_each_step_repeats_none(started, backend, tmp_path):
    for count in range(1, len(STEPS) + 2):
        with started() as send:  # as a broker delivers it again
            send("in_steps", "t", str(tmp_path), "die")
            if count > len(STEPS):
                backend.wait("t", PATIENCE)
            else:
                until(lambda: _stored_steps(backend) >= count)  # noqa: B023
    assert has_run_each_step_once(tmp_path, backend.get_task_meta("t").result)
    assert backend.get_task_meta("t").started_at < backend.get_task_meta("t").run_started_at


def _stored_steps(backend):
    steps = Viewer(backend).task("t").history.steps
    return len(steps.lines) if steps else 0


def test_a_record_outlasts_the_delay_of_dramatiqs_retry(stub):
    def put_off():
        current_task().step("pay", int)
        raise ConnectionError

    app = stub(expires=DAY)
    app.send(put_off, min_backoff=6000 * DAY, max_backoff=6000 * DAY)
    until(lambda: app.backend.get_task_meta("t").status == "RETRY")
    assert until(lambda: lifetime_of(app.backend, "t") > 3 * DAY)


def test_each_run_of_a_taskiq_schedule_takes_its_own_steps():
    async def main():
        results = TaskiqBackend("memory://")
        broker = InMemoryBroker(await_inplace=True).with_result_backend(results)
        broker.add_middlewares(TrackStarted())

        @broker.task("tick")
        async def tick(number):
            return await current_task().step_async("count", int, number)

        for number in range(3):
            await tick.kicker().with_task_id("t").with_labels(schedule_id="s").kiq(number)
            assert (await results.get_result("t")).return_value == number
        assert _stored_steps(results.backend.sync) == 1

    asyncio.run(main())

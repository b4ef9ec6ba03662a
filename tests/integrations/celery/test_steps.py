"""Steps under real prefork workers."""

import pytest

from result_backends import current_task
from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends.integrations.celery.rerunning import CeleryBroker
from result_backends.testing.contract.helpers import DAY, eventually, lifetime_of
from tests.support.fleets import PATIENCE, fleet_of
from tests.support.functions import STEPS, has_run_each_step_once, in_steps, runs

__all__ = ["fleet_of"]

LISTED = ["sqlite", "redis", "postgresql", "mariadb", "mongodb"]


def sender(fleet):
    def send(name, *args, **options):
        folder = fleet.folder / name
        folder.mkdir(exist_ok=True)
        return folder, fleet.app.signature(name, (str(folder), *args)).apply_async(**options)

    return send


@pytest.mark.slow
@pytest.mark.parametrize("store", LISTED)
def test_no_stored_step_runs_again(fleet_of, url):
    fleet = fleet_of(url)
    fleet.worker()
    send, engine = sender(fleet), fleet.store.rb_engine
    fleet.app.task(name="in steps", shared=False)(in_steps)

    for name in "in steps, retried", "in steps, redelivered":
        folder, result = send(name)
        assert has_run_each_step_once(folder, fleet.until(result, "SUCCESS").result)

    folder, result = send("in steps")
    for _ in STEPS:  # its child is killed after each, and an operator runs it again
        assert fleet.until(result, "FAILURE").error_type == "WorkerLostError"
        operator = Operator(engine, CeleryBroker(fleet.app))
        assert [each.reason for each in operator.retry(targets.named(engine, [result.id]))] == [
            None
        ]
    assert has_run_each_step_once(folder, result.get(PATIENCE))

    folder, result = send("in steps, replaced", 2)
    assert (result.get(PATIENCE), runs(folder)) == (0, {"2": 1, "1": 1, "0": 1})


@pytest.mark.parametrize("tracking", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_steps_change_nothing_that_celery_promises(fleet_of, url_of, tracking):
    fleet = fleet_of(url_of("redis"), options={"tracking": tracking})
    fleet.worker(concurrency=1)
    send = sender(fleet)

    for use in 1, 2:  # an ignored result leaves no record, so its id starts afresh
        folder, result = send("in steps, ignored", task_id="nightly")
        eventually(lambda: runs(folder)["ended"] == use, PATIENCE)  # noqa: B023
        eventually(lambda: not fleet.meta(result).exists)  # noqa: B023
        assert runs(folder) == dict.fromkeys([*STEPS, "ended"], use)

    for use, then in enumerate(["ignore", "ignore", None, "fail", None, None]):
        folder, _ = send("in steps, reused", use, then, task_id="reused")
        assert fleet.app.signature("in steps, outer").delay().get(PATIENCE) == [0, 1, 2]
    assert runs(folder) == {"0": 1, "1": 1, "2": 1, "3": 2, "5": 1}  # only a failure is resumed

    folder, result = send("in steps, gated")
    eventually(lambda: runs(folder), PATIENCE)
    assert result.state == "PENDING"
    assert fleet.command("cancel", result.id).returncode == 0
    (folder / "open").touch()
    later = fleet.app.signature("in steps, put off", [3 * DAY]).delay()
    fleet.until(later, "RETRY")
    eventually(lambda: lifetime_of(fleet.store, later.id) > 3 * DAY)
    eventually(lambda: fleet.meta(result).worker and fleet.meta(result).status == "REVOKED")
    assert runs(folder) == {"first": 1}


def test_an_eager_task_replays_its_steps_and_stores_nothing(configured, tmp_path):
    backend = configured(task_always_eager=True)
    task = backend.app.task(name="eager", shared=False, autoretry_for=(ConnectionError,))(in_steps)
    for use in "ab":
        (folder := tmp_path / use).mkdir()
        assert has_run_each_step_once(
            folder, task.apply_async([str(folder), "fail"], task_id="t").get()
        )
    assert backend.store.count_by_state() == {}
    with pytest.raises(RuntimeError):
        current_task()

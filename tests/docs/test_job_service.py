"""examples/job_service, as real processes: on its embedded defaults, and on Redis and MongoDB."""

import configparser
import os
import signal
import subprocess
import uuid
from unittest.mock import Mock

import pytest
from celery.exceptions import Ignore, Reject

from examples.job_service import analysis, config, runs, tasks
from result_backends import Backend
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually
from tests.support.job_service import COMMAND, ROOT, Service
from tests.support.servers import PASSWORD, MongoDB, Redis

QUICK = {"csv": "city,ms\na,10\nb,20\nc,30\nd,40\n", "column": "ms", "resamples": 200}
BAD = {**QUICK, "csv": "city,ms\na,10\nb,fast\n"}
ENDLESS = {"csv": "ms\n" + "1\n2\n" * 2000, "column": "ms", "resamples": 10_000_000}


def states(run):
    return [step["status"] for step in run["steps"].values()]


def finished(service, run_id):
    """The run, once none of its steps is open."""

    def run():
        run = service.get(f"/runs/{run_id}")
        return all(step["ready"] for step in run["steps"].values()) and run

    return eventually(run, 90)


def under_way(service, job=ENDLESS):
    """The id of a new run, once it has reported progress."""
    run_id = service.submit(**job)
    eventually(lambda: service.get(f"/task/{run_id}-resample").get("progress"), 90)
    return run_id


@pytest.fixture(scope="class")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with Service(folder, JOBS_CONCURRENCY=1) as service:
        everything = service.start()
        service.until_health("healthy")
        yield service
        everything.send_signal(signal.SIGINT)
        assert everything.wait(60) == 0
        assert "Traceback" not in service.log.read_text()


class TestEmbedded:
    def test_a_job_runs_to_its_result(self, service):
        response = service.http.post("/runs", json=QUICK)
        assert response.status_code == 202
        run_id, task_ids = response.json()["run_id"], response.json()["task_ids"]
        assert all(service.http.get(f"/task/{i}").status_code == 200 for i in task_ids.values())
        assert finished(service, run_id)["status"] == "SUCCESS"
        last = task_ids["report"]
        shown = {"task_id": last, "status": "SUCCESS", "ready": True, "source": "sqlite"}
        assert service.get(f"/task/{last}") == shown
        result = service.get(f"/task/result/{last}")["result"]
        assert 10 <= result["low"] < result["mean"] == 25 < result["high"] <= 40
        assert result["summary"].startswith("ms: mean 25, 95% interval ")

    def test_a_failed_step_takes_its_tail_with_it(self, service):
        run_id = service.submit(**BAD)
        assert states(finished(service, run_id)) == ["FAILURE"] * 3
        error = service.get(f"/task/result/{run_id}-report")["error"]
        assert error == "ValueError: line 3: 'fast' is not a number"

    def test_cancelling_stops_a_running_job_and_skips_a_queued_one(self, service):
        running = under_way(service)
        queued, deleted = service.submit(**QUICK), service.submit(**QUICK)
        assert service.http.get(f"/task/result/{running}-resample").status_code == 202
        assert [service.get(f"/runs/{r}")["status"] for r in (running, queued)] == [
            "STARTED",
            "PENDING",
        ]
        assert service.http.delete(f"/runs/{running}").status_code == 409
        for run_id in queued, deleted:
            service.http.post(f"/runs/{run_id}/cancel").raise_for_status()
        assert service.http.delete(f"/runs/{deleted}").status_code == 204
        assert service.http.post(f"/runs/{running}/cancel").json()["status"] == "REVOKED"

        # There is one worker process, so it has got past all three.
        assert finished(service, service.submit(**QUICK))["status"] == "SUCCESS"
        assert states(service.get(f"/runs/{running}")) == ["SUCCESS", "REVOKED", "REVOKED"]
        assert states(service.get(f"/runs/{queued}")) == ["REVOKED"] * 3
        assert service.http.get(f"/task/{deleted}-parse").status_code == 404

    def test_cancelling_a_finished_run_changes_nothing(self, service):
        run = finished(service, service.submit(**QUICK))
        assert service.http.post(f"/runs/{run['run_id']}/cancel").json() == run

    def test_runs_are_listed_newest_first_until_deleted(self, service):
        first, second, third = (service.submit(**QUICK) for _ in range(3))
        finished(service, second)
        assert [run["run_id"] for run in service.runs(limit=2)][:3] == [third, second, first]
        assert service.http.delete(f"/runs/{second}").status_code == 204
        assert [run["run_id"] for run in service.runs(limit=2)][:2] == [third, first]

    def test_an_unknown_id_is_404(self, service):
        (worker,) = service.get("/health")["workers"]
        for unknown in uuid.uuid4(), "x" * 300, "%00", worker:
            for path in "task", "task/result", "runs":
                assert service.http.get(f"/{path}/{unknown}").status_code == 404

    @pytest.mark.parametrize(
        ("body", "cause"),
        [
            ('{"column": "ms"}', "'csv'"),
            ('{"csv": "\\ud800", "column": "ms"}', "'csv'"),
            ('{"csv": "a", "column": "a", "resamples": 0}', "'resamples'"),
            ('{"csv": "a", "column": "a", "resample": 10}', "'resample'"),
            ("{", "JSON"),
        ],
    )
    def test_a_bad_job_is_refused_with_its_cause(self, service, body, cause):
        headers = {"content-type": "application/json"}
        response = service.http.post("/runs", content=body, headers=headers)
        assert (response.status_code, cause in response.json()["detail"]) == (422, True)

    def test_a_bad_cursor_is_refused(self, service):
        assert service.http.get("/runs", params={"cursor": "nonsense"}).status_code == 422


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JOBS_PORT", "http"),
        ("JOBS_STUCK_AFTER", "-1"),
        ("RESULT_BACKEND_URL", f"redsi://:{PASSWORD}@127.0.0.1:1"),
        ("RESULT_BACKEND_URL", "memcached://127.0.0.1:1"),
        ("JOBS_BROKER_URL", f"redsi://:{PASSWORD}@127.0.0.1:1"),
    ],
    ids=range(5),
)
def test_a_bad_setting_ends_in_one_line(tmp_path, name, value):
    with Service(tmp_path, **{name: value}) as service:
        assert service.start("api").wait(60) == 1
    (line,) = service.log.read_text().splitlines()
    assert line.startswith(name)
    assert PASSWORD not in line


def test_a_column_is_read_as_spreadsheets_write_it():
    text = '\ufeffname , ms\r\n"a,b", 1.5\r\n\r\nshort\r\nc,\r\nd,2e1\r\n'
    assert analysis.read_column(text, "ms") == [1.5, 20]
    for bad, cause in ("s\n1\n2", "no column"), ("ms\n1", "two numbers"), ("ms\n1\nnan", "line 3"):
        with pytest.raises(ValueError, match=cause):
            analysis.read_column(bad, "ms")


def test_the_units_start_the_roles_that_there_are():
    deploy = ROOT / "examples/job_service/deploy"
    units = configparser.ConfigParser(interpolation=None)
    units.read([deploy / "supervisor.conf", deploy / "job-service@.service"])
    roles = units["group:job-service"]["programs"].split(",")
    usage = subprocess.run([*COMMAND, "--help"], cwd=ROOT, capture_output=True, text=True).stdout
    assert f"{{{','.join(roles)}}}" in usage
    start = " ".join(COMMAND[1:])
    assert all(f"{start} {role}" in units[f"program:{role}"]["command"] for role in roles)
    assert units["Service"]["ExecStart"].endswith(f"{start} %i")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_redis_and_mongodb_through_faults(own_server, tmp_path):
    broker, hot, durable = map(own_server, (Redis(), Redis(), MongoDB()))
    with Service(
        tmp_path,
        RESULT_BACKEND_URL=f"{hot.url()}?expires=5;{durable.url()}",
        JOBS_BROKER_URL=broker.url(),
        JOBS_CONCURRENCY=1,
        JOBS_HEARTBEAT=1,
        JOBS_SWEEP_EVERY=1,
        JOBS_STUCK_AFTER=6,
    ) as service:

        def last_step(run_id):
            return service.get(f"/task/result/{run_id}-report")

        # With no worker, a job is queued and the service says that it is unhealthy.
        service.start("api")
        service.start("beat")
        report = service.until_health("unhealthy")
        assert (report.status_code, report.json()["problems"]) == (503, ["no worker is alive"])
        first = service.submit(**QUICK)
        assert states(service.get(f"/runs/{first}")) == ["PENDING"] * 3
        worker = service.start("worker")
        service.until_health("healthy")

        # A result comes from Redis until its copy there expires, and then from MongoDB.
        assert finished(service, first)["status"] == "SUCCESS"
        cached = eventually(lambda: (step := last_step(first))["source"] == "redis" and step)
        stored = eventually(lambda: (step := last_step(first))["source"] == "mongodb" and step)
        assert stored["result"] == cached["result"]

        # A killed worker's step is failed, and so are those behind it.
        killed = under_way(service)
        service.kill(worker)
        service.until_health("unhealthy")
        assert states(finished(service, killed)) == ["SUCCESS", "FAILURE", "FAILURE"]
        assert service.get(f"/task/result/{killed}-resample")["error"].startswith("TaskStuck")
        assert last_step(killed)["error"] == "Abandoned: the step 'resample' ended in FAILURE"

        # A worker that was only stalled comes back, and cannot change the verdict.
        worker = service.start("worker")
        stalled = under_way(service)
        os.killpg(worker.pid, signal.SIGSTOP)
        assert states(finished(service, stalled)) == ["SUCCESS", "FAILURE", "FAILURE"]
        os.killpg(worker.pid, signal.SIGCONT)
        assert finished(service, service.submit(**QUICK))["status"] == "SUCCESS"
        assert states(service.get(f"/runs/{stalled}")) == ["SUCCESS", "FAILURE", "FAILURE"]

        # Without the hot tier, everything goes on from MongoDB.
        hot.kill()
        assert service.until_health("degraded").status_code == 200
        assert last_step(first) == stored
        uncached = service.submit(**QUICK)
        assert finished(service, uncached)["status"] == "SUCCESS"
        hot.start()
        service.until_health("healthy")
        eventually(lambda: last_step(uncached)["source"] == "redis")

        # Without the broker, a job is turned away and nothing of it stays queued.
        broker.kill()
        assert service.until_health("unhealthy").json()["problems"] == [
            "the broker does not answer"
        ]
        assert service.http.post("/runs", json=QUICK).status_code == 503
        assert states(next(service.runs())) == ["FAILURE"] * 3
        broker.start()
        service.until_health("healthy")
        assert finished(service, service.submit(**QUICK))["status"] == "SUCCESS"

        verdicts = [run["status"][0] for run in service.runs()]
        assert "".join(reversed(verdicts)) == "SFFSSFS"

        durable.kill()
        assert service.until_health("unhealthy").json()["problems"][0].startswith("durable tier")
    assert PASSWORD not in service.log.read_text()


def test_the_sweep_ends_what_a_crash_left_waiting(monkeypatch):
    with Backend.from_url("memory://") as store:
        monkeypatch.setattr(runs, "store", lambda: store)
        half_cancelled, half_failed, waiting = (runs.record_as_queued() for _ in range(3))
        store.mark_as_revoked(f"{half_cancelled}-parse")
        store.mark_as_done(f"{half_failed}-parse")
        store.mark_as_failure(f"{half_failed}-resample", ValueError())
        assert runs.sweep() == []
        found = runs.load([half_cancelled, half_failed, waiting])
        assert [run.steps[-1].status for run in found] == ["REVOKED", "FAILURE", "PENDING"]

        # Its message was lost.
        monkeypatch.setattr(config, "QUEUED_AT_MOST", 0)
        assert sorted(runs.sweep()) == sorted(runs.task_ids(waiting).values())


def test_a_step_goes_back_to_the_queue_in_an_outage_and_then_runs_once(monkeypatch):
    with Backend.from_url("memory://") as store:
        monkeypatch.setattr(tasks, "store", lambda: store)
        store.store_result("t", None, "PENDING")
        task = Mock(request=Mock(id="t"))
        with inject_failures(store, None), pytest.raises(Reject) as raised:
            tasks._begin(task)
        assert raised.value.requeue
        tasks._begin(task)
        assert store.get_task_meta("t").status == "STARTED"
        with pytest.raises(Ignore):
            tasks._begin(task)

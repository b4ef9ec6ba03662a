"""The Procrastinate adapter, with its jobs on a real PostgreSQL."""

import asyncio
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import procrastinate
import psycopg
import pytest
from procrastinate.exceptions import ConnectorException, TaskNotFound
from procrastinate.jobs import Status
from procrastinate.manager import JobManager
from procrastinate.testing import InMemoryConnector

from result_backends import ConfigurationError, EncodeError, TaskRevoked, TaskStuck, WaitTimeout
from result_backends._model import internal_id
from result_backends._runs.queued import Queued
from result_backends._workflows.turns import due_at
from result_backends.cli.exits import Exit
from result_backends.integrations.procrastinate import ProcrastinateBackend
from tests.integrations.procrastinate_app import STEPS, build
from tests.support import ROOT, commands
from tests.support.servers import PASSWORD, Redis, free_port
from tests.support.timing import timed
from tests.support.workers import PATIENCE, until, worker
from tests.web.dashboards import client_for, hidden_fields, post

MODULE = "tests.integrations.procrastinate_app"
WORKER = "procrastinate", f"--app={MODULE}.app", "worker"


@pytest.fixture(scope="module")
def postgresql(shared_server):
    return shared_server("postgresql")


@pytest.fixture(scope="module")
def new_database(postgresql):
    """``new_database()``: the URL of a database with Procrastinate's tables, as its plain owner."""
    owner = f"u{uuid.uuid4().hex[:12]}"
    with postgresql.client() as admin:
        admin.execute(f"CREATE ROLE {owner} LOGIN PASSWORD '{PASSWORD}'")

    def create():
        name = f"jobs_{uuid.uuid4().hex[:12]}"
        with postgresql.client() as admin:
            admin.execute(f"CREATE DATABASE {name} OWNER {owner}")
        url = postgresql.url().replace("tester", owner).removesuffix("postgres") + name
        with psycopg.connect(url) as connection:
            connection.execute(procrastinate.schema.SchemaManager.get_schema())
        return url

    return create


@pytest.fixture(scope="module")
def jobs_url(new_database):
    return new_database()


def start_anew(jobs_url):
    with psycopg.connect(jobs_url) as connection:
        connection.execute("TRUNCATE procrastinate_jobs RESTART IDENTITY CASCADE")


@pytest.fixture
def built(jobs_url, url_of, monkeypatch):
    """``built()``: an open app with no jobs, whose store this process's workers have too."""
    start_anew(jobs_url)
    monkeypatch.setenv("TEST_JOBS", jobs_url)
    monkeypatch.setenv("TEST_STORE", store_url := url_of("postgresql"))
    with ExitStack() as stack:

        def make(jobs=jobs_url, url=store_url, **options):
            made = build(jobs, url, **options)
            stack.enter_context(made.backend)
            stack.enter_context(made.app.open())
            return made

        yield make


@pytest.fixture
def site(built):
    return built()


@contextmanager
def reopening(site):
    """Opening an app for coroutines closes it for blocking calls."""
    try:
        yield
    finally:
        site.app.open()


def drain(site, **options):
    """Run a worker in this process until no job is left."""
    with reopening(site):
        site.app.run_worker(wait=False, install_signal_handlers=False, **options)


def beside_a_worker(site, scenario, **options):
    """Return what a coroutine function returns, while a worker runs on its loop."""

    async def main():
        async with site.app.open_async(), asyncio.timeout(PATIENCE):
            running = site.app.run_worker_async(install_signal_handlers=False, **options)
            task = asyncio.create_task(running)
            try:
                return await scenario()
            finally:
                task.cancel()
                await asyncio.wait([task])

    with reopening(site):
        return asyncio.run(main())


def meta_of(site, job_id):
    return site.backend.get_task_meta(site.results.task_id(job_id))


def stored(site, job_id):
    return until(lambda: (meta := meta_of(site, job_id)).exists and meta)


async def waiting_at_its_gate(site, job_id):
    task_id = await site.results.task_id_async(job_id)
    while (meta := site.backend.get_task_meta(task_id)).result != "waiting":
        await asyncio.sleep(0.01)
    return meta


def status_of(site, job_id):
    return site.app.job_manager.get_job_status(job_id).value


def act(site, action, job_id, **app):
    """Confirm an action on the dashboard, and return its report."""
    client = client_for(site.backend, **app)
    asked = post(client, "/confirm", action=action, id=site.results.task_id(job_id))
    return post(client, "/act", **hidden_fields(asked)).text


def break_after(folder, *steps):
    for name in steps:
        (folder / f"broken after {name}").touch()


def calls_in(folder):
    return tuple((folder / "calls").read_text().split())


# Values and states.


def test_another_process_gets_a_workers_values_and_errors(site, log):
    with worker(log, *WORKER):
        assert site.results.get(site.add.defer(x=1, y=2), PATIENCE) == 3
        with pytest.raises(TypeError, match="unsupported operand") as raised:
            site.results.get(site.add.defer(x=1, y="2"), PATIENCE)
    assert "return x + y" in str(raised.value.__cause__)


def test_every_way_of_deferring_stores_pending(site):
    async def defer():
        async with site.app.open_async():
            job = site.add.configure(task_kwargs={"timestamp": 60}).job
            periodic = await site.app.job_manager.defer_periodic_job(job, "", 60)
            assert await site.app.job_manager.defer_periodic_job(job, "", 60) is None
            return [periodic, await site.add.defer_async(), *await site.add.batch_defer_async({})]

    with reopening(site):
        job_ids = asyncio.run(defer())
    job_ids += site.add.defer(), *site.add.batch_defer({}, {})
    metas = [stored(site, job_id) for job_id in job_ids]
    assert {(m.status, m.name, m.queue, m.worker) for m in metas} == {
        ("PENDING", "add", "sums", None)
    }
    assert site.backend.count_tasks() == 6


def test_a_closed_app_defers_on_the_callers_connection(site, jobs_url):
    site.app.close()
    with psycopg.connect(jobs_url) as connection:
        job_id = site.add.configure(connection=connection).defer(x=1, y=2)
    assert stored(site, job_id).status == "PENDING"


def test_a_scheduled_jobs_record_outlasts_its_delay(site):
    due = datetime.now(UTC) + timedelta(days=3)
    job_id = site.add.configure(schedule_at=due).defer(x=1, y=2)
    task_id, engine = stored(site, job_id).task_id, site.backend.rb_engine
    assert due_at(engine, engine.read(task_id, "get"), 0) / 1e6 == pytest.approx(due.timestamp())
    act(site, "cancel", job_id)
    meta = meta_of(site, job_id)
    assert (meta.status, meta.expires_at > due) == ("REVOKED", True)


def test_deferring_does_not_wait_for_a_dead_store(built):
    site = built(url=f"redis://127.0.0.1:{free_port()}")
    job_id, seconds = timed(site.add.defer)
    assert (job_id, seconds < 1) == (1, True)


@pytest.mark.parametrize("name", ["gated", "gated_sync"])
def test_a_running_job_is_started_and_has_its_task(site, tmp_path, name):
    async def scenario():
        job_id = await site.app.tasks[name].defer_async(gate=str(tmp_path / "gate"))
        meta = await waiting_at_its_gate(site, job_id)
        assert (meta.status, meta.queue, meta.attempt) == ("STARTED", "default", 1)
        assert meta.worker
        assert site.backend.rb_engine.read(meta.task_id, "get").run.lease
        with pytest.raises(WaitTimeout):
            await site.results.get_async(job_id, 0.01)
        (tmp_path / "gate").touch()
        assert await site.results.get_async(job_id) == meta.task_id

    beside_a_worker(site, scenario)


def test_a_waiter_gets_no_error_that_is_retried(site):
    async def scenario():
        job_id = await site.flaky.defer_async(failures=2)
        return job_id, await site.results.get_async(job_id)

    job_id, value = beside_a_worker(site, scenario)
    entries = site.backend.history(site.results.task_id(job_id))
    assert value == 3
    assert [(e.state, e.attempt, e.value.args) for e in entries] == [
        ("RETRY", 1, ("attempt 1",)),
        ("RETRY", 2, ("attempt 2",)),
    ]


def test_a_job_fails_once_procrastinate_gives_up(site):
    job_id, private = site.flaky.batch_defer({"failures": 9}, {"failures": 9, "token": "t0ps3cret"})
    drain(site)
    with pytest.raises(KeyError, match="attempt 3"):
        site.results.get(job_id, 0)
    assert meta_of(site, job_id).extra["kwargs"] == {"failures": 9}
    record = site.backend.rb_engine.read(site.results.task_id(private), "get")
    assert (record.state, b"t0ps3cret" in record.payload) == ("FAILURE", False)


def test_a_failure_that_the_database_has_not_heard_of_reaches_no_waiter(site, monkeypatch):
    async def fail(*args):
        raise ConnectorException

    job_id = site.add.defer(x=1, y="2")
    monkeypatch.setattr(JobManager, "finish_job_by_id_async", fail)
    drain(site)
    assert (status_of(site, job_id), meta_of(site, job_id).status) == ("doing", "STARTED")


def test_without_tracking_only_runs_are_stored(built):
    site = built(tracking=False)
    job_id = site.add.defer(x=1, y="2")
    site.backend.rb_engine.service(Queued).get().flush()
    assert not meta_of(site, job_id).exists
    drain(site)
    assert (meta_of(site, job_id).status, meta_of(site, job_id).extra) == ("FAILURE", {})


def test_an_unknown_task_and_an_unstorable_value_are_failures(site):
    unknown, unstorable = site.app.configure_task("gone").defer(x=1), site.unstorable.defer()
    drain(site)
    with pytest.raises(TaskNotFound, match="no task 'gone'"):
        site.results.get(unknown, 0)
    with pytest.raises(EncodeError):
        site.results.get(unstorable, 0)


def test_a_job_that_is_finished_by_hand_has_no_value(site):
    job_id = site.add.defer(x=1, y=2)

    async def scenario():
        await site.app.job_manager.finish_job_by_id_async(job_id, Status.SUCCEEDED, False)
        await site.results.get_async(job_id)

    with pytest.raises(RuntimeError, match="marked as succeeded"):
        beside_a_worker(site, scenario, queues=["none"])


def test_a_value_outlives_its_job_and_a_workers_own_middleware(site):
    async def double(call_next, context, worker):
        return 2 * await call_next()

    job_id = site.add.defer(x=1, y=2)
    drain(site, worker_middleware=[double], delete_jobs="always")
    site.app.close()
    assert site.results.get(job_id, 0) == 6


def test_what_cannot_be_set_up_is_refused(site):
    with pytest.raises(ConfigurationError, match="already"):
        ProcrastinateBackend(site.app, "memory://")
    with pytest.raises(ConfigurationError, match=r"procrastinate\.App first"):
        ProcrastinateBackend("memory://")
    with pytest.raises(TypeError):
        site.results.get(site.results.task_id(1), 0)


# Cancelling.


@pytest.mark.parametrize("options", [{}, {"abort": True}, {"delete_job": True}], ids=str)
def test_cancelling_a_queued_job_ends_its_waiters(site, options):
    job_id = site.add.defer(x=1, y=2)
    assert site.app.job_manager.cancel_job_by_id(job_id, **options)
    with pytest.raises(TaskRevoked, match="cancelled"):
        site.results.get(job_id, 0)


@pytest.mark.parametrize("name", ["gated", "gated_sync", "gated_retrying"])
def test_aborting_a_running_job_ends_its_waiters(site, tmp_path, name):
    async def scenario():
        job_id = await site.app.tasks[name].defer_async(gate=str(tmp_path / "gate"))
        await waiting_at_its_gate(site, job_id)
        await site.app.job_manager.cancel_job_by_id_async(job_id, abort=True)
        await site.results.get_async(job_id)

    with pytest.raises(TaskRevoked, match="aborted"):
        beside_a_worker(site, scenario, abort_job_polling_interval=0.05)


def test_a_job_that_ignores_an_abort_keeps_its_value(site, tmp_path):
    async def scenario():
        job_id = await site.gated_sync.defer_async(gate=str(tmp_path / "gate"), obeys=False)
        meta = await waiting_at_its_gate(site, job_id)
        await site.app.job_manager.cancel_job_by_id_async(job_id, abort=True)
        (tmp_path / "gate").touch()
        assert await site.results.get_async(job_id) == meta.task_id

    beside_a_worker(site, scenario)


def test_a_job_that_a_shutdown_interrupts_is_retried(site, tmp_path):
    job_id = site.gated_retrying.defer(gate=str(tmp_path / "gate"))
    beside_a_worker(site, lambda: waiting_at_its_gate(site, job_id), shutdown_graceful_timeout=0)
    assert meta_of(site, job_id).status == "RETRY"
    (tmp_path / "gate").touch()
    drain(site)
    assert site.results.get(job_id, 0) == site.results.task_id(job_id)


def test_a_cancellation_in_a_transaction_counts_once_committed(site, jobs_url, monkeypatch):
    monkeypatch.setattr("result_backends.integrations.procrastinate.backend._LOOK_EVERY", 0.02)
    undone, blocking, awaited = site.add.batch_defer(*[{"x": 1, "y": 2}] * 3)
    with psycopg.connect(jobs_url) as connection:
        site.app.job_manager.cancel_job_by_id(undone, connection=connection)
        connection.rollback()
        for job_id in blocking, awaited:
            site.app.job_manager.cancel_job_by_id(job_id, connection=connection)
    with pytest.raises(TaskRevoked):
        site.results.get(blocking, PATIENCE)
    with pytest.raises(TaskRevoked):
        beside_a_worker(site, lambda: site.results.get_async(awaited))
    drain(site)
    assert site.results.get(undone, 0) == 3


@pytest.mark.parametrize("action", ["cancel", "forget"])
def test_a_job_that_the_dashboard_has_stopped_never_starts(site, tmp_path, action):
    job_id = site.order_retrying.defer(folder=str(tmp_path))
    stored(site, job_id)
    act(site, action, job_id)
    drain(site)
    assert (status_of(site, job_id), meta_of(site, job_id).status) == ("aborted", "REVOKED")
    assert not (tmp_path / "calls").exists()


# Ids.


def test_two_databases_share_a_store(built, new_database):
    one, other = built(), built(new_database())
    assert one.add.defer(x=1, y=1) == other.add.defer(x=2, y=2) == 1
    drain(one)
    with pytest.raises(WaitTimeout):
        other.results.get(1, 0)
    drain(other)
    assert (one.results.get(1, 0), other.results.get(1, 0)) == (2, 4)


def test_a_restarted_sequence_finds_no_old_value_and_no_old_step(site, jobs_url, tmp_path):
    for runs in 1, 2:
        assert site.order.defer(folder=str(tmp_path)) == 1
        with pytest.raises(WaitTimeout):
            site.results.get(1, 0)
        drain(site)
        assert calls_in(tmp_path) == runs * STEPS
        start_anew(jobs_url)


def test_a_database_can_be_named(built):
    site = built(database="orders")
    assert stored(site, site.add.defer()).task_id == "1-orders"


def test_an_in_memory_connector_starts_anew_at_each_reset(site):
    with site.app.replace_connector(connector := InMemoryConnector()):
        for x in 1, 2:
            assert site.add.defer(x=x, y=1) == 1
            site.app.run_worker(wait=False, install_signal_handlers=False)
            assert site.results.get(1, 0) == x + 1
            connector.reset()


# Steps and reruns.


def test_a_retry_repeats_no_step(site, tmp_path):
    break_after(tmp_path, *STEPS)
    job_id = site.order_retrying.defer(folder=str(tmp_path))
    assert beside_a_worker(site, lambda: site.results.get_async(job_id))[-1] == "SHIP"
    assert (calls_in(tmp_path), meta_of(site, job_id).attempt) == (STEPS, 4)


def rerun_on_a_page(site, job_id):
    site.app.close()  # as a web process may have it
    assert "Retried 1 task" in act(site, "retry", job_id, app=site.app)


def rerun_by_command(site, job_id):
    task_id = site.results.task_id(job_id)
    assert commands.run("retry", "-A", MODULE, task_id).stdout == f"Retried {task_id}.\n"


def rerun_by_procrastinate(site, job_id):
    site.app.job_manager.retry_job_by_id(job_id, datetime.now(UTC))


@pytest.mark.parametrize("rerun", [rerun_on_a_page, rerun_by_command, rerun_by_procrastinate])
def test_a_rerun_goes_on_in_the_same_record_and_repeats_no_step(site, tmp_path, rerun):
    break_after(tmp_path, "charge")
    job_id = site.order.defer(folder=str(tmp_path))
    drain(site)
    assert meta_of(site, job_id).status == "FAILURE"
    rerun(site, job_id)
    assert not meta_of(site, job_id).ready
    drain(site)
    assert site.results.get(job_id, 0) == ["RESERVE", "CHARGE", "SHIP"]
    assert (calls_in(tmp_path), site.backend.count_tasks()) == (STEPS, 1)


def test_a_rerun_says_why_it_leaves_a_job(site):
    deleted = site.add.defer(x=1, y="2")
    drain(site, delete_jobs="always")
    locked, succeeded = site.add.configure(queueing_lock="l").defer(), site.unstorable.defer()
    drain(site)
    site.add.configure(queueing_lock="l").defer()
    reasons = {
        site.results.task_id(deleted): "Procrastinate has deleted its job",
        site.results.task_id(locked): "another job with its queueing lock is waiting",
        site.results.task_id(succeeded): "its job's status is succeeded, not failed",
        f"{locked}-other": "it is no job of this app's database",
        "plain": "it is no job of this app's database",
    }
    for task_id in f"{locked}-other", "plain":
        site.backend.mark_as_failure(task_id, KeyError())
    lines = commands.run_json("retry", "-A", f"{MODULE}:app", *reasons, code=Exit.TASK_FAILED)
    assert {line["task_id"]: line["reason"] for line in lines} == reasons
    assert site.backend.count_tasks(state="FAILURE") == 5


def test_the_command_finds_an_app_without_celery(site, tmp_path):
    job_id = site.add.defer(x=1, y="2")
    drain(site)
    (tmp_path / "shop.py").write_text(f"from {MODULE} import app as jobs\napp = 'the web app'\n")
    code = f"import sys; sys.path.append({str(ROOT)!r}); sys.modules['celery'] = None; "
    code += "from result_backends.cli.app import program; program()"
    command = sys.executable, "-P", "-c", code, "-A", "shop", "retry", "--all", "--yes"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stderr, status_of(site, job_id)) == ("Retried 1 task.\n", "todo")


def test_a_dead_database_stops_a_rerun_and_shows_no_password(site, monkeypatch):
    site.backend.mark_as_failure("1-orders", KeyError())
    monkeypatch.setenv("TEST_JOBS", f"postgresql://u:{PASSWORD}@127.0.0.1:{free_port()}/jobs")
    monkeypatch.setattr("psycopg_pool.ConnectionPool.open.__defaults__", (False, 0.2))
    done = commands.run("retry", "-A", MODULE, "1-orders", code=Exit.STORE_FAILED)
    assert "cannot use the jobs' database" in done.stderr
    assert site.backend.get_task_meta("1-orders").status == "FAILURE"


# Dead workers and outages.


def die_in_a_worker():
    done = subprocess.run([sys.executable, "-m", *WORKER, "--one-shot"], cwd=ROOT, check=False)
    assert done.returncode == -9


def test_a_worker_that_is_killed_after_each_step_repeats_none(site, tmp_path):
    async def retry_stalled():
        async with site.app.open_async():
            (job,) = await site.app.job_manager.get_stalled_jobs(seconds_since_heartbeat=0)
            await site.app.job_manager.retry_job(job)

    break_after(tmp_path, *STEPS)
    job_id = site.order.defer(folder=str(tmp_path), dies=True)
    for count in 1, 2, 3:
        die_in_a_worker()
        assert (calls_in(tmp_path), meta_of(site, job_id).status) == (STEPS[:count], "STARTED")
        with reopening(site):
            asyncio.run(retry_stalled())
        assert meta_of(site, job_id).status == "RETRY"
    drain(site)
    assert site.results.get(job_id, 0) == ["RESERVE", "CHARGE", "SHIP"]
    assert (calls_in(tmp_path), meta_of(site, job_id).attempt) == (STEPS, 4)


def test_a_stalled_job_that_a_sweep_has_failed_can_be_rerun(site, tmp_path, monkeypatch):
    monkeypatch.setattr("result_backends._upkeep.sweeping.time_to_renew", lambda lease: 0)
    break_after(tmp_path, "reserve")
    job_id = site.order.defer(folder=str(tmp_path), dies=True)
    die_in_a_worker()
    let_the_lease_lapse(site, job_id)
    assert site.backend.fail_stuck(0.001) == [site.results.task_id(job_id)]
    rerun_by_command(site, job_id)
    drain(site)
    assert (site.results.get(job_id, 0)[-1], calls_in(tmp_path)) == ("SHIP", STEPS)


def let_the_lease_lapse(site, job_id):
    engine = site.backend.rb_engine
    holder = engine.read(site.results.task_id(job_id), "get").run.holder
    engine.delete_stored([internal_id("alive", str(holder))], "forget")


def test_a_waiter_learns_of_a_failure_that_a_dead_worker_has_not_stored(
    site, jobs_url, tmp_path, monkeypatch
):
    monkeypatch.setattr("result_backends.integrations.procrastinate.backend._LOOK_EVERY", 0.02)
    break_after(tmp_path, "reserve")
    job_id = site.order.defer(folder=str(tmp_path), dies=True)
    die_in_a_worker()
    with psycopg.connect(jobs_url) as connection:
        connection.execute("UPDATE procrastinate_jobs SET status = 'failed'")
    with pytest.raises(WaitTimeout):  # a living worker would be about to store it
        site.results.get(job_id, 0.2)
    let_the_lease_lapse(site, job_id)
    with pytest.raises(WaitTimeout):  # and after an outage, it would be about to renew its lease
        site.results.get(job_id, 0.2)
    monkeypatch.setattr("result_backends.integrations._runs.time_to_renew", lambda lease: 0.05)
    with pytest.raises(TaskStuck):
        site.results.get(job_id, PATIENCE)


def test_a_value_waits_in_the_spool_and_its_job_stays_unfinished(built, own_server, tmp_path):
    server = own_server(Redis())
    site = built(url=server.url(), call_timeout=0.2)

    async def scenario():
        job_id = await site.gated.defer_async(gate=str(tmp_path / "gate"))
        meta = await waiting_at_its_gate(site, job_id)
        server.kill()
        (tmp_path / "gate").touch()
        while not site.backend.rb_engine.spool.has_entries():
            await asyncio.sleep(0.01)
        assert await site.app.job_manager.get_job_status_async(job_id) is Status.DOING
        await asyncio.to_thread(server.start)
        assert await site.results.get_async(job_id) == meta.task_id
        return job_id

    assert status_of(site, beside_a_worker(site, scenario)) == "succeeded"

"""Heartbeats and cancellation, under each task system's real worker."""

import asyncio
import gc
import threading
import time
import uuid
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from taskiq import AckableMessage, InMemoryBroker
from taskiq.receiver import Receiver

from result_backends import ConfigurationError, TaskStuck, current_task
from result_backends._runs.callers import run_now
from result_backends._runs.leases import leases_of
from result_backends._runs.run import Role, Run
from result_backends.integrations import taskiq as on_taskiq
from result_backends.integrations.dramatiq import DramatiqBackend, TrackStarted
from result_backends.testing import inject_failures
from tests.integrations import dramatiq_app, taskiq_app
from tests.support import celery_workers, functions
from tests.support.commands import run
from tests.support.runs import LEASE
from tests.support.workers import PATIENCE, quick_on, until, worker


@contextmanager
def on_celery(url, log, shared_server):
    config = celery_workers.broker_config(shared_server("redis"))
    config |= {
        "result_backend": f"rb+{url}",
        "result_backend_transport_options": {"heartbeat": LEASE},
    }
    # In threads, so that no main process is left to record the death.
    with celery_workers.worker(config, "threads", 4) as app:
        yield lambda name, task_id, *args: app.signature(name, args).apply_async(task_id=task_id)


@contextmanager
def on_dramatiq(url, log, shared_server):
    app = dramatiq_app.build()

    def send(name, task_id, *args):
        app.broker.enqueue(getattr(app, name).message(*args).copy(message_id=task_id))

    target = "tests.integrations.dramatiq_app:broker"
    with worker(log, "dramatiq", target, "-p", "1", "-t", "4"), app.results.backend:
        yield send


@contextmanager
def on_taskiq_worker(url, log, shared_server):
    async def send(name, task_id, *args):
        app = taskiq_app.build()
        await getattr(app, name).kicker().with_task_id(task_id).kiq(*args)
        await app.broker.shutdown()

    with worker(log, "taskiq", "worker", "tests.integrations.taskiq_app:broker", "--workers", "1"):
        yield lambda *arguments: asyncio.run(send(*arguments))


SYSTEMS = {"celery": on_celery, "dramatiq": on_dramatiq, "taskiq": on_taskiq_worker}


def has_lease(backend, task_id):
    engine = backend.rb_engine
    return task_id in leases_of(engine, "test", engine.read_many([task_id], "test").values())


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("store", quick_on("redis", among=["redis", "postgresql"]))
def test_a_real_worker(system, backend, url, configure, log, shared_server, monkeypatch, tmp_path):
    configure(url)
    monkeypatch.setenv("TEST_HEARTBEAT", str(LEASE))
    monkeypatch.setenv("dramatiq_worker_timeout", "50")
    with SYSTEMS[system](url, log, shared_server) as send:
        if system != "celery":  # whose workers do not ask the store
            assert backend.health()
            run("cancel", "queued", "--unknown", "--url", url)
            send("tallied", "queued", 1, str(tmp_path))
        send("until_cancelled", "running", str(tmp_path))
        assert next(e for e in backend.stream("running", timeout=PATIENCE) if e.kind == "item")
        run("cancel", "running", "--url", url)
        until((tmp_path / "stopped").exists)

        send("killed_at", "doomed", str(tmp_path / "gate"))
        until(lambda: has_lease(backend, "doomed"))
        began = time.monotonic()
        assert until(lambda: backend.fail_stuck() or time.monotonic() > began + 3 * LEASE) is True
        assert backend.fail_stuck(0, ["STARTED", "PROGRESS"]) == []
        (tmp_path / "gate").touch()
        assert until(backend.fail_stuck) == ["doomed"]
    assert isinstance(backend.get_task_meta("doomed").result, TaskStuck)
    if system != "celery":
        assert functions.runs(tmp_path) == {}
        assert {m.status for m in backend.get_many(["queued", "running"]).values()} == {"REVOKED"}


@pytest.fixture
def stub():
    """``stub(url, **options)``: a Dramatiq worker on threads of this process."""
    workers = []

    def start(url="memory://", tracked=True, **options):
        broker, results = StubBroker(), DramatiqBackend(url, **options)
        broker.add_middleware(Results(backend=results, store_results=True))
        if tracked:
            broker.add_middleware(TrackStarted())
        workers.append(dramatiq.Worker(broker, worker_timeout=10, worker_threads=1))
        workers[-1].start()

        def send(fun, task_id="t", **options):
            actor = dramatiq.actor(fun, actor_name=uuid.uuid4().hex, broker=broker, **options)
            broker.enqueue(actor.message().copy(message_id=task_id))

        return SimpleNamespace(
            send=send, backend=results.backend, join=lambda: broker.join("default")
        )

    yield start
    for each in workers:
        each.stop()


@pytest.mark.parametrize("final_states", [(), ("SUCCESS", "REVOKED")])
def test_a_skipped_message_stays_revoked_and_draws_no_warning(stub, final_states, caplog):
    app = stub(final_states=final_states)
    app.backend.mark_as_revoked("t", "a slip")
    app.send(lambda: pytest.fail("it ran"))
    app.join()
    assert (app.backend.get_task_meta("t").result, "dropped" in caplog.text) == ("a slip", False)


def test_a_redelivery_runs_and_counts_from_its_own_start(stub):
    app = stub(heartbeat=30)
    app.backend.mark_as_started("t")
    crashed = app.backend.get_task_meta("t")
    app.send(lambda: 1)
    meta = app.backend.wait("t", PATIENCE)
    assert (meta.result, meta.run_started_at > crashed.started_at) == (1, True)


def test_the_history_of_a_retried_message_has_its_attempts(stub):
    def second_time_lucky():
        current_task().emit("trying")
        assert current_task().attempt == 2

    app = stub(history=True)
    app.send(second_time_lucky, min_backoff=1, max_backoff=1)
    app.backend.wait("t", PATIENCE)
    history = app.backend.history("t")
    assert [(entry.state, entry.attempt) for entry in history] == [
        *[("PENDING", 1), ("STARTED", 1), (None, 1), ("RETRY", 1)],
        *[("STARTED", 2), (None, 2), ("SUCCESS", 2)],
    ]
    assert isinstance(history[3].value, AssertionError)


def test_a_run_that_has_ended_keeps_no_error_of_its_actor(stub, caplog):
    def job():
        runs.append(current_task())
        local = Local()
        kept.append(weakref.ref(local))
        raise KeyError

    class Local:
        pass

    caplog.set_level("CRITICAL", "dramatiq")  # a log record would keep the error too
    app, runs, kept = stub(), [], []
    app.send(job, min_backoff=1, max_backoff=1, max_retries=1)
    app.backend.wait("t", PATIENCE)
    until(lambda: gc.collect() >= 0 and kept[0]() is None)


def test_a_heartbeat_lasts_until_a_spooled_outcome_lands(stub, tmp_path, opened):
    url = f"sqlite:///{tmp_path}/r.db"
    app, sweeper = stub(url, heartbeat=LEASE, spool=tmp_path / "spool"), opened(url)
    go_on = threading.Event()
    app.send(lambda: go_on.wait(PATIENCE))
    until(lambda: has_lease(sweeper, "t"))
    with inject_failures(app.backend, times=None):
        go_on.set()
        app.join()
        assert has_lease(sweeper, "t")
    assert sweeper.wait("t", PATIENCE).result is True
    app.backend.close()


def test_a_heartbeat_without_the_middleware_draws_one_warning(stub, caplog):
    app = stub(heartbeat=30, tracked=False)
    for task_id in "ab":
        app.send(lambda: 1, task_id)
    app.join()
    assert caplog.text.count("no effect without the middleware TrackStarted") == 1


@pytest.mark.parametrize("adapter", [DramatiqBackend, on_taskiq.TaskiqBackend])
def test_a_bad_heartbeat_is_named(adapter):
    with pytest.raises(ConfigurationError, match="bad value for heartbeat"):
        adapter("memory://", heartbeat=True)
    with pytest.raises(ConfigurationError, match="heartbeat"):
        adapter("memory://?heartbeat=30")


def test_taskiq_acknowledges_the_message_of_a_revoked_task():
    results, ran, acknowledged = on_taskiq.TaskiqBackend("memory://"), [], []
    broker = InMemoryBroker().with_result_backend(results)
    broker.add_middlewares(on_taskiq.TrackStarted())

    @broker.task("job")
    async def job(number: int):
        ran.append(current_task().task_id)

    async def main():
        await results.backend.mark_as_revoked("revoked")
        for task_id in "revoked", "wanted":
            message = job.kicker().with_task_id(task_id)._prepare_message(1)
            data = broker.formatter.dumps(message).message
            await Receiver(broker).callback(
                AckableMessage(data=data, ack=lambda: acknowledged.append(1))
            )
        return await results.backend.count_by_state()

    assert asyncio.run(main()) == {"REVOKED": 1, "SUCCESS": 1}
    assert (ran, acknowledged) == (["wanted"], [1, 1])


@pytest.mark.parametrize("duplicate_ends", [False, True])
def test_a_heartbeat_outlives_that_of_a_redelivery(opened, tmp_path, duplicate_ends):
    def holder():
        return engine.read("t", "test").run.id

    backend = opened(f"sqlite:///{tmp_path}/r.db")
    engine = backend.rb_engine
    original, duplicate = (Run(engine, "t", Role.WORKER, lease=LEASE) for _ in range(2))
    assert run_now(original.start())
    if duplicate_ends:
        run_now(duplicate.start())
        run_now(duplicate.end_now())
    else:  # its worker renews nothing
        assert run_now(duplicate.write("STARTED")).result
    until(lambda: holder() == original.id)
    assert backend.fail_stuck() == []
    run_now(original.end_now())
    assert not leases_of(engine, "test", [engine.read("t", "test")])


def test_a_retry_does_not_erase_a_cancellation(stub):
    def revoked_and_failing():
        tries.append(app.backend.mark_as_revoked("t"))
        raise KeyError

    app, tries = stub(final_states=()), []
    app.send(revoked_and_failing, min_backoff=1, max_backoff=1, max_retries=2)
    app.join()
    assert (tries, app.backend.get_task_meta("t").status) == ([True], "REVOKED")


def on_taskiq_in_memory(**options):
    results = on_taskiq.TaskiqBackend("memory://", **options)
    broker = InMemoryBroker(await_inplace=True).with_result_backend(results)
    return broker.with_middlewares(on_taskiq.TrackStarted()), results


def test_taskiq_shows_the_progress_of_the_current_task():
    broker, results = on_taskiq_in_memory()

    @broker.task("job")
    async def job():
        at_start = await results.get_progress("t")
        await current_task().progress_async(50)
        return [at_start, (await results.get_progress("t")).meta]

    async def main():
        task = await job.kicker().with_task_id("t").kiq()
        return (await task.get_result()).return_value, (await task.get_progress()).meta

    assert asyncio.run(main()) == ([None, 50], 50)


@pytest.mark.parametrize("progress", [ValueError("skipped"), "p" * 6000], ids=["error", "large"])
def test_the_last_progress_does_not_cost_a_taskiq_task_its_result(progress):
    broker, results = on_taskiq_in_memory(max_result_bytes=10_000)

    @broker.task("job")
    async def job():
        assert await current_task().progress_async(progress)
        return "r" * 6000

    async def main():
        await job.kicker().with_task_id("t").kiq()
        return (await results.backend.get_task_meta("t")).result

    assert asyncio.run(main()) == "r" * 6000


def test_a_later_run_of_a_taskiq_schedule_is_not_told_to_stop():
    broker, results = on_taskiq_in_memory()

    @broker.task("job")
    async def job(number):
        task = current_task()
        return [number, await task.progress_async(1), await task.emit_async(1), task.cancelled]

    async def main():
        for number in 1, 2:
            await job.kicker().with_task_id("t").with_labels(schedule_id="s").kiq(number)
        return (await results.get_result("t")).return_value

    assert asyncio.run(main()) == [2, True, True, False]


@pytest.mark.parametrize("follows_a_result", [False, True])
def test_a_run_of_a_taskiq_schedule_can_be_cancelled(follows_a_result):
    broker, results = on_taskiq_in_memory()

    @broker.task("job")
    async def job():
        await results.backend.forget("t")
        await results.backend.mark_as_revoked("t")
        task = current_task()
        stopped.append(await asyncio.to_thread(until, lambda: not task.progress(1)))

    async def main():
        if follows_a_result:
            await results.backend.mark_as_done("t")
        await job.kicker().with_task_id("t").with_labels(schedule_id="s").kiq()
        return (await results.backend.get_task_meta("t")).status

    stopped = []
    assert (asyncio.run(main()), stopped) == ("REVOKED", [True])


@pytest.mark.parametrize("follows_a_result", [False, True])
def test_another_runs_result_and_its_reader_cancel_no_run_of_a_schedule(follows_a_result):
    broker, results = on_taskiq_in_memory(keep_results=False)

    def look():
        record = results.backend.sync.rb_engine.read("t", "look")
        current_task()._run.standing.observe(record, True)

    @broker.task("job")
    async def job():
        task, answers = current_task(), []
        for _ in range(2):
            look()
            await results.backend.mark_as_done("t", "another's")
            answers += await task.progress_async(1), await task.emit_async(1)
            assert (await results.get_result("t")).return_value == "another's"
            look()
            answers.append(await task.progress_async(2))
        return [answers, task.cancelled]

    async def main():
        if follows_a_result:
            await results.backend.mark_as_done("t", "another's")
        await job.kicker().with_task_id("t").with_labels(schedule_id="s").kiq()
        return (await results.get_result("t")).return_value

    assert asyncio.run(main()) == [[True] * 6, False]


def test_reading_a_revoked_taskiq_task_does_not_let_it_run():
    broker, results = on_taskiq_in_memory(keep_results=False)
    job = broker.register_task(lambda: "it ran", "job")

    async def main():
        await results.backend.mark_as_revoked("t")
        assert (await results.get_result("t")).is_err
        await job.kicker().with_task_id("t").kiq()
        return (await results.backend.get_task_meta("t")).status

    assert asyncio.run(main()) == "REVOKED"

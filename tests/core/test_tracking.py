import asyncio
import multiprocessing
import os
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from fastapi import BackgroundTasks, FastAPI
from fastapi.testclient import TestClient

from result_backends import (
    AsyncBackend,
    Backend,
    BackendStoreError,
    EncodeError,
    RetryPolicy,
    Tracker,
    current_task,
)
from result_backends._runs import standing
from result_backends.testing import inject_failures
from tests.support import functions
from tests.support.workers import PATIENCE, quick_on, until

POLICY = RetryPolicy(3, backoff=0, retry_on=ConnectionError)


@pytest.fixture
def memory():
    """A backend whose ``history`` holds the meta after each accepted write."""
    backend = Backend.from_url("memory://")
    write, backend.history = backend._write, []

    def recording(changes):
        accepted = write(changes)
        ids = [c.record.task_id for c, ok in zip(changes, accepted, strict=True) if ok]
        backend.history += backend.get_many(ids).values()
        return accepted

    backend._write = recording
    return backend


@pytest.fixture(params=["run", "run_async"])
def run(request):
    def awaited(tracker, *args, **kwargs):
        return asyncio.run(tracker.run_async(*args, **kwargs))

    return Tracker.run if request.param == "run" else awaited


AHEAD = SimpleNamespace(monotonic=lambda: time.monotonic() + 2000)


def test_every_step_is_recorded(run, memory):
    meta = run(Tracker(memory, POLICY), "t", functions.second_time_lucky, value=7)
    assert [(m.status, m.extra["attempt"], repr(m.result)) for m in memory.history] == [
        ("STARTED", 1, "None"),
        ("STARTED", 1, "'half'"),
        ("RETRY", 1, "ConnectionError('reset')"),
        ("STARTED", 2, "None"),
        ("STARTED", 2, "'half'"),
        ("SUCCESS", 2, f"(7, {os.getpid()})"),
    ]
    assert "second_time_lucky" in memory.history[2].traceback
    assert meta == memory.history[-1]
    assert meta.name == "tests.support.functions.second_time_lucky"


def test_a_business_error_fails_at_once(run, memory):
    meta = run(Tracker(memory, POLICY), "t", functions.decline)
    assert [m.status for m in memory.history] == ["STARTED", "FAILURE"]
    with pytest.raises(functions.Declined, match="visa: expired"):
        meta.unwrap()


def test_the_hook_has_run_once_when_the_failure_is_recorded(run, memory):
    seen = []
    policy = RetryPolicy(2, backoff=0, failed=lambda _: seen.append(len(memory.history)))
    run(Tracker(memory, policy), "t", functions.decline)
    assert [m.status for m in memory.history] == ["STARTED", "RETRY", "STARTED", "FAILURE"]
    assert seen == [3]


@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "REVOKED"])
def test_a_final_id_does_not_run_again(run, memory, state):
    memory.store_result("t", "first", state)
    ran = []
    meta = run(Tracker(memory), "t", ran.append, 1)
    assert (ran, meta.status, meta.result) == ([], state, "first")


def test_an_id_left_started_by_a_crash_runs_again(run, memory):
    memory.mark_as_started("t")
    assert run(Tracker(memory), "t", abs, -1).unwrap() == 1


def test_revoking_shows_in_progress_and_ends_the_retries(run, memory):
    told, answers = [], []

    def job():
        answers.append(current_task().progress(1))
        memory.mark_as_revoked("t")
        answers.append(current_task().progress(2))
        raise ConnectionError

    meta = run(Tracker(memory, RetryPolicy(backoff="1h", failed=told.append)), "t", job)
    assert (meta.status, answers, told) == ("REVOKED", [True, False], [])


def test_revoking_between_tries_stops_the_next(run, memory, monkeypatch):
    write = memory._write

    def revoke_after_retry(changes):
        accepted = write(changes)
        if changes[0].record.state == "RETRY":
            memory.mark_as_revoked("t")
        return accepted

    monkeypatch.setattr(memory, "_write", revoke_after_retry)
    ran = []
    meta = run(Tracker(memory, RetryPolicy(backoff=0)), "t", lambda: ran.append(1) or 1 / 0)
    assert (meta.status, ran) == ("REVOKED", [1])


def test_an_unstorable_value_is_a_failure(run, memory):
    with pytest.raises(EncodeError, match="object is not storable"):
        run(Tracker(memory), "t", object).unwrap()


def test_an_outage_loses_progress_but_not_the_job(run, memory):
    def job():
        with inject_failures(memory, None):
            return current_task().progress(1)

    assert run(Tracker(memory), "t", job).unwrap() is True
    assert [m.status for m in memory.history] == ["STARTED", "SUCCESS"]


def test_nothing_runs_if_the_start_cannot_be_recorded(run, memory):
    ran = []
    with inject_failures(memory, None), pytest.raises(BackendStoreError):
        run(Tracker(memory), "t", ran.append, 1)
    assert ran == []


def test_ctrl_c_is_recorded_and_raised(memory):
    def job():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Tracker(memory).run("t", job)
    assert memory.history[-1].result == "stopped by KeyboardInterrupt"


@pytest.mark.parametrize("serializer", ["msgpack", "json"])
def test_a_long_retry_says_when_outlives_the_wait_and_can_be_cancelled(serializer):
    async def main():
        backend = AsyncBackend.from_url("memory://", expires="1h", serializer=serializer)
        tracker = Tracker(backend, RetryPolicy(backoff="2d"))
        before = datetime.now(UTC)
        task = asyncio.create_task(tracker.run_async("t", functions.decline))
        async for meta in backend.watch("t", PATIENCE):
            if meta.status == "RETRY":
                due = datetime.fromisoformat(meta.extra["next_attempt_at"])
                assert before <= due - timedelta(days=2) <= datetime.now(UTC)
                assert meta.expires_at >= due + timedelta(hours=1)
                task.cancel()
        assert (meta.status, meta.result) == ("REVOKED", "stopped by CancelledError")
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


async def own_id():
    await current_task().progress_async(current_task().task_id)
    await asyncio.sleep(0)
    return current_task().task_id


def test_concurrent_coroutines_each_have_their_own_task(memory):
    ids = [f"t{n}" for n in range(200)]

    async def main():
        return await asyncio.gather(*(Tracker(memory).run_async(i, own_id) for i in ids))

    assert [meta.unwrap() for meta in asyncio.run(main())] == ids
    assert sum(m.status == "STARTED" and m.result == m.task_id for m in memory.history) == 200


def test_either_kind_of_function_runs_either_way(memory):
    tracker = Tracker(memory)
    assert tracker.run("a", own_id).unwrap() == "a"
    assert asyncio.run(tracker.run_async("b", lambda: own_id())).unwrap() == "b"
    on_a_thread = asyncio.run(tracker.run_async("c", threading.get_ident))
    assert on_a_thread.unwrap() != threading.get_ident()


def test_misuse_is_explained_and_records_nothing(memory):
    tracker = Tracker(memory)

    async def blocking():
        tracker.run("t", own_id)

    with pytest.raises(TypeError, match="await run_async"):
        asyncio.run(blocking())
    with pytest.raises(TypeError, match="task id is a string"):
        tracker.run(print, "t")
    with pytest.raises(TypeError, match="expected a function"):
        tracker.run("t", None)
    with pytest.raises(TypeError, match="executor first"):
        tracker.submit("t", print, 1)
    with pytest.raises(TypeError, match="from_url"):
        Tracker("memory://")
    with pytest.raises(RuntimeError, match="a Tracker or once runs"):
        current_task()
    assert memory.history == []


def test_a_thread_pool_shows_queued_running_and_cancelled_jobs(memory):
    tracker, release = Tracker(memory), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first, second = (tracker.submit(pool, i, release.wait, PATIENCE) for i in "ab")
        until(lambda: memory.get_task_meta("a").status == "STARTED")
        assert memory.count_by_state() == {"STARTED": 1, "PENDING": 1}
        assert second.cancel()
        assert tracker.submit(pool, "a", print).cancel()  # a duplicate must not end the original
        release.set()
    assert first.result().unwrap() is True
    assert memory.get_task_meta("b").status == "REVOKED"
    with pytest.raises(RuntimeError, match="shutdown"):
        tracker.submit(pool, "c", print)
    assert not memory.get_task_meta("c").exists


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("store", quick_on("sqlite", "redis"))
def test_a_process_pool(backend, method):
    tracker = Tracker(backend, POLICY)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        lucky = tracker.submit(pool, "lucky", functions.second_time_lucky, 7).result()
        declined = pool.submit(tracker.run, "declined", functions.decline).result()
        used = {tracker.submit(pool, i, functions.connections).result().unwrap() for i in "abc"}
        tracker.submit(pool, "dies", functions.die)
    value, pid = lucky.unwrap()
    assert (value, lucky.extra, len(used)) == (7, {"attempt": 2}, 1)
    assert pid != os.getpid()
    assert lucky == backend.get_task_meta("lucky")
    assert isinstance(declined.result, functions.Declined)
    assert isinstance(backend.wait("dies", PATIENCE).result, BrokenProcessPool)


def test_with_a_lease_only_a_lost_holder_is_a_failure(url_of, opened):
    backend = opened(url_of("sqlite"))
    with backend.claim("held") as original:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for task_id in "dies", "held", "queued":
                Tracker(backend, lease=30).submit(pool, task_id, functions.die)
        assert original.done("good")
    for meta in backend.get_many(["dies", "queued"]).values():
        assert isinstance(meta.result, BrokenProcessPool)


@pytest.mark.parametrize("state", ["RECEIVED", "RETRY", "STARTED", "expired"])
def test_with_a_lease_a_job_lost_before_its_claim_fails_a_task_that_nobody_holds(
    url_of, opened, state
):
    backend = opened(url_of("sqlite"))
    pool = SimpleNamespace(submit=lambda *job: Future())
    future = Tracker(backend, lease=30).submit(pool, "t", print)
    backend.forget("t") if state == "expired" else backend.store_result("t", None, state)
    future.set_exception(BrokenProcessPool())
    assert isinstance(backend.get_task_meta("t").result, BrokenProcessPool)


def test_a_run_whose_outcome_is_spooled_returns_it(run, url_of, opened, tmp_path):
    def job():
        outage.enter_context(inject_failures(backend, times=None))
        return 42

    def audited(self, task_id, *args, real=Backend.mark_as_done, **options):
        return real(self, task_id, *args, **options) and real(self, "audit", "another's")

    backend = opened(url_of("sqlite"), spool=tmp_path / "spool")
    with ExitStack() as outage, patch.object(Backend, "mark_as_done", audited):
        meta = run(Tracker(backend), "t", job)
    delivered = backend.wait("t", PATIENCE)
    assert (meta.unwrap(), meta.name, meta.date_done) == (42, delivered.name, delivered.date_done)


def test_a_run_that_saw_its_cancellation_does_not_return_its_spooled_outcome(
    run, url_of, opened, tmp_path
):
    def job():
        backend.mark_as_revoked("t")
        until(lambda: current_task().cancelled)
        outage.enter_context(inject_failures(backend, times=None, on="write"))

    backend = opened(url_of("sqlite"), spool=tmp_path / "spool")
    with ExitStack() as outage:
        assert run(Tracker(backend), "t", job).status == "REVOKED"


@pytest.mark.parametrize("lease", [None, 30])
def test_a_jobs_own_outcome_outlasts_the_outage_that_it_met(run, opened, lease):
    def job():
        with inject_failures(backend, times=None):
            current_task().done("good")

    backend = opened("memory://")
    assert run(Tracker(backend, lease=lease), "t", job).unwrap() == "good"


@pytest.mark.parametrize("lease", [None, 30])
@pytest.mark.parametrize("error", [RuntimeError, EncodeError])
def test_a_job_that_gives_up_its_outcome_fails_with_its_own_error(run, opened, lease, error):
    def job():
        with inject_failures(backend, times=None), suppress(BackendStoreError):
            current_task().done("charged")
        raise error("rolled back")

    backend = opened("memory://")
    assert str(run(Tracker(backend, lease=lease), "t", job).result) == "rolled back"


def test_an_outcome_outlasts_an_outage_whose_error_comes_in_a_group(memory):
    async def job():
        with inject_failures(memory, times=None):
            async with asyncio.TaskGroup() as group:
                group.create_task(current_task().done_async("good"))

    assert Tracker(memory).run("t", job).unwrap() == "good"


def test_an_outcome_that_an_outage_kept_out_ends_with_its_try(run, memory):
    def job():
        with inject_failures(memory, times=None):
            if current_task().attempt == 1:
                current_task().done("stale")
            memory.forget("other")

    assert run(Tracker(memory, RetryPolicy(2, backoff=0)), "t", job).status == "FAILURE"


@pytest.mark.parametrize(("progress", "stored"), [(1, True), (object(), False)])
def test_an_absence_is_a_forget_while_progress_keeps_the_record(
    run, opened, monkeypatch, progress, stored
):
    def job():
        monkeypatch.setattr(standing, "clock", AHEAD)
        current_task().progress(progress)
        backend.forget("t")
        own = current_task()._run.standing
        own.observe(None, own.expects_record())
        return own.is_lost

    backend = opened("memory://", expires=1000)
    assert run(Tracker(backend), "t", job).result is stored


def test_an_absence_from_before_progress_made_the_record_is_no_forget(run, opened, monkeypatch):
    def job():
        monkeypatch.setattr(standing, "clock", AHEAD)  # it has expired
        own = current_task()._run.standing
        was_expected = own.expects_record()
        current_task().progress(1)
        own.observe(None, was_expected)
        return own.is_lost

    assert run(Tracker(opened("memory://", expires=1000)), "t", job).result is False


def test_a_task_whose_record_has_expired_is_not_cancelled(run, opened):
    def job():
        until(lambda: not backend.get_task_meta("t").exists)
        with inject_failures(backend, times=0, on="read") as looks:
            assert not current_task().cancelled
            until(lambda: looks.attempts > 1)
        answers.append(current_task().cancelled)

    backend, answers = opened("memory://", expires=0.05), []
    run(Tracker(backend), "t", job)
    assert answers == [False]


def test_a_task_that_is_forgotten_before_its_first_look_is_cancelled(run, memory):
    def job():
        memory.forget("t")
        return until(lambda: current_task().cancelled)

    assert run(Tracker(memory), "t", job).result is True


def test_a_job_that_cannot_reach_another_process_fails_with_the_reason(memory):
    with ProcessPoolExecutor(1) as pool:
        Tracker(memory).submit(pool, "t", print)
        assert "cannot be sent to another process" in str(memory.wait("t", PATIENCE).result)


def test_fastapi_background_tasks(memory):
    app, tracker = FastAPI(), Tracker(AsyncBackend(memory), POLICY)

    @app.post("/")
    async def start(background: BackgroundTasks):
        background.add_task(tracker.run, "declined", functions.decline)
        background.add_task(tracker.run, "lucky", functions.second_time_lucky, 7)
        background.add_task(tracker.run_async, "awaited", own_id)

    assert TestClient(app).post("/").status_code == 200
    assert memory.count_by_state() == {"FAILURE": 1, "SUCCESS": 2}
    assert memory.get_task_meta("awaited").unwrap() == "awaited"


def test_a_run_keeps_the_extra_and_the_longer_life_of_its_queued_record(memory, run):
    memory.store_result("t", None, "PENDING", name="queued", extra={"user": 7}, expires="30d")
    meta = run(Tracker(memory), "t", sum, [1, 2])
    assert (meta.result, meta.extra, meta.name) == (3, {"user": 7, "attempt": 1}, "builtins.sum")
    lives = [round((m.expires_at - m.updated_at) / timedelta(days=1)) for m in memory.history]
    assert lives == [30, 30, 30]


def test_progress_that_cannot_be_stored_is_dropped_with_a_warning(memory, run, caplog):
    meta = run(Tracker(memory), "t", lambda: current_task().progress(object()))
    assert (meta.status, meta.result) == ("SUCCESS", True)
    assert "the task goes on" in caplog.text


def test_a_claimed_task_has_its_trackers_name(run, opened):
    tracker = Tracker(opened("memory://"), lease=30, name="report")
    assert run(tracker, "t", sum, [1, 2]).name == "report"


def test_a_trackers_name_replaces_the_functions_and_the_queued_records(run, memory):
    memory.store_result("t", None, "PENDING", name="queued")
    run(Tracker(memory, POLICY, name="report"), "t", functions.second_time_lucky, 7)
    named = {(meta.status, meta.name) for meta in memory.history[1:]}
    assert named == {(state, "report") for state in ("STARTED", "RETRY", "SUCCESS")}


def test_a_submitted_job_has_its_trackers_name_from_when_it_is_queued(memory):
    with ThreadPoolExecutor(1) as pool:
        Tracker(memory, name="report").submit(pool, "t", lambda: 7)
    named = [(meta.status, meta.name) for meta in memory.history]
    assert named == [(state, "report") for state in ("PENDING", "STARTED", "SUCCESS")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("store", ["sqlite"])
def test_a_trackers_name_reaches_a_process_pool(backend, method):
    tracker = Tracker(backend, name="report")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        tracker.submit(pool, "submitted", sum, [1, 2]).result()
        pool.submit(tracker.run, "run", sum, [1, 2]).result()
        tracker.submit(pool, "dies", functions.die)
    backend.wait("dies", PATIENCE)
    found = {meta.task_id: meta.status for meta in backend.list_tasks(name="report").items}
    assert found == {"submitted": "SUCCESS", "run": "SUCCESS", "dies": "FAILURE"}


@pytest.mark.parametrize(
    ("name", "error"),
    [("", ValueError), ("x" * 256, ValueError), (7, TypeError)],
    ids=["empty", "long", "number"],
)
def test_a_bad_name_is_refused_when_the_tracker_is_made(memory, name, error):
    with pytest.raises(error, match="a name"):
        Tracker(memory, name=name)

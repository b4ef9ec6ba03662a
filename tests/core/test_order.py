"""The order of writes, as runs keep it. tests/simulation searches for what these miss."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from result_backends import AsyncBackend, RetryPolicy, TaskStuck, Tracker, current_task
from result_backends._engine import changes
from result_backends._migrations.leases import MARKER, marker_ids
from result_backends._model import internal_id
from result_backends._model.order import Place
from result_backends._runs.callers import run_now
from result_backends._runs.leases import leases_of
from result_backends._runs.run import Role, Run
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually


@pytest.fixture
def backend(url, opened):
    """A backend on each store, in which a failure can be replaced, as under a task system."""
    return opened(url, final_states="SUCCESS")


@pytest.fixture
def memory(opened):
    return opened("memory://")


def worker(backend, place=None, **options):
    return Run(backend.rb_engine, "t", Role.WORKER, place=place, **options)


def held_back(run, state, result=None):
    """Make a write now, and return the function that delivers it."""
    change = run.prepare(state, result)()
    return lambda: bool(run.engine.write(change, "test"))


def status(backend):
    return backend.get_task_meta("t").status


def test_a_late_started_does_not_replace_its_runs_failure(backend):
    run = worker(backend)
    start = held_back(run, "STARTED")
    assert run_now(run.finish("FAILURE", KeyError()))
    assert (start(), status(backend)) == (False, "FAILURE")


def test_a_late_write_stays_late_after_an_operators_write(backend):
    run = worker(backend)
    start = held_back(run, "STARTED")
    run_now(run.finish("FAILURE", KeyError()))
    backend.store_result("t", None, "PENDING")
    assert (start(), status(backend)) == (False, "PENDING")


@pytest.mark.parametrize("state", ["STARTED", "RETRY", "FAILURE"])
def test_no_write_of_an_earlier_attempt_replaces_a_later_ones(backend, state):
    first = worker(backend)
    late = held_back(first, state)
    second = worker(backend, Place.from_text(first.place.next().to_text()), attempt=2)
    run_now(second.finish("FAILURE", KeyError()))
    assert (late(), backend.get_task_meta("t").attempt) == (False, 2)


def test_an_id_that_is_sent_anew_starts_afresh(backend):
    run_now(worker(backend, Place.first().next().next()).finish("FAILURE", KeyError()))
    assert run_now(worker(backend).start())
    assert status(backend) == "STARTED"


def test_a_success_lands_though_its_message_was_delivered_again_unnoticed(backend):
    place = Place.first()
    run_now(worker(backend, place.next()).finish("FAILURE", KeyError()))
    assert run_now(worker(backend, place).finish("SUCCESS", 1))


def test_a_supervisor_beats_progress_and_yields_to_the_outcome(backend):
    run = worker(backend)
    progress, outcome = held_back(run, "STARTED", 1), held_back(run, "FAILURE", KeyError())
    supervisor = Run(backend.rb_engine, "t", Role.SUPERVISOR, run_id=run.id)
    assert run_now(supervisor.finish("FAILURE", TimeoutError()))
    assert [progress(), outcome()] == [False, True]


def test_a_supervisor_ends_a_run_that_went_on_after_an_outcome(backend):
    run = worker(backend)
    for state in "FAILURE", "PROGRESS":
        assert run_now(run.write(state)).result
    supervisor = Run(backend.rb_engine, "t", Role.SUPERVISOR, run_id=run.id)
    assert run_now(supervisor.finish("FAILURE", TimeoutError()))
    assert isinstance(backend.get_task_meta("t").result, TimeoutError)


def test_a_fork_of_a_run_and_the_run_itself_write_in_turn(backend):
    run = worker(backend)
    fork = worker(backend, run.place, run_id=run.id)
    for writer, value in [*((fork, n) for n in range(5)), (run, "parent"), (fork, "child")]:
        run_now(writer.progress(value))
        assert backend.get_task_meta("t").result == value


@pytest.mark.parametrize("state", ["RETRY", "FAILURE"])
def test_a_plain_write_does_not_bring_back_a_lease_that_has_ended(opened, state):
    backend = opened("memory://", final_states="SUCCESS")
    run = worker(backend, lease=0.05)
    run_now(run.start())
    run_now(run.write(state))
    run_now(run.end_now())
    backend.store_result("t", None, "ABORTED")
    assert leases_of(backend.rb_engine, "test", [backend.rb_engine.read("t", "test")]) == {}


def test_a_repair_of_the_lease_makes_no_write_of_its_run_late(memory):
    memory.mark_as_started("t", "a dead worker's")
    run = worker(memory, lease=0.3)
    run_now(run.begin())
    start = held_back(run, "STARTED", "ours")
    eventually(lambda: memory.rb_engine.read("t", "test").run)
    assert (start(), memory.get_task_meta("t").result) == (True, "ours")
    run.end()


@pytest.mark.parametrize("lease", [None, 30])
def test_a_pool_may_run_a_job_again(opened, lease):
    def job():
        calls.append(1)
        if len(calls) == 1:
            raise KeyError
        return "again"

    def submit(*call):
        for _ in range(2):
            call[0](*call[1:])
        return Future()

    backend, calls = opened("memory://", final_states="SUCCESS"), []
    Tracker(backend, lease=lease).submit(SimpleNamespace(submit=submit), "t", job)
    assert backend.get_task_meta("t").result == "again"


def test_a_rewrite_that_never_landed_is_not_taken_for_a_lost_reply(memory):
    memory.mark_as_started("t")
    record = memory.rb_engine.read("t", "test")
    memory.mark_as_started("t", "later")
    with inject_failures(memory, on="write"):
        assert not memory.rb_engine.write(changes.rewriting(record, record, None), "test")


def test_a_supervisors_final_failure_does_not_replace_a_later_attempt(memory):
    died = worker(memory)
    supervisor = Run(memory.rb_engine, "t", Role.SUPERVISOR, run_id=died.id, place=died.place)
    report = held_back(supervisor, "FAILURE", "lost")
    assert run_now(worker(memory, died.place.next()).start())
    assert (report(), status(memory)) == (False, "STARTED")


def test_a_fenced_claim_hears_that_its_item_was_refused_though_no_read_works(memory):
    with memory.claim("t") as task:
        memory.mark_as_done("t", "another's")
        with patch.object(memory, "_read_heads", side_effect=PermissionError):
            assert not task.emit("item")


@pytest.mark.parametrize(
    "text", [None, 7, "", "1", "g.1", "1.-1", "f" * 17 + ".1", "1." + "9" * 10]
)
def test_a_header_that_is_no_place_starts_afresh(text):
    assert Place.from_text(text).attempt == 1
    assert Place.from_text(text) != Place.from_text(text)


@pytest.mark.parametrize("lease", [None, 30])
def test_progress_that_a_later_one_overtakes_does_not_stop_the_run(memory, lease):
    def overtaken(changes):
        if changes[0].record.payload == slow:
            assert task.progress("later")
        return write(changes)

    def job():
        nonlocal task
        task = current_task()
        with patch.object(memory, "_write", overtaken):
            return [task.progress("slow"), task.cancelled, memory.get_task_meta("t").result]

    task, write = None, memory._write
    slow = memory.rb_engine.codec.encode("t", "slow", None, {"attempt": 1})
    assert Tracker(memory, lease=lease).run("t", job).result == [True, False, "later"]


def test_a_sweep_neither_stops_a_slow_job_nor_keeps_its_result_out(memory):
    def job():
        task = current_task()
        if task.attempt == 1:
            assert memory.fail_stuck(0) == ["t"]
            raise OSError
        assert isinstance(memory.get_task_meta("t").result, TaskStuck)
        return [task.progress(1), task.emit(1), task.cancelled]

    meta = Tracker(memory, RetryPolicy(2, backoff=0)).run("t", job)
    assert meta.unwrap() == [True, True, False]


def test_a_tasks_own_task_stuck_is_final(memory):
    memory.mark_as_failure("t", TaskStuck("of a task that this one waited for"))
    assert not memory.mark_as_done("t")


def test_a_sweep_just_after_an_outage_waits_for_the_results_that_were_held_back(memory):
    memory.mark_as_started("t")
    with inject_failures(memory):
        memory.get_task_meta("t")
    with patch.object(memory, "_sleep", lambda _: memory.mark_as_done("t", 1)):
        assert memory.fail_stuck(0) == []


def test_a_sweep_whose_own_write_meets_an_outage_waits_too(memory):
    def failing_once(changes):
        del memory._write
        raise ConnectionError

    def sleep(seconds):
        if seconds > 1:  # and so no backoff
            memory.mark_as_done("slow", 1)

    memory.mark_as_started("slow")
    memory.mark_as_started("dead")
    memory._write = failing_once
    with patch.multiple(memory, _sleep=sleep, connection_errors=(ConnectionError,)):
        assert memory.fail_stuck(0) == ["dead"]


@pytest.mark.parametrize("awaited", [False, True])
def test_forget_drops_a_write_that_sleeps_in_backoff(memory, awaited):
    def failing_once(changes):
        if not asleep.is_set():
            raise ConnectionError
        return write(changes)

    def sleep(seconds):
        asleep.set()
        assert forgotten.wait(60)

    def store():
        if awaited:
            return asyncio.run(AsyncBackend(memory).mark_as_done("t", "old"))
        return memory.mark_as_done("t", "old")

    write, asleep, forgotten = memory._write, threading.Event(), threading.Event()
    patches = {"_write": failing_once, "_sleep": sleep, "connection_errors": (ConnectionError,)}
    with patch.multiple(memory, **patches), ThreadPoolExecutor() as pool:
        stored = pool.submit(store)
        assert asleep.wait(60)
        memory.forget("t")
        forgotten.set()
        assert (stored.result(), memory.get_task_meta("t").exists) == (False, False)


def test_forget_does_not_drop_a_later_write(memory):
    memory.forget("t")
    with inject_failures(memory, times=8):
        assert memory.mark_as_done("t", "new")


def test_an_older_workers_lease_counts_over_a_run_that_it_has_left_in_the_record(memory):
    engine, run = memory.rb_engine, worker(memory)
    run_now(run.start())
    _, marker = marker_ids(engine.read("t", "test"))
    sign = internal_id("alive", "older")
    engine.write(changes.internal(marker, MARKER, b"30 older", 600), "test")
    engine.write(changes.internal(sign, " alive", b"", 600), "test")
    assert memory.fail_stuck(0) == []
    engine.delete([sign], "test")
    assert (memory.fail_stuck(), memory.fail_stuck(0)) == ([], ["t"])

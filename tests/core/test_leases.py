import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from result_backends import (
    Backend,
    BackendStoreError,
    DecodeError,
    EncodeError,
    RetryPolicy,
    Tracker,
    current_task,
)
from result_backends._upkeep.sweeping import with_lapsed_leases
from result_backends.testing import fake_task, inject_failures
from result_backends.testing.contract.helpers import eventually
from tests.support.commands import run, run_json


@pytest.fixture
def backend(opened):
    return opened("memory://")


def keepers():
    return sum(thread.name == "result-backends-leases" for thread in threading.enumerate())


@pytest.mark.parametrize("lease", [0, -1, None, True, "soon", float("inf"), float("nan"), "1y"])
def test_a_bad_lease_is_named(backend, lease):
    with pytest.raises(ValueError, match="bad value for lease"):
        backend.claim("t", lease=lease)
    assert not backend.get_task_meta("t").exists


def test_a_thousand_runs_share_a_thread_and_two_calls_a_renewal(opened):
    calls = []
    backend = opened("memory://", on_event=calls.append)
    eventually(lambda: not keepers())
    with ExitStack() as stack:
        for n in range(1000):
            stack.enter_context(backend.claim(f"t{n}", lease="1500ms"))
        calls.clear()
        with inject_failures(backend, times=0) as seen:
            eventually(lambda: len(calls) >= 6)
        assert seen.attempts <= len(calls) + 1
        assert keepers() == 1
        assert backend.claim("t0") is backend.claim("t999") is None
    eventually(lambda: not keepers())


def test_a_lease_that_was_given_up_is_swept_unless_it_is_claimed_again(backend):
    for task_id in "left", "resumed":
        with backend.claim(task_id, lease=0.1):
            pass
    backend.claim("resumed")
    assert backend.fail_stuck() == ["left"]


def test_an_interruption_leaves_the_task_for_another_run(backend):
    with pytest.raises(KeyboardInterrupt), backend.claim("t"):
        raise KeyboardInterrupt
    assert backend.claim("t").attempt == 2


def test_a_finished_run_leaves_nothing_behind(backend):
    with backend.claim("t", lease=0.1) as task:
        assert current_task() is task
        assert task.done(1)
    with pytest.raises(RuntimeError):
        current_task()
    eventually(lambda: len(backend.rb_engine.store.search.scan(None)[0]) == 1)


def test_a_run_has_one_outcome_even_where_failure_is_not_final(opened):
    backend = opened("memory://", final_states="SUCCESS")
    with backend.claim("t") as task:
        assert task.done(object())
        assert [task.progress(1), task.done(2), task.cancelled] == [False] * 3
    assert isinstance(backend.get_task_meta("t").result, EncodeError)
    assert backend.claim("t").attempt == 2


def test_the_tasks_error_is_raised_though_the_store_is_down(backend, caplog):
    task = backend.claim("t")
    with inject_failures(backend, times=None), pytest.raises(KeyError), task:
        raise KeyError("page")
    assert "could not store 'FAILURE'" in caplog.text
    assert eventually(lambda: backend.claim("t")).attempt == 2  # its thread gave the lease up


@pytest.mark.parametrize("passing", range(3))
def test_a_claim_that_fails_at_any_step_says_so(backend, passing):
    with inject_failures(backend, times=None, after=passing), pytest.raises(BackendStoreError):
        backend.claim("t")
    assert backend.claim("t")


def test_a_sweeper_that_meets_an_outage_while_it_waits_waits_again(backend):
    task = backend.claim("t", lease=0.05)
    eventually(lambda: run_is_lapsed(backend) and not keepers())
    # The first look at the signs of life passes. The second fails at first.
    with inject_failures(backend, times=0, on="read") as dry:
        list(with_lapsed_leases(backend.rb_engine))
    with inject_failures(backend, after=dry.attempts, on="read") as seen:
        assert backend.fail_stuck() == ["t"]
    assert len(seen.sleeps) == 3
    assert not task.done()


def run_is_lapsed(backend):
    return not any(r.state == " alive" for r in backend.rb_engine.store.search.scan(None)[0])


def test_a_tracker_with_a_lease_runs_an_id_once_at_a_time(backend):
    tracker, running, go_on = Tracker(backend, lease=30), threading.Event(), threading.Event()

    def slow():
        running.set()
        assert go_on.wait(60)
        return "first"

    with ThreadPoolExecutor() as pool:
        first = tracker.submit(pool, "t", slow)
        assert running.wait(60)
        assert tracker.run("t", pytest.fail).status == "STARTED"
        assert asyncio.run(tracker.run_async("t", pytest.fail)).status == "STARTED"
        go_on.set()
        assert first.result().result == "first"


def test_a_tracker_with_a_lease_retries_and_does_not_recreate_what_was_forgotten(opened):
    backend = opened("memory://", history=True)

    def job():
        if current_task().attempt == 1:
            raise OSError
        seen.extend((entry.state, entry.attempt) for entry in backend.history("t"))
        backend.forget("t")

    seen = []
    assert not Tracker(backend, RetryPolicy(2, backoff=0), lease=30).run("t", job).exists
    assert seen == [("STARTED", 1), ("RETRY", 1), ("STARTED", 2)]


def test_a_trackers_lease_is_pickled(tmp_path):
    with Backend.from_url(tmp_path / "r.db") as backend:
        backend.claim("t")
        tracker = pickle.loads(pickle.dumps(Tracker(backend, lease="1m")))
        assert tracker.run("t", pytest.fail).status == "STARTED"


@pytest.mark.parametrize("lease", [None, 30])
def test_a_tracked_function_sees_that_it_is_cancelled(backend, lease):
    def job():
        assert not current_task().cancelled
        backend.mark_as_revoked("t")
        stopped.append(eventually(lambda: current_task().cancelled))

    stopped = []
    assert Tracker(backend, lease=lease).run("t", job).status == "REVOKED"
    assert stopped == [True]
    eventually(lambda: not keepers())


def test_a_job_that_is_run_again_after_a_crash_counts_from_its_own_start(backend):
    backend.mark_as_started("t")
    crashed = backend.get_task_meta("t")
    meta = Tracker(backend).run("t", int)
    assert (meta.run_started_at > crashed.started_at, meta.created_at) == (True, crashed.created_at)


def test_a_fake_task_emits_and_is_cancelled():
    with fake_task() as task:
        assert (current_task().emit("a"), task.cancelled) == (True, False)
        task.revoke()
        assert (task.emit("b"), task.cancelled, task.emitted) == (False, True, ["a"])


def test_the_command_sweeps_by_lease(tmp_path, opened):
    url = f"sqlite:///{tmp_path}/r.db"
    backend = opened(url)
    backend.mark_as_started("no lease")
    backend.claim("alive")
    with backend.claim("dead", lease=0.1):
        pass
    assert run_json("sweep", "--dry-run", "--url", url)["task_ids"] == ["dead"]
    assert run_json("sweep", "--state", "retry", "--url", url)["task_ids"] == []
    assert run("sweep", "--url", url).stdout == "dead\n"
    assert run("sweep", "--older-than", "0", "--url", url).stdout == "no lease\n"


def test_a_release_that_keeps_failing_slowly_stops_no_renewal(opened):
    backend = opened("memory://")
    write, renewals, gate = backend._write, [], threading.Event()

    def failing_to_release(changes):
        if any(change.record.task_id == "other" and change.verbatim for change in changes):
            gate.wait(0.6)  # longer than the pause between two tries
            raise PermissionError("this shard is slow, and refuses")
        renewals.extend(c for c in changes if c.record.state == " alive")
        return write(changes)

    with patch.object(backend, "_write", failing_to_release), backend.claim("t", lease=3) as run:
        with backend.claim("other"):
            pass
        renewals.clear()
        eventually(lambda: len(renewals) >= 2, 20)
        gate.set()
        assert run.done(1)


def test_a_claim_of_a_damaged_record_ends(opened, shared_server):
    backend = opened(shared_server("redis").url(), namespace="damaged")
    with shared_server("redis").client() as client:
        client.set("damaged:rb:task:t", b"\x01" + b"\xff" * 80)
    refusing = patch.object(backend, "_write", lambda changes: [False] * len(changes))
    with refusing, pytest.raises(DecodeError, match="damaged"):
        backend.claim("t")
    assert backend.claim("t").done(1)  # to a write, a damaged record is absent


def test_an_outcome_that_an_outage_kept_out_is_not_replaced_by_that_error(backend):
    def work():
        with backend.claim("t") as task, inject_failures(backend, times=None):
            task.done("good")

    with pytest.raises(BackendStoreError):
        work()
    assert backend.get_task_meta("t").unwrap() == "good"


def test_a_claim_that_is_never_entered_lapses_while_its_process_runs_others(backend):
    with backend.claim("kept", lease=1.5):
        backend.claim("t", lease=1.5)
        assert backend.claim("t") is None
        assert eventually(lambda: backend.claim("t")).attempt == 2
        assert backend.claim("kept") is None


def test_a_claim_that_is_entered_after_it_lapsed_holds_its_task_again(backend):
    task = backend.claim("t", lease=1.5)
    eventually(lambda: list(with_lapsed_leases(backend.rb_engine)))
    with task:
        eventually(lambda: not list(with_lapsed_leases(backend.rb_engine)))
        assert backend.claim("t") is None
        assert task.done(1)


def test_a_claim_and_its_outcome_are_two_attempts(backend):
    backend.claim("first", lease="1h").done()  # which also writes the sign of life
    with inject_failures(backend, times=0) as seen, backend.claim("t", lease="1h") as task:
        task.done()
    assert seen.attempts == 2

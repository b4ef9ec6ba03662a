"""``once`` and steps among real processes, on each real server."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from result_backends import KeyConflict, Tracker, current_task
from result_backends.testing.contract.helpers import eventually, in_processes, needs
from tests.support import functions
from tests.support.once_callers import caller, charge_on
from tests.support.runs import LEASE, script
from tests.support.workers import quick_on

on_each_store = pytest.mark.parametrize("store", quick_on("redis"))


def test_twenty_processes_get_the_value_of_one_run(backend, tmp_path):
    charge = charge_on(backend, tmp_path, lease=30)
    backend.health()
    (tmp_path / "open").touch()
    values = in_processes(20, lambda _: charge("a"))
    ((runner, count),) = functions.runs(tmp_path).items()
    assert (values, count) == ([int(runner)] * 20, 1)
    with pytest.raises(KeyConflict):
        charge("a", cents=2)


@on_each_store
def test_one_waiter_takes_over_from_a_killed_runner(url, tmp_path):
    with ExitStack() as stack:
        runner = stack.enter_context(caller(url, tmp_path))
        eventually(lambda: functions.runs(tmp_path))
        waiters = [stack.enter_context(caller(url, tmp_path)) for _ in range(3)]
        runner.kill()
        runner.wait()
        (tmp_path / "open").touch()
        (value,) = {waiter.communicate(timeout=60)[0].strip() for waiter in waiters}
    assert int(value) in [waiter.pid for waiter in waiters]
    assert functions.runs(tmp_path) == {str(runner.pid): 1, value: 1}


@on_each_store
def test_a_runner_that_is_paused_past_its_lease_gets_the_others_value(backend, url, tmp_path):
    with caller(url, tmp_path) as runner:
        eventually(lambda: functions.runs(tmp_path))
        runner.send_signal(signal.SIGSTOP)
        os.waitpid(runner.pid, os.WUNTRACED)
        (tmp_path / "open").touch()
        assert charge_on(backend, tmp_path)("a") == os.getpid()
        runner.send_signal(signal.SIGCONT)
        assert runner.communicate(timeout=60)[0] == f"{os.getpid()}\n"
    assert backend.get_task_meta("charge:a").result == os.getpid()
    assert functions.runs(tmp_path) == {str(runner.pid): 1, str(os.getpid()): 1}


@on_each_store
def test_a_runners_error_reaches_a_waiter_in_another_process(backend, url, tmp_path):
    (tmp_path / "declined").touch()
    charge = charge_on(backend, tmp_path, lease=30)
    with ThreadPoolExecutor() as pool:
        own_call = pool.submit(charge, "a")
        eventually(lambda: functions.runs(tmp_path))
        with caller(url, tmp_path) as waiter:
            (tmp_path / "open").touch()
            assert waiter.communicate(timeout=60)[0] == "ConnectionError('declined')\n"
        assert repr(own_call.exception()) == "ConnectionError('declined')"
    (tmp_path / "declined").unlink()
    assert (charge("a"), functions.runs(tmp_path)) == (os.getpid(), {str(os.getpid()): 2})


_IN_STEPS = f"""
import sys
from result_backends import Backend, Tracker
from tests.support.functions import in_steps

backend, folder, how = Backend.from_url(sys.argv[1]), *sys.argv[2:]
if how == "Tracker":
    Tracker(backend).run("job:a", in_steps, folder)
elif how == "once":
    backend.once(key=lambda *_: "a", name="job", lease={LEASE})(in_steps)(folder)
else:
    while not (run := backend.claim("job:a", lease={LEASE})):
        pass
    with run:
        run.done(in_steps(folder))
"""


@pytest.mark.parametrize("how", quick_on("Tracker", among=["Tracker", "claim", "once"]))
@on_each_store
def test_a_process_that_is_killed_after_each_step_repeats_none(backend, url, tmp_path, how):
    needs(backend, "journal")
    for code in *[-signal.SIGKILL] * len(functions.STEPS), 0:
        with script(_IN_STEPS, url, str(tmp_path), how) as process:
            assert process.wait(60) == code
    assert functions.has_run_each_step_once(tmp_path, backend.get_task_meta("job:a").result)


@pytest.mark.parametrize("store", quick_on("redis"))
def test_a_thousand_steps_are_resumed_in_a_few_calls(url, opened):
    events = []
    backend = opened(url, on_event=events.append, final_states="SUCCESS")
    needs(backend, "journal")

    def job(fun):
        events.clear()
        values = [current_task().step(f"page {n}", fun, n) for n in range(1000)]
        if fun is str:
            raise ConnectionError
        return values, len(events)

    Tracker(backend).run("t", job, str)
    values, calls = Tracker(backend).run("t", job, pytest.fail).unwrap()
    assert (values, 0 < calls <= 5) == (list(map(str, range(1000))), True)


def test_steps_that_begin_side_by_side_are_resumed_in_one_reading(opened):
    events = []
    backend = opened("memory://", on_event=events.append, final_states=["SUCCESS"])

    async def job(fun):
        events.clear()
        await asyncio.gather(*(current_task().step_async(str(n), fun) for n in range(200)))
        raise ConnectionError(len(events))

    Tracker(backend).run("t", job, int)
    assert Tracker(backend).run("t", job, pytest.fail).result.args == (2,)

"""Leases between real processes."""

import signal
import time

import pytest

from result_backends import TaskStuck
from result_backends.testing.contract.helpers import eventually, in_processes
from tests.support.runs import LEASE, finish, holder
from tests.support.workers import quick_on

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.parametrize("store", quick_on("sqlite", "redis")),
]


def test_of_twenty_processes_one_wins_each_id(backend):
    task_ids = [f"t{n}" for n in range(5)]
    backend.store_result("t0", None, "PENDING")
    backend.mark_as_started("t1")
    won = in_processes(20, lambda _: [i for i in task_ids if backend.claim(i, lease=120)])
    assert sorted(task_id for each in won for task_id in each) == task_ids


def test_a_paused_holder_is_taken_over_and_its_result_refused(backend, url):
    with holder(url) as first:
        assert backend.claim("t") is None
        first.send_signal(signal.SIGSTOP)
        second = eventually(lambda: backend.claim("t"))
        first.send_signal(signal.SIGCONT)
        assert finish(first) == [False, True]
    assert backend.claim("t") is None
    assert second.done("from the second")
    assert backend.get_task_meta("t").result == "from the second"


def test_a_task_that_is_revoked_and_forgotten_does_not_come_back(backend, url):
    with holder(url) as process:
        backend.mark_as_revoked("t")
        backend.forget("t")
        assert finish(process) == [False, True]
    assert not backend.get_task_meta("t").exists


@pytest.mark.slow
def test_a_long_task_is_never_swept_and_a_killed_one_is(backend, url):
    if "listing" not in backend.capabilities:
        pytest.skip("Memcached cannot list")
    with holder(url) as process:
        began = time.monotonic()

        def swept_or_ten_leases_old():
            return backend.fail_stuck() or time.monotonic() - began > 10 * LEASE

        assert eventually(swept_or_ten_leases_old, 60) is True
        process.kill()
        assert eventually(backend.fail_stuck) == ["t"]
    assert isinstance(backend.get_task_meta("t").result, TaskStuck)

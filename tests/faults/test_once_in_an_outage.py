"""``once`` and steps through outages of a real server."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from result_backends import BackendError, BackendStoreError, WaitTimeout
from result_backends._runs.leases import leases_of
from result_backends._waiting.watcher import Watcher
from tests.faults.test_running_jobs import LISTED, direct
from tests.support.functions import runs
from tests.support.once_callers import caller, charge_on
from tests.support.servers import eventually
from tests.support.sites import SERVED

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("store", SERVED)
def test_an_outage_longer_than_the_lease_costs_no_second_run(site, connect, tmp_path):
    engine, waiter = connect(direct(site)).rb_engine, connect(site.url(), call_timeout=0.2)

    def has_lapsed():
        record = engine.read("charge:a", "test")
        return not leases_of(engine, "test", [record])["charge:a"].live

    with caller(site.url(), tmp_path, lease=6) as runner, ThreadPoolExecutor() as pool:
        eventually(lambda: runs(tmp_path))
        waiting = pool.submit(charge_on(waiter, tmp_path, lease=0.6), "a")
        eventually(lambda: waiter.rb_engine.service(Watcher).peek())
        with site.refusing():
            eventually(has_lapsed)
        eventually(lambda: not has_lapsed())
        with site.refusing():  # and its value is ready in another
            (tmp_path / "open").touch()
            eventually(lambda: waiter.rb_engine.outage.since)
        assert waiting.result(60) == runner.pid == int(runner.communicate(timeout=60)[0])
    assert runs(tmp_path) == {str(runner.pid): 1}


@pytest.mark.parametrize("store", ["redis", "postgresql"])
def test_a_waiters_timeout_holds_in_an_outage(site, connect):
    waiter = connect(site.url(), call_timeout=600)
    charge = waiter.once(key=str, name="charge", timeout=2, lease=1)(
        lambda _: pytest.fail("it ran")
    )
    with connect(direct(site)).claim("charge:a"), ThreadPoolExecutor() as pool:
        waiting = pool.submit(charge, "a")
        eventually(lambda: waiter.rb_engine.service(Watcher).peek())
        with site.silent():
            assert isinstance(waiting.exception(60), WaitTimeout)
            with pytest.raises(BackendError):
                charge("b")


@pytest.mark.parametrize("store", LISTED)
def test_a_step_is_neither_called_nor_done_while_the_store_is_down(site, connect):
    backend, calls = connect(site.url(), call_timeout=0.3), []
    with backend.claim("t") as run, ExitStack() as outage:
        with pytest.raises(BackendStoreError):
            run.step("pay", lambda: calls.append(outage.enter_context(site.refusing())))
        with pytest.raises(BackendError):
            run.step("mail", pytest.fail)
        outage.close()
        eventually(backend.health)
        assert (run.step("pay", str, "again"), len(calls)) == ("again", 1)

"""Leases and journals through outages, resets and lost replies."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from result_backends._runs.keeper import Keeper
from result_backends._runs.leases import leases_of
from tests.support.runs import script
from tests.support.servers import eventually
from tests.support.sites import SERVED

pytestmark = pytest.mark.slow

LISTED = [store for store in SERVED if store != "memcached"]

EMITTER = """
import sys
from result_backends import Backend

backend = Backend.from_url(sys.argv[1], attempt_timeout=2, max_sleep_between_retries_ms=100)
with backend.claim("t", lease=600) as run:
    assert all(run.emit(n) for n in range(10_000))
    run.done()
"""


def direct(site):
    return site.url().replace(f":{site.proxy.port}", f":{site.server.port}")


@pytest.mark.parametrize("store", LISTED)
def test_after_an_outage_longer_than_a_lease_a_sweep_fails_only_the_dead(site, connect):
    worker, sweeper = connect(site.url()), connect(direct(site))
    engine, task_ids = sweeper.rb_engine, [f"t{n}" for n in range(20)]

    def all_have_lapsed():
        leases = leases_of(engine, "test", engine.read_many(task_ids, "test").values())
        return [lease.live for lease in leases.values()] == [False] * len(task_ids)

    with ExitStack() as stack:
        runs = [stack.enter_context(worker.claim(task_id, lease=4)) for task_id in task_ids]
        worker.claim("dead", lease=1)
        with site.refusing():
            eventually(all_have_lapsed)
        assert sweeper.fail_stuck() == ["dead"]
        assert all(run.done() for run in runs)


@pytest.mark.parametrize("store", SERVED)
def test_a_renewal_of_a_thousand_runs_takes_a_few_round_trips(site, connect):
    backend = connect(site.url())
    keeper = backend.rb_engine.service(Keeper).get()
    runs = [backend.claim(f"t{n}", lease=600) for n in range(1000)]
    leases, before = [run._run.lease for run in runs], site.proxy.round_trips
    keeper._renew(leases[0]._sign, leases)
    assert site.proxy.round_trips - before <= 6
    assert not any(run.cancelled for run in runs)


@pytest.mark.parametrize("store", LISTED)
def test_ten_thousand_items_reach_another_process_through_faults(site, connect):
    reader, seeded, values = connect(site.url()), random.Random(1), []
    with script(EMITTER, site.url()) as emitter, ExitStack() as fault:
        for entry in reader.stream("t", timeout=170):
            values.append(entry.value)
            if entry.seq % 400 == 0:
                fault.close()
                fault.enter_context(site.proxy.losing_reply(seeded.randrange(50)))
            if entry.seq % 3000 == 0:
                site.proxy.reset()
        assert emitter.wait(60) == 0
    assert values == list(range(10_000))
    assert site.proxy.lost >= 5
    assert [entry.value for entry in reader.stream("t", after=9_990)] == values[-10:]


@pytest.mark.parametrize("store", LISTED)
def test_a_stream_outlasts_an_outage_between_two_pages(site, connect, retries):
    writer, reader = connect(direct(site)), connect(site.url(), call_timeout=0.1)
    writer.mark_as_started("t")
    assert all(writer.emit("t", n) for n in range(40))
    writer.mark_as_done("t")
    stream = reader.stream("t", timeout=90)
    first = next(stream)
    with ThreadPoolExecutor() as pool:
        with site.refusing():
            rest = pool.submit(list, stream)
            eventually(lambda: len(retries.causes) > 8)
        assert [entry.value for entry in [first, *rest.result()]] == list(range(40))

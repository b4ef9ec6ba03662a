"""Latency and little bandwidth: everything finishes, in few round trips."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from result_backends import AsyncBackend, Write
from result_backends.testing import BackendContract
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.sites import SERVED

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", SERVED)]
MBIT = 10**6 // 8


@pytest.fixture
def proxy(store, shared_server):
    with Proxy(shared_server(store).port) as proxy:
        yield proxy


@pytest.fixture
def direct(store, url_of):
    return url_of(store)


@pytest.fixture
def url(direct, proxy):
    return direct.replace(f":{proxy.target}", f":{proxy.port}")


class TestContract(BackendContract):
    @pytest.fixture(autouse=True)
    def _slow(self, proxy):
        with proxy.slow(round_trip=0.004, bandwidth=100 * MBIT):
            yield

    @pytest.fixture
    def another_backend(self, url, opened):
        return partial(opened, url)


def filled(backend, count, size):
    values = {f"t{number}": os.urandom(size) for number in range(count)}
    assert all(backend.store_many(Write(i, value, "SUCCESS") for i, value in values.items()))
    return values


def logged_in(backend):
    """On a busy machine a login and the first tables take longer than a short attempt."""
    backend.using(call_timeout=30).mark_as_started("t")
    return backend


def results(metas):
    return {meta.task_id: meta.result for meta in metas}


@pytest.mark.parametrize("call", ["get_many", "as_completed", "awaited"])
def test_a_bulk_read_that_takes_many_timeouts_arrives(url, direct, proxy, opened, call):
    values = filled(opened(direct), 500, 100_000)
    backend = logged_in(opened(url, attempt_timeout=1, call_timeout=1))

    async def one_by_one():
        return await asyncio.gather(*map(AsyncBackend(backend).get_task_meta, values))

    read = {
        "get_many": lambda: backend.get_many(values).values(),
        "as_completed": lambda: backend.as_completed(values, 60),
        "awaited": lambda: asyncio.run(one_by_one()),
    }[call]
    with proxy.slow(0.01, 100 * MBIT):  # 4 s, and more where bytes travel as hex
        assert results(read()) == values


def test_a_bulk_write_that_takes_many_timeouts_arrives(url, direct, proxy, opened):
    backend = logged_in(opened(url, attempt_timeout=0.6, call_timeout=1))
    with proxy.slow(0.01, 20 * MBIT):
        values = filled(backend, 50, 100_000)
    assert results(opened(direct).get_many(values).values()) == values


def test_one_result_may_take_longer_than_an_attempt(url, proxy, opened):
    backend = logged_in(opened(url, attempt_timeout=0.6, call_timeout=1))
    value = os.urandom(900_000)
    with proxy.slow(0.01, 4 * MBIT):
        assert backend.mark_as_done("t", value)
        assert backend.get_task_meta("t").result == value


def test_a_large_read_starves_no_other_waiter(url, direct, proxy, opened):
    writer, backend = opened(direct), opened(url)
    values, arrived = filled(writer, 600, 100_000), []
    with proxy.slow(0.01, 100 * MBIT), ThreadPoolExecutor() as pool:
        large = pool.submit(arrived.extend, backend.as_completed(values, 120))
        eventually(lambda: proxy.received > 10**6)
        writer.mark_as_done("small")
        assert backend.wait("small", 60).ready
        assert len(arrived) < len(values)
        large.result()
    assert results(arrived) == values


def test_bulk_calls_cost_round_trips_by_the_batch(store, url, proxy, opened):
    backend, task_ids = opened(url), [f"t{number}" for number in range(500)]
    backend.store_many([Write("warm", 0, "SUCCESS"), Write("up", 0, "SUCCESS")])
    calls = [partial(backend.get_many, task_ids)]
    if store != "memcached":  # whose guarded write, a compare-and-swap, takes one key
        calls += [
            partial(backend.store_many, [Write(i, 1, "PENDING", if_absent=True) for i in task_ids]),
            partial(backend.store_many, [Write(i, 1, "STARTED") for i in task_ids]),
            partial(backend.fail_stuck, 1e-6),
        ]
    for call in calls:
        before = proxy.round_trips
        with proxy.slow(0.015):
            assert len(call()) == 500
        assert proxy.round_trips - before < 50, call.func

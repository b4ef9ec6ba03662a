"""The pool that the stores share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from result_backends._runtime import deadline
from result_backends.stores._shared.pool import Pool, PoolTimeout
from result_backends.testing.contract.helpers import eventually


def use(pool, work, timeout=60):
    deadline.start(timeout)
    return pool.use(work)


@pytest.fixture
def closed():
    return []


@pytest.fixture
def pool(closed):
    return Pool(count(1).__next__, closed.append, 60, most=1)


def test_waiters_are_served_in_order(pool):
    free, served = threading.Event(), []
    with ThreadPoolExecutor(20) as threads:
        for number in range(20):
            threads.submit(use, pool, lambda _, n=number: (free.wait(), served.append(n)))
            eventually(lambda n=number: len(pool._line) == n + 1)
        free.set()
    assert served == list(range(20))


def test_a_waiter_gives_up_on_a_line_that_does_not_move(pool):
    free = threading.Event()
    with ThreadPoolExecutor() as threads:
        threads.submit(use, pool, lambda _: free.wait())
        eventually(lambda: pool._line)
        with pytest.raises(PoolTimeout, match="all 1 connections are in use"):
            use(pool, str, timeout=0.2)
        free.set()
    assert use(pool, str) == "1"


def test_a_connection_that_was_interrupted_is_never_used_again(pool, closed):
    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        use(pool, interrupted)
    assert (closed, use(pool, str)) == ([1], "2")

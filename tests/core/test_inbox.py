import pytest

from result_backends._runtime.inbox import Empty, Inbox
from result_backends.testing.contract.helpers import PATIENCE, together


@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize("timeout", [-1, 0, 1e-7, 1e-6])
def test_the_shortest_timeouts_end(timeout):
    inbox = Inbox()
    for n in range(20_000):
        inbox.put(n)
        assert inbox.get() == n
        with pytest.raises(Empty):
            inbox.get(timeout)


def test_every_writers_items_arrive_in_order():
    inbox, each = Inbox(), 5000

    def work(index):
        if index == 0:
            return [inbox.get(PATIENCE) for _ in range(4 * each)]
        return [inbox.put((index, n)) for n in range(each)]

    read, *_ = together(5, work)
    for index in range(1, 5):
        assert [n for writer, n in read if writer == index] == list(range(each))
    assert not inbox

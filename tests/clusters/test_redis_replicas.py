"""``wait_for_replicas``."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from result_backends import BackendStoreError
from result_backends._groups.groups import Group
from tests.clusters.groups import REPLICATING, ask, namespaced, outlasting_a_pause
from tests.support.servers import Redis, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(start):
    # Without its pings, only changes move the master's offset.
    master = start(Redis(*REPLICATING, "--repl-ping-replica-period", 3600, "--repl-timeout", 7200))
    replica = start(Redis(*REPLICATING, "--replicaof", "127.0.0.1", master.port))
    eventually(lambda: ask(replica, "ROLE")[3] == "connected")
    return master, replica


CHANGES = {
    "write": lambda backend: backend.mark_as_done("t", 1),
    "forget": lambda backend: backend.forget("t") is None,
    "member": lambda backend: Group(backend.rb_engine, "g").report("a", b"") is None,
}


@pytest.mark.parametrize("change", CHANGES)
def test_retry_that_finds_its_own_change_still_waits(pair, change, connect, retries):
    master, replica = pair
    backend = connect(namespaced(master.url()), wait_for_replicas=1, expires=None)
    backend.mark_as_started("t")
    assert outlasting_a_pause(replica, retries, lambda: CHANGES[change](backend)) is True


@pytest.mark.parametrize("expires", [None, 1000])
def test_refused_write_is_confirmed_and_changes_nothing(pair, expires, connect):
    master, _ = pair
    backend = connect(master.url(), namespace=f"n{expires}", wait_for_replicas=1, expires=expires)
    backend.mark_as_done("t", 1)

    def state():
        return ask(master, "PEXPIRETIME", f"n{expires}:rb:task:t"), backend.get_task_meta(
            "t"
        ).result

    before, offset = state(), ask(master, "ROLE")[1]
    assert backend.mark_as_done("t", 2) is False
    assert state() == before
    assert ask(master, "ROLE")[1] > offset


def test_unconfirmed_write_has_an_unknown_outcome(pair, connect):
    master, _ = pair
    backend = connect(
        namespaced(master.url()), wait_for_replicas=2, attempt_timeout=4, max_retries=0
    )
    with pytest.raises(BackendStoreError, match="of 2 replicas have the write") as raised:
        backend.mark_as_done("t", 1)
    assert (raised.value.transient, raised.value.outcome_unknown) == (True, True)
    assert backend.get_task_meta("t").result == 1


def test_write_on_a_master_that_steps_down_has_an_unknown_outcome(own_server, pair, connect):
    lone = own_server(Redis())
    connect(lone.url()).mark_as_done("loads the script")
    backend = connect(lone.url(), wait_for_replicas=1, attempt_timeout=60, max_retries=0)
    with ThreadPoolExecutor() as pool:
        written = pool.submit(backend.mark_as_done, "t")
        eventually(lambda: ask(lone, "DBSIZE") == 2 and "blocked_clients:1" in ask(lone, "INFO"))
        ask(lone, "REPLICAOF", "127.0.0.1", pair[0].port)
        assert (written.exception().transient, written.exception().outcome_unknown) == (True, True)

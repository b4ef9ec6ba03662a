"""On default settings an outcome waits for a replica, where one is connected."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from result_backends import BackendError, TieredBackend
from result_backends._groups.groups import Group
from result_backends.stores.redis import replication
from tests.clusters.groups import REPLICATING, ask, namespaced, outlasting_a_pause
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, Redis, eventually

pytestmark = pytest.mark.slow

#: A write that waits for a frozen replica fails at once.
ONCE = {"max_retries": 0, "attempt_timeout": 1}
OUTCOMES = {
    "success": lambda backend: backend.mark_as_done("t", 1),
    "failure": lambda backend: backend.mark_as_failure("t", KeyError()),
    "forget": lambda backend: backend.forget("t") is None,
    "member": lambda backend: Group(backend.rb_engine, "g").report("a", b"") is None,
}


def replica_of(master):
    return Redis(*REPLICATING, "--replicaof", "127.0.0.1", master.port)


def await_replica(master):
    with master.client() as client:
        eventually(lambda: client.set("synced", 1) and client.wait(1, 100))


@pytest.fixture(scope="module")
def _servers(start):
    master = start(Redis(*REPLICATING, "--repl-ping-replica-period", 3600, "--repl-timeout", 7200))
    return master, start(replica_of(master))


@pytest.fixture
def pair(_servers):
    await_replica(_servers[0])
    return _servers


def url_for(master, *rights):
    ask(master, "ACL", "SETUSER", "app", "reset", "on", ">pw", "~*", "&*", "+@all", *rights)
    return namespaced(master.url().replace(f":{PASSWORD}@", "app:pw@"))


def waits(backend, task_id):
    try:
        return not backend.using(max_retries=0).mark_as_done(task_id)
    except BackendError as error:
        return "no replica has confirmed" in str(error) and error.outcome_unknown


@pytest.mark.parametrize("scripts", ["+@scripting", "-@scripting"])
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_an_outcome_waits_and_so_does_its_retry(pair, outcome, scripts, connect, retries):
    master, replica = pair
    backend = connect(url_for(master, scripts), attempt_timeout=0.6)
    assert outlasting_a_pause(replica, retries, lambda: OUTCOMES[outcome](backend)) is True


@pytest.mark.parametrize("scripts", ["+@scripting", "-@scripting"])
@pytest.mark.parametrize("settings", [{}, {"wait_for_replicas": 1}], ids=["default", "explicit"])
def test_a_refused_outcome_gives_replicas_something_to_confirm(pair, scripts, settings, connect):
    """Since Redis 7.2, WAIT returns at once on a connection that has changed nothing."""
    master, _ = pair
    backend = connect(url_for(master, scripts), **settings)
    assert backend.mark_as_done("t", 1)
    ask(master, "CONFIG", "RESETSTAT")
    assert not backend.mark_as_done("t", 2)
    touch = "cmdstat_pexpire:" if scripts == "+@scripting" else "cmdstat_set:"
    assert touch in ask(master, "INFO", "commandstats")
    assert backend.count_by_state() == {"SUCCESS": 1}


def test_an_outcome_waits_for_a_user_whose_list_of_commands_lacks_pttl(pair, connect):
    master, replica = pair
    backend = connect(url_for(master, "-pttl"), max_retries=0)
    assert backend.mark_as_done("t")
    with replica.paused():
        assert waits(backend, "frozen")


def test_only_outcomes_wait(pair, connect, opened):
    master, replica = pair
    backend = connect(namespaced(master.url()), **ONCE)
    tiers = TieredBackend(opened(namespaced(master.url()), **ONCE), opened("memory://"))
    with replica.paused():
        assert waits(backend, "ended")
        assert backend.mark_as_started("t")
        assert backend.store_result("t", {"done": 1}, "PROGRESS")
        assert backend.emit("t", "an item")
        assert backend.store_result("t", None, "RETRY")
        assert tiers.mark_as_done("t")
        assert tiers.get_task_meta("t").source == "redis"


def test_the_setting_makes_every_write_wait_or_none(pair, connect):
    master, replica = pair
    with replica.paused():
        assert connect(namespaced(master.url()), wait_for_replicas=0, **ONCE).mark_as_done("t")
        with pytest.raises(BackendError, match="0 of 1 replicas"):
            connect(namespaced(master.url()), wait_for_replicas=1, **ONCE).mark_as_started("t")


def test_a_lone_server_is_asked_in_the_same_round_trip(own_server, opened):
    master = own_server(Redis())
    with Proxy(master.port) as proxy:
        backend = opened(master.url(proxy.port))
        backend.mark_as_done("connected")
        for n in range(20):
            with proxy.losing_reply(skip=1):
                assert backend.mark_as_done(f"t{n}")
        assert proxy.lost == 0
    assert "cmdstat_wait" not in ask(master, "INFO", "commandstats")


def test_a_replica_is_awaited_from_when_it_comes_until_it_goes(own_server, connect):
    master = own_server(Redis(*REPLICATING))
    backend = connect(master.url(), **ONCE)
    assert backend.mark_as_done("before")
    replica = own_server(replica_of(master))
    await_replica(master)
    with replica.paused():
        assert waits(backend, "meanwhile")
    replica.kill()
    eventually(lambda: not ask(master, "ROLE")[2])
    assert backend.mark_as_done("after")


@pytest.mark.parametrize("ready", [False, True], ids=["url", "ready client"])
def test_a_short_socket_timeout_does_not_hide_that_the_replica_has_gone(own_server, opened, ready):
    master = own_server(Redis(*REPLICATING))
    replica = own_server(replica_of(master))
    await_replica(master)
    with master.client(socket_timeout=1) as client:
        backend = (
            opened(master.url(), client=client)
            if ready
            else opened(f"{master.url()}?socket_timeout=1")
        )
        assert backend.mark_as_done("before")
        replica.kill()
        assert backend.mark_as_done("after")


@pytest.mark.parametrize("info", ["+info", "-info"])
def test_a_frozen_replica_is_given_up_aloud_until_it_thaws(
    pair, info, connect, monkeypatch, caplog
):
    master, replica = pair
    monkeypatch.setattr(replication, "_TRUST", 0)
    monkeypatch.setattr(replication, "_PROBE_EVERY", 0)
    monkeypatch.setattr(replication, "_PROBE", 0.4)
    backend = connect(url_for(master, info, "-role"), attempt_timeout=1)
    assert backend.mark_as_done("first")
    with replica.paused(), monkeypatch.context() as hasty:
        assert waits(backend, "frozen")
        hasty.setattr(replication, "PATIENCE", 1)
        assert backend.mark_as_done("given up")
        assert not waits(backend, "next")
    assert caplog.text.count("go on without a replica") == 1
    await_replica(master)
    assert backend.mark_as_done("thawed")
    with replica.paused():
        assert waits(backend, "frozen again")


def test_health_tells_of_a_frozen_replica(pair, connect, monkeypatch):
    master, replica = pair
    monkeypatch.setattr("result_backends.stores.redis.risks.PATIENCE", 1)
    backend = connect(master.url())
    with replica.paused():
        eventually(lambda: "no replica that answers" in backend.health().warnings[-1])


def test_a_user_who_may_not_wait_writes_on_and_is_told(pair, connect, caplog):
    backend = connect(url_for(pair[0], "-wait"), max_retries=0)
    assert all(backend.mark_as_done(task_id) for task_id in "abc")
    assert caplog.text.count("go on without a replica") == 1
    assert "`+wait`" in backend.health(30).warnings[-1]


def test_a_user_who_may_not_ask_writes_on_to_a_lone_server(own_server, connect, caplog):
    master = own_server(Redis())
    backend = connect(url_for(master, "-info", "-role"), max_retries=0)
    assert all(backend.mark_as_done(f"t{n}") for n in range(50))
    with master.client() as admin:
        assert admin.info("commandstats")["cmdstat_wait"]["calls"] < 10
    assert "replica" not in caplog.text
    assert "`+info`" in backend.health(30).warnings[-1]


def test_an_outcome_on_a_master_that_steps_down_is_not_acknowledged(own_server, pair, connect):
    master = own_server(Redis(*REPLICATING))
    replica = own_server(replica_of(master))
    await_replica(master)
    backend = connect(master.url(), attempt_timeout=60, max_retries=0)
    backend.mark_as_done("loads the script")
    with ThreadPoolExecutor() as pool, replica.paused():
        written = pool.submit(backend.mark_as_done, "t")
        eventually(lambda: "blocked_clients:1" in ask(master, "INFO"))
        ask(master, "REPLICAOF", "127.0.0.1", pair[0].port)
        assert (written.exception().transient, written.exception().outcome_unknown) == (True, True)

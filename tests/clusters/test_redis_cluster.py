from contextlib import contextmanager
from itertools import count

import pytest
import redis
from redis.crc import key_slot

from result_backends import BackendStoreError, Write
from result_backends._groups.groups import Group
from result_backends.stores.redis import RedisBackend
from result_backends.stores.redis.keys import journal_key
from tests.clusters import common
from tests.clusters.groups import RedisCluster, ask, namespaced
from tests.support import redis_format2 as format2
from tests.support.celery_tasks import make_app
from tests.support.commands import run
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, eventually
from tests.support.timing import HASTY, on_time, timed

pytestmark = pytest.mark.slow

IDS = [f"t{n}" for n in range(300)]


@pytest.fixture(scope="module")
def group(start):
    return start(RedisCluster())


class TestContract(common.Contract):
    pass


def test_bulk_calls_waits_and_listing_span_the_nodes(group, connect):
    backend = connect(namespaced(group.url(seeds=group.nodes[-1:])))
    assert all(backend.store_many(Write(task_id, task_id, "SUCCESS") for task_id in IDS))
    pattern = f"{backend.settings.namespace}:*"
    assert all(ask(node, "KEYS", pattern) for node in group.primaries())
    assert [meta.result for meta in backend.get_many(IDS).values()] == IDS
    assert sorted(meta.result for meta in backend.as_completed(IDS, 60)) == sorted(IDS)
    assert sorted(meta.task_id for meta in backend.list_tasks(limit=500).items) == sorted(IDS)
    assert backend.count_by_state() == {"SUCCESS": len(IDS)}


def test_push_comes_from_every_node(group, connect):
    backend, heard = connect(namespaced(group.url())), []
    subscription = backend._subscribe()

    def hear(times):
        heard.extend(subscription.poll(0.1))
        return sorted(heard) == sorted(IDS * times)

    subscription.add(IDS)
    eventually(lambda: hear(1))
    backend.store_many(Write(task_id, None, "SUCCESS") for task_id in IDS)
    eventually(lambda: hear(2))
    subscription.close()


def test_first_use_of_a_script_needs_no_retry(group, connect):
    backend = connect(namespaced(group.url()), max_retries=0, attempt_timeout=30)
    backend.mark_as_done("loads-it-on-one-node")
    ask(group.primary(), "SCRIPT", "FLUSH")
    assert all(backend.store_many(Write(i, None, "SUCCESS", if_absent=True) for i in IDS))
    assert Group(backend.rb_engine, "g").report("a", b"") is None


@pytest.mark.parametrize("replicas", [None, 0, 1])
def test_slot_on_the_move_needs_no_retry(group, replicas, connect):
    settings = {"max_retries": 0, "attempt_timeout": 30}
    settings |= {} if replicas is None else {"wait_for_replicas": replicas}
    backend = connect(group.url(), namespace=f"{{moving{replicas}}}", **settings)
    slot = key_slot(f"moving{replicas}".encode())
    source = group.owner(slot)
    target = next(node for node in group.primaries() if node is not source)
    source_id, target_id = (ask(node, "CLUSTER", "MYID") for node in (source, target))
    backend.mark_as_done("old", "old")
    ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)

    def check(new):
        writes = [Write("old", "late", "FAILURE"), Write(new, new, "SUCCESS")]
        assert backend.store_many(writes) == [False, True]
        assert [meta.result for meta in backend.get_many(["old", new]).values()] == ["old", new]

    check("before the key moves")
    move_keys(source, target, ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 10))
    check("after the key has moved")
    for node in target, source:
        ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)
    check("after the slot has moved")
    eventually(group.whole)


def move_keys(source, target, keys):
    ask(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "AUTH", PASSWORD, "KEYS", *keys)


@contextmanager
def moving(group, slot, target):
    """Inside, the slot is on its way to ``target``. Its keys move, and it arrives, at the end."""
    source = group.owner(slot)
    source_id, target_id = (ask(node, "CLUSTER", "MYID") for node in (source, target))
    ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    yield
    move_keys(source, target, ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 1000))
    for node in target, source:
        ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)
    eventually(group.whole)


def another_primary(group, slot):
    return next(node for node in group.primaries() if node is not group.owner(slot))


def test_writes_to_a_moving_slot_go_on_and_lose_no_field(group, connect):
    backend, slot = connect(group.url(), namespace="{tags}", max_retries=0), key_slot(b"tags")
    extra = {"worker": "w", "queue": "q"}
    backend.mark_as_started("old", tags=["a"])

    def check():
        for meta in backend.get_many(["old", "new", "claimed"]).values():
            assert (meta.status, meta.tags) == ("SUCCESS", ["a"])
        for meta in backend.get_many(["old", "new"]).values():
            assert (meta.worker, meta.queue) == ("w", "q")

    with moving(group, slot, another_primary(group, slot)):
        assert backend.mark_as_done("old", extra=extra)
        assert backend.mark_as_done("new", extra=extra, tags=["a"])
        assert backend.store_result("claimed", None, "PENDING", tags=["a"])
        with backend.claim("claimed") as running:
            assert running.done(1)
        check()
    check()


@pytest.mark.parametrize("moved", ["journal", "record"])
def test_a_write_extends_a_journal_that_a_move_has_parted_from_it(group, connect, moved):
    backend = connect(group.url(), namespace=f"{{{moved}}}", max_retries=0, expires=100)
    slot, key = key_slot(moved.encode()), backend._rb_keyspace.key("t")
    source, target = group.owner(slot), another_primary(group, slot)
    backend.mark_as_started("t", tags=["a"])
    backend.emit("t", "item")
    with moving(group, slot, target):
        move_keys(source, target, [key if moved == "record" else journal_key(key)])
        assert backend.store_result("t", 1, "PROGRESS", expires=1000)
        assert backend.mark_as_done("t", expires=5000)
    assert [ask(target, "TTL", each) > 4000 for each in (key, journal_key(key))] == [True] * 2
    assert backend.get_task_meta("t").tags == ["a"]
    assert [entry.value for entry in backend.history("t")] == ["item"]


def test_a_write_with_an_entry_waits_for_the_move_and_stores_no_half(group, connect):
    backend = connect(group.url(), namespace="{entry}", max_retries=0, history=True)
    slot = key_slot(b"entry")
    backend.mark_as_started("keeps the slot from being empty")
    with moving(group, slot, another_primary(group, slot)):
        with pytest.raises(BackendStoreError) as raised:
            backend.mark_as_done("t")
        assert raised.value.transient
        assert not backend.get_task_meta("t").exists
    assert backend.mark_as_done("t")
    assert [entry.state for entry in backend.history("t")] == ["SUCCESS"]


def test_an_older_record_keeps_its_fields_in_a_moving_slot(group, connect):
    backend, slot = connect(group.url(), namespace="{older}", max_retries=0), key_slot(b"older")
    source, target = group.owner(slot), another_primary(group, slot)
    key = backend._rb_keyspace.key("t")
    with source.client() as client:
        format2.store(client, key)
    with moving(group, slot, target):
        move_keys(source, target, [format2.facts_key(key)])
        assert backend.get_task_meta("t").worker == "w"
        assert backend.mark_as_done("t")
    assert backend.get_task_meta("t").tags == ["a"]
    assert ask(target, "KEYS", "{older}*") == [key.decode()]


def test_migrate_converts_the_records_of_every_node(group, connect):
    backend = connect(url := namespaced(group.url()))
    with redis.RedisCluster("127.0.0.1", group.nodes[0].port, password=PASSWORD) as client:
        for task_id in IDS:
            format2.store(client, backend._rb_keyspace.key(task_id))
    run("migrate", "--url", url)
    pattern = f"{backend.settings.namespace}:rb:group:f{{*"
    assert not any(ask(node, "KEYS", pattern) for node in group.primaries())
    assert backend.count_tasks(tag="a", worker="w") == len(IDS)


@pytest.mark.parametrize("way", ["back", "ahead"])
def test_a_scan_finds_each_record_once_though_its_slot_moves(group, way, connect):
    first, last = group.owner(0), group.owner(16383)
    source, target = (last, first) if way == "back" else (first, last)
    tag = next(t for n in count() if group.owner(key_slot((t := f"{way}{n}").encode())) is source)
    backend = connect(group.url(), namespace=f"{{{tag}}}")
    backend.store_many(Write(task_id, 1, "SUCCESS") for task_id in IDS)
    found, cursor = backend._scan(None)
    with moving(group, key_slot(tag.encode()), target):
        pass
    while cursor:
        page, cursor = backend._scan(cursor)
        found += page
    assert sorted(record.task_id for record in found) == sorted(IDS)


def test_health_names_each_master_that_can_lose_results(group, connect):
    evicting, *others = group.primaries()
    ask(evicting, "CONFIG", "SET", "maxmemory", "10gb", "maxmemory-policy", "allkeys-lru")
    try:
        persistence, eviction = connect(group.url()).health(30).warnings
    finally:
        ask(evicting, "CONFIG", "SET", "maxmemory", 0)
    assert all(f"127.0.0.1:{node.port}" in persistence for node in (evicting, *others))
    assert eviction.startswith(f"Redis at 127.0.0.1:{evicting.port} evicts")


def test_ready_client_is_used(group):
    with redis.RedisCluster("127.0.0.1", group.nodes[0].port, password=PASSWORD) as client:
        backend = RedisBackend(client=client, namespace="ready")
        assert all(backend.store_many(Write(task_id, task_id, "SUCCESS") for task_id in IDS))
        assert [meta.result for meta in backend.get_many(IDS).values()] == IDS


def test_wrong_password_is_one_attempt(group, connect):
    with pytest.raises(BackendStoreError, match="password") as raised:
        connect(group.url("wr0ng-Pw"), attempt_timeout=30).mark_as_done("t")
    error = raised.value
    assert (error.attempts, error.transient, error.outcome_unknown) == (1, False, False)
    assert "-Pw" not in str(error)


def test_server_that_is_no_cluster_is_one_attempt(shared_server, connect):
    url = shared_server("redis").url().replace("redis://", "redis+cluster://")
    with pytest.raises(BackendStoreError, match=r"cluster support disabled.*1 attempt"):
        connect(url, attempt_timeout=30).mark_as_done("t")


def test_silent_seeds_share_one_attempt(group, connect):
    with Proxy(group.nodes[0].port) as proxy, proxy.silent():
        silent = f"redis+cluster://:{PASSWORD}@" + f"127.0.0.1:{proxy.port};" * 8

        def attempt():
            error, seconds = timed(connect(silent, **HASTY).mark_as_done, "t")
            assert (error.transient, error.outcome_unknown) == (True, False)
            return seconds

        on_time(attempt)
        assert connect(namespaced(f"{silent}127.0.0.1:{group.nodes[0].port}")).mark_as_done("t")


class TestFailover(common.RedisFailover):
    def during(self, *loads):
        """The new primary has no replica to wait for until the old one is back."""

    def test_calls_go_on_while_the_only_seed_is_dead(self, group, connect):
        eventually(group.whole)
        backend = connect(namespaced(group.url(seeds=[group.primary()])))
        assert backend.mark_as_started("first")
        with group.failed_over("killed"):
            assert all(backend.store_many(Write(task_id, 1, "SUCCESS") for task_id in IDS))
            assert backend.count_by_state()["SUCCESS"] == len(IDS)


def test_celerys_client_reaches_the_same_server(group):
    with make_app(result_backend=f"rb+{group.url()}").backend.client as client:
        assert client.set("own", 1)
        assert client.get("own") == b"1"

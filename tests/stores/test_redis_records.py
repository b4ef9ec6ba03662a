"""A task's keys on Redis: its record, its journal and its members of the index."""

from contextlib import ExitStack

import pytest

from result_backends import Write
from result_backends._model import DELETED
from result_backends.stores import unpack
from result_backends.stores.redis.keys import journal_key
from result_backends.testing.contract.helpers import listed
from tests.support import redis_format2 as format2
from tests.support.servers import PASSWORD, Redis, started


@pytest.fixture(scope="module")
def server():
    with ExitStack() as stack:
        yield started(stack, Redis())


@pytest.fixture
def client(server):
    with server.client() as client:
        client.flushall()
        yield client


def url_for(server, client, *rights):
    """Return the URL of a user with these rights."""
    client.execute_command("ACL", "SETUSER", "app", "reset", "on", ">pw", "&*", "+@all", *rights)
    return server.url().replace(f":{PASSWORD}@", "app:pw@")


@pytest.fixture(params=["+@scripting", "-@scripting"])
def scripting(request):
    return request.param


@pytest.fixture
def backend(server, client, opened, scripting):
    return opened(url_for(server, client, "~*", scripting), expires=100)


@pytest.fixture
def indexed(server, client, opened):
    return opened(server.url(), index=True)


def test_a_task_with_every_field_is_one_key(backend, client):
    backend.mark_as_started("t", tags=["a"])
    backend.mark_as_failure("t", KeyError(), extra={"worker": "w", "queue": "q"})
    assert client.keys() == [b"rb:task:t"]


def test_a_write_with_no_journal_is_one_script_call(server, client, opened):
    backend = opened(server.url())
    backend.mark_as_done("loads the script")
    client.config_resetstat()
    assert backend.mark_as_started("t", tags=["a"])
    assert backend.mark_as_done("t")
    assert client.info("commandstats")["cmdstat_evalsha"]["calls"] == 2


def test_eviction_takes_a_task_whole_or_not_at_all(own_server, opened):
    server = own_server(Redis("--maxmemory-policy", "volatile-lru"))
    backend, ids = opened(server.url()), [f"t{n}" for n in range(3000)]
    extra = {"worker": "w", "queue": "q"}
    backend.store_many(Write(i, 1, "SUCCESS", tags=["a"], extra=extra) for i in ids[:1500])
    with server.client() as admin:
        admin.config_set("maxmemory", admin.info("memory")["used_memory"])
        for task_id in ids[1500:]:
            backend.mark_as_done(task_id, 1, tags=["a"], extra=extra)
        admin.config_set("maxmemory", 0)
    left = [meta for meta in backend.get_many(ids).values() if meta.exists]
    assert 0 < len(left) < len(ids)
    assert {(*meta.tags, meta.worker, meta.queue) for meta in left} == {("a", "w", "q")}


# Journals.


@pytest.mark.parametrize("task_id", ["t", "{t}"])
@pytest.mark.parametrize("begun_by", ["emit", "history"])
def test_a_journal_ends_when_its_record_does(backend, client, opened, server, task_id, begun_by):
    opened(server.url(), history=begun_by == "history").mark_as_started(task_id, expires=100)
    if begun_by == "emit":
        backend.emit(task_id, 1)
    journal = journal_key(b"rb:task:" + task_id.encode())
    backend.store_result(task_id, 1, "PROGRESS", expires=None)
    assert client.ttl(journal) == -1
    writes = [Write("new", 1, "SUCCESS"), Write(task_id, 1, "SUCCESS", expires=5000)]
    assert backend.store_many(writes) == [True, True]
    assert not backend.mark_as_started(task_id, expires=10)
    assert 4000 < client.ttl(journal) <= 5000
    assert len(backend.history(task_id)) == 1


# The index.


def test_rewriting_a_task_replaces_its_members(indexed, client):
    for n in range(3000):
        extra = {"worker": f"w{n}", "queue": f"q{n}"}
        indexed.store_result("t", n, f"STEP{n}", name=f"n{n}", tags=[f"a{n}", f"b{n}"], extra=extra)
    assert client.zcard("rb:group:index") == 6
    indexed.mark_as_done("t")
    assert client.zcard("rb:group:index") == 4
    assert listed(indexed, tag="a2999", name="n2999", state="SUCCESS") == ["t"]


def test_the_index_keeps_its_lifetime_when_its_only_member_changes(indexed, client):
    indexed.mark_as_started("t", expires=1000)
    indexed.mark_as_done("t", expires=1000)
    assert 1000 < client.ttl("rb:group:index") <= 1101


def test_the_index_outlives_every_record_of_a_batch(indexed, client):
    indexed.store_many(Write(f"t{n}", 1, "SUCCESS", expires=n) for n in (100, 5000, 200))
    assert client.ttl("rb:group:index") > 5000
    indexed.mark_as_done("for ever", expires=None)
    indexed.mark_as_done("last", expires=100)
    assert client.ttl("rb:group:index") == -1


def assert_only_a_tombstone_is_left(client):
    assert client.keys() == [b"rb:task:t"]
    assert 0 < client.ttl("rb:task:t") <= 120
    record = unpack("t", client.get("rb:task:t"))
    assert (record.state, record.name, record.tags, record.worker) == (DELETED, None, None, None)


def test_a_forgotten_task_leaves_only_its_tombstone(indexed, client):
    indexed.mark_as_started("t", name="n", tags=["a"], expires=None)
    indexed.emit("t", 1)
    indexed.mark_as_failure("t", KeyError(), extra={"worker": "w", "queue": "q"}, expires=None)
    indexed.forget("t")
    assert_only_a_tombstone_is_left(client)


# Older formats.


def test_a_write_takes_over_an_older_records_fields_and_journal(backend, client):
    format2.store(client, b"rb:task:t", ttl=100)
    assert backend.emit("t", 1)
    assert backend.mark_as_started("t", expires=1000)
    assert backend.mark_as_done("t", expires=5000)
    meta = backend.get_task_meta("t")
    assert (meta.tags, meta.worker) == (["a"], None)
    assert [client.ttl(key) > 4000 for key in client.keys("*")] == [True] * 2


def test_a_refused_write_leaves_an_older_record_as_it_is(backend, client):
    format2.store(client, b"rb:task:t", state="SUCCESS")
    before = client.mget(sorted(client.keys()))
    assert not backend.mark_as_started("t")
    assert client.mget(sorted(client.keys())) == before


def test_forget_removes_the_journal_of_a_record_that_was_evicted(backend, client):
    backend.mark_as_started("t")
    backend.emit("t", 1)
    client.delete("rb:task:t")
    backend.forget("t")
    assert_only_a_tombstone_is_left(client)


def test_the_servers_time_is_known_to_a_millisecond(backend, client):
    before, (earliest, latest), after = client.time(), backend._server_time("t"), client.time()
    assert latest - earliest == 1000
    assert before <= divmod(latest, 10**6)
    assert divmod(earliest, 10**6) <= after
    assert client.keys() == []


def test_forget_removes_an_older_records_second_key(backend, client):
    format2.store(client, b"rb:task:t")
    backend.forget("t")
    assert_only_a_tombstone_is_left(client)


@pytest.mark.parametrize("keep", [3, 20, 27])
def test_damage_to_an_older_records_second_key_hides_nothing_else(backend, client, keep):
    format2.store(client, b"rb:task:t", "result")
    key = format2.facts_key(b"rb:task:t")
    client.set(key, client.get(key)[:keep])
    meta = backend.get_task_meta("t")
    assert (meta.result, meta.tags, meta.worker) == ("result", [], None)
    assert backend.mark_as_done("t")


def test_a_user_with_a_right_to_the_records_alone_can_work(server, client, opened, scripting):
    format2.store(client, b"rb:task:t")
    backend = opened(url_for(server, client, "~rb:task:*", scripting))
    assert backend.get_task_meta("t").status == "STARTED"
    assert backend.mark_as_started("t", tags=["b"])
    assert backend.mark_as_done("t")
    assert backend.get_task_meta("t").tags == ["b"]
    backend.forget("t")
    assert not backend.get_task_meta("t").exists

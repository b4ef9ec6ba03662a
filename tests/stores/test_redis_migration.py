"""Converting Redis's older records, beside writers and through failures."""

import itertools

import pytest

from result_backends import BackendError
from result_backends._upkeep.migrating import convert_old_records
from result_backends.stores.redis import topology
from tests.support import redis_format2 as format2
from tests.support.commands import run, start
from tests.support.servers import Redis, eventually

RESULTS = {"small": "s", "{braces}": "b", "large": "l" * 100_000, "for ever": "f"}


@pytest.fixture
def server(own_server):
    return own_server(Redis())


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def backend(server, opened):
    return opened(server.url(), max_retries=0)


def fill(client, backend):
    """Store older records, one with a journal, and return them as they read."""
    client.flushall()
    for task_id, result in RESULTS.items():
        ttl = None if task_id == "for ever" else 1000
        format2.store(client, b"rb:task:" + task_id.encode(), result, ttl=ttl)
    backend.emit("small", 1)
    return sorted(backend._read(list(RESULTS)))


def migrate(backend):
    return sum(convert_old_records(backend.rb_engine))


def at_round_trip(patch, number, action):
    """Call ``action`` just before that round trip. Return a list that is filled when it is."""
    numbers, called = itertools.count(), []

    def counting(method):
        def call(*arguments):
            if next(numbers) == number:
                called.append(True)
                action()
            return method(*arguments)

        return call

    for name in "ask", "send":
        patch.setattr(topology.Server, name, counting(getattr(topology.Server, name)))
    return called


def test_records_keep_their_tokens_times_and_lifetimes(client, backend):
    before = fill(client, backend)
    client.expire("rb:task:large", 500)
    assert migrate(backend) == len(RESULTS)
    assert sorted(backend._read(list(RESULTS))) == before
    assert client.keys("rb:group:f{*") == []
    assert (400 < client.ttl("rb:task:large") <= 501, client.ttl("rb:task:for ever")) == (True, -1)
    assert migrate(backend) == 0
    backend.mark_as_done("small", expires=5000)
    assert client.ttl("rb:group:{rb:task:small}") > 4000


def test_with_an_index_a_migration_changes_no_lifetime_and_no_object(
    server, client, opened, tmp_path
):
    backend = opened(server.url(), index=True, offload=tmp_path, offload_over=100)
    opened(server.url(), offload=tmp_path, offload_over=100).mark_as_done("t", "x" * 200)
    client.persist("rb:task:t")
    objects = list(tmp_path.rglob("*"))
    assert (migrate(backend), backend.count_tasks(state="SUCCESS")) == (0, 1)
    assert (client.ttl("rb:task:t"), list(tmp_path.rglob("*"))) == (-1, objects)


def test_a_migration_that_fails_at_any_step_can_be_run_again(client, backend, monkeypatch):
    def fail():
        raise ConnectionResetError

    for step in itertools.count():
        before = fill(client, backend)
        with monkeypatch.context() as patch:
            at_round_trip(patch, step, fail)
            try:
                migrate(backend)
                break
            except BackendError:
                pass
        assert sorted(backend._read(list(RESULTS))) == before
        migrate(backend)
        assert sorted(backend._read(list(RESULTS))) == before
        assert client.keys("rb:group:f{*") == []
    assert step > 10


@pytest.mark.parametrize("writer", ["older", "newer"])
def test_a_write_at_any_step_of_a_migration_is_kept(client, backend, monkeypatch, writer):
    def write():
        if writer == "older":
            format2.store(client, b"rb:task:small", "later", "SUCCESS", tag="b")
        else:
            assert backend.mark_as_done("small", "later")

    for step in itertools.count():
        fill(client, backend)
        with monkeypatch.context() as patch:
            written = at_round_trip(patch, step, write)
            migrate(backend)
        if not written:
            break
        meta = backend.get_task_meta("small")
        assert (meta.result, meta.tags) == ("later", ["b"] if writer == "older" else ["a"])
    assert step > 10


@pytest.mark.parametrize("step", range(2))
def test_a_read_is_whole_though_its_record_is_converted_meanwhile(
    client, backend, monkeypatch, step
):
    fill(client, backend)
    converted = at_round_trip(monkeypatch, step, lambda: migrate(backend))
    assert backend.get_task_meta("small").tags == ["a"]
    assert converted


@pytest.mark.slow
def test_a_migration_that_is_killed_can_be_run_again(server, client, backend):
    ids = [f"t{n}" for n in range(5000)]
    for task_id in ids:
        format2.store(client, b"rb:task:" + task_id.encode())
    before = sorted(backend._read(ids))
    with start("migrate", "--url", server.url()) as process:
        eventually(lambda: client.dbsize() < 2 * len(ids))
        process.kill()
    assert sorted(backend._read(ids)) == before
    run("migrate", "--url", server.url())
    assert sorted(backend._read(ids)) == before
    assert client.keys("rb:group:f{*") == []

"""The sets by which Redis finds a workflow's tasks, for users with more rights and with fewer."""

import uuid
from unittest.mock import patch

import pytest
from redis import Redis

from result_backends._runtime import clock
from result_backends._upkeep.migrating import convert_old_records
from result_backends.stores.redis import scanning
from result_backends.testing.contract.workflows import store_step

DAY = 86_400


@pytest.fixture
def server(shared_server):
    with Redis.from_url(shared_server("redis").url()) as client:
        yield client


@pytest.fixture
def user_with(server, url_of, opened):
    """``user_with(rights)``: a backend on a namespace of its own, and a list of its sets."""
    name = uuid.uuid4().hex

    def open_as(rights):
        server.execute_command("ACL", "SETUSER", name, "on", ">pw", *rights.split())
        backend = opened(f"redis://{name}:pw@" + url_of("redis").partition("@")[2])
        return backend, lambda: server.keys(f"{backend.settings.namespace}*rb:group:w*")

    yield open_as
    server.acl_deluser(name)


@pytest.fixture(params=["~* +@all", "~* +@all -@scripting"])
def user(request, user_with):
    return user_with(request.param)


def ids(backend):
    return [meta.task_id for meta in backend.workflow("root").tasks]


def test_a_workflow_is_read_without_a_scan(user):
    backend, _ = user
    store_step(backend, "step", "PENDING", "root")
    with patch.object(scanning, "scan", side_effect=AssertionError):
        assert (ids(backend), backend.count_tasks(root_id="root")) == (["step"], 1)


def test_a_set_lasts_as_long_as_its_longest_task(user, server):
    backend, sets = user
    store_step(backend, "step", "PENDING", "root", expires=100)
    (key,) = sets()
    lifetimes = [server.ttl(key)]
    backend.mark_as_started("step", expires=1000)  # which does not name the workflow
    store_step(backend, "brief", "PENDING", "root", expires=10)
    lifetimes.append(server.ttl(key))
    store_step(backend, "kept", "PENDING", "root", expires=None)
    store_step(backend, "brief", "STARTED", "root", expires=10)
    assert lifetimes == [pytest.approx(100, abs=30), pytest.approx(1000, abs=30)]
    assert server.ttl(key) == -1


def test_a_set_goes_with_its_last_task(user):
    backend, sets = user
    store_step(backend, "step", "PENDING", "root", expires=None)
    assert len(sets()) == 1
    backend.forget("step")
    assert sets() == []


def test_a_workflow_that_never_ends_drops_its_expired_tasks(user, server):
    backend, sets = user
    store_step(backend, "old", "SUCCESS", "root", expires=DAY)
    store_step(backend, "failed", "FAILURE", "root", expires=30 * DAY)
    with patch.object(clock, "now", return_value=clock.now() + 3 * DAY * 10**6):
        store_step(backend, "new", "PENDING", "root")
    assert set(server.zrange(*sets(), 0, -1)) == {b"failed", b"new"}


def test_a_user_with_a_right_to_the_records_alone_scans(user_with):
    backend, sets = user_with("~*rb:task:* +@all")
    store_step(backend, "step", "PENDING", "root")
    assert (ids(backend), sets()) == (["step"], [])


def test_steps_that_an_earlier_release_stored_are_found_by_migrate(user, server):
    backend, sets = user
    backend.store_result("root", 1, "SUCCESS")
    for task_id in "ab":
        store_step(backend, task_id, "FAILURE", "root", "root")
    before = backend.get_many(["a", "b"])
    server.delete(*sets())
    assert [meta.task_id for meta in backend.workflow("b").tasks] == ["root", "a", "b"]
    assert not any(convert_old_records(backend.rb_engine))
    with patch.object(scanning, "scan", side_effect=AssertionError):
        assert ids(backend) == ["root", "a", "b"]
    assert backend.get_many(["a", "b"]) == before

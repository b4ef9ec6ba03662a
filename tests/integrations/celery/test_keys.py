"""The calls of Celery's key-value backends, on every store."""

import json

import pytest
from celery import exceptions
from celery.backends.base import BaseBackend, BaseKeyValueStoreBackend

from result_backends.testing.contract.helpers import eventually, together


@pytest.fixture
def backend(url, configured):
    return configured(url)


def test_it_is_both_kinds_of_backend(configured):
    backend = configured(options=None, result_backend_transport_options=None)
    assert isinstance(backend, BaseKeyValueStoreBackend)
    assert isinstance(backend, BaseBackend)
    assert not backend.implements_incr


def test_other_keys_hold_bytes_and_are_no_tasks(backend):
    values = {"text": "é", b"\xff" * 999: b"\0", "empty": "", "number": 3}
    for key, value in values.items():
        backend.set(key, value)
    assert backend.mget([*values, "absent", "text"]) == [
        *("é".encode(), b"\0", b"", b"3", None, "é".encode())
    ]
    backend.delete("text")
    assert backend.get("text") is None
    assert not backend.store.get_task_meta("number").exists
    if "listing" in backend.store.capabilities:
        assert (backend.store.list_tasks().items, backend.store.count_by_state()) == ([], {})


def test_expire_changes_only_the_lifetime(backend):
    backend.set("key", "value")
    backend.mark_as_done("t", 3)
    keys = "key", backend.get_key_for_task("t")
    assert [backend.expire(key, 10**6) for key in (*keys, "absent")] == [True, True, False]
    meta = backend.store.get_task_meta("t")
    assert (meta.result, (meta.expires_at - meta.date_done).days) == (3, 11)
    assert all(map(backend.expire, keys, [-1, 0.05]))
    eventually(lambda: backend.mget(keys) == [None, None])


def test_incr_loses_no_count(backend):
    assert sorted(together(8, lambda _: backend.incr("count"))) == list(range(1, 9))


def test_a_tasks_key_shows_its_record_in_celerys_format(backend):
    backend.mark_as_done("done", {"pages": 3})
    backend.mark_as_done("odd", {(1, 2): {3}})
    backend.mark_as_failure("failed", KeyError("k"), "trace")
    done, odd, failed, absent = backend.mget(
        map(backend.get_key_for_task, ["done", "odd", "failed", "x"])
    )
    assert (json.loads(done)["task_id"], json.loads(done)["result"]) == ("done", {"pages": 3})
    assert backend.decode_result(odd)["result"] == {(1, 2): {3}}
    assert json.loads(failed)["result"]["exc_type"] == "KeyError"
    assert backend.decode_result(bytes(bytearray(failed)))["result"].args == ("k",)
    assert absent is None


def test_setting_a_tasks_key_goes_through_the_guard(backend):
    key = backend.get_key_for_task("t")
    for status, result in ("SUCCESS", 1), ("STARTED", 2):
        backend.set(key, backend.encode({"status": status, "result": result, "mine": 7}))
    meta = backend.store.get_task_meta("t")
    assert (meta.status, meta.result, meta.extra) == ("SUCCESS", 1, {"mine": 7})
    with pytest.raises(exceptions.BackendStoreError, match="use another key"):
        backend.set(key, "no meta")
    backend.set(backend.get_key_for_task("t", ".lock"), "held")
    backend.delete(key)
    assert backend.mget([key, backend.get_key_for_task("t", ".lock")]) == [None, b"held"]


def test_a_groups_key_reaches_the_saved_group(backend):
    app = backend.app
    app.GroupResult("g", [app.AsyncResult("t")]).save()
    backend.set(backend.get_key_for_group("copy"), backend.get(backend.get_key_for_group("g")))
    assert [result.id for result in backend.restore_group("copy")] == ["t"]


def test_on_redis_there_is_a_client(backend, store):
    if store != "redis":
        with pytest.raises(AttributeError, match="Use its get and set"):
            backend.client  # noqa: B018
        return
    backend.mark_as_done("t", 1)
    assert backend.client.ping()
    assert backend.client.get(backend.get_key_for_task("t")) is None
    backend.client.connection_pool.disconnect()

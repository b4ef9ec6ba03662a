"""Aborts, reruns and ``on_message``."""

import uuid

import pytest
from celery import group
from celery.app.task import Context
from celery.contrib.abortable import AbortableAsyncResult

from result_backends.testing.contract.helpers import PATIENCE
from tests.support.celery_tasks import abortable, chatty, progressing
from tests.support.celery_workers import broker_config, worker
from tests.support.workers import quick_on


def test_an_abort_that_was_sent_while_the_task_was_queued_is_seen(app):
    task_id = str(uuid.uuid4())
    AbortableAsyncResult(task_id, app=app).abort()
    assert abortable.apply_async(task_id=task_id).get(PATIENCE) is True
    assert abortable.delay().get(PATIENCE) is False


@pytest.mark.parametrize("before", ["STARTED", "PROGRESS", "FAILURE", "REVOKED"])
def test_a_rerun_counts_from_its_own_start_and_progress_does_not(configured, before):
    backend, request = configured(), Context(id="t", task="job", hostname="celery@a")

    def started_at(result, state):
        backend.store_result("t", result, state, request=request)
        return backend.store.get_task_meta("t").run_started_at

    worker_names = {"pid": 1, "hostname": "celery@a"}
    first = started_at(worker_names, "STARTED")
    assert started_at({"done": 1}, "STARTED") == started_at(KeyError(), before) == first
    assert started_at(worker_names, "STARTED") > first


@pytest.mark.parametrize("store", quick_on("redis", "sqlite", among=["redis", "sqlite", "mongodb"]))
def test_on_message_sees_every_update(store, url, shared_server):
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"}
    if store != "redis":
        config["result_backend_transport_options"] = {"history": True}
    with worker(config) as app:
        app.set_current()
        seen = []
        assert chatty.delay(200).get(PATIENCE, on_message=seen.append) == "done"
        assert [meta["result"] for meta in seen] == [*range(200), "done"]
        assert {meta["status"] for meta in seen} == {"PROGRESS", "SUCCESS"}

        seen, both = [], group(chatty.s(30), chatty.s(30)).delay()
        assert both.get(PATIENCE, on_message=seen.append) == ["done"] * 2
        for member in both.results:
            own = [meta["result"] for meta in seen if meta["task_id"] == member.id]
            assert own == [*range(30), "done"]


def test_on_message_sees_all_progress_of_the_current_task_on_redis(url_of, shared_server):
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url_of('redis')}"}
    with worker({**config, "result_backend_transport_options": {"heartbeat": 30}}) as app:
        app.set_current()
        seen, result = [], progressing.delay(200)
        assert result.get(PATIENCE, on_message=seen.append) is True
        assert [meta["result"] for meta in seen[1:]] == [*range(200), True]


def test_history_false_keeps_no_updates_on_redis(configured, url_of):
    for options, count in ({}, 1), ({"history": False}, 0):
        backend = configured(url_of("redis"), options)
        backend.store_result("t", 1, "PROGRESS")
        backend.store_result("t", 2, "SUCCESS")
        assert len(backend.store.history("t")) == count

"""A rolling deploy: old and new workers and clients, side by side."""

import asyncio
import uuid
from datetime import timedelta
from unittest.mock import patch

import pytest
from celery import exceptions, group

from result_backends.integrations.celery import awaiting, get_async, migration
from result_backends.testing.contract.helpers import PATIENCE
from tests.support.celery_tasks import make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.servers import free_port


@pytest.fixture(params=["redis", "sqlite"])
def configs(request, shared_server, tmp_path):
    redis = shared_server("redis")
    old_url = redis.url() if request.param == "redis" else f"db+sqlite:///{tmp_path}/old.db"
    old = {**broker_config(redis), "result_backend": old_url}
    options = {"migrate_from": old_url, "record_pending": True}
    new = {
        "result_backend": f"rb+sqlite:///{tmp_path}/new.db",
        "result_backend_transport_options": options,
    }
    return old, old | new


def test_new_clients_read_what_old_workers_store(configs):
    old, new = configs
    with worker(old, "solo"):
        app = make_app(**new)
        add = app.signature("add", args=[1, 2])
        assert add.delay().get(PATIENCE, interval=0.05) == 3
        assert group([add, add], app=app).delay().get(PATIENCE, interval=0.05) == [3, 3]
        assert asyncio.run(get_async(add.delay(), PATIENCE)) == 3
        with pytest.raises(KeyError):
            app.signature("fail").delay().get(PATIENCE, interval=0.05)


def test_old_clients_read_what_new_workers_store(configs):
    old, new = configs
    with worker(new, "solo") as ours:
        app = make_app(**old)
        result = app.signature("add", args=[1, 2]).delay()
        assert result.get(PATIENCE, interval=0.05) == 3
        assert ours.backend.store.get_task_meta(result.id).result == 3
        with pytest.raises(KeyError):
            app.signature("fail").delay().get(PATIENCE, interval=0.05)


def test_the_further_state_wins_and_forget_reaches_both(configs):
    old, new = (make_app(**config) for config in configs)
    task_id, group_id = str(uuid.uuid4()), str(uuid.uuid4())
    new.backend.mark_as_retry(task_id, KeyError())
    old.backend.mark_as_done(task_id, 1)
    old.GroupResult(group_id, [old.AsyncResult(task_id)]).save()
    assert new.AsyncResult(task_id).state == "SUCCESS"
    assert new.GroupResult.restore(group_id, app=new).get(0) == [1]
    new.AsyncResult(task_id).forget()
    assert (new.backend.get_state(task_id), old.backend.get_state(task_id)) == (
        "PENDING",
        "PENDING",
    )


def test_a_dead_old_backend_fails_only_what_needs_it(configured, caplog):
    dead = f"db+postgresql+psycopg://u:hush-hush@127.0.0.1:{free_port()}/old"
    backend = configured(options={"migrate_from": dead}, result_backend_max_retries=0)
    backend.mark_as_done("ours", 1)
    assert backend.get_result("ours") == 1
    assert "could not mirror 'ours'" in caplog.text
    with pytest.raises(exceptions.BackendGetMetaError, match="migrate_from") as raised:
        backend.get_state("perhaps theirs")
    assert "hush-hush" not in caplog.text + str(raised.value)


@pytest.fixture
def old_url(tmp_path):
    return f"db+sqlite:///{tmp_path}/old.db"


def test_a_result_that_the_old_backend_holds_comes_at_once(configured, old_url, monkeypatch):
    make_app(result_backend=old_url).backend.mark_as_done("t", 1)
    app = configured(options={"migrate_from": old_url}).app
    monkeypatch.setattr(awaiting, "_OLD_BACKEND_EVERY", 3600)

    async def both():
        get = asyncio.to_thread(app.AsyncResult("t").get, PATIENCE, interval=3600)
        waits = asyncio.gather(get, get_async(app.AsyncResult("t")))
        return await asyncio.wait_for(waits, PATIENCE / 2)

    assert asyncio.run(both()) == [1, 1]


def test_a_success_on_either_side_beats_a_failure_on_the_other(configured, old_url):
    backend = configured(options={"migrate_from": old_url}, result_serializer="json")
    old = make_app(result_backend=old_url).backend
    backend.mark_as_failure("rerun", KeyError())
    old.mark_as_done("rerun", 1)
    assert asyncio.run(get_async(backend.app.AsyncResult("rerun"), PATIENCE)) == 1
    old.mark_as_failure("ours", KeyError())
    backend.store.mark_as_done("ours", 2)
    assert [meta["result"] for meta in backend.old_backend.ready(["ours"])] == [2]


def test_waits_leave_a_slow_old_backend_alone_for_a_while(configured, old_url):
    old = configured(options={"migrate_from": old_url}).old_backend
    error = exceptions.BackendGetMetaError(task_id="t")
    with (
        patch.object(old, "_read", side_effect=error) as read,
        patch.object(migration, "monotonic", lambda: 30 * read.call_count),
    ):
        assert [*old.ready(["t"]), *old.ready(["t"])] == []
    assert read.call_count == 1


def test_beat_goes_on_cleaning_up_the_old_backend(configured, old_url):
    backend = configured(options={"migrate_from": old_url})
    assert not backend.supports_autoexpire
    make_app(result_backend=old_url).backend.mark_as_done("t", 1)
    backend.old_backend._backend.expires = timedelta(days=-1)
    backend.cleanup()
    assert backend.get_state("t") == "PENDING"

"""Celery's own API, with a real worker, on every store."""

import asyncio
import pickle
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, exceptions, group
from celery.result import ResultSet
from celery.utils.serialization import UnpickleableExceptionWrapper
from kombu.exceptions import EncodeError

from result_backends import Backend
from result_backends.integrations.celery import get_async
from result_backends.testing.contract.helpers import PATIENCE, eventually
from tests.support import celery_tasks as tasks
from tests.support.celery_tasks import add, echo, fail
from tests.support.celery_workers import broker_config, worker


def key():
    return str(uuid.uuid4())


@pytest.fixture
def native(app):
    if "groups" not in app.backend.store.capabilities:
        pytest.skip("Memcached leaves chords to Celery's polling task")
    return app


def test_a_result_has_all_its_fields(app):
    result = add.s(1, b=2).stamp(tenant="acme").delay()
    assert result.get(PATIENCE) == 3
    again = app.AsyncResult(result.id)
    assert (again.state, again.name, again.args, again.kwargs) == ("SUCCESS", "add", [1], {"b": 2})
    assert (again.queue, again.retries, again.worker[:7]) == ("celery", 0, "celery@")
    assert abs(again.date_done - datetime.now(UTC)) < timedelta(minutes=5)
    assert app.backend.get_task_meta(result.id)["tenant"] == "acme"
    assert pickle.loads(pickle.dumps(again)).get(PATIENCE) == 3
    assert app.backend.task_result_exists(result.id)
    again.forget()
    assert (again.state, app.backend.task_result_exists(result.id)) == ("PENDING", False)


def test_a_failure_raises_with_its_traceback(app):
    result = fail.delay()
    with pytest.raises(KeyError, match="boom"):
        result.get(PATIENCE)
    assert 'raise KeyError("boom")' in result.traceback
    assert isinstance(app.AsyncResult(result.id).get(PATIENCE, propagate=False), KeyError)


def test_celerys_stand_in_for_an_unpicklable_exception_arrives_whole(app):
    with pytest.raises(UnpickleableExceptionWrapper, match="ann is over 3") as raised:
        tasks.over_quota.delay().get(PATIENCE)
    assert raised.value.exc_cls_name == "Quota"


def test_retries_and_time_limits(app):
    assert tasks.flaky.delay().get(PATIENCE) == 1
    with pytest.raises(exceptions.SoftTimeLimitExceeded):
        tasks.overrun.delay().get(PATIENCE)


def test_on_message_sees_progress_and_timeouts_are_celerys(app):
    gate, seen = key(), []
    result = tasks.gated.delay(gate, "end")
    with pytest.raises(exceptions.TimeoutError):
        result.get(0.05)

    def on_message(meta):
        seen.append((meta["task_id"], meta["status"], meta["result"]))
        app.backend.store.mark_as_done(gate)

    assert result.get(PATIENCE, on_message=on_message) == "end"
    assert seen == [(result.id, "PROGRESS", {"done": 1}), (result.id, "SUCCESS", "end")]


def test_children_know_their_parent(app):
    parent = tasks.spawn.delay()
    assert parent.get(PATIENCE) == parent.children[0].id
    assert parent.children[0].get(PATIENCE) == 3
    assert app.backend.get_task_meta(parent.children[0].id)["parent_id"] == parent.id


def test_an_unstorable_result_ends_as_a_readable_failure(app):
    for size, reason in (None, "not storable"), (600_000, "max_result_bytes"):
        with pytest.raises(EncodeError, match=reason):
            tasks.unstorable.delay(size).get(PATIENCE)


def test_a_failed_chain_ends_the_wait_for_its_tail(app):
    with pytest.raises(KeyError):
        chain(fail.s(), echo.s(), echo.s()).delay().get(PATIENCE)
    with pytest.raises(KeyError):
        chain(fail.s(), group(echo.s(), echo.s())).delay().get(PATIENCE, interval=0.05)


def test_groups_join_save_and_restore_with_nesting(app):
    inner = group(add.s(n, n) for n in range(3)).delay()
    outer = app.GroupResult(key(), [echo.delay("first"), inner])
    outer.save()
    restored = app.GroupResult.restore(outer.id, app=app)
    assert restored == outer
    assert restored.join_native(PATIENCE) == restored.join(PATIENCE) == ["first", [0, 2, 4]]
    assert ResultSet(inner.results).get(PATIENCE) == [0, 2, 4]
    assert not app.backend.store.get_task_meta(outer.id).exists
    outer.delete()
    assert app.GroupResult.restore(outer.id, app=app) is None


def test_a_nested_group_honours_the_timeout(app):
    nested = app.GroupResult(key(), [app.GroupResult(key(), [app.AsyncResult(key())])])
    with pytest.raises(exceptions.TimeoutError):
        nested.get(0.05)


def test_results_can_be_awaited(app):
    async def main():
        values = (
            get_async(add.delay(1, 2), PATIENCE),
            get_async(group(echo.s(1), echo.s(2)).delay()),
        )
        assert await asyncio.gather(*values) == [3, [1, 2]]
        with pytest.raises(KeyError):
            await get_async(chain(fail.s(), echo.s()).delay(), PATIENCE)
        assert isinstance(await get_async(fail.delay(), PATIENCE, propagate=False), KeyError)
        with pytest.raises(exceptions.TimeoutError):
            await get_async(app.AsyncResult(key()), 0.05)

    asyncio.run(main())


def test_plain_backends_and_celery_read_each_other(app):
    done, failed = add.delay(2, 2), fail.delay()
    ResultSet([done, failed]).get(PATIENCE, propagate=False)
    namespace = app.backend.store.settings.namespace
    with Backend.from_url(app.conf.result_backend, namespace=namespace) as plain:
        meta = plain.get_task_meta(done.id)
        assert (meta.unwrap(), meta.name) == (4, "add")
        assert isinstance(plain.get_task_meta(failed.id).result, KeyError)
        ours, revoked = key(), key()
        plain.mark_as_done(ours, {1: (2, 3)})
        plain.mark_as_revoked(revoked, "no longer wanted")
    assert app.AsyncResult(ours).get(PATIENCE) == {1: (2, 3)}
    with pytest.raises(exceptions.TaskRevokedError, match="no longer wanted"):
        app.AsyncResult(revoked).get(PATIENCE)


def test_a_chord_calls_back_with_every_value_in_order(app):
    assert chord([echo.s(n) for n in range(30)], echo.s()).delay().get(PATIENCE) == list(range(30))


def test_a_failing_member_fails_the_chord_and_calls_its_errback(app):
    note = key()
    body = echo.s().on_error(tasks.note_error.s(note))
    result = chord([echo.s(1), fail.s()], body).delay()
    with pytest.raises(KeyError, match="boom"):
        result.get(PATIENCE)
    with pytest.raises(exceptions.ChordError, match="boom"):
        app.AsyncResult(result.id).get(PATIENCE)
    assert app.backend.store.wait(note, PATIENCE).result.startswith("ChordError")


def test_generator_and_nested_headers(native):
    assert chord((echo.s(n) for n in range(5)), echo.s()).delay().get(PATIENCE) == [0, 1, 2, 3, 4]
    inner = chord([echo.s(1), echo.s(2)], echo.s())
    fanned = chain(echo.s(3), group(add.s(1), add.s(2)))
    result = chord([inner, fanned, echo.s(6)], echo.s()).delay()
    assert result.get(PATIENCE) == [[1, 2], [4, 5], 6]


def test_members_can_be_replaced_and_added(native):
    header = [tasks.replaced.s(kind) for kind in ("task", "group", "chord")] + [tasks.extend.s()]
    values = chord(header, echo.s()).delay().get(PATIENCE)
    assert values[:3] == [2, [2, 4], [2, 4]]
    assert sorted(values[3:]) == ["added", "adder"]  # Celery gives the two one index


def test_a_revoked_member_fails_the_chord(native):
    result = chord([echo.s(1), echo.s(2).set(expires=-1)], echo.s()).delay()
    with pytest.raises(exceptions.ChordError, match="TaskRevokedError"):
        native.AsyncResult(result.id).get(PATIENCE)


def test_a_chord_can_be_sent_again_under_the_same_ids(native):
    tally, store = key(), native.backend.store
    group_id, ids = key(), [key(), key()]
    for runs in 1, 2:
        signature = chord([echo.s(1).set(task_id=i) for i in ids], tasks.once.s(tally))
        assert (
            signature.run(group(signature.tasks, task_id=group_id), signature.body, ()).parent.id
            == group_id
        )
        eventually(lambda runs=runs: len(store.list_tasks(name=tally).items) == runs)
        eventually(lambda: native.backend.rb_chord(group_id).group.confirmed())


@pytest.mark.parametrize("task", [tasks.die_and_come_again, tasks.die], ids=["late", "early"])
def test_a_chord_outlives_a_child_that_dies_with_the_claim(native, task):
    tally = key()
    result = chord([task.s(key())], tasks.once.s(tally)).delay()
    assert native.AsyncResult(result.id).get(2 * PATIENCE) == ["survived"]
    assert len(native.backend.store.list_tasks(name=tally).items) == 1


@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
def test_other_pools(pool, url, shared_server):
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"}
    with worker(config, pool, concurrency=1 if pool == "solo" else 8) as app:
        app.set_current()
        assert chord([add.s(n, n) for n in range(40)], echo.s()).delay().get(PATIENCE) == [
            2 * n for n in range(40)
        ]
        gate = key()
        result = tasks.gated.delay(gate, "through")
        eventually(lambda: result.state == "PROGRESS")
        app.backend.store.mark_as_done(gate)
        assert result.get(PATIENCE) == "through"
        assert "s3cr3t" not in app.worker_log.read_text()

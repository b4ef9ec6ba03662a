"""Celery's settings and errors, without a worker."""

import ast
import asyncio
import pickle
import subprocess
import sys
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
import redis
from celery import Celery, exceptions
from celery.app.task import Context
from celery.beat import Scheduler
from kombu.exceptions import EncodeError
from kombu.serialization import register
from kombu.utils.json import register_type

from result_backends import Backend, RemoteError
from result_backends.integrations.celery import CeleryBackend, get_async
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually, together
from tests.support.celery_tasks import echo
from tests.support.celery_workers import ROOT, celery_command
from tests.support.servers import PASSWORD


def test_celerys_defaults_do_not_override_ours(configured):
    settings = configured().store.settings
    assert (settings.always_retry, settings.serializer) == (True, "msgpack")
    assert (settings.expires, settings.final_states) == (86400, {"SUCCESS"})
    assert [settings.backoff.bounds(n)[1] for n in (1, 2, 3)] == [0.02, 0.04, 0.08]


@pytest.mark.parametrize(
    ("namespace", "config"),
    [
        (None, {"result_backend_always_retry": False, "result_expires": 5}),
        ("CELERY", {"CELERY_RESULT_BACKEND_ALWAYS_RETRY": False, "CELERY_RESULT_EXPIRES": 5}),
    ],
)
def test_a_setting_counts_even_if_it_equals_celerys_default(namespace, config):
    app = Celery(backend="rb+memory://", set_as_current=False)
    app.config_from_object(config, namespace=namespace)
    settings = app.backend.store.settings
    assert (settings.always_retry, settings.expires) == (False, 5)


def test_old_style_names_count():
    app = Celery(backend="rb+memory://", set_as_current=False)
    app.config_from_object({"CELERY_TASK_RESULT_EXPIRES": 5, "CELERY_RESULT_SERIALIZER": "json"})
    assert (app.backend.store.settings.expires, app.backend.store.settings.serializer) == (
        5,
        "json",
    )


def test_expiry_settings(configured):
    backend = configured(result_expires=timedelta(hours=1), result_failure_expires=60)
    backend.mark_as_done("done", 1)
    backend.mark_as_failure("failed", KeyError())
    metas = backend.store.get_many(["done", "failed"]).values()
    assert [(m.expires_at - m.updated_at).total_seconds() for m in metas] == [3600, 60]
    assert configured(result_expires=None).store.settings.expires is None
    assert configured("memory://?expires=0", result_expires=5).store.settings.expires is None
    assert configured(result_chord_expires=9).rb_chord("g").group._ttl == 9 * 1.25


def test_errors_are_celerys_own(configured):
    backend = configured(result_backend_max_retries=2)
    with inject_failures(backend.store, None) as failures:
        with pytest.raises(exceptions.BackendStoreError) as write:
            backend.mark_as_done("t", 1)
        with pytest.raises(exceptions.BackendGetMetaError) as read:
            backend.get_state("t")
    assert (write.value.task_id, write.value.state, read.value.task_id) == ("t", "SUCCESS", "t")
    assert failures.attempts == 6
    with pytest.raises(EncodeError):
        backend.mark_as_done("t", object())
    limit = exceptions.SoftTimeLimitExceeded()
    with inject_failures(backend.store, error=limit), pytest.raises(type(limit)):
        backend.mark_as_done("t", 1)


@pytest.mark.parametrize(
    ("settings", "outlasts"),
    [
        ({}, False),
        ({"result_backend_always_retry": True}, True),
        ({"result_backend_max_retries": 100}, True),
        ({"result_backend_always_retry": True, "options": {"call_timeout": 30}}, False),
    ],
)
def test_whoever_asks_for_retries_has_no_deadline_on_final_writes(configured, settings, outlasts):
    backend = configured(**settings)
    for state in "STARTED", "SUCCESS":
        with inject_failures(backend.store, 90):
            if outlasts and state == "SUCCESS":
                backend.store_result("t", 1, state)
            else:
                with pytest.raises(exceptions.BackendStoreError):
                    backend.store_result("t", 1, state)
    assert backend.get_state("t") == ("SUCCESS" if outlasts else "PENDING")


def test_the_main_process_gets_its_own_limit(configured):
    backend = configured(result_backend_always_retry=True)
    gives_up = pytest.raises(exceptions.BackendGetMetaError)
    with inject_failures(backend.store, None) as failures, gives_up:
        backend._ensure_retryable(backend._get_task_meta_for, task_id="t", max_retries=3)
    assert failures.attempts == 4


def test_retry_policy_sets_the_schedule(configured):
    policy = {"max_retries": 3, "interval_step": 0.5, "timeout": 20}
    backend = configured(options={"retry_policy": policy})
    with inject_failures(backend.store, None) as failures, pytest.raises(exceptions.BackendError):
        backend.forget("t")
    assert (failures.sleeps, backend.store.settings.call_timeout) == ([0, 0.5, 1], 20)


@pytest.mark.parametrize(
    ("final", "ends"), [(None, "SUCCESS"), ("success,failure,revoked", "FAILURE")]
)
def test_only_success_is_final_unless_asked(configured, final, ends):
    backend = configured(options={"final_states": final} if final else {})
    backend.mark_as_failure("t", KeyError())
    backend.mark_as_done("t", 1)
    backend.mark_as_started("t")
    assert backend.get_state("t") == ends


def test_a_returned_result_reads_as_on_celerys_backends(configured):
    backend = configured()
    backend.mark_as_done("t", backend.app.AsyncResult("child"))
    assert backend.get_result("t") == [["child", None], None]


def test_a_custom_state_keeps_its_spelling(configured):
    backend = configured()
    backend.store_result("t", 1, "success")
    assert backend.get_state("t") == "success"
    backend.mark_as_done("t", 2)
    assert backend.get_result("t") == 2


def test_failures_that_tasks_write_themselves(configured):
    backend = configured()
    backend.store_result("a", {"exc_type": "KeyError", "exc_message": ["k"]}, "FAILURE")
    backend.store_result("b", {"exc_type": "system", "exc_module": "os"}, "FAILURE")
    backend.store_result("c", {"code": 7}, "FAILURE")
    for task_id, error in ("a", KeyError), ("b", RemoteError), ("c", RemoteError):
        with pytest.raises(error):
            backend.app.AsyncResult(task_id).get(1)
    assert backend.app.AsyncResult("c").result == {"code": 7}


@dataclass
class Money:
    cents: int


class Report:
    def __json__(self):
        return {"pages": 3}


@pytest.mark.parametrize(("serializer", "pair"), [(None, (1, 2)), ("json", [1, 2])])
def test_what_kombu_can_encode_can_be_stored(configured, serializer, pair):
    register_type(Money, "money", lambda money: money.cents, Money)
    backend = configured(**({"result_serializer": serializer} if serializer else {}))
    moment = datetime(2026, 1, 2, tzinfo=UTC)
    backend.mark_as_done("t", [Money(5), Report(), moment, b"\xff", (1, 2)])
    assert backend.get_result("t") == [Money(5), {"pages": 3}, moment, b"\xff", pair]


def test_pickle_is_read_only_where_it_is_accepted(configured):
    url = "memory://pickles"
    configured(url, result_serializer="pickle").mark_as_done("t", Money(5))
    assert configured(url, accept_content=["application/x-python-serialize"]).get_result(
        "t"
    ) == Money(5)
    for settings in {}, {"result_serializer": "pickle", "result_accept_content": ["json"]}:
        result = configured(url, **settings).app.AsyncResult("t")
        assert result.state == "SUCCESS"
        with pytest.raises(exceptions.BackendGetMetaError, match="pickle"):
            result.get(1)


def test_a_serializer_registered_with_kombu_and_compression(configured):
    register(
        "literal", repr, lambda data: ast.literal_eval(data.decode()), "text/x-literal", "utf-8"
    )
    backend = configured(result_serializer="literal", result_compression="bzip2")
    backend.mark_as_done("t", {1: "x" * 9000})
    assert backend.get_result("t") == {1: "x" * 9000}
    assert backend.store._read(["t"])[0].payload.startswith(b"rb1 celery.literal bz2 ")


def test_unstorable_arguments_do_not_cost_the_result(configured):
    backend = configured(result_extended=True, options={"max_result_bytes": 10_000})
    for task_id, args in ("odd", [sys.stdout]), ("huge", ["x" * 20_000]):
        backend.mark_as_done(task_id, 1, Context(id=task_id, task="t", args=args, kwargs={}))
        result = backend.app.AsyncResult(task_id)
        assert (result.result, result.args) == (1, repr(args)[:1024])


def test_redis_settings_complete_the_url(configured, shared_server):
    server = shared_server("redis")
    backend = configured(
        "redis://",
        {"global_keyprefix": "shop", "visibility_timeout": 5},
        redis_host="127.0.0.1",
        redis_port=server.port,
        redis_db=3,
        redis_password=PASSWORD,
        redis_client_name="named",
        redis_max_connections=7,
    )
    backend.mark_as_done("t", 1)
    with server.client() as client:
        assert [c["db"] for c in client.client_list() if c["name"] == "named"] == ["3"]
        client.execute_command("SELECT", 3)
        assert client.keys() == [b"shop:rb:task:t"]


def test_sql_and_mongodb_settings_reach_the_driver(configured, shared_server):
    options = {"pool_size": 3, "pool_pre_ping": True}
    sql = configured(f"db+{shared_server('postgresql').url()}", database_engine_options=options)
    assert sql.get_state("unknown") == "PENDING"
    assert sql.store._rb_store.database.connections.get()._keep == 3
    server = shared_server("mongodb")
    given = {"host": "127.0.0.1", "port": server.port, "database": "other", "max_pool_size": 4}
    mongo = configured("mongodb://", mongodb_backend_settings=given)
    mongo.mark_as_done("t", 1)
    assert mongo.store._rb_server.make_client().options.pool_options.max_pool_size == 4
    with server.client() as client:
        assert client.other.rb_tasks.count_documents({"_id": "t"}) == 1


def test_bad_configuration_names_the_cause(configured):
    with pytest.raises(exceptions.ImproperlyConfigured, match="Did you mean 'record_pending'"):
        configured(options={"record_pendng": True})
    with pytest.raises(exceptions.ImproperlyConfigured, match="Did you mean 'redis'"):
        configured("redsi://")
    with pytest.warns(UserWarning, match="fanout_prefix"):
        configured(options={"fanout_prefix": True})


def test_record_pending_tells_queued_from_unknown(configured):
    assert not configured().store.get_task_meta(echo.delay(1).id).exists
    backend = configured(options={"record_pending": True})
    queued = backend.store.get_task_meta(echo.delay(1).id)
    assert (queued.exists, queued.status, queued.name) == (True, "PENDING", "echo")
    assert backend.task_result_exists(queued.task_id)
    backend.mark_as_retry("again", KeyError())
    echo.apply_async([1], task_id="again")
    assert backend.get_state("again") == "RETRY"
    assert not backend.store.get_task_meta(echo.apply_async([1], ignore_result=True).id).exists


def test_every_thread_shares_one_store(configured):
    app = configured().app
    backends = together(4, lambda _: app.backend)
    assert len({id(backend) for backend in backends}) == 4
    assert {backend.store for backend in backends} == {app.backend.store}


def test_a_pickled_result_keeps_its_url(configured, tmp_path):
    url = f"sqlite:///{tmp_path}/r.db"
    data = pickle.dumps(configured(url).app.AsyncResult("t"))
    configured("memory://")
    with Backend.from_url(url) as plain:
        plain.mark_as_done("t", 7)
    assert pickle.loads(data).get(5) == 7


def test_no_password_shows_in_the_banner_or_the_report(configured):
    url = "redis://:first-pw@127.0.0.1/0;mongodb://u:second-pw@127.0.0.1/jobs"
    options = {"migrate_from": "redis://:third-pw@127.0.0.1/1"}
    config = {"result_backend": f"rb+{url}", "result_backend_transport_options": options}
    report = subprocess.run(**celery_command(config, "report"), capture_output=True, text=True)
    masked = "rb+redis://:***@127.0.0.1/0;mongodb://u:***@127.0.0.1/jobs"
    assert f"results:{masked}" in report.stdout
    assert "migrate_from" in report.stdout
    assert "-pw" not in report.stdout + report.stderr
    assert configured(url, options).as_uri() == masked


def test_the_celery_command_checks_the_store():
    command = celery_command({"result_backend": "rb+memory://"}, "result-backend")
    assert subprocess.check_output(**command, text=True) == "rb+memory://: healthy\n"


def test_then_fires_by_itself_under_gevent():
    script = """
from gevent import monkey; monkey.patch_all()
import queue
from celery import Celery
app, fired = Celery(backend="rb+memory://"), queue.Queue()
app.AsyncResult("t").then(lambda result: fired.put(result.result))
app.backend.mark_as_done("t", 7)
print(fired.get(timeout=20), len(app.backend._promised))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "7 0\n"


def test_under_gevent_only_a_callback_keeps_a_wait_going():
    script = """
from gevent import monkey; monkey.patch_all()
import contextlib, gc, queue
from celery import Celery, exceptions
from result_backends.testing.contract.helpers import eventually
app, fired = Celery(backend="rb+memory://"), queue.Queue()
with contextlib.suppress(exceptions.TimeoutError):
    app.AsyncResult("unknown").get(0.01)
kept = app.GroupResult("kept", [app.AsyncResult("t")])
kept.then(lambda _: fired.put("group"))
dropped = app.GroupResult("dropped", [app.AsyncResult("expired"), app.AsyncResult("t")])
dropped[1].then(lambda _: fired.put("member"))
del dropped
eventually(lambda: gc.collect() >= 0 and len(app.backend._promised) == 2)
app.backend.mark_as_done("t", 7)
print(*sorted(fired.get(timeout=20) for _ in range(2)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output == "group member\n"


def test_an_id_may_be_bytes(configured):
    backend = configured()
    backend.mark_as_done("t", 1)
    app = backend.app
    assert app.AsyncResult(b"t").get(0) == asyncio.run(get_async(app.AsyncResult(b"t"), 0)) == 1
    assert app.GroupResult("g", [app.AsyncResult(b"t")]).get(0) == [1]


def test_a_backend_built_by_hand_honours_its_arguments(configured):
    backend = CeleryBackend(configured().app, url="rb+memory://", expires=10, serializer="json")
    for each in backend, pickle.loads(pickle.dumps(backend)):
        assert (each.store.settings.expires, each.store.settings.serializer) == (10, "json")
        assert each.as_uri(include_password=True) == "rb+memory://"


def test_a_group_after_a_failed_task_honours_propagate(configured):
    app = configured().app
    app.backend.mark_as_failure("first", KeyError())
    members = [app.AsyncResult("a"), app.AsyncResult("b")]
    tail = app.GroupResult("g", members, parent=app.AsyncResult("first"))
    a, b = tail.get(5, propagate=False)
    assert type(a) is type(b) is KeyError


def test_a_group_after_a_task_keeps_its_timeout_in_an_outage(configured):
    app = configured().app
    tail = app.GroupResult("g", [app.AsyncResult("a")], parent=app.AsyncResult("first"))
    with inject_failures(app.backend.store, None), pytest.raises(exceptions.TimeoutError):
        tail.get(0.2, interval=0.01)


def test_client_timeout_bounds_what_a_client_asks(configured):
    backend = configured(options={"client_timeout": "500ms", "record_pending": True})
    app = backend.app
    with inject_failures(backend.store, times=None) as seen:
        with pytest.raises(exceptions.BackendGetMetaError):
            app.AsyncResult("t").ready()
        app.signature("add", args=[1, 2]).delay()
        assert 0.5 < sum(seen.sleeps) <= 1
        with pytest.raises(exceptions.BackendStoreError):
            backend.mark_as_done("t", 1)
        assert sum(seen.sleeps) > 25


def test_the_brokers_connect_timeout_is_no_misspelt_client_timeout(configured):
    with pytest.warns(UserWarning, match="ignores transport option 'connect_timeout'"):
        configured(options={"connect_timeout": 1})


def test_outside_a_worker_nothing_is_spooled(configured, tmp_path):
    backend = configured(f"sqlite:///{tmp_path}/r.db")
    with inject_failures(backend.store, times=None), pytest.raises(exceptions.BackendStoreError):
        backend.mark_as_done("t", 1)


def test_redis_socket_timeout_replaces_attempt_timeout(configured):
    assert configured("redis://", redis_socket_timeout=20).store.settings.attempt_timeout == 20
    chosen = configured("redis://", {"attempt_timeout": 3}, redis_socket_timeout=20)
    assert chosen.store.settings.attempt_timeout == 3


class Provider(redis.CredentialProvider):
    def get_credentials(self):
        return (PASSWORD,)


@pytest.mark.parametrize("where", ["setting", "url"])
def test_a_credential_provider_can_be_a_dotted_path(configured, shared_server, where):
    url, path = f"redis://127.0.0.1:{shared_server('redis').port}", f"{__name__}.Provider"
    if where == "url":
        backend = configured(f"{url}?credential_provider={path}")
    else:
        backend = configured(url, redis_backend_credential_provider=path)
    assert backend.store.health().status == "healthy"
    with pytest.raises(exceptions.ImproperlyConfigured, match="cannot load the credential"):
        configured(url, redis_backend_credential_provider="no.Such")


def test_mongodbs_database_setting_wins_unless_records_are_in_the_urls(configured, shared_server):
    server, names = shared_server("mongodb"), [f"d{uuid.uuid4().hex}" for _ in range(3)]
    empty, used, wanted = names
    configured(server.url().replace("results", used)).mark_as_done("old", 1)
    for database in empty, used:
        url = server.url().replace("results", database)
        configured(url, mongodb_backend_settings={"database": wanted}).mark_as_done("new", 1)
    tasks = {"_id": {"$in": ["old", "new"]}}
    with server.client() as client:
        assert [client[name].rb_tasks.count_documents(tasks) for name in names] == [0, 2, 1]


def test_beat_purges_a_mongodb_that_has_no_ttl_index(configured, shared_server):
    server, namespace = shared_server("mongodb"), f"c{uuid.uuid4().hex}"
    options = {"create_schema": False, "namespace": namespace}
    backend = configured(server.url(), options, result_expires=0.01)
    backend.mark_as_done("t", 1)
    scheduler = Scheduler(backend.app, lazy=True)
    scheduler.install_default_entries({})
    cleanup = backend.app.tasks[scheduler.schedule["celery.backend_cleanup"].task]
    with server.client() as client:
        collection = client.results[f"rb_tasks_{namespace}"]
        assert collection.count_documents({}) == 1
        eventually(lambda: cleanup() or not collection.count_documents({}))

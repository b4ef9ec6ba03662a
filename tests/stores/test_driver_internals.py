"""The private names of other packages that we lean on. Each fails here if its package changes."""

import inspect
import operator
import signal
import threading
from contextlib import closing

import hiredis
import pymemcache
import pymongo
import pymysql
import pytest
from bson import ObjectId
from celery import Celery, version_info
from celery.worker.request import Request
from kombu import Message
from pymongo import _csot
from pymongo.pool_options import PoolOptions

from result_backends._runtime import deadline
from result_backends.integrations.celery import internals
from result_backends.stores import memcached
from result_backends.stores._shared.sockets import TimedSocket
from result_backends.stores.mongodb.internals import PATIENT_SOCKETS
from result_backends.stores.redis import RedisBackend, connections
from result_backends.stores.sql.mysql import MySQL, leave_timeouts_to_watchdog
from result_backends.testing.fakes import mongodb as fake_mongodb


@pytest.fixture(autouse=True)
def _in_an_attempt():
    deadline.start(20)


def test_redis_py_gets_its_socket_from_our_override(shared_server):
    connection = connections.DIRECT[False](host="127.0.0.1", port=shared_server("redis").port)
    with closing(connection._connect()) as made:
        assert isinstance(made, TimedSocket)
    connection._connect = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        connection.connect()


def test_pymemcache_gets_its_socket_from_our_override(shared_server):
    assert callable(pymemcache.Client._connect)
    with closing(memcached._TimedClient(("127.0.0.1", shared_server("memcached").port))) as client:
        assert client.version()
        assert isinstance(client.sock, TimedSocket)


def test_pymysql_shows_its_socket(shared_server):
    with closing(shared_server("mariadb").client()) as connection:
        assert MySQL.socket_number(None, connection) > 2


def test_pymysqls_timeouts_can_be_lifted():
    connection = pymysql.Connection(read_timeout=5, write_timeout=7, defer_connect=True)
    leave_timeouts_to_watchdog(connection, ours=5)
    assert (connection._read_timeout, connection._write_timeout) == (None, 7)


@pytest.mark.skipif(pymongo.version_tuple < (4, 12), reason="its sockets cannot be wrapped")
def test_pymongos_deadline_moves_on_with_a_large_reply_and_only_in_an_attempt(shared_server):
    with shared_server("mongodb").client(**PATIENT_SOCKETS) as client:
        with pymongo.timeout(10):
            client.admin.command("serverStatus")
            assert _csot.remaining() > 15
        client.admin.command("serverStatus")
        assert _csot.get_deadline() == float("inf")


def test_pymongos_pool_has_no_lock_that_an_interruption_can_leave_held():
    address, options = ("127.0.0.1", 1), PoolOptions()
    with closing(PATIENT_SOCKETS["_pool_class"](address, options)) as pool:
        assert inspect.isbuiltin(pool.size_cond.__enter__)
        with pool.size_cond:
            assert pool.lock.locked()


def test_a_time_limit_that_strikes_in_bsons_decoder_passes_through(url_of, opened, monkeypatch):
    def time_limit(*_):
        raise TimeoutError

    def interrupted(self, *args):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)
        construct(self, *args)

    backend, construct = opened(url_of("mongodb"), pass_through=TimeoutError), ObjectId.__init__
    before = signal.signal(signal.SIGUSR1, time_limit)
    monkeypatch.setattr(ObjectId, "__init__", interrupted)  # a server's greeting holds one
    try:
        with pytest.raises(TimeoutError):
            backend.get_task_meta("t")
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_pymongos_bulk_update_shows_its_arguments():
    update = pymongo.UpdateOne({"_id": 1}, {"$set": {"a": 2}}, upsert=True)
    assert fake_mongodb._arguments_of(update) == ({"_id": 1}, {"$set": {"a": 2}}, True)


@pytest.fixture
def app():
    return Celery(broker="memory://", backend="rb+memory://", set_as_current=False)


def test_a_celery_result_keeps_a_ready_meta_and_fires_its_callbacks(app):
    result, fired = app.AsyncResult("t"), []
    result.then(fired.append)
    internals.cache_meta(result, {"status": "STARTED", "result": None})
    assert (internals.cached_meta(result), fired) == (None, [])
    internals.cache_meta(result, {"status": "SUCCESS", "result": 3})
    assert (internals.cached_meta(result)["result"], result.result, fired) == (3, 3, [result])


def test_a_workers_request_can_be_discarded_as_revoked(app):
    @app.task(name="job", shared=False)
    def job():
        pass

    acknowledged = []
    message = Message(body=([], {}, {}), headers={"id": "discarded", "task": "job"})
    request = Request(
        message, lambda *_: acknowledged.append(True), app=app, task=job, decoded=True
    )
    internals.discard_as_revoked(request, "revoked")
    assert (request.revoked(), acknowledged) == (True, [True])
    assert app.AsyncResult("discarded").state == "REVOKED"


def test_celerys_settings_can_be_told_from_its_defaults(app):
    app.config_from_object({"CELERY_TASK_RESULT_EXPIRES": 7})
    app.conf.finalize()
    own = internals.without_defaults(app.conf)
    assert (own.get("result_expires"), own.get("result_serializer")) == (7, None)


def test_kombu_lists_its_serializers():
    assert internals.kombu_formats()["json"] == ("application/json", "utf-8")


def test_celery_retries_reaching_the_broker_from_5_7(app):
    publish = internals.publisher(app)
    assert publish(abs, -1) == 1
    assert (publish is not operator.call) == (version_info >= (5, 7))


@pytest.mark.parametrize("ready", [False, True])
def test_hiredis_is_given_no_number_to_format(shared_server, opened, url_of, monkeypatch, ready):
    """It would crash the process if a signal handler raised meanwhile."""
    kinds, real = set(), hiredis.pack_command

    def pack(command):
        kinds.update(map(type, command))
        return real(command)

    with shared_server("redis").client() as client:
        backend = RedisBackend(client=client) if ready else opened(url_of("redis"))
        backend.mark_as_done("connected")
        monkeypatch.setattr(hiredis, "pack_command", pack)
        monkeypatch.setattr(connections, "pack_command", pack)
        backend.mark_as_started("t", tags=["a"])
        backend.get_task_meta("t", payload=False)
        backend.list_tasks()
        backend.forget("t")
    assert bytes in kinds
    assert not kinds & {int, float}

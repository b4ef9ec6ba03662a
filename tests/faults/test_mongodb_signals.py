"""Time limits that strike inside pymongo, which has its own ideas about each exception."""

import signal
import threading
from functools import partial
from unittest.mock import Mock

import pymongo
import pytest
from bson import DatetimeMS, ObjectId

from result_backends import BackendGetMetaError
from result_backends.stores._shared.sockets import TimedSocket
from tests.faults.test_signals import output_of
from tests.support.servers import LoneReplicaSet, MongoDB, eventually


class TimeLimit(Exception):
    pass


class OtherLimit(Exception):
    pass


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.slow
@pytest.mark.parametrize(("server", "count"), [(MongoDB, 1000), (LoneReplicaSet, 400)])
def test_with_a_small_pool_kept_exceptions_hold_no_socket(own_server, server, count):
    url = f"{own_server(server()).url()}?maxPoolSize=2"
    seen = output_of("-m", "tests.support.storm", url, "keep", str(count))
    assert seen.keys() <= {"passed", "dropped by Python"}
    assert seen["passed"] > 0.95 * count


def limit(text, *_):
    raise TimeLimit(text)


def once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeLimit("over")


class Limit:
    def __call__(self, *_):
        raise TimeLimit("over")


@pytest.mark.parametrize("handler", [partial(limit, "over"), Limit(), once])
def test_any_handlers_exception_passes_through_the_decoder(
    url_of, opened, monkeypatch, on_signal, handler
):
    def interrupted(self, *args):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)
        construct(self, *args)

    backend = opened(url_of("mongodb"), pass_through=[OtherLimit, TimeLimit])
    construct = ObjectId.__init__
    on_signal(handler)
    with monkeypatch.context() as patch:
        patch.setattr(ObjectId, "__init__", interrupted)  # a server's greeting holds one
        with pytest.raises(TimeLimit, match=r"^over$"):
            backend.get_task_meta("t")
    assert backend.mark_as_done("t")


def test_a_reply_that_cannot_be_decoded_is_no_time_limit(url_of, opened, shared_server):
    backend = opened(url_of("mongodb"), pass_through=TimeLimit)
    with shared_server("mongodb").client() as client:
        tasks = client.results[f"rb_tasks_{backend.settings.namespace}"]
        tasks.insert_one({"_id": "t", "evict_at": DatetimeMS(2**60)})
    with pytest.raises(BackendGetMetaError, match="InvalidBSON"):
        backend.get_task_meta("t")


@pytest.mark.skipif(pymongo.version_tuple < (4, 12), reason="its sockets cannot be wrapped")
def test_a_handlers_timeout_error_is_not_taken_for_the_sockets(
    url_of, opened, monkeypatch, on_signal
):
    def time_limit(*_):
        monkeypatch.undo()
        raise TimeoutError("over")

    backend = opened(url_of("mongodb"), pass_through=TimeoutError)
    backend.mark_as_done("t")
    on_signal(time_limit)
    monkeypatch.setattr(TimedSocket, "recv_into", lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeoutError, match=r"^over$"):
        backend.get_task_meta("t")
    assert backend.get_task_meta("t").ready


def test_a_client_that_is_made_after_close_is_closed(url_of, opened, monkeypatch, on_signal):
    closed, made = threading.Event(), []

    def slowly(*args, **options):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        closed.wait(90)
        made.append(client := pymongo.MongoClient(*args, **options))
        monkeypatch.setattr(client, "close", Mock(wraps=client.close))
        return client

    backend = opened(url_of("mongodb"), pass_through=TimeLimit)
    on_signal(once)
    monkeypatch.setattr("result_backends.stores.mongodb.server.MongoClient", slowly)
    with pytest.raises(TimeLimit):
        backend.get_task_meta("t")
    backend.close()
    closed.set()
    eventually(lambda: made[0].close.called, 20)

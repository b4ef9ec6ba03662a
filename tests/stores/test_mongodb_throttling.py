"""Cosmos DB's MongoDB API throttles with code 16500, and says in the message for how long.

A real mongod fails the commands. It cannot be told what to say, so a proxy rewords its errors.
"""

import socket
import socketserver
import threading
import uuid
from contextlib import ExitStack, suppress

import bson
import pytest

from result_backends import BackendStoreError, Write
from tests.support.servers import MongoDB, started

THROTTLED, FAILED_VALIDATION, OP_MSG = 16500, 121, 2013
#: A message's header, its flags, and the kind of its one section.
BODY_AT = 21


def read_message(stream):
    size = stream.read(4)
    return size and size + stream.read(int.from_bytes(size, "little") - 4)


class Rewording(socketserver.StreamRequestHandler):
    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream,
            upstream.makefile("rb") as replies,
        ):
            while request := read_message(self.rfile):
                upstream.sendall(request)
                self.wfile.write(self.reword(read_message(replies)))

    def reword(self, message):
        if int.from_bytes(message[12:16], "little") != OP_MSG:
            return message
        reply = bson.decode(message[BODY_AT:])
        for problem in reply, *reply.get("writeErrors", ()):
            if problem.get("code") in (THROTTLED, FAILED_VALIDATION):
                problem.update(code=THROTTLED, errmsg=self.server.messages.pop(0))
        rest = message[4:BODY_AT] + bson.encode(reply)
        return (len(rest) + 4).to_bytes(4, "little") + rest


def hint(milliseconds):
    return f"Error=16500, RetryAfterMs={milliseconds}, Details='TooManyRequests (429)'"


@pytest.fixture(scope="module")
def server():
    with ExitStack() as stack:
        yield started(stack, MongoDB("--setParameter", "enableTestCommands=1"))


@pytest.fixture
def admin(server):
    with server.client() as client:
        yield client
        client.admin.command("configureFailPoint", "failCommand", mode="off")


@pytest.fixture
def proxy(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Rewording) as proxy:
        proxy.daemon_threads, proxy.upstream, proxy.messages = True, server.port, []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def backend(server, proxy, opened):
    url = server.url(proxy.server_address[1]) + "?serverMonitoringMode=poll"
    backend = opened(url, namespace=f"t{uuid.uuid4().hex[:12]}")
    backend.slept = []
    backend._sleep = backend.slept.append
    return backend


@pytest.fixture
def throttle(admin, proxy):
    """``throttle(command, *messages)``: fail that command once for each message."""

    def arm(command, *messages):
        proxy.messages += messages
        data = {"failCommands": [command], "errorCode": THROTTLED}
        mode = {"times": len(messages)}
        admin.admin.command("configureFailPoint", "failCommand", mode=mode, data=data)

    return arm


@pytest.mark.parametrize("command", ["createIndexes", "update", "find", "aggregate"])
def test_a_throttled_command_waits_as_long_as_it_is_told(backend, throttle, command):
    throttle(command, hint(1500), hint(700))
    assert backend.mark_as_done("t", 1)
    assert backend.get_task_meta("t").result == 1
    assert backend.count_by_state() == {"SUCCESS": 1}
    backend.forget("t")
    assert not backend.get_task_meta("t").exists
    assert backend.slept == [1.5, 0.7]


def test_without_a_hint_the_backoff_applies(backend, throttle):
    throttle("update", "Request rate is large")
    assert backend.mark_as_done("t")
    assert len(backend.slept) == 1
    assert backend.slept[0] <= 0.01


def test_a_hint_cannot_outlast_the_call(backend, throttle):
    throttle("update", hint(600_000), hint(600_000))
    with pytest.raises(BackendStoreError) as raised:
        backend.mark_as_done("t")
    assert (raised.value.attempts, raised.value.transient) == (2, True)
    assert sum(backend.slept) <= backend.settings.call_timeout


@pytest.mark.parametrize(
    ("task_ids", "outcomes", "slept"),
    [(["x"], [True], [0.4]), (["a", "x", "final", "y"], [True, True, False, True], [0.9])],
)
def test_throttled_items_of_a_write_are_retried_after_the_longest_hint(
    backend, admin, proxy, task_ids, outcomes, slept
):
    backend.mark_as_done("final", "theirs")
    tasks = backend._rb_server.attempt(lambda db: db).tasks.name

    def accept_all(seconds):
        backend.slept.append(seconds)
        admin.results.command("collMod", tasks, validator={})

    # The server turns these two away and applies the rest.
    admin.results.command("collMod", tasks, validator={"_id": {"$nin": ["x", "y"]}})
    proxy.messages += hint(400), hint(900)
    backend._sleep = accept_all
    assert backend.store_many(Write(task_id, "ours", "SUCCESS") for task_id in task_ids) == outcomes
    assert [meta.result == "ours" for meta in backend.get_many(task_ids).values()] == outcomes
    assert backend.slept == slept

"""Offloading to S3 with few rights, and from a forked child."""

import threading
import uuid
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest

from result_backends import BackendError
from result_backends._engine.layers import offload_of
from result_backends.testing.contract.helpers import in_processes
from tests.support.servers import S3, started

VALUE = b"x" * 200
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class WithoutListBucket(BaseHTTPRequestHandler):
    """Answers as S3 does for a user who has rights to objects alone: a missing one is a 403."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            status, headers, body = reply.status, reply.getheaders(), reply.read()
        if status == 404 or "/" not in urlsplit(self.path).path.strip("/"):
            status, headers, body = 403, [("Content-Length", len(DENIED))], DENIED
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_DELETE = relay
    protocol_version = "HTTP/1.1"  # for "Expect: 100-continue"


@pytest.fixture(scope="module")
def s3():
    pytest.importorskip("s3fs")
    with ExitStack() as stack:
        yield started(stack, S3())


@pytest.fixture
def backend(s3, monkeypatch, opened, url_of):
    with ThreadingHTTPServer(("127.0.0.1", 0), WithoutListBucket) as proxy:
        proxy.upstream = s3.port
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        for name, value in s3.environment(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        place = f"s3://bucket/{uuid.uuid4().hex}"
        yield opened(url_of("sqlite"), offload=place, offload_over=100, attempt_timeout=20)
        proxy.shutdown()


def objects(s3, backend):
    prefix = backend.settings.offload.rpartition("/")[2]
    with closing(HTTPConnection("127.0.0.1", s3.port, timeout=60)) as connection:
        connection.request("GET", f"/bucket?prefix={prefix}")
        return connection.getresponse().read().count(b"<Key>")


def test_rights_to_objects_alone_serve_every_call_but_a_purge(s3, backend):
    assert backend.mark_as_done("t", VALUE)
    assert not backend.mark_as_done("t", VALUE + b"refused")
    assert (backend.get_task_meta("t").result, objects(s3, backend)) == (VALUE, 1)
    with pytest.raises(BackendError, match=r"offload: .*Access Denied"):
        backend.purge_expired()
    backend.forget("t")
    assert objects(s3, backend) == 0


def test_a_task_that_is_forgotten_during_its_read_is_absent(backend):
    backend.mark_as_done("t", VALUE)
    inner = offload_of(backend.rb_engine.store, backend.settings).inner
    pointers = [list(inner.read(["t"])), []]
    backend.forget("t")
    with patch.object(inner, "read", side_effect=pointers):
        assert not backend.get_task_meta("t").exists


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_offloads_after_its_parent(backend):
    backend.mark_as_done("parent", VALUE)

    def child(n):
        return backend.mark_as_done("child", backend.get_task_meta("parent").result)

    assert in_processes(1, child) == [True]
    assert backend.get_task_meta("child").result == VALUE

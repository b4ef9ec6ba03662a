"""A local Cosmos DB server, and an HTTP proxy in front of it that injects faults."""

import json
import socket
import threading
import time
from base64 import b64encode
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from tests.support.servers import Server, program

#: Like a real key, it holds the characters that a URL must encode.
KEY = b64encode(bytes(range(191, 255))).decode()
_NOT_FORWARDED = {"connection", "content-length", "transfer-encoding", "date"}


class Cosmos(Server):
    """npm's @vercel/cosmosdb-server. It keeps items in memory, and ignores keys and ``ttl``."""

    name = "cosmos"

    def __init__(self):
        super().__init__()
        self._account = {}  # it may be installed where only its owner can read it

    def command(self):
        return [program("cosmosdb-server"), "--host", "127.0.0.1", "--no-ssl", "-p", self.port]

    def url(self, port=None):
        options = "tls=false&enable_endpoint_discovery=false"
        return f"cosmos://:{quote(KEY, safe='')}@127.0.0.1:{port or self.port}/results?{options}"


@dataclass
class Fault:
    """What to do to the next ``times`` requests (None: all) of this method and part of a path."""

    #: An HTTP status; or "reset", "silent" or "cut" (half a reply); or None to answer as usual.
    answer: int | str | None
    times: int | None = 1
    method: str | None = None
    path: str = "/docs"
    headers: dict = field(default_factory=dict)
    #: Whether the server gets the request all the same.
    landed: bool = False
    #: Called first.
    before: object = None
    hits: int = 0


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.port = self.server_address[1]
        #: The method and headers of each request for items.
        self.requests = []
        #: Properties that replace the account's own.
        self.account = {}
        self.closing = threading.Event()
        self._faults = []
        self._lock = threading.Lock()

    def inject(self, *args, **keywords):
        self._faults.append(fault := Fault(*args, **keywords))
        return fault

    def heal(self):
        self._faults.clear()

    def fault_for(self, method, path):
        with self._lock:
            for fault in self._faults:
                if fault.method in (None, method) and fault.path in path:  # noqa: SIM102
                    if fault.times is None or fault.hits < fault.times:
                        fault.hits += 1
                        return fault
        return Fault(None)

    def handle_error(self, request, address):
        """A client that has timed out is no news."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if "/docs" in self.path:
            proxy.requests.append((self.command, self.headers))
        fault = proxy.fault_for(self.command, self.path)
        if fault.before:
            fault.before()
        status, headers = fault.answer, {"content-type": "application/json"}
        reply = json.dumps({"message": "injected"}).encode()
        if fault.answer in (None, "cut"):
            status, headers, reply = self.forward(body)
        elif fault.landed:
            self.forward(body)
        if fault.answer == "silent":
            proxy.closing.wait()
        self.close_connection = isinstance(fault.answer, str)
        if fault.answer in ("reset", "silent") or (fault.answer == "cut" and not reply):
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.send_response(status)
        for name, value in {**headers, **fault.headers, "content-length": len(reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply[: len(reply) // 2] if fault.answer == "cut" else reply)

    def forward(self, body):
        if body and b'"SELECT VALUE GetCurrentTimestamp()"' in body:  # the local server lacks it
            found = {"Documents": [time.time_ns() // 10**6], "_count": 1}
            return 200, {"content-type": "application/json"}, json.dumps(found).encode()
        # Without this header the local server answers 500 for a missing item.
        headers = {**self.headers, "x-ms-documentdb-query-enablecrosspartition": "true"}
        connection = HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        try:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            kept = {k: v for k, v in response.getheaders() if k.lower() not in _NOT_FORWARDED}
            reply = response.read()
            if "/pkranges" in self.path:
                reply = reply.replace(b'"id":0', b'"id":"0"')  # a string, as the SDK expects
            elif self.path == "/":
                reply = json.dumps(json.loads(reply) | self.server.account).encode()
            return response.status, kept, reply
        finally:
            connection.close()

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *args):
        pass

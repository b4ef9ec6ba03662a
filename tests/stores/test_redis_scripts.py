"""The scripts on a server that refuses undeclared keys and runs Lua 5.4, as Dragonfly does.

Real Redis shows the first, with a preamble to each script. fakeredis shows both.
"""

import hashlib
import random
import sys
import uuid
from functools import partial

import pytest

from result_backends import BackendError, Write
from result_backends._engine import changes
from result_backends._model import Change, RunInfo, new_record
from result_backends.stores.redis import scripts
from result_backends.testing.contract import GuardContract, JournalContract, SearchContract
from result_backends.testing.contract.changes import ChangeContract
from tests.support.servers import PASSWORD, Redis, eventually

#: As on Dragonfly, ``call`` raises the error and ``pcall`` returns it.
STRICT = b"""
local declared = {}
for _, key in ipairs(KEYS) do declared[key] = true end
local function refusal(command, ...)
  local keys = (command == 'DEL' or command == 'UNLINK') and {...} or {(...)}
  for _, key in ipairs(command == 'PUBLISH' and {} or keys) do
    if not declared[key] then return 'script tried accessing undeclared key, key: ' .. key end
  end
end
local server = redis
local redis = {}
function redis.call(...)
  if refusal(...) then error(refusal(...)) end
  return server.call(...)
end
function redis.pcall(...)
  return refusal(...) and {err = refusal(...)} or server.pcall(...)
end
"""
IDS = [f"t{n}" for n in range(200)]


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    for script in vars(scripts).values():
        if isinstance(script, scripts.Script):
            source = STRICT + script.source
            monkeypatch.setattr(script, "source", source)
            monkeypatch.setattr(script, "digest", hashlib.sha1(source).hexdigest().encode())


class Lua54(Redis):
    """fakeredis in a process of its own, since two versions of Lua crash one that has both."""

    SERVE = """
import os, sys
os.environ["FAKEREDIS_LUA_VERSION"] = "5.4"
import fakeredis
fakeredis.TcpFakeServer(("127.0.0.1", int(sys.argv[1]))).serve_forever()
"""

    def __init__(self):
        super().__init__()
        self._account = {}  # Python may be installed where only its owner can read it

    def command(self):
        return [sys.executable, "-c", self.SERVE, self.port]

    def url(self, port=None):
        return f"redis://127.0.0.1:{port or self.port}/0"


@pytest.fixture(scope="module", params=["redis", "lua 5.4"])
def server(request, shared_server):
    if request.param == "redis":
        yield shared_server("redis")
        return
    with Lua54() as server, server.client() as client:
        assert client.eval("return _VERSION", 0) == b"Lua 5.4"
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def open_backend(server, opened):
    return partial(opened, server.url(), namespace=f"t{uuid.uuid4().hex[:12]}")


class TestWithIndex(SearchContract, GuardContract):
    @pytest.fixture
    def backend(self, another_backend):
        return another_backend()

    @pytest.fixture
    def another_backend(self, open_backend):
        return partial(open_backend, index=True)


class TestWithoutIndex(JournalContract, ChangeContract):
    @pytest.fixture
    def backend(self, open_backend):
        return open_backend()


def test_the_preamble_refuses_an_undeclared_key(client):
    assert client.eval(STRICT + b"return redis.call('EXISTS', KEYS[1])", 1, "none") == 0
    assert b"undeclared" in client.eval(STRICT + b"return redis.pcall('GET', 'other').err", 0)


def test_trimming_removes_stale_members_and_no_others(open_backend, client):
    backend = open_backend(index=True, expires=1000.001)
    key = f"{backend.settings.namespace}:rb:group:index"
    backend.store_many(Write(f"old{n}", 1, "SUCCESS") for n in range(200))
    open_backend()._delete([f"old{n}" for n in range(200)])  # which leaves them in the index

    def trimmed():
        backend.store_many(Write(task_id, 1, "STARTED") for task_id in IDS)  # enough to trim
        return client.zcard(key) < 300

    eventually(trimmed)
    assert backend.count_tasks(state="STARTED", since="1h") == 200
    assert client.ttl(key) > 1000


def test_the_script_keeps_fields_of_any_size(open_backend):
    backend, long = open_backend(index=True), "\N{MOYAI}" * 100
    tags = tuple(f"{n:02}{long[2:]}" for n in range(32))
    first = new_record("t", "STARTED", b"1", 100, "\N{MOYAI}" * 255)._replace(
        tags=tags, worker="w" * 40, queue=long, attempt=70_000, run_started_at=2**52, root_id=long
    )
    second = Change(new_record("t", "RETRY", b"2", 100)._replace(attempt=200, parent_id="p"), 100)
    assert backend._write([Change(first, 100)]) == backend._write([second]) == [True]
    assert backend._read(["t"]) == [second.apply(first)]
    assert open_backend().count_tasks(tag=tags[-1]) == 1  # by a scan
    assert [meta.task_id for meta in backend.list_tasks(tag=tags[-1]).items] == ["t"]


def test_the_script_orders_writes_by_all_64_bits(open_backend):
    backend = open_backend()

    def write(seq):
        record = new_record("t", "STARTED", b"", 100)._replace(run=RunInfo(1, 1, 1, seq))
        return backend._write([Change(record, 100)])[0]

    seqs = [2**32 - 1, 2**32, 2**32 - 1, 2**62, 2**62 + 1, 2**62 + 1, 2**62]
    assert list(map(write, seqs)) == [True, True, False, True, True, False, False]


def test_a_refused_read_is_not_taken_for_a_missing_record(shared_server, opened):
    server = shared_server("redis")
    opened(server.url(), namespace="unread", index=True).store_many(
        Write(task_id, 1, "SUCCESS") for task_id in IDS
    )
    with server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "unread", "on", ">pw", "~*", "+@all", "-getrange")
    backend = opened(server.url().replace(f":{PASSWORD}@", "unread:pw@"), namespace="unread")
    with pytest.raises(BackendError, match="getrange"):
        backend.rb_engine.read_many(IDS, "read", heads=True)


def test_a_guarded_delete_frees_a_full_server(own_server, opened):
    server = own_server(Redis())
    backend = opened(server.url(), history=True)
    backend.mark_as_done("t", random.Random(1).randbytes(50_000), tags=["a"])
    removal = changes.deleting("t", *backend._read(["t"]), lasts=True)
    with server.client() as admin:
        admin.config_set("maxmemory", 1)
        assert backend.rb_engine.write(removal, "forget")
        (key,) = admin.keys()
        assert admin.strlen(key) < 200
        assert 0 < admin.ttl(key) <= changes.TOMBSTONE_LIFETIME

"""The scripts on a server that refuses undeclared keys and runs Lua 5.4, as Dragonfly does.

Real Redis shows the first, with a preamble to each script. fakeredis shows both.
"""

import hashlib
import sys
import uuid
from functools import partial

import pytest

from result_backends import BackendError, Write
from result_backends._model import AT_ONCE, Change, new_record
from result_backends.stores.redis import scripts
from result_backends.testing.contract import GuardContract, JournalContract, SearchContract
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


class TestJournal(JournalContract):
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
    backend._delete([f"old{n}" for n in range(200)])

    def trimmed():
        backend.store_many(Write(task_id, 1, "STARTED") for task_id in IDS)  # enough to trim
        return client.zcard(key) < 300

    eventually(trimmed)
    assert backend.count_tasks(state="STARTED", since="1h") == 200
    assert client.ttl(key) > 1000


@pytest.mark.parametrize("task_id", ["t", "{t}"])
def test_a_plain_write_extends_the_journal_and_the_tags(open_backend, client, task_id):
    backend = open_backend(expires=100)
    open_backend(history=True, expires=100).mark_as_started(task_id, tags=["a"])
    backend.mark_as_done(task_id, 1, expires=5000)
    keys = client.keys(f"{backend.settings.namespace}:*")
    assert [client.ttl(key) > 4000 for key in keys] == [True] * 3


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
    backend.mark_as_done("t", 1, tags=["a"])
    removal = Change(new_record("t", "PENDING", b"", AT_ONCE), AT_ONCE, create=False, verbatim=True)
    with server.client() as admin:
        admin.config_set("maxmemory", 1)
        assert backend.rb_engine.write(removal, "forget")
        assert admin.dbsize() == 0

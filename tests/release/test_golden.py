"""Records as earlier releases stored them must open, whole. Never change the golden files."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from result_backends._groups.groups import Group, SavedGroups
from result_backends._runtime import clock
from result_backends._spool.service import folder_of
from result_backends.backend import engine_of
from result_backends.testing.contract.helpers import configured
from tests.support.servers import Memcached, Redis

GOLDEN = Path(__file__).with_name("golden")
MOMENT = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
VALUE = [
    *(None, 1.5, "é\udc80", b"\xff", 2**80, (1,), {2}, frozenset({3}), {4: "x"}, Decimal("1.10")),
    *(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), date(2026, 1, 2)),
    *(time(3, 4), timedelta(-1, 2, 3), UUID(int=7)),
]
ODD_ID = "作业 1\x00\ud800"
FORMATS = {
    "json": {"serializer": "json", "compression": "zlib"},
    "pickle": {"serializer": "pickle", "compression": "bz2"},
    "lzma": {"compression": "lzma"},
}
IDS = ["done", "failed", ODD_ID, *FORMATS]


def write_format_1(backend):
    """The calls that made the golden files."""
    stopped = patch.object(clock, "now", return_value=int(MOMENT.timestamp() * 10**6))
    with stopped, configured(backend, expires=None):
        backend.mark_as_started("done", name="render")
        backend.mark_as_done("done", VALUE, extra={"user": 7})
        backend.mark_as_failure("failed", FileNotFoundError(2, "gone", "a.txt"), "the traceback")
        backend.store_result(ODD_ID, 50, "进度")
        for task_id, settings in FORMATS.items():
            with configured(backend, **settings):
                backend.mark_as_done(task_id, "ab" * 500)
        if "groups" in backend.capabilities:
            SavedGroups(engine_of(backend)).save("saved", ["a", "b"])
            Group(engine_of(backend), "open").set_size(2)
            Group(engine_of(backend), "open").report("first", b"1")


def check(backend):
    with configured(backend, accept=["pickle"]):
        metas = backend.get_many(IDS)
    done, failed, odd = (metas[task_id] for task_id in IDS[:3])
    assert (repr(done.result), done.name, done.extra) == (repr(VALUE), "render", {"user": 7})
    assert (done.created_at, done.started_at, done.expires_at) == (MOMENT, MOMENT, None)
    assert done.date_done == MOMENT + timedelta(microseconds=1)
    assert (type(failed.result), failed.result.filename) == (FileNotFoundError, "a.txt")
    assert (failed.traceback, odd.status, odd.result) == ("the traceback", "进度", 50)
    assert [metas[task_id].result for task_id in FORMATS] == ["ab" * 500] * 3
    assert not backend.mark_as_started("done")
    assert backend.mark_as_done(ODD_ID)
    assert backend.get_task_meta(ODD_ID).created_at == MOMENT
    if "groups" in backend.capabilities:
        assert SavedGroups(engine_of(backend)).load("saved") == ["a", "b"]
        assert sorted(Group(engine_of(backend), "open").report("second", b"2").payloads()) == [
            b"1",
            b"2",
        ]


def test_format_1_in_sqlite(tmp_path, opened):
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        db.executescript((GOLDEN / "format1.sql").read_text())
    check(opened(f"sqlite:///{tmp_path}/r.db"))


@pytest.mark.parametrize("store", ["postgresql", "mariadb"])
def test_format_1_rows_on_a_sql_server(store, url, opened, shared_server):
    backend = opened(url)
    assert backend.health()
    with (
        closing(sqlite3.connect(":memory:")) as db,
        closing(shared_server(store).client()) as server,
    ):
        db.executescript((GOLDEN / "format1.sql").read_text())
        for table in "rb_tasks", "rb_members":
            rows = db.execute(f"SELECT * FROM {table}")
            columns = [column[0] for column in rows.description]
            into = f"{table}_{backend.settings.namespace} ({', '.join(columns)})"
            marks = ", ".join(["%s"] * len(columns))
            server.cursor().executemany(f"INSERT INTO {into} VALUES ({marks})", rows.fetchall())
    check(backend)


def test_format_1_in_redis(own_server, opened):
    server = own_server(Redis())
    with server.client() as client:
        for key, value in json.loads((GOLDEN / "format1.redis.json").read_text()).items():
            if isinstance(value, str):
                client.set(bytes.fromhex(key), bytes.fromhex(value))
            else:
                fields = {bytes.fromhex(k): bytes.fromhex(v) for k, v in value.items()}
                client.hset(bytes.fromhex(key), mapping=fields)
    check(opened(server.url()))


def test_format_1_in_mongodb(shared_server, opened):
    from bson import json_util

    server = shared_server("mongodb")
    with server.client() as client:
        for name, documents in json_util.loads(
            (GOLDEN / "format1.mongodb.json").read_text()
        ).items():
            client.golden[name].insert_many(documents)
    check(opened(server.url().replace("/results", "/golden")))


def test_format_1_in_memcached(own_server, opened):
    import pymemcache

    server = own_server(Memcached())
    with closing(pymemcache.Client(("127.0.0.1", server.port), default_noreply=False)) as client:
        for key, value in json.loads((GOLDEN / "format1.memcached.json").read_text()).items():
            client.set(key, bytes.fromhex(value))
    check(opened(server.url()))


def test_format_1_keeps_its_places(opened):
    memcached = opened("memcached://a;b:11212;c")
    assert [memcached._shard(f"t{n}") for n in range(12)] == [0, 2, 0, 2, 0, 1, 2, 0, 2, 1, 0, 0]
    assert (
        opened("sqlite://", namespace="My app")._SQLBackend__sql.tasks.name
        == "rb_tasks_my_app__ff8c504595d64bfa"
    )


def test_a_spool_entry(tmp_path, opened):
    """Its folder is named by a hash, so this pins how a store's address is spelt too."""
    url = "postgresql://app@db/results?namespace=shop"
    folder = folder_of(engine_of(opened(url)), tmp_path).path
    assert folder.name == "8fb8730a020b5722ab76dd46eaa6f7c2"
    with opened("memory://golden", spool=tmp_path) as backend:
        folder = folder_of(engine_of(backend)).path
        folder.mkdir(exist_ok=True)
        (folder / "new").write_bytes(
            b"rbs1\x9dT\xe2\xf6\x9b\xa2t1\xa7SUCCESS\xa6render\xc4\x17rb1 msgpack - value 1\n\x03"
            b"\xcf\x00\x06ct\x10<0\x00\xc0\xcf\x00\x06ct\x10<0\x00\xc0\x07\x07\x91\xa7SUCCESS"
        )
        (folder / "new").rename(folder / "00001798200000000000-0000000000000007-83.entry")
        meta = backend.wait("t1", 20)
    assert (meta.result, meta.name, meta.date_done.timestamp()) == (3, "render", 1798200000)

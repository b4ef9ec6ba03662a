"""What format 2 adds must open in every later release. Never change the golden files."""

import json
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from result_backends._engine.facts import RunExtra
from result_backends._runtime import clock
from tests.release.test_golden import GOLDEN, MOMENT
from tests.support.servers import Redis

SETTINGS = {"history": True, "expires": None, "offload_over": 1000}
LARGE = "ab" * 600
FRAME = pd.DataFrame(
    {"n": [1, 2], "kind": pd.Categorical(["a", None]), "count": pd.array([1, None], "Int64")},
    index=pd.date_range("2026-01-02", periods=2, tz="Europe/Berlin", unit="s"),
)


def write_format_2(backend):
    """The calls that made the golden files, on a backend with ``SETTINGS`` and ``offload``."""
    with patch.object(clock, "now", return_value=int(MOMENT.timestamp() * 10**6)):
        for task_id in "abandoned", "{braces}":
            with backend.claim(task_id, lease=0.05) as run:
                for n in range(20):
                    run.emit(n)
        backend.mark_as_done("large", LARGE)
        backend.mark_as_done("array", [np.arange(3, dtype="<i2"), np.array(["é"]), np.int8(1)])
        backend.mark_as_done("frame", FRAME)


@pytest.fixture
def check(tmp_path, opened):
    def check(url):
        shutil.copytree(GOLDEN / "format2.objects", tmp_path / "objects")
        backend = opened(url, offload=tmp_path / "objects", **SETTINGS)
        assert backend.get_task_meta("large").result == LARGE
        numbers = "[array([0, 1, 2], dtype=int16), array(['é'], dtype='<U1'), np.int8(1)]"
        assert repr(backend.get_task_meta("array").result) == numbers
        pd.testing.assert_frame_equal(backend.get_task_meta("frame").result, FRAME)
        for task_id in "abandoned", "{braces}":
            started, *items = backend.history(task_id)
            assert (started.seq, started.at, started.state, started.attempt) == (
                1,
                MOMENT,
                "STARTED",
                1,
            )
            assert [(item.kind, item.value) for item in items] == [("item", n) for n in range(20)]
        assert sorted(backend.fail_stuck()) == ["abandoned", "{braces}"]
        assert backend.history("abandoned")[-1].seq == 22

    return check


def test_format_2_in_sqlite(tmp_path, check):
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        db.executescript((GOLDEN / "format2.sql").read_text())
    check(f"sqlite:///{tmp_path}/r.db")


def test_format_2_in_redis(own_server, check):
    server = own_server(Redis())
    with server.client() as client:
        for key, value in json.loads((GOLDEN / "format2.redis.json").read_text()).items():
            if isinstance(value, str):
                client.set(key, bytes.fromhex(value))
            else:
                client.hset(
                    key, mapping={bytes.fromhex(k): bytes.fromhex(v) for k, v in value.items()}
                )
    check(server.url())


def test_format_2_in_mongodb(shared_server, check):
    from bson import json_util

    server = shared_server("mongodb")
    with server.client() as client:
        for name, documents in json_util.loads(
            (GOLDEN / "format2.mongodb.json").read_text()
        ).items():
            client.golden2[name].insert_many(documents)
    check(server.url().replace("/results", "/golden2"))


def write_facts(backend):
    """The calls that made the files ``format2.facts``."""
    for later, state in enumerate(["STARTED", "RETRY", "STARTED", "FAILURE"]):
        with patch.object(clock, "now", return_value=int(MOMENT.timestamp() + later) * 10**6):
            about = {"worker": "w", "queue": "é", "attempt": 2}
            extra = RunExtra({}, starts=state == "STARTED", **about)
            tags = None if later else ["a:1", "é"]
            backend.store_result("t", KeyError(), state, extra=extra, tags=tags, expires=None)


def check_facts(backend):
    (meta,) = backend.list_tasks(tag="é", worker="w", queue="é", error_type="KeyError").items
    assert (meta.tags, meta.attempt) == (["a:1", "é"], 2)
    assert (meta.run_started_at - meta.started_at).total_seconds() == 2


def test_facts_in_sqlite(tmp_path, opened):
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        db.executescript((GOLDEN / "format2.facts.sql").read_text())
    check_facts(opened(f"sqlite:///{tmp_path}/r.db"))


@pytest.mark.parametrize("index", [False, True])
def test_facts_in_redis(own_server, opened, index):
    server = own_server(Redis())
    with server.client() as client:
        for key, value in json.loads((GOLDEN / "format2.facts.redis.json").read_text()).items():
            if isinstance(value, str):
                client.set(key, bytes.fromhex(value))
            else:
                client.zadd(key, dict.fromkeys(map(bytes.fromhex, value), 0))
    check_facts(opened(server.url(), index=index))


def test_facts_in_mongodb(shared_server, opened):
    from bson import json_util

    server = shared_server("mongodb")
    with server.client() as client:
        document = json_util.loads((GOLDEN / "format2.facts.mongodb.json").read_text())
        client.facts2.rb_tasks.insert_one(document)
    check_facts(opened(server.url().replace("/results", "/facts2")))

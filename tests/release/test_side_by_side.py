"""The first release and this one, at work on one store at once."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass

import numpy as np
import pytest
from uv import find_uv_bin

from result_backends.testing.contract.helpers import listed
from tests.support import ROOT
from tests.support.commands import run
from tests.support.runs import script

pytestmark = pytest.mark.slow

RELEASE = "a09005b"
SERVE = """
import json, sys
from result_backends import Backend

assert not hasattr(Backend, "claim")
old = Backend.from_url(sys.argv[1])
for line in sys.stdin:
    try:
        answer = eval(line)
    except Exception as exc:
        answer = type(exc).__name__
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    uv, python = find_uv_bin(), folder / "venv/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / "venv"], check=True)
    wanted = f"{folder}[redis,mongodb,postgresql,mysql,memcached]"
    subprocess.run([uv, "pip", "install", "-q", "--python", python, wanted], check=True)
    return python


@pytest.fixture
def old(released_python, url, tmp_path, monkeypatch):
    """``old(expression)``: its value in a process of the first release, or its error's name."""
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)
    with script(SERVE, url, python=released_python, cwd=tmp_path) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert ask("bool(old.health(30))")  # so that the tables are its own
        yield ask


@pytest.fixture
def new(url, opened, store, tmp_path):
    """With all that format 2 adds."""
    return opened(url, history=store != "memcached", offload=tmp_path / "objects")


def test_the_release_reads_what_this_one_writes(old, new):
    point = make_dataclass("Point", "xy")(1, np.arange(2))
    new.store_result("t", None, "PENDING", extra={"user": 7})
    with new.claim("t", name="render") as run:
        assert all(run.progress(n) for n in range(20))
        assert old("[old.get_task_meta('t')[key] for key in ('status', 'result', 'name')]") == [
            "STARTED",
            19,
            "render",
        ]
        if "listing" in new.capabilities:
            assert old("old.count_by_state()") == {"STARTED": 1}
            assert old("[meta.task_id for meta in old.list_tasks().items]") == ["t"]
        run.done(point)
    assert old("old.wait('t', 30).result") == {"x": 1, "y": [0, 1]}
    assert old("old.get_task_meta('t').extra") == {"user": 7, "attempt": 1}
    new.mark_as_done("large", b"x" * 2**21)
    assert old("old.get_task_meta('large').status") == "SUCCESS"
    assert old("old.get_task_meta('large').result") == "DecodeError"


def test_the_guard_holds_between_them(old, new):
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(old, "[old.mark_as_done(str(n), 'old') for n in range(200)]")
        ours = [bool(run and run.done("new")) for run in map(new.claim, map(str, range(200)))]
    assert [not won for won in theirs.result()] == ours
    results = [meta.result for meta in new.get_many(map(str, range(200))).values()]
    assert results == ["new" if won else "old" for won in ours]


@pytest.mark.parametrize("call", ["mark_as_revoked", "mark_as_started", "forget"])
def test_a_write_of_the_release_ends_a_claim(old, new, call):
    with new.claim("t") as run:
        old(f"old.{call}('t')")
        assert not run.done(1)


def test_a_journal_outlives_its_writes_and_not_its_forget(old, new):
    if "journal" not in new.capabilities:
        pytest.skip("Memcached has no journal")
    new.mark_as_started("t")
    assert all(new.emit("t", n) for n in range(20))
    assert old("old.mark_as_done('t', 1)")
    assert [entry.value for entry in new.stream("t", timeout=30)] == [None, *range(20)]
    assert old("[old.forget('t'), old.mark_as_started('t')]") == [None, True]
    assert new.history("t") == []
    assert new.emit("t", "afresh")
    assert [(entry.seq, entry.value) for entry in new.history("t")] == [(1, "afresh")]


def test_searches_find_what_the_release_wrote(old, new, url, store):
    if "listing" not in new.capabilities:
        pytest.skip("Memcached cannot list")
    assert old("old.mark_as_failure('theirs', KeyError(), name='n', extra={'worker': 'w'})")
    assert old("old.mark_as_done('done', extra={'worker': 'w'})")
    new.mark_as_failure("ours", KeyError(), name="n", extra={"worker": "w"}, tags=["a"])
    new.mark_as_started("passed on", extra={"worker": "w"}, tags=["a"])
    assert old("old.mark_as_failure('passed on', OSError())")
    before = new.get_many(["theirs", "done"])
    for _ in "as they are", "migrated":
        assert [(g.error_type, g.count) for g in new.failures()] == [
            ("KeyError", 2),
            ("OSError", 1),
        ]
        assert listed(new, worker="w") == ["ours", "done", "theirs"]
        assert listed(new, tag="a") == ["passed on", "ours"]
        run("migrate", "--url", url)
    assert new.get_many(["theirs", "done"]) == before
    assert old("old.count_by_state()") == {"FAILURE": 3, "SUCCESS": 1}

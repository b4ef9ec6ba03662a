"""One spool, shared by this code and a process of the release that first had a spool."""

import subprocess

import pytest

from tests.release import golden_files
from tests.support.spools import drained, files, left_behind, no_background_replay

REPLAY = """
import sys
from result_backends import Backend
from result_backends.testing import inject_failures

with Backend.from_url(sys.argv[1], spool=sys.argv[2]) as old:
    with inject_failures(old, times=None):
        old.mark_as_done("old", 1)
    assert old.wait("old", 30).result == 1
"""


@pytest.mark.slow
def test_the_release_leaves_a_new_entry_alone(release, tmp_path, opened):
    if release.format == 1:
        pytest.skip("this release has no spool")
    url, directory = f"sqlite:///{tmp_path}/r.db", tmp_path / "spool"
    with left_behind(url, directory) as gone:
        gone.mark_as_done("new", 2, tags=["a"])
    before = {path: path.read_bytes() for path in files(directory, "*")}
    subprocess.run([release.python, "-I", "-c", REPLAY, url, directory], check=True, timeout=120)
    assert {path: path.read_bytes() for path in files(directory, "*")} == before
    assert not opened(url).get_task_meta("new").exists
    meta = drained(opened(url, spool=directory)).get_task_meta("new")
    assert (meta.result, meta.tags) == (2, ["a"])


def test_forget_drops_an_entry_of_the_release(database_of, tmp_path, opened):
    database = database_of("sqlite")
    golden_files.load("46522a6", "sqlite", database, tmp_path)
    with no_background_replay():
        backend = opened(database.url, spool=tmp_path / "spool")
        assert backend.health().backlog == 2
        backend.forget("spooled-failure")
        backend.rb_engine.spool.deliver()
    metas = backend.get_many(["spooled-failure", "spooled-success"])
    assert [meta.status for meta in metas.values()] == ["PENDING", "SUCCESS"]

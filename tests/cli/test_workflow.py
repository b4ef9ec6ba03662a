"""The commands that take a workflow, on a store that no worker writes to."""

import pytest

from result_backends.testing.contract.workflows import store_step
from tests.support.commands import run


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/tasks.db"


def test_a_tree_says_how_many_tasks_it_leaves_out(url, opened):
    backend = opened(url)
    for n in range(305):
        store_step(backend, f"t{n}", "PENDING", "root", "root", name=f"name{n}")
    assert run("workflow", "root", "--url", url).stdout.endswith("And 5 more, which --all lists.\n")
    assert run("workflow", "root", "--all", "--url", url).stdout.count(" name") == 305


def test_an_unknown_id_does_not_keep_other_workflows_from_being_cancelled(url, opened):
    store_step(backend := opened(url), "step", "PENDING", "root", "root")
    done = run("cancel", "--workflow", "root", "nope", "--url", url, code=3)
    assert backend.get_task_meta("step").status == "REVOKED"
    assert "unknown or expired: 'nope'" in done.stderr

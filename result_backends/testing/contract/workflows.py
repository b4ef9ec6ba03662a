"""Workflows, and the filter ``root_id``."""

from __future__ import annotations

from typing import Any

import pytest

from result_backends._engine import changes
from result_backends.backend import Backend
from result_backends.errors import UnsupportedOperation
from result_backends.testing.contract.helpers import needs


def store_step(
    backend: Backend, task_id: str, state: str, parent_id: str, root_id: str = "root", **more: Any
) -> None:
    """Store a task that another has sent, as an adapter would."""
    terms = changes.Terms({"root_id": root_id, "parent_id": parent_id})
    change = changes.state(backend.rb_engine, task_id, task_id, state, terms=terms, **more)
    assert backend.rb_engine.write(change, "store_result")


def _ids(backend: Backend, task_id: str) -> list[str]:
    return [meta.task_id for meta in backend.workflow(task_id).tasks]


class WorkflowContract:
    def test_a_task_that_nothing_sent_is_a_workflow_of_one(self, backend: Backend) -> None:
        if "listing" not in backend.capabilities:
            with pytest.raises(UnsupportedOperation):
                backend.workflow("alone")
            return
        backend.mark_as_done("alone", 1)
        backend.mark_as_done("other", 2)
        found, unknown = backend.workflow("alone"), backend.workflow("unknown")
        assert (found.root_id, found.status, found.first_failure) == ("alone", "SUCCESS", None)
        assert [(m.result, m.root_id, m.parent_id) for m in found.tasks] == [(1, "alone", None)]
        assert (unknown.root_id, unknown.tasks, unknown.status) == ("unknown", [], "PENDING")

    def test_any_step_gives_its_whole_workflow_in_order(self, backend: Backend) -> None:
        needs(backend, "listing")
        needs(backend, "tags")
        backend.store_result("root", None, "PENDING")
        for task_id, parent_id in ("z", "root"), ("y", "z"), ("x", "z"):
            store_step(backend, task_id, "PENDING", parent_id)
        for other in "Root", "root ", "root%":
            store_step(backend, f"of {other}", "PENDING", other, other)
        for task_id in "root", "z", "x":
            assert _ids(backend, task_id) == ["root", "z", "y", "x"]
        assert backend.workflow("y").root_id == "root"
        backend.forget("root")
        backend.forget("y")
        assert _ids(backend, "x") == _ids(backend, "root") == ["z", "x"]

    def test_a_workflows_status_follows_its_steps(self, backend: Backend) -> None:
        needs(backend, "listing")
        needs(backend, "tags")
        backend.store_result("root", None, "PENDING")
        for task_id in "abc":
            store_step(backend, task_id, "PENDING", "root")
        statuses = [backend.workflow("a").status]
        for task_id in "root", "a", "b", "c":
            backend.mark_as_done(task_id)
            statuses.append(backend.workflow("a").status)
        for task_id, state in ("d", "REVOKED"), ("f", "FAILURE"), ("e", "FAILURE"):
            store_step(backend, task_id, state, "c")
            statuses.append(backend.workflow("a").status)
        assert statuses == ["PENDING", *["STARTED"] * 3, "SUCCESS", "REVOKED", *["FAILURE"] * 2]
        failure = backend.workflow("a").first_failure
        assert failure
        assert (failure.task_id, failure.result, failure.parent_id) == ("f", "f", "c")

    def test_root_id_is_a_filter_beside_the_others(self, backend: Backend) -> None:
        needs(backend, "listing")
        needs(backend, "tags")
        backend.mark_as_done("root")
        backend.mark_as_failure("other", KeyError())
        for n in range(5):
            store_step(backend, f"s{n}", "FAILURE" if n % 2 else "SUCCESS", "root")
        first = backend.list_tasks(root_id="root", limit=4)
        rest = backend.list_tasks(root_id="root", limit=4, cursor=first.next_cursor)
        listed = [meta.task_id for meta in first.items + rest.items]
        assert (listed, rest.next_cursor) == (["s4", "s3", "s2", "s1", "s0", "root"], None)
        assert backend.count_tasks(root_id="root") == 6
        assert backend.count_tasks(root_id="root", state="FAILURE") == 2
        assert backend.count_tasks(root_id="s1") == 0

"""What the figures say of a workflow's later steps, and of tasks that have run again."""

import pytest

from result_backends import Backend
from result_backends._display.workflow import WorkflowView
from result_backends._engine import changes
from result_backends._model import RunInfo, new_token
from result_backends._model.unsent import run_of_step
from result_backends._monitoring.census import CensusTaker
from result_backends._runtime import clock
from tests.support.commands import run_json
from tests.web.dashboards import client_for
from tests.web.test_metrics import listing

__all__ = ["listing"]


@pytest.fixture
def play(monkeypatch):
    """Give a function that makes writes, each at its second. A task's name is its id's letter."""
    start = clock.now() - 200 * 10**6

    def play(backend, *writes):
        for second, task_id, state, fields in writes:
            fields = {"root_id": None if task_id == "a" else "a", **fields}
            if fields.pop("unsent", False):
                fields["run"] = run_of_step(start, second)
            elif state != "PENDING":
                fields |= {"run": RunInfo(new_token(), new_token(), 1, 1), "worker": "w"}
            result = KeyError() if state == "FAILURE" else None
            terms = changes.Terms(fields, starts=state == "STARTED", never=frozenset())
            with monkeypatch.context() as patched:
                patched.setattr(clock, "now", lambda second=second: start + second * 10**6)
                change = changes.state(
                    backend.rb_engine, task_id, result, state, name=task_id[0], terms=terms
                )
            assert backend.rb_engine.write(change, "store_result")

    return play


UNSENT = {"unsent": True, "parent_id": "a"}
FAILED = [
    (0, "a", "PENDING", {}),
    *((0, task_id, "PENDING", UNSENT) for task_id in ("b1", "b2")),
    (1, "a", "STARTED", {}),
    (2, "a", "FAILURE", {}),
    *((3, task_id, "FAILURE", UNSENT) for task_id in ("b1", "b2")),
]
RESUMED = [
    (53, "a", "STARTED", {"attempt": 2}),
    (55, "a", "SUCCESS", {"attempt": 2}),
    (59, "b1", "STARTED", {}),
    (60, "b1", "SUCCESS", {}),
]


def waits(backend):
    return {row.meta.task_id: row.waited for row in WorkflowView(backend.rb_engine, "a").rows}


def test_steps_that_never_ran_are_no_failures_of_their_name(listing, play):
    play(listing, *FAILED, (4, "b3", "SUCCESS", {}))
    listing.mark_as_failure("c", OSError(), name="c")
    assert [(group.name, group.count) for group in listing.failures()] == [("a", 1), ("c", 1)]
    assert listing.count_tasks(state="FAILURE") == 4
    names = CensusTaker(listing.rb_engine).take().names
    assert (names["a"].finished, names["b"].finished) == ({"FAILURE": 1}, {"SUCCESS": 1})
    assert names["b"].tasks == {"FAILURE": 2, "SUCCESS": 1}


def test_the_dashboard_marks_steps_that_never_ran_and_leaves_them_out_of_rates(play):
    play(backend := Backend.from_url("memory://"), *FAILED, (4, "b3", "SUCCESS", {}))
    client = client_for(backend)
    page = client.get("/part/activity").text
    assert "<span>Failure rate</span><strong>50" in page
    assert ('id="group-a/' in page, 'id="group-b/' in page) == (True, False)
    row = page.partition('id="name-b"')[2].partition("</tr>")[0]
    assert "(2 never ran)" in row
    assert '"Failure rate"><span class="muted">0' in row
    assert client.get("/tasks").text.count("(never ran)") == 2


def test_a_resumed_step_is_queued_from_its_parents_success(listing, play):
    def queue_times():
        stats = listing.stats()[-1]
        sample = CensusTaker(listing.rb_engine).take().names["b"].times
        return stats.queue_time and stats.queue_time.median, sample, waits(listing)["b1"]

    play(listing, *FAILED, *RESUMED)
    assert queue_times() == (4, [(4 * 10**6, 10**6)], 4)
    listing.forget("a")
    assert queue_times() == (None, [(None, 10**6)], None)


@pytest.mark.parametrize(("requeued_at", "waited"), [(50, 3), (54, None), (None, None)])
def test_a_reruns_wait_is_not_the_time_that_it_lay_failed(play, requeued_at, waited):
    requeued = [(requeued_at, "a", "PENDING", {})] if requeued_at else []
    backend = Backend.from_url("memory://", history=True)
    play(backend, *sorted([*FAILED, *requeued, *RESUMED], key=lambda write: write[0]))
    assert waits(backend)["a"] == waited


def test_a_reruns_wait_is_unknown_without_a_journal(play):
    play(backend := Backend.from_url("memory://"), *FAILED, (50, "a", "PENDING", {}), *RESUMED)
    assert waits(backend)["a"] is None


def test_retrying_a_parent_leaves_the_waits_of_the_tasks_that_it_had_sent(play):
    backend = Backend.from_url("memory://")
    play(backend, (1, "a", "STARTED", {}), (2, "c", "PENDING", {"parent_id": "a"}))
    play(backend, (3, "a", "FAILURE", {}), (7, "c", "STARTED", {}), (8, "c", "SUCCESS", {}))
    play(backend, *RESUMED[:2])
    assert waits(backend)["c"] == backend.stats()[-1].queue_time.median == 5


def test_the_commands_success_rate_leaves_out_steps_that_never_ran(play, url_of, opened):
    play(opened(url := url_of("sqlite")), *FAILED, (4, "b3", "SUCCESS", {}))
    figures = run_json("stats", "--url", url)
    assert (figures["counts"]["FAILURE"], figures["success_rate"]) == (3, 0.5)

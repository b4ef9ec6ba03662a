"""Seeing and acting on a pipeline as one thing, with a real worker on default settings."""

import json
import os
from itertools import permutations
from unittest.mock import patch

import pytest
from celery import chain, chord, group

from result_backends import Backend
from result_backends._display.workflow import WorkflowView
from result_backends._monitoring.census import CensusTaker
from result_backends._runtime import clock
from result_backends._runtime.batching import Batcher
from result_backends._workflows.reading import in_order
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE
from tests.support.pipelines import fleet, on_one_store, pipelines_on

__all__ = ["fleet", "pipelines_on"]


def named(fleet, label, **keywords):
    """Return a step whose id ends in its label."""
    return fleet.fixed(label, **keywords).set(task_id=f"{fleet.folder.name} {label}")


def labels(tasks):
    return " ".join(meta.task_id.split()[-1] for meta in tasks)


def shape(fleet, task_id):
    rows = WorkflowView(fleet.store.rb_engine, task_id).rows
    return [row.branches + row.meta.task_id.split()[-1] for row in rows]


CANVASES = {
    "chain": (lambda s: chain(s("a"), s("b"), s("c")), ["a", "b", "c"]),
    "chord": (lambda s: chord([s("a"), s("b")], s("c")), ["+ a", "+ b", "c"]),
    "generator": (lambda s: chord(map(s, "ab"), s("c")) | s("d"), ["+ a", "+ b", "c", "d"]),
    "chains": (
        lambda s: chord([s("a") | s("b"), s("c") | s("d")], s("e")),
        ["+ a", "| b", "+ c", "| d", "e"],
    ),
    "nested": (
        lambda s: chain(s("a"), chord([s("b") | s("c"), s("d")], s("e")), group(s("f"), s("g"))),
        ["a", "+ b", "| c", "+ d", "e", "+ f", "+ g"],
    ),
}


@pytest.mark.parametrize("kind", CANVASES)
def test_a_workflow_is_whole_from_its_sending_and_keeps_its_order(fleet, kind):
    build, tree = CANVASES[kind]
    order = " ".join(row[-1] for row in tree)
    canvas = build(lambda label: named(fleet, label, gate="go"))
    canvas.apply_async(headers={"tags": [fleet.folder.name]})
    task_ids = [f"{fleet.folder.name} {label}" for label in order.split()]

    def check(statuses):
        for task_id in task_ids:
            found = fleet.store.workflow(task_id)
            assert (labels(found.tasks), found.root_id) == (order, task_ids[0])
            assert found.status in statuses
        assert {(m.root_id, *m.tags) for m in found.tasks} == {(task_ids[0], fleet.folder.name)}
        assert shape(fleet, task_ids[0]) == tree

    check(("PENDING", "STARTED"))
    fleet.open("go")
    list(fleet.store.as_completed(task_ids, PATIENCE))
    check(("SUCCESS",))


@on_one_store
@pytest.mark.parametrize("kind", ["chord", "generator", "chains"])
def test_a_chord_keeps_its_shape_when_the_step_before_it_fails(fleet, kind):
    build, tree = CANVASES[kind]
    canvas = chain(named(fleet, "first", then="fail"), build(lambda label: named(fleet, label)))
    fleet.ended(result := canvas.delay())
    assert shape(fleet, result.id) == ["first", *tree]


@on_one_store
def test_uneven_branches_keep_their_shape_when_the_step_before_them_fails(fleet):
    b, c, d, e = (named(fleet, label) for label in "bcde")
    fleet.ended(result := chain(named(fleet, "a", then="fail"), chord([b | c, d], e)).delay())
    assert shape(fleet, result.id) == ["a", "+ b", "| c", "+ d", "e"]


@on_one_store
@pytest.mark.parametrize("before", [[], ["first"]])
def test_a_failed_chord_that_replaced_a_task_has_its_members_first(fleet, before):
    members = [named(fleet, "a"), named(fleet, "b", then="fail")]
    replaced = fleet.step("c", chord(members, fleet.fixed("sum")), then="replace")
    replaced.set(task_id=f"{fleet.folder.name} c", immutable=True)
    result = chain(*(named(fleet, label) for label in before), replaced, named(fleet, "d")).delay()
    assert labels(fleet.ended(result).tasks).split() == [*before, *"abcd"]
    assert shape(fleet, result.id) == [*before, "+ a", "+ b", "c", "d"]


@pytest.mark.parametrize("ages", list(permutations(range(3))))
def test_steps_that_never_ran_keep_their_order_whichever_was_stored_first(ages):
    with Backend.from_url("memory://") as backend:
        backend.mark_as_done("first", 1)
        first = backend.rb_engine.read_head("first", "workflow")
    steps = [
        first._replace(task_id=task_id, parent_id=parent_id, created_at=first.created_at + age + 1)
        for task_id, parent_id, age in zip("abc", ["first", "a", "b"], ages, strict=True)
    ]
    assert [each.task_id for each in in_order([*steps, first])] == ["first", *"abc"]


@on_one_store
def test_a_callback_that_the_broker_did_not_take_counts_as_a_failure(fleet):
    result = (chord([fleet.step("a")], fleet.step("unsendable")) | fleet.step("b")).delay()
    failure = fleet.ended(result).first_failure
    (group,) = fleet.store.failures(since=failure.date_done)
    assert (group.count, group.example) == (1, failure.task_id)


def test_the_tasks_that_a_step_sends_are_stored_before_it_succeeds(fleet):
    child = named(fleet, "child", gate="go").set(headers={"tags": ["own"]})
    sender = fleet.step("sender", child, then="send")
    result = chord([fleet.step("a"), sender], fleet.fixed("b")).apply_async(headers={"tags": "t"})
    result.get(PATIENCE)
    found = fleet.store.workflow(child.id)
    (meta,) = [each for each in found.tasks if each.task_id == child.id]
    assert (found.status, len(found.tasks)) == ("STARTED", 4)
    assert (meta.parent_id, meta.tags) == (result.parent.results[1].id, ["own", "t"])
    fleet.open("go")


@on_one_store
def test_a_workflow_is_not_complete_while_its_senders_writes_are_late(fleet):
    with patch.object(Batcher, "add"):  # as if they were still waiting
        one = chain(fleet.step("a"), fleet.step("b", gate="go")).delay()
        other = chord([fleet.step("c"), fleet.step("d", gate="go")], fleet.step("e")).delay()
    for first in one.parent, other.parent.results[0]:
        first.get(PATIENCE)
        assert fleet.store.workflow(first.id).status == "STARTED"
    fleet.open("go")


@on_one_store
def test_celerys_own_view_of_a_chords_members_keeps_their_own_roots(fleet):
    members = [fleet.step(label, then="fail, then tell headers") for label in "ab"]
    fleet.open("mended")
    assert chord(members, fleet.step("c")).delay().get(PATIENCE) == [None, None]


@on_one_store
def test_the_commands_show_and_resume_a_workflow(fleet):
    members = [fleet.step(f"m{n}", then="fail" * (n in (7, 9))) for n in range(20)]
    result = chain(chord(members, fleet.step("sum")), fleet.step("z")).delay()
    found = fleet.ended(result)
    lines = fleet.command("workflow", result.id).stdout.splitlines()
    assert lines[0] == f"Workflow {found.root_id}: FAILURE, 22 tasks"
    assert lines[1].startswith(f"First failure: {found.first_failure.task_id} KeyError: 'm")
    assert [line.split("  ")[0] for line in lines[4:]] == [
        *["+ step"] * 3,
        "+ step (15 more)",
        *["+ step"] * 2,
        *["step"] * 2,
    ]
    as_json = json.loads(fleet.command("workflow", "--json", found.root_id).stdout)
    assert [task["task_id"] for task in as_json["tasks"]] == [m.task_id for m in found.tasks]
    fleet.open("mended")
    done = fleet.command("retry", "--workflow", result.id, program="plain -A")
    assert (done.returncode, done.stderr) == (0, "Retried 2 tasks.\n")
    assert len(result.get(PATIENCE)) == 20
    assert fleet.command("forget", "--workflow", result.id).stderr == "Forgot 22 tasks.\n"
    for command in ["workflow"], ["forget", "--workflow"]:
        assert fleet.command(*command, result.id).returncode == 3


def test_forgetting_a_tag_takes_a_whole_pipeline_with_its_journals(fleet):
    members = [fleet.step("b"), fleet.step("c", then="fail")]
    pipeline = chain(fleet.step("a"), chord(members, fleet.step("d")), fleet.step("e"))
    found = fleet.ended(pipeline.apply_async(headers={"tags": [fleet.folder.name]}))
    assert fleet.store.history(found.first_failure.task_id)
    assert fleet.command("forget", "--yes", "--tag", fleet.folder.name).returncode == 0
    assert (len(found.tasks), fleet.store.workflow(found.root_id).tasks) == (5, [])
    assert fleet.store.history(found.first_failure.task_id) == []


@on_one_store
def test_cancelling_a_workflow_ends_all_of_it_and_runs_no_errback(fleet):
    members = [fleet.step("a"), fleet.step("b", gate="never") | fleet.step("c")]
    callback = fleet.step("d").on_error(fleet.errback())
    result = chain(chord(members, callback), fleet.step("e")).delay()
    eventually(lambda: len(fleet.notes()) == 2, PATIENCE)
    eventually(lambda: fleet.store.workflow(result.id).tasks[0].ready, PATIENCE)
    assert fleet.command("cancel", "--terminate", result.id).returncode == 2
    done = fleet.command("cancel", "--workflow", "--terminate", result.id, program="plain -A")
    assert done.stderr == "Cancelled 4 tasks.\n"
    group_id = fleet.store.workflow(result.id).tasks[0].extra["group_id"]
    eventually(fleet.app.backend.rb_chord(group_id).group.confirmed, PATIENCE)
    found = fleet.store.workflow(result.id)
    assert [meta.status for meta in found.tasks] == ["SUCCESS", *["REVOKED"] * 4]
    assert (found.status, sorted(fleet.notes())) == ("REVOKED", ["a", "b"])


@on_one_store
def test_a_workflow_that_was_cancelled_can_still_be_killed(fleet):
    result = chain(fleet.step("a", gate="never"), fleet.step("b")).delay()
    fleet.until(result.parent, "STARTED")
    assert fleet.command("cancel", "--workflow", result.id).returncode == 0
    done = fleet.command("cancel", "--workflow", "--terminate", result.id, program="plain -A")
    assert done.returncode == 0, done.stderr
    process_id = int((fleet.folder / "a.pid").read_text())
    with pytest.raises(ProcessLookupError):
        eventually(lambda: os.kill(process_id, 0), PATIENCE)


def test_a_task_with_a_countdown_is_not_queued_until_it_is_due(fleet):
    def queued_after(seconds):
        with patch.object(clock, "now", return_value=clock.now() + seconds * 10**6):
            names = CensusTaker(fleet.store.rb_engine).take().names
        return names["later"].queued, round(names["later"].longest_wait / 6e7)

    later = fleet.app.signature("later", countdown=3600, queue="unserved")
    fleet.until(later.clone().delay(), "PENDING")
    fleet.until(chain(fleet.step("a"), later).delay().parent, "SUCCESS")
    eventually(lambda: fleet.store.count_tasks(name="later") == 2, PATIENCE)
    assert [queued_after(3000), queued_after(4200)] == [(0, 0), (2, 10)]

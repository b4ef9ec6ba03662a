"""Resuming a workflow from the step that failed, with a real worker on default settings."""

import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError
from kombu.exceptions import OperationalError

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._actions.retrying import BrokerError
from result_backends.integrations.celery.rerunning import CeleryBroker
from result_backends.testing.contract.helpers import eventually, together
from tests.support.celery_workers import celery_command
from tests.support.fleets import MODULE, PATIENCE
from tests.support.pipelines import fleet, on_one_store, pipelines_on

__all__ = ["fleet", "pipelines_on"]


def runs(fleet):
    return dict(Counter(fleet.notes()))


def states(fleet, result):
    return [meta.status for meta in fleet.store.workflow(result.id).tasks]


def test_a_chain_goes_on_from_the_step_that_failed(fleet):
    steps = fleet.step("a"), fleet.step("b", then="fail", gate="go"), fleet.step("c")
    fleet.open("go")
    result = chain(*steps, fleet.step("d")).delay()
    failed = fleet.ended(result).first_failure
    assert failed.task_id == result.parent.parent.id
    for attempt in 2, 3:
        assert fleet.retry(failed.task_id) == [None]
        assert fleet.ended(result).first_failure.attempt == attempt
    (fleet.folder / "go").unlink()
    fleet.open("mended")
    assert fleet.retry(failed.task_id) == [None]
    assert (states(fleet, result)[2:], result.state) == (["PENDING"] * 2, "PENDING")
    assert fleet.store.workflow(result.id).status == "STARTED"
    fleet.open("go")
    done = fleet.ended(result)
    assert (done.status, result.get(PATIENCE)) == ("SUCCESS", "a")
    assert [meta.attempt for meta in done.tasks] == [1, 4, 1, 1]
    assert fleet.notes() == ["a", *"bbbb", "c", "d"]
    journal = [e.state for e in fleet.store.history(failed.task_id) if e.state != "STARTED"]
    assert journal == [*["FAILURE", "PENDING"] * 3, "SUCCESS"]


def test_a_chords_callback_fires_once_with_every_members_value(fleet):
    members = [fleet.step(label, then="fail" * (label in "bd")) for label in "abcde"]
    result = chord(members, fleet.step("sum").on_error(fleet.errback())).delay()
    fleet.ended(result)
    (first,), (second,) = fleet.ids(result, "b"), fleet.ids(result, "d")
    fleet.open("mended b")
    assert fleet.retry(first) == [None]
    assert fleet.store.wait(first, PATIENCE).status == "SUCCESS"
    assert fleet.meta(result).status == "FAILURE"  # since another member still is
    assert fleet.retry(second) == [None]  # and fails again
    eventually(lambda: runs(fleet).get("errback ChordError") == 2, PATIENCE)
    assert fleet.resume(result).status == "SUCCESS"
    assert fleet.meta(result).result == list("abcde")
    once = dict.fromkeys(["a", "c", "e", "sum"], 1)
    assert runs(fleet) == {**once, "b": 2, "d": 3, "errback ChordError": 2}


@pytest.mark.parametrize("last", ["sibling", "rerun"])
def test_a_member_that_is_retried_while_its_chord_runs_spares_it_the_failure(fleet, last):
    members = [fleet.step("a", then="fail", gate="rerun"), fleet.step("b", gate="sibling")]
    fleet.open("rerun")
    result = chord(members, fleet.step("sum").on_error(fleet.errback())).delay()
    failing, sibling = result.parent.results
    fleet.until(failing, "FAILURE")
    (fleet.folder / "rerun").unlink()
    fleet.open("mended")
    assert fleet.retry(failing.id) == [None]
    fleet.open("rerun" if last == "sibling" else "sibling")
    fleet.until(failing if last == "sibling" else sibling, "SUCCESS")
    fleet.open(last)
    assert result.get(PATIENCE) == ["a", "b"]
    assert runs(fleet) == {"a": 2, "b": 1, "sum": 1}


def nested(fleet, failing):
    def step(label, make=fleet.step):
        return make(label, then="fail" * (label == failing))

    inner = chord([step("x", fleet.fixed), step("y", fleet.fixed)], step("inner"))
    members = [chain(step("b", fleet.fixed), step("c")), inner, step("d", fleet.fixed)]
    return chain(step("a"), chord(members, step("outer")), step("z"))


LABELS = ["a", "b", "c", "x", "y", "inner", "d", "outer", "z"]


@pytest.mark.parametrize("failing", ["a", "b", "c", "y", "inner", "outer"])
def test_a_chain_in_a_chord_in_a_chain_is_resumed_from_any_step(fleet, failing):
    result = nested(fleet, failing).delay()
    assert fleet.resume(result, mend="nothing").status == "FAILURE"
    done = fleet.resume(result)
    assert (done.status, fleet.meta(result).result) == ("SUCCESS", ["b", ["x", "y"], "d"])
    assert runs(fleet) == {**dict.fromkeys(LABELS, 1), failing: 3}


@pytest.mark.parametrize("kind", ["task", "chain", "chord"])
def test_what_a_task_has_replaced_itself_with_is_resumed(fleet, kind):
    failing = fleet.step("new", then="fail")
    new = {
        "task": failing,
        "chain": chain(failing, fleet.step("end")),
        "chord": chord([failing, fleet.step("other")], fleet.step("end")),
    }[kind]
    members = [chain(fleet.step("old", new, then="replace"), fleet.step("next")), fleet.step("b")]
    result = chord(members, fleet.step("sum")).delay()
    assert fleet.resume(result).status == "SUCCESS"
    assert fleet.meta(result).result == [["new", "other"] if kind == "chord" else "new", "b"]
    assert {label: count for label, count in runs(fleet).items() if count > 1} == {"new": 2}


def test_a_rerun_has_its_callback_and_its_errback(fleet):
    result = fleet.step("a", then="fail").apply_async(
        link=fleet.step("linked"), link_error=fleet.errback()
    )
    fleet.resume(result, mend="nothing")
    eventually(lambda: runs(fleet).get("errback KeyError") == 2, PATIENCE)
    done = fleet.resume(result)
    assert [meta.result for meta in done.tasks] == ["a", "a"]
    assert runs(fleet) == {"a": 3, "errback KeyError": 2, "linked": 1}


def test_a_step_whose_process_was_killed_is_resumed(fleet):
    members = [chain(fleet.step("a", then="die once"), fleet.step("b")), fleet.step("c")]
    result = chord(members, fleet.step("sum")).delay()
    assert fleet.ended(result).first_failure.error_type == "WorkerLostError"
    assert fleet.resume(result).status == "SUCCESS"
    assert (fleet.meta(result).result, runs(fleet)["a"]) == (["a", "c"], 2)


def test_operators_at_once_resume_a_chord_once(fleet):
    members = [fleet.step(str(n), then="fail" * (n > 1)) for n in range(8)]
    result = chain(chord(members, fleet.step("sum")), fleet.step("z")).delay()
    fleet.ended(result)
    fleet.open("mended")
    engine = fleet.store.rb_engine
    chosen = targets.without_followers("retry", targets.of_workflows(engine, "retry", [result.id]))

    def resume(number):
        operator = Operator(engine, CeleryBroker(fleet.app))
        return list(operator.retry(chosen[:: -1 if number % 2 else 1]))

    outcomes = [outcome for report in together(3, resume) for outcome in report]
    assert sum(each.reason is None for each in outcomes) == 6
    assert [each for each in outcomes if each.reason and not each.was_done_already] == []
    assert result.get(PATIENCE) == list("01234567")
    assert runs(fleet) == {**dict.fromkeys("234567", 2), "0": 1, "1": 1, "sum": 1, "z": 1}


#: Runs a command, and kills it just after so many of its writes and sendings.
KILLED = """
import os, sys, celery
from result_backends._actions import reruns
from result_backends._engine.engine import Engine
from result_backends.cli import main
from result_backends._groups.groups import Group

left = [int(sys.argv.pop(1))]
reruns._PATIENCE = 0.3

def counted(method):
    def call(self, *args, **keywords):
        answer = method(self, *args, **keywords)
        left[0] -= "store_pending" not in args
        if not left[0]:
            os._exit(9)
        return answer
    return call

Engine.write, Engine.write_many = counted(Engine.write), counted(Engine.write_many)
Group.note_resent = counted(Group.note_resent)
celery.Celery.send_task = counted(celery.Celery.send_task)
main()
"""


@pytest.mark.slow
def test_a_command_that_is_killed_at_any_step_leaves_a_failure_or_a_message(fleet):
    """The workers are busy meanwhile, so that nothing but the next operator can tidy up."""
    results, codes = [], []
    while 0 not in codes:
        n = len(codes)
        failing = chain(fleet.step(f"a{n}", then="fail"), fleet.step(f"b{n}"))
        results.append(chord([failing, fleet.step(f"c{n}")], fleet.step(f"sum{n}")).delay())
        task_id = fleet.ended(results[-1]).first_failure.task_id
        fleet.open(f"mended a{n}")
        busy = [fleet.step("busy", gate=f"free{n}").delay() for _ in range(3)]
        for each in busy:
            fleet.until(each, "STARTED")
        call = celery_command(fleet.config, module=MODULE)
        call["args"] = [sys.executable, "-c", KILLED, str(n + 1), "-A", MODULE, "retry", task_id]
        codes.append(subprocess.run(**call, capture_output=True, timeout=PATIENCE).returncode)
        if fleet.store.get_task_meta(task_id).status == "FAILURE":
            assert fleet.retry(task_id) == [None]
        fleet.open(f"free{n}")
        assert fleet.until(results[-1], "SUCCESS").result == [f"a{n}", f"c{n}"]
    fleet.step("last").delay().get(PATIENCE)  # behind any duplicate
    # A receipt, the message, a mark, the step, the round, the callback, the task and a receipt.
    assert codes == [9] * 8 + [0]
    counts = {label: count for label, count in runs(fleet).items() if label != "busy"}
    assert counts == {label: 1 + label.startswith("a") for label in counts}


def test_a_rerun_that_cannot_be_made_changes_nothing(fleet):
    result = chord([fleet.step("a"), fleet.step("b", then="fail")], fleet.step("sum")).delay()
    sibling, failing = result.parent.results
    before = fleet.ended(result).tasks
    down = patch.object(fleet.app, "send_task", side_effect=OperationalError("gone"))
    with down, pytest.raises(BrokerError, match="gone"):
        fleet.retry(failing.id)
    assert fleet.retry(result.id) == [f"it never ran, because {failing.id} failed. Retry that task"]
    fleet.store.forget(sibling.id)
    (reason,) = fleet.retry(failing.id)
    assert (
        reason == f"its chord needs the value of {sibling.id}, which has expired or is not stored"
    )
    assert fleet.store.workflow(result.id).tasks == before[1:]
    assert (before[-1].name, type(before[-1].result)) == ("step", ChordError)


@on_one_store
@pytest.mark.parametrize(
    ("later", "reason"),
    [
        (lambda f: f.app.signature("sign_in", ["ann", "hunter2"]), "may be a credential"),
        (lambda f: f.app.signature("sign_in", kwargs={"password": "hunter2"}), "a credential"),
        (lambda f: f.app.signature("elsewhere", ["hunter2"]), "may be a credential"),
        (lambda f: f.step("b", "hunter2").set(argsrepr="(...)"), "hidden or redacted"),
        (lambda f: chord([f.step("b", "hunter2")], f.step("y")).set(argsrepr="()"), "hidden or"),
        (lambda f: f.step("b").set(headers={"authorization": "hunter2"}), "may be a credential"),
    ],
)
def test_a_later_steps_private_arguments_are_not_stored(fleet, later, reason):
    steps = group(later(fleet), fleet.step("c"))
    result = chain(fleet.step("a", then="fail"), steps, fleet.step("z")).delay()
    workflow = fleet.ended(result)
    assert reason in fleet.retry(workflow.first_failure.task_id)[0]
    assert "hunter2" not in repr([meta.to_dict() for meta in workflow.tasks])


@on_one_store
def test_a_rerun_has_its_headers_and_its_arguments_as_they_were_sent(fleet):
    headers = {"celery_beat_task": True, "request_id": "r-1", "tenant": {"id": 7}}
    with_headers = fleet.step("a", then="fail, then tell headers").apply_async(headers=headers)
    popping = fleet.app.signature("pops", [[1, 2, 3], str(fleet.folder)]).delay()
    fleet.ended(popping)
    assert fleet.resume(with_headers).tasks[0].result == headers
    assert fleet.resume(popping).tasks[0].result == [1, 2, 3]


@on_one_store
def test_a_step_that_was_cancelled_stays_so_when_its_workflow_is_resumed(fleet):
    result = chain(fleet.step("a", then="fail", gate="go"), fleet.step("b")).delay()
    fleet.until(result, "PENDING")
    fleet.store.mark_as_revoked(result.id)
    fleet.open("go")
    assert fleet.resume(result).status == "REVOKED"
    fleet.step("last").delay().get(PATIENCE)
    assert fleet.notes() == ["a", "a", "last"]


@on_one_store
def test_a_member_whose_failure_was_never_reported_is_resumed(fleet):
    """As after a sweep that has no app."""
    result = chord([fleet.step("a", then="fail"), fleet.step("b")], fleet.step("sum")).delay()
    failure = fleet.ended(result).first_failure
    chord_again = fleet.app.backend.rb_chord(result.parent.id)
    eventually(chord_again.group.confirmed, PATIENCE)
    chord_again.begin((result.parent.id, result.parent.results), fleet.step("sum"))
    chord_again.group.set_size(2)
    sibling = fleet.step("b").set(task_id=result.parent.results[1].id, group_index=1)
    sibling.apply_async(group_id=result.parent.id, chord=fleet.step("unused"))
    eventually(lambda: chord_again.group.read_members(), PATIENCE)
    fleet.open("mended")
    assert fleet.retry(failure.task_id) == [None]
    assert fleet.until(result, "SUCCESS").result == ["a", "b"]


@on_one_store
def test_a_task_that_its_worker_lacked_can_be_retried_once_a_worker_has_it(fleet):
    result = chain(fleet.app.signature("new", kwargs={"n": 1}), fleet.step("b")).delay()
    eventually(lambda: fleet.meta(result.parent).worker, PATIENCE)
    failure = fleet.ended(result).first_failure
    assert (failure.name, failure.error_type) == ("new", "NotRegistered")
    assert fleet.retry(failure.task_id) == ["this app has no task 'new'"]
    fleet.know("new")
    assert fleet.retry(failure.task_id) == [None]
    eventually(lambda: fleet.meta(result.parent).attempt == 2, PATIENCE)


@on_one_store
@pytest.mark.parametrize("is_followed", [False, True])
def test_a_callback_that_the_broker_did_not_take_is_sent_with_its_values(fleet, is_followed):
    inner = chord([fleet.step("a"), fleet.step("b")], fleet.step("unsendable"))
    member = inner | fleet.step("c") if is_followed else inner
    result = chord([member, fleet.step("d")], fleet.step("sum")).delay()
    failure = fleet.ended(result).first_failure
    assert (failure.name, "Callback error" in str(failure.result)) == ("step", True)
    assert fleet.resume(result).status == "SUCCESS"
    assert fleet.meta(result).result == [["a", "b"], "d"]
    assert set(runs(fleet).values()) == {1}

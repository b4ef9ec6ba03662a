"""Resuming canvases of unusual shapes, and the cases in which a step could run twice."""

from collections import Counter
from unittest.mock import Mock, patch

import pytest
from celery import chain, chord, group
from celery.app.task import Context

from result_backends._actions import targets
from result_backends._groups import groups
from result_backends.errors import BackendError
from result_backends.integrations.celery.chords import Chord
from result_backends.integrations.celery.signatures import in_later_round
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE
from tests.support.pipelines import fleet, on_one_store, pipelines_on

__all__ = ["fleet", "pipelines_on"]

pytestmark = on_one_store


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_chord_whose_callback_is_a_group_is_resumed(fleet, is_inner):
    members = [first := fleet.step("a", then="fail"), fleet.step("b")]
    failing, last = first.freeze(), fleet.step("d")
    canvas = chord(members, group(fleet.step("c"), last))
    end = last.freeze()
    if is_inner:
        end = chord([canvas, fleet.step("e")], fleet.step("f")).delay()
    else:
        canvas.delay()
    fleet.until(failing, "FAILURE")
    assert fleet.resume(end).status == "SUCCESS"
    assert Counter(fleet.notes()) == Counter("aabcdef" if is_inner else "aabcd")


@pytest.mark.parametrize("option", ["link", "link_error"])
def test_a_link_may_be_a_tasks_name(fleet, option):
    result = fleet.step("a", then="fail").apply_async(**{option: "sized"})
    assert fleet.until(result, "FAILURE").error_type == "KeyError"
    fleet.open("mended")
    assert fleet.retry(result.id) == [None]
    assert fleet.until(result, "SUCCESS").result == "a"


def test_a_step_before_a_large_chord_keeps_all_that_follows_it(fleet):
    failing = (first := fleet.step("a", then="fail")).freeze()
    chain(first, chord([fleet.step("m") for _ in range(2000)], fleet.step("z"))).delay()
    assert isinstance(fleet.until(failing, "FAILURE").extra["rerun"], dict)
    fleet.ended(failing)


def test_a_rerun_leaves_out_what_was_sent_before_its_result_was_refused(fleet):
    result = fleet.step("a", then="return an object").apply_async(link=fleet.fixed("b"))
    fleet.until(result, "FAILURE")
    eventually(lambda: "b" in fleet.notes(), PATIENCE)
    assert fleet.retry(result.id) == [None]
    eventually(lambda: fleet.ended(result).tasks[0].attempt == 2, PATIENCE)
    assert sorted(fleet.notes()) == ["a", "a", "b"]


def test_a_chord_with_a_cancelled_member_is_not_resumed(fleet):
    members = [fleet.step("a", then="fail"), fleet.step("b", then="look")]
    result = chord(members, fleet.step("sum")).delay()
    failing, cancelled = result.parent.results
    fleet.until(cancelled, "STARTED")
    fleet.store.mark_as_revoked(cancelled.id)
    fleet.ended(result)
    assert fleet.retry(failing.id) == [f"its chord cannot go on, as {cancelled.id} was cancelled"]


def test_a_workflows_retry_leaves_what_a_failed_task_has_sent(fleet):
    result = fleet.step("a", then="fail").apply_async(link_error=fleet.fixed("b", then="fail"))
    eventually(lambda: fleet.ids(result, "b"), PATIENCE)
    chosen = targets.of_workflows(fleet.store.rb_engine, "retry", [result.id])
    assert [target.task_id for target in chosen] == [result.id]


@pytest.mark.parametrize("has_gone_on", [False, True])
def test_a_store_error_after_a_rounds_end_does_not_repeat_it(fleet, has_gone_on):
    backend, group_id = fleet.app.backend, fleet.folder.name
    callback = fleet.step("sum").on_error(fleet.errback())
    result = callback.freeze()
    backend.apply_chord((group_id, [fleet.app.AsyncResult("member")]), callback)
    backend.set_chord_size(group_id, 1)
    rounds = Chord(backend, backend.rb_setup.engine, group_id, 1000, Mock())

    def report(callback, state, value):
        request = Context(id="member", group=group_id, group_index=0, chord=callback)
        rounds.report(request, state, value)

    if has_gone_on:
        rounds.round(1).note_resent("member")
        report(in_later_round(callback), "SUCCESS", 1)
    name = "confirm_claim" if has_gone_on else "claim_if_full"
    real, faults = getattr(groups.Group, name), [BackendError("down")]

    def fail_once(group):
        if faults:
            raise faults.pop()
        return real(group)

    with (
        patch.object(groups.Group, name, fail_once),
        patch.object(backend, "_call_task_errbacks") as errbacks,
    ):
        report(callback, "FAILURE", KeyError("member"))
        eventually(rounds.round(int(has_gone_on)).confirmed, PATIENCE)
    fleet.until(result, "SUCCESS" if has_gone_on else "FAILURE")
    assert (fleet.notes(), errbacks.call_count) == ((["sum"], 0) if has_gone_on else ([], 1))


def test_a_chord_that_fails_with_no_failed_member_counts_as_a_failure(fleet):
    fleet.open("go")
    members = [fleet.step("a", then="fail", gate="go"), fleet.step("b")]
    result = (chord(members, fleet.step("sum")) | fleet.step("c")).delay()
    failure = fleet.ended(result).first_failure
    (other,) = [meta for meta in fleet.store.workflow(result.id).tasks if meta.status == "SUCCESS"]
    (fleet.folder / "go").unlink()
    fleet.open("mended")
    assert fleet.retry(failure.task_id) == [None]
    fleet.store.forget(other.task_id)
    fleet.open("go")
    callback = fleet.ended(result).first_failure
    (found,) = fleet.store.failures(since=callback.date_done)
    assert (found.count, found.example) == (1, callback.task_id)
    assert fleet.retry(callback.task_id) == ["its chord has failed with no failed member"]

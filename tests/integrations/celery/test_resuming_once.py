"""A retry repeats nothing that has finished, however late in its run the task failed."""

from collections import Counter
from functools import partial

import pytest
from celery import chain, chord, group
from celery.app.task import Context

from result_backends._upkeep import sweeping
from result_backends.integrations.celery import aftermath
from result_backends.integrations.celery.deliveries import RERUN, Delivery, Sent
from result_backends.integrations.celery.internals import wrap_function
from result_backends.integrations.celery.long_tasks import start_over
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE, fleet_of
from tests.support.pipelines import fleet, on_one_store, pipelines_on

__all__ = ["fleet", "fleet_of", "pipelines_on"]

SHAPES = ["chain", "link", "chain in a chord", "chord"]


def runs(fleet, queue=None):
    fleet.step("last").apply_async(queue=queue).get(PATIENCE)  # behind any duplicate
    return dict(Counter(label for label in fleet.notes() if label != "last"))


def send(fleet, shape, first, later):
    """Send two steps, and return the first one's result and the whole workflow's."""
    failing = first.freeze()
    if shape == "link":
        first.apply_async(link=later)
        return failing, failing
    if shape == "chain":
        return failing, chain(first, later).delay()
    if shape == "chord":
        return failing, chain(
            first, chord([later, fleet.step("c").set(**later.options)], fleet.step("sum"))
        ).delay()
    return failing, chord([first | later, fleet.step("c")], fleet.step("sum")).delay()


def succeeded(fleet, result, label):
    """Wait until the step with that label has run and all have succeeded, and return the values."""
    eventually(lambda: label in fleet.notes(), PATIENCE)
    eventually(lambda: fleet.store.workflow(result.id).status == "SUCCESS", PATIENCE)
    return [meta.result for meta in fleet.store.workflow(result.id).tasks]


def take_for_dead(fleet, result):
    fleet.until(result, "STARTED")
    engine = fleet.store.rb_engine
    head = engine.read_head(result.id, "get_task_meta")
    assert sweeping.fail_lost(engine, [head], 1000).failed == [result.id]
    aftermath.after_sweep(fleet.app.backend, [result.id])


def retry_and_end_the_first_run(fleet, failing, result):
    """Retry a task whose queue no worker takes any more, and let its first run end."""
    queue = fleet.folder.name
    assert fleet.app.control.cancel_consumer(queue, reply=True, limit=1, timeout=PATIENCE)
    fleet.ended(result)
    assert fleet.retry(failing.id) == [None]
    fleet.open("first")
    eventually(lambda: not any(fleet.app.control.inspect(limit=1).active().values()), PATIENCE)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_task_whose_next_step_the_broker_did_not_take_only_sends_that(fleet, shape):
    first = fleet.step("a", then="return a pair")
    failing, result = send(fleet, shape, first, fleet.step("unsendable"))
    assert fleet.ended(result).first_failure.error_type == "ConnectionError"
    assert fleet.resume(result, mend="nothing").first_failure.attempt == 2
    fleet.resume(result)
    assert list(map(list, succeeded(fleet, result, "unsendable"))).count(["a", 1]) >= 2
    assert fleet.meta(failing).attempt == 3
    assert set(runs(fleet).values()) == {1}


@on_one_store
def test_of_a_tasks_links_only_those_that_were_not_sent_are_sent_again(fleet):
    links = [fleet.step("b"), fleet.step("unsendable")]
    result = fleet.step("a").apply_async(link=links)
    eventually(lambda: "b" in fleet.notes(), PATIENCE)
    fleet.resume(result)
    assert succeeded(fleet, result, "unsendable") == ["a"] * 3
    assert runs(fleet) == {"a": 1, "b": 1, "unsendable": 1}


@on_one_store
def test_a_task_that_its_code_has_sent_is_not_taken_for_its_link(fleet):
    result = fleet.step("a", fleet.step("own"), then="send and fail").apply_async(
        link=fleet.fixed("linked")
    )
    eventually(lambda: "own" in fleet.notes(), PATIENCE)
    fleet.resume(result)
    succeeded(fleet, result, "linked")
    assert runs(fleet) == {"a": 2, "own": 2, "linked": 1}


@on_one_store
def test_a_task_whose_value_could_not_be_sent_runs_again(fleet):
    result = chain(fleet.step("a", then="return an object, until mended"), fleet.step("b")).delay()
    assert fleet.ended(result).first_failure.error_type == "EncodeError"
    assert fleet.resume(result).status == "SUCCESS"
    assert runs(fleet) == {"a": 2, "b": 1}


@on_one_store
def test_an_ignored_value_is_not_kept_for_a_retry(fleet):
    failing, result = send(
        fleet, "chain", fleet.step("a", task="quiet step"), fleet.step("unsendable")
    )
    fleet.know("quiet step")
    fleet.ended(result)
    (reason,) = fleet.retry(failing.id)
    assert reason == "it had finished, and its value could not be kept for what follows it"


@on_one_store
def test_a_group_that_was_sent_in_part_is_not_sent_again(fleet):
    steps = [fleet.step(label) for label in ("a", "b", "unsendable")]
    failing, sent, unsent = (step.freeze() for step in steps)
    chain(steps[0], group(steps[1:])).delay()
    fleet.until(unsent, "FAILURE")
    fleet.until(sent, "SUCCESS")
    assert fleet.retry(failing.id) == [f"only a part of its next step has run, and not {unsent.id}"]


@pytest.mark.parametrize(
    ("shape", "is_queued"),
    [*((shape, True) for shape in SHAPES), ("chain", False), ("link", False)],
)
def test_a_step_that_was_sent_just_before_a_kill_runs_once(fleet, shape, is_queued):
    queue = fleet.folder.name
    first, later = fleet.step("a", then="die before its result"), fleet.step("b").set(queue=queue)
    failing, result = send(fleet, shape, first, later)
    assert fleet.until(failing, "FAILURE").error_type == "WorkerLostError"
    fleet.store.wait(result.id, PATIENCE)
    if not is_queued:
        fleet.app.control.add_consumer(queue)
        eventually(lambda: "b" in fleet.notes(), PATIENCE)
    fleet.open("mended")
    assert fleet.retry(failing.id) == [None]
    fleet.until(failing, "SUCCESS")
    fleet.app.control.add_consumer(queue)
    succeeded(fleet, result, "b")
    assert {label: n for label, n in runs(fleet, queue).items() if n > 1} == {"a": 2}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("then", [None, "fail the first time"])
def test_a_run_that_was_taken_for_dead_gives_way_to_its_retry(fleet, shape, then):
    queue = fleet.folder.name
    first = fleet.step("a", gate="first", then=then).set(queue=queue)
    fleet.app.control.add_consumer(queue)
    failing, result = send(fleet, shape, first, fleet.step("b"))
    take_for_dead(fleet, failing)
    retry_and_end_the_first_run(fleet, failing, result)
    assert "b" not in runs(fleet)
    assert fleet.meta(failing).status == ("PENDING" if then else "SUCCESS")
    fleet.app.control.add_consumer(queue)
    succeeded(fleet, result, "b")
    assert {label: n for label, n in runs(fleet).items() if n > 1} == ({"a": 2} if then else {})


@on_one_store
@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_follows_a_run_that_ends_after_its_retry(fleet, shape):
    failing, result = send(fleet, shape, fleet.step("a", gate="first"), fleet.step("b"))
    take_for_dead(fleet, failing)
    fleet.resume(result)
    succeeded(fleet, result, "b")
    fleet.open("first")
    eventually(lambda: not any(fleet.app.control.inspect(limit=1).active().values()), PATIENCE)
    assert {label: n for label, n in runs(fleet).items() if n > 1} == {"a": 2}
    assert fleet.store.workflow(result.id).status == "SUCCESS"


@on_one_store
def test_a_chain_that_the_first_run_has_dropped_is_not_sent_by_its_retry(fleet):
    first = fleet.step("a", gate="first", then="drop the chain").set(queue=fleet.folder.name)
    fleet.app.control.add_consumer(fleet.folder.name)
    failing, result = send(fleet, "chain", first, fleet.step("b"))
    take_for_dead(fleet, failing)
    retry_and_end_the_first_run(fleet, failing, result)
    fleet.app.control.add_consumer(fleet.folder.name)
    fleet.until(result, "IGNORED")
    assert runs(fleet) == {"a": 2}


def test_a_chord_goes_on_if_a_step_was_sent_a_value_that_could_not_be_stored(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), options={"max_result_bytes": 4000, "compression": None})
    fleet.worker()
    first, later = fleet.step("a", then="return more than is stored"), fleet.step("b", gate="b")
    failing, result = send(fleet, "chain in a chord", first, later.set(immutable=True))
    fleet.until(failing, "FAILURE")
    fleet.open("b")
    assert fleet.store.wait(result.id, PATIENCE).result == ["b", "c"]


@on_one_store
def test_a_killed_member_does_not_pass_on_the_value_of_an_earlier_use_of_its_id(fleet):
    earlier = fleet.step("old").delay()
    fleet.until(earlier, "SUCCESS")
    members = [fleet.step("a", then="die").set(task_id=earlier.id), fleet.step("b")]
    result = chord(members, fleet.step("sum")).delay()
    assert fleet.store.wait(result.id, PATIENCE).error_type == "ChordError"


@on_one_store
@pytest.mark.parametrize(
    ("then", "error_type"), [("fail", "KeyError"), ("fail with a frozen error", "FrozenError")]
)
def test_a_traceback_has_none_of_our_frames(fleet, then, error_type):
    failure = fleet.until(fleet.step("a", then=then).delay(), "FAILURE")
    assert f"raise {error_type}(" in failure.traceback
    assert "cannot assign" not in failure.traceback
    assert "result_backends/" not in failure.traceback


def test_a_tracer_that_hides_celerys_is_left_as_it_is():
    assert not wrap_function(partial(print), partial)


@on_one_store
def test_a_member_that_was_taken_for_dead_does_not_fail_over_its_retry(fleet):
    first = fleet.step("a", gate="first", then="fail the first time").set(queue=fleet.folder.name)
    fleet.app.control.add_consumer(fleet.folder.name)
    result = chord([first, fleet.step("b")], fleet.step("sum")).delay()
    take_for_dead(fleet, failing := result.parent.results[0])
    retry_and_end_the_first_run(fleet, failing, result)
    assert fleet.meta(failing).status == "PENDING"
    fleet.app.control.add_consumer(fleet.folder.name)
    assert fleet.until(result, "SUCCESS").result == ["a", "b"]


@pytest.mark.parametrize("is_last", [True, False])
def test_a_member_that_is_killed_once_its_value_is_stored_needs_no_retry(fleet, is_last):
    members = [fleet.step("a", then="die before its report", gate="a"), fleet.step("b", gate="b")]
    result = chord(members, fleet.step("sum").on_error(fleet.errback())).delay()
    for label, member in list(zip("ab", result.parent.results, strict=True))[
        :: -1 if is_last else 1
    ]:
        fleet.open(label)
        fleet.until(member, "SUCCESS")
    assert fleet.store.wait(result.id, PATIENCE).result == ["a", "b"]
    assert runs(fleet) == {"a": 1, "b": 1, "sum": 1}


@on_one_store
@pytest.mark.parametrize("is_running", [True, False])
def test_a_chord_keeps_the_value_of_a_member_that_ignores_its_result(fleet, is_running):
    members = [fleet.step("a", then="fail"), fleet.step("b", task="silent step", gate="go")]
    result = chord(members, fleet.step("sum")).delay()
    fleet.until(failing := result.parent.results[0], "FAILURE")
    if not is_running:
        fleet.open("go")
        fleet.until(result, "FAILURE")
    fleet.open("mended")
    assert fleet.retry(failing.id) == [None]
    fleet.until(failing, "SUCCESS")
    fleet.open("go")
    assert fleet.until(result, "SUCCESS").result == ["a", "b"]


@on_one_store
def test_a_duplicate_that_is_slow_to_be_dropped_leaves_the_failure_of_its_twin(fleet):
    result = fleet.step("a", then="fail").delay()
    fleet.ended(result)
    setup = fleet.app.backend.rb_setup
    first = setup.engine.read_head(result.id, "get_task_meta")
    fleet.resume(result, mend="nothing")
    second = setup.engine.read_head(result.id, "get_task_meta")
    delivery = Delivery(7, 8, 1, 8, *Sent(1, RERUN, 1, 1, first.token), holder=0)
    request = Context(id=result.id, task="step", hostname="worker")
    run = CeleryRun(setup.engine, setup, request, delivery)
    assert start_over(run, first).record.state == "STARTED"
    assert start_over(run, second) is None

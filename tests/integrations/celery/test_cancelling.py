"""A cancellation holds, whoever made it."""

from unittest.mock import patch

import pytest
from celery import chord, version_info

from result_backends._engine.engine import Engine
from result_backends._runs.queued import Queued
from result_backends._runs.sending_times import true_time
from result_backends._runtime import clock
from result_backends.integrations.celery import sending
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE, fleet_of
from tests.support.outages import in_relay, server

__all__ = ["fleet_of", "server"]


@pytest.fixture
def fleet(fleet_of, url_of):
    return fleet_of(url_of("redis"))


def after_all_that_is_queued(fleet):
    """Wait until a worker with one process has been through its queue."""
    assert fleet.step("last").delay().get(PATIENCE) == "last"
    return fleet.notes()[:-1]


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_task_that_is_cancelled_or_deleted_while_queued_never_starts(fleet, pool):
    results = [fleet.step(str(n), "private").delay() for n in range(6)]
    fleet.store.mark_as_revoked(fleet.step("at once").delay().id)  # before it has a record
    fleet.until(results[-1], "PENDING")
    fleet.store.mark_as_revoked(results[0].id)
    for result, arguments in zip(
        results[1:],
        [
            ["cancel", "--reason", "why"],
            ["cancel"],
            ["forget"],
            ["forget", "--dry-run"],
            ["cancel"],
        ],
        strict=True,
    ):
        assert fleet.command(*arguments, result.id).returncode == 0
    assert fleet.command("forget", "--state", "REVOKED", "--name", "step", "--yes").returncode == 0
    chained = (fleet.step("a") | fleet.step("b") | fleet.step("c")).delay()
    fleet.until(chained.parent, "PENDING")
    assert fleet.command("cancel", "--reason", "why", chained.parent.id).returncode == 0

    fleet.worker(pool, 1)
    assert str(fleet.until(chained, "REVOKED").result) == "an earlier step was cancelled"
    assert after_all_that_is_queued(fleet) == ["4", "a"]
    assert str(fleet.meta(chained.parent).result) == "why"
    for deleted in map(fleet.meta, results[:4]):
        assert (deleted.status, deleted.name, deleted.extra) == ("REVOKED", None, {})


@pytest.mark.parametrize("options", [None, {"tracking": False}])
def test_a_task_with_no_record_can_be_cancelled(fleet_of, url_of, options):
    fleet = fleet_of(url_of("redis"), options=options)
    result = fleet.step("a").set(ignore_result=True).delay()
    assert fleet.command("cancel", result.id, program="celery").returncode == 3
    assert fleet.command("cancel", "--unknown", result.id, program="celery").returncode == 0
    fleet.worker("solo")
    assert after_all_that_is_queued(fleet) == []


@pytest.mark.parametrize("then", [None, "look"])
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb", "memcached"])
def test_the_steps_after_a_cancelled_one_never_start(fleet_of, url, then):
    fleet = fleet_of(url)
    fleet.worker(concurrency=1)
    first = fleet.step("a", gate="go", then=then)
    first.link(fleet.step("linked"))
    last = (first | fleet.step("b") | fleet.step("c")).delay()
    running = last.parent.parent
    fleet.until(running, "STARTED")
    assert fleet.command("cancel", running.id).returncode == 0
    fleet.open("go")
    fleet.until(last, "REVOKED")
    assert after_all_that_is_queued(fleet) == ["a"]
    meta = fleet.meta(running)
    if then == "look":
        assert (meta.status, str(meta.result)) == ("REVOKED", "cancelled")
    else:
        assert (meta.status, meta.result, meta.extra["cancelled_too_late"]) == (
            "SUCCESS",
            "a",
            True,
        )
    assert fleet.meta(last.parent).status == "REVOKED"


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb", "memcached"])
def test_a_cancelled_step_stays_so_when_an_earlier_one_fails_and_then_goes_on(fleet_of, url):
    fleet = fleet_of(url, lease=3)
    worker = fleet.worker(TEST_OWN_MACHINE="1")
    last = (fleet.step("a", gate="go") | fleet.step("b") | fleet.step("c")).delay()
    fleet.until(last.parent.parent, "STARTED")
    fleet.until(last.parent, "PENDING")
    assert fleet.command("cancel", "--reason", "why", last.parent.id).returncode == 0
    fleet.worker()
    with worker.paused():
        assert fleet.until(last, "FAILURE").error_type == "TaskStuck"
    fleet.open("go")
    fleet.until(last, "REVOKED")
    assert (fleet.notes(), str(fleet.meta(last.parent).result)) == (["a"], "why")


def test_a_failure_reaches_a_step_that_was_cancelled_when_its_id_was_last_used(fleet):
    def send(**keywords):
        return (fleet.step("a", **keywords) | fleet.step("b").set(task_id="b")).delay()

    result = send()
    fleet.store.mark_as_revoked(result.parent.id)
    fleet.worker()
    fleet.until(result, "REVOKED")
    assert fleet.until(send(then="fail"), "FAILURE").error_type == "KeyError"


def with_fixed_ids(fleet, shape, **first):
    a, b, c = fleet.step("a", **first), *(fleet.step(x).set(task_id=x) for x in "bc")
    return a | b | c if shape == "chain" else chord([a], fleet.step("callback") | b | c)


@pytest.mark.parametrize("by", ["a client", "a task"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_sending_a_workflow_anew_ends_the_cancellation_of_a_step_that_it_never_reached(
    fleet, shape, by
):
    def send(canvas):
        (canvas if by == "a client" else fleet.step("sender", canvas, then="send")).delay()

    last = fleet.app.AsyncResult("c")
    fleet.worker()
    send(with_fixed_ids(fleet, shape, gate="go", then="fail"))
    fleet.until(last, "PENDING")
    fleet.store.mark_as_revoked("b")
    fleet.open("go")
    fleet.until(last, "FAILURE")
    assert fleet.store.get_task_meta("b").status == "REVOKED"
    send(with_fixed_ids(fleet, shape))
    assert fleet.until(last, "SUCCESS").result == ("a" if shape == "chain" else ["a"])


@pytest.mark.parametrize("shape", ["chain", "chord"])
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb", "memcached"])
def test_a_step_of_a_workflow_that_is_sent_anew_waits_and_can_be_cancelled_again(
    fleet_of, url, shape
):
    fleet = fleet_of(url)
    fleet.store.mark_as_revoked("b", "old")
    last = with_fixed_ids(fleet, shape).delay()
    fleet.until(fleet.app.AsyncResult("b"), "PENDING")
    assert fleet.command("cancel", "--reason", "new", "b").returncode == 0
    fleet.worker()
    fleet.until(last, "REVOKED")
    assert ("b" in fleet.notes(), str(fleet.store.get_task_meta("b").result)) == (False, "new")


@pytest.mark.parametrize("action", ["cancel", "forget"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
@pytest.mark.parametrize("store", ["redis", "memcached"])
def test_a_steps_cancellation_holds_whatever_its_senders_clock_says(fleet_of, url, shape, action):
    fleet = fleet_of(url)
    with patch.object(sending, "stores_time", lambda *args: clock.now() + 3600 * 10**6):
        last = with_fixed_ids(fleet, shape).delay()
    fleet.until(last, "PENDING")
    assert fleet.command(action, "b").returncode == 0
    fleet.worker()
    fleet.until(last, "REVOKED")
    assert "b" not in fleet.notes()


@pytest.mark.parametrize(
    "settings", [{}, {"options": {"tracking": False}}, {"task_protocol": 1}], ids=str
)
def test_the_cancellation_of_a_step_with_no_record_holds_whatever_its_senders_clock_says(
    fleet_of, url_of, settings
):
    fleet = fleet_of(url_of("redis"), **settings)
    linked, errback, quiet = (fleet.step(x).set(task_id=x) for x in ("linked", "errback", "quiet"))
    with patch.object(sending, "stores_time", lambda *args: clock.now() + 3600 * 10**6):
        fleet.step("a").apply_async(link=linked)
        fleet.step("b", then="fail").apply_async(link_error=errback.set(immutable=True))
        (fleet.step("c") | quiet.set(ignore_result=True)).delay()
    for task_id in "linked", "errback", "quiet":
        fleet.store.mark_as_revoked(task_id)
    fleet.worker(concurrency=1)
    eventually(lambda: "c" in fleet.notes(), PATIENCE)
    assert fleet.step("d").delay().get(PATIENCE) == "d"
    assert after_all_that_is_queued(fleet) == ["a", "b", "c", "d"]


def sent_by_a_wrong_clock(fleet, signature, ahead):
    sent_at = clock.now() + ahead * 10**6
    with patch.object(sending, "stores_time", lambda *args: sent_at):
        task_id = signature.delay().id
    eventually(lambda: true_time(fleet.store.rb_engine, task_id, sent_at) != sent_at, PATIENCE)


@pytest.mark.parametrize("ahead", [3600, -3600])
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
def test_the_stores_clock_tells_whether_a_task_with_no_record_was_sent_before_its_cancellation(
    fleet_of, url, ahead
):
    fleet = fleet_of(url)
    fleet.store.mark_as_revoked("sent anew")
    for task_id in "sent anew", "cancelled":
        quiet = fleet.step(task_id).set(task_id=task_id, ignore_result=True)
        sent_by_a_wrong_clock(fleet, quiet, ahead)
    assert fleet.command("cancel", "--unknown", "cancelled").returncode == 0
    fleet.worker(concurrency=1)
    assert after_all_that_is_queued(fleet) == ["sent anew"]


def test_a_cancellation_that_comes_before_pending_holds_whatever_the_senders_clock_says(fleet):
    add = Queued.add
    with patch.object(Queued, "add", lambda queued, _, sending: add(queued, None, sending)):
        sent_by_a_wrong_clock(fleet, fleet.step("a").set(task_id="a"), 3600)
    fleet.store.mark_as_revoked("a")
    fleet.worker(concurrency=1)
    assert after_all_that_is_queued(fleet) == []


def test_a_sender_whose_clock_is_right_stores_nothing_for_a_task_with_no_record(fleet):
    with patch.object(Engine, "write_many") as write_many:
        fleet.step("a").set(ignore_result=True).delay()
        eventually(lambda: fleet.store.rb_engine.store.skew("a", may_ask=False), PATIENCE)
        fleet.store.rb_engine.service(Queued).pop().close()
    assert not write_many.called


@pytest.mark.parametrize("kind", ["step", "link", "message with no time"])
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb", "memcached"])
def test_the_cancellation_of_a_task_with_no_record_stops_one_sending_only(fleet_of, url, kind):
    def send():
        quiet = fleet.step("quiet").set(task_id="quiet", ignore_result=True)
        if kind == "step":
            (fleet.step("a") | quiet).delay()
        elif kind == "link":
            fleet.step("a").apply_async(link=quiet)
        else:
            with patch.object(sending, "_backend_for", return_value=None):
                quiet.delay()

    def count_runs():
        after_all_that_is_queued(fleet)
        return after_all_that_is_queued(fleet).count("quiet")

    fleet = fleet_of(url)
    send()
    fleet.store.mark_as_revoked("quiet", "why")
    fleet.worker(concurrency=1)
    assert (count_runs(), str(fleet.store.get_task_meta("quiet").result)) == (0, "why")
    send()
    assert (count_runs(), fleet.store.get_task_meta("quiet").exists) == (1, False)


@pytest.mark.parametrize("kind", ["step", "first task"])
def test_no_copy_of_a_cancelled_sending_with_no_record_starts(fleet, kind):
    quiet = fleet.step("quiet").set(task_id="quiet", ignore_result=True)
    (fleet.step("a") | quiet if kind == "step" else quiet).delay()
    fleet.store.mark_as_revoked("quiet")
    with fleet.app.connection_for_write() as connection:
        client = connection.default_channel.client
        client.lpush("celery", message := client.rpop("celery"))
        worker = fleet.worker(concurrency=1)
        after_all_that_is_queued(fleet)
        after_all_that_is_queued(fleet)
        client.lpush("celery", message)
    eventually(lambda: worker.log().count("[quiet] received") == 2, PATIENCE)
    assert "quiet" not in after_all_that_is_queued(fleet)


def test_a_cancelled_step_never_starts_however_often_the_one_before_it_runs(fleet):
    last = (fleet.step("a") | fleet.step("b")).delay()
    fleet.until(last, "PENDING")
    fleet.store.mark_as_revoked(last.id)
    with fleet.app.connection_for_write() as connection:
        client = connection.default_channel.client
        client.lpush("celery", message := client.rpop("celery"))
        worker = fleet.worker(concurrency=1)
        eventually(lambda: fleet.meta(last).worker, PATIENCE)
        client.lpush("celery", message)
    eventually(lambda: worker.log().count(f"[{last.id}] received") == 2, PATIENCE)
    assert (after_all_that_is_queued(fleet), last.state) == (["a", "a"], "REVOKED")


def test_a_task_that_ignores_its_result_and_is_sent_anew_leaves_no_record(fleet):
    fleet.store.mark_as_revoked("a")
    fleet.step("a").apply_async(task_id="a", ignore_result=True)
    fleet.worker(concurrency=1)
    assert after_all_that_is_queued(fleet) == ["a"]
    assert not fleet.store.get_task_meta("a").exists


def test_a_cancelled_task_that_fails_and_stores_nothing_runs_no_errback(fleet):
    fleet.worker(concurrency=1)
    first = fleet.step("a", gate="go", then="fail", task="silent step").set(task_id="a")
    last = (first.on_error(fleet.errback()) | fleet.step("b")).delay()
    eventually(fleet.notes, PATIENCE)
    fleet.store.mark_as_revoked("a")
    fleet.open("go")
    fleet.until(last, "REVOKED")
    assert after_all_that_is_queued(fleet) == ["a"]


@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_senders_late_write_leaves_no_step_of_an_ended_workflow_open(fleet, shape):
    fleet.worker()
    fleet.store.mark_as_revoked("b")
    late = []
    with patch.object(Queued, "add", lambda queued, change, *_: late.append(change)):
        last = with_fixed_ids(fleet, shape, then="fail").delay()
    fleet.until(last, "FAILURE")
    eventually(lambda: fleet.store.get_task_meta("b").status == "FAILURE")
    assert late
    assert not any(fleet.store.rb_engine.write_many(late, "store_pending"))


@pytest.mark.parametrize(
    ("cancelled", "state"),
    [("before it is sent", "FAILURE"), ("while it waits", "REVOKED")],
)
def test_a_spooled_failure_of_a_step_replaces_only_an_earlier_sendings_cancellation(
    fleet_of, server, cancelled, state
):
    fleet, late = fleet_of(server.url()), []
    worker = fleet.worker()
    workflow = with_fixed_ids(fleet, "chain", gate="go", then="fail")
    if cancelled == "before it is sent":
        fleet.store.mark_as_revoked("b")
        with patch.object(Queued, "add", lambda queued, change, *_: late.append(change)):
            last = workflow.delay()
    else:
        fleet.until(last := workflow.delay(), "PENDING")
        fleet.store.mark_as_revoked("b")
    eventually(fleet.notes, PATIENCE)
    with server.killed():
        fleet.open("go")
        eventually(lambda: worker.spooled() == 3, PATIENCE)
    eventually(lambda: not (worker.spooled() or in_relay(fleet, "entries")), PATIENCE)
    fleet.until(last, "FAILURE")
    fleet.store.rb_engine.write_many(late, "store_pending")
    assert fleet.meta(last.parent).status == state


def test_a_step_that_was_deleted_and_then_forgotten_fails_with_the_one_before_it(fleet):
    fleet.until(last := with_fixed_ids(fleet, "chain", then="fail").delay(), "PENDING")
    assert fleet.command("forget", "b").returncode == 0
    fleet.store.forget("b")
    fleet.worker()
    assert fleet.until(last.parent, "FAILURE").error_type == "KeyError"


def test_a_step_that_an_operator_has_deleted_waits_again_when_its_workflow_is_sent_anew(fleet):
    fleet.until(last := with_fixed_ids(fleet, "chain").delay(), "PENDING")
    assert fleet.command("forget", "b").returncode == 0
    fleet.app.control.purge()
    with_fixed_ids(fleet, "chain", then="fail").delay()
    fleet.until(last.parent, "PENDING")
    fleet.worker()
    assert fleet.until(last.parent, "FAILURE").error_type == "KeyError"


@pytest.mark.parametrize("task", ["step", "quiet step"])
@pytest.mark.parametrize("how", ["its child dies", "a time limit", "it sees that and raises"])
def test_a_cancelled_task_that_is_cut_short_fails_no_step_and_runs_no_errback(
    fleet_of, url_of, how, task
):
    fleet = fleet_of(url_of("redis"), worker_lost_wait=0.1)
    fleet.worker(concurrency=1)
    then = "look and fail" if how == "it sees that and raises" else None
    first = fleet.step("a", gate="go", then=then, task=task).set(task_id="a")
    first.link_error(fleet.errback())
    first.set(time_limit=5 if how == "a time limit" else None)
    last = (first | fleet.step("b")).delay()
    eventually(fleet.notes, PATIENCE)
    fleet.store.mark_as_revoked("a")
    if how == "its child dies":
        fleet.kill_child_of("a")
    elif then:
        fleet.open("go")
    assert str(fleet.until(last, "REVOKED").result) == "an earlier step was cancelled"
    assert after_all_that_is_queued(fleet) == ["a"]
    assert fleet.store.get_task_meta("a").status == "REVOKED"


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_cancellation_holds_for_what_replaces_the_task(fleet, shape, when):
    fleet.worker(concurrency=1)
    first, last = fleet.step("b", gate="after"), fleet.step("c")
    canvas = first | last if shape == "chain" else chord([first], last)
    replaced = fleet.step("a", canvas, gate="before", then="replace")
    result = (replaced | fleet.step("d")).delay()
    if when == "after":
        fleet.open("before")
    ran = ["a", "b"] if when == "after" else ["a"]
    eventually(lambda: fleet.notes() == ran, PATIENCE)
    fleet.store.mark_as_revoked(result.parent.id)
    fleet.open("before")
    fleet.open("after")
    eventually(lambda: fleet.meta(result).ready, PATIENCE)
    assert after_all_that_is_queued(fleet) == ran
    assert fleet.meta(result.parent).status in ("REVOKED", "FAILURE" if shape == "chord" else None)


def test_a_chord_with_a_cancelled_member_fails(fleet):
    running = chord([fleet.step("a", gate="go"), fleet.step("b")], fleet.step("c")).delay()
    queued = chord([fleet.step("d") | fleet.step("e")], fleet.step("f")).delay()
    fleet.until(queued, "PENDING")
    fleet.store.mark_as_revoked(queued.parent.results[0].parent.id)
    fleet.worker()
    member = running.parent.results[0]
    fleet.until(member, "STARTED")
    fleet.store.mark_as_revoked(member.id)
    fleet.open("go")
    assert [fleet.until(each, "FAILURE").error_type for each in (running, queued)] == [
        "ChordError"
    ] * 2
    assert sorted(fleet.notes()) == ["a", "b"]


def test_a_cancelled_step_that_stops_with_ignore_ends_its_chord(fleet):
    fleet.worker()
    first = fleet.step("a", then="look and ignore").set(task_id="a")
    result = chord([first | fleet.step("b")], fleet.step("c")).delay()
    eventually(fleet.notes)
    fleet.store.mark_as_revoked("a")
    assert fleet.until(result, "FAILURE").error_type == "ChordError"
    assert fleet.store.count_by_state() == {"REVOKED": 2, "FAILURE": 1}


def test_celerys_revoke_stops_the_retries_of_a_task_that_was_run_again(fleet):
    fleet.worker()
    result = fleet.step("a", then="fail, then retry for ever").delay()
    fleet.until(result, "FAILURE")
    fleet.open("mended")
    assert fleet.command("retry", result.id, program="celery").returncode == 0
    eventually(lambda: len(fleet.notes()) > 2)
    result.revoke()
    fleet.until(result, "REVOKED")


@pytest.mark.skipif(version_info < (5, 7), reason="this Celery stores REVOKED for any task")
def test_celerys_revoke_leaves_a_running_step_alone_whichever_workers_hear_it(fleet):
    fleet.worker()
    fleet.worker()
    last = (fleet.step("a", gate="go") | fleet.step("b")).delay()
    fleet.until(last.parent, "STARTED")
    assert len(fleet.app.control.revoke(last.parent.id, reply=True, limit=2, timeout=PATIENCE)) == 2
    fleet.open("go")
    assert last.get(PATIENCE) == "a"


def test_a_cancelled_tasks_own_retry_does_not_start(fleet):
    fleet.worker(concurrency=1)
    result = fleet.step("a", gate="go", then="retry").delay()
    fleet.until(result, "STARTED")
    fleet.store.mark_as_revoked(result.id)
    fleet.open("again")
    fleet.open("go")
    eventually(lambda: fleet.meta(result).attempt == 2)
    assert (after_all_that_is_queued(fleet), result.state) == (["a"], "REVOKED")


def test_a_task_that_is_deleted_while_it_runs_stores_nothing(fleet):
    fleet.worker(concurrency=1)
    result = fleet.step("a", gate="go").delay()
    fleet.until(result, "STARTED")
    assert fleet.command("forget", result.id).returncode == 0
    fleet.open("go")
    after_all_that_is_queued(fleet)
    assert (fleet.meta(result).status, fleet.meta(result).name) == ("REVOKED", None)
    assert fleet.command("forget", result.id).returncode == 0
    assert not fleet.meta(result).exists


@pytest.mark.parametrize("by", ["the command", "Celery's revoke"])
def test_a_task_that_was_cancelled_and_then_failed_can_be_retried(fleet, by):
    fleet.worker()
    result = fleet.step("a", gate="go", then="fail").delay()
    fleet.until(result, "STARTED")
    if by == "the command":
        assert fleet.command("cancel", result.id, program="celery").returncode == 0
    else:
        assert fleet.app.control.revoke(result.id, reply=True, limit=1, timeout=PATIENCE)
    fleet.open("go")
    assert "KeyError" in fleet.until(result, "FAILURE").traceback
    fleet.open("mended")
    assert fleet.command("retry", result.id, program="celery").returncode == 0
    assert fleet.until(result, "SUCCESS").result == "a"


@pytest.mark.parametrize("options", [None, {"tracking": False}])
def test_sending_an_id_anew_ends_its_cancellation_and_it_can_be_cancelled_again(
    fleet_of, url_of, options
):
    fleet = fleet_of(url_of("redis"), options=options)
    result = fleet.step("old").apply_async(task_id="t")
    fleet.store.mark_as_revoked("t")
    fleet.worker(concurrency=1)
    eventually(lambda: fleet.meta(result).worker)
    fleet.step("new", then="look").apply_async(task_id="t")
    eventually(lambda: fleet.notes() == ["new"])
    assert fleet.command("cancel", "t").stdout == "Cancelled t.\n"
    assert (after_all_that_is_queued(fleet), fleet.meta(result).status) == (["new"], "REVOKED")

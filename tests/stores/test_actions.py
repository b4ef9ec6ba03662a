"""An operator's action takes a task once, and only as it was seen, on every store."""

import runpy
import time
import uuid
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, repeat
from unittest.mock import patch

import pytest

from result_backends import BackendError, Write
from result_backends._actions import reruns, targets
from result_backends._actions.actions import Operator
from result_backends._actions.retrying import BrokerError
from result_backends._model import DELETED
from result_backends._model.order import Place
from result_backends._runs.run import Role, Run
from result_backends._search.filters import select
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import expired, needs, together
from tests.release.test_custom_store import Scanned
from tests.support import ROOT
from tests.support.servers import MYSQL, STORES, Redis

CHANGED = "it has changed meanwhile"


class Queue:
    """A broker that remembers what it is given."""

    def __init__(self):
        self.sent = []

    def connect(self, dry_run):
        return nullcontext(self)

    def sending(self, meta):
        return partial(self.sent.append, meta.task_id)


COSMOS = pytest.param("cosmos", marks=pytest.mark.slow)


@pytest.fixture(params=[*STORES, MYSQL, COSMOS, "redis;postgresql", "custom"])
def backend(request, url_of, opened):
    if request.param == "custom":  # which does not keep whole records
        example = runpy.run_path(str(ROOT / "examples/custom_store.py"))
        return example["DictBackend"](example["Server"](), final_states="SUCCESS")
    if request.param == "cosmos":
        url = f"{request.getfixturevalue('cosmos_url')}&namespace=t{uuid.uuid4().hex[:12]}"
    else:
        *hot, durable = map(url_of, request.param.split(";"))
        url = ";".join([*(each.partition("?")[0] for each in hot), durable])
    return opened(url, final_states="SUCCESS")


def seen(backend, *task_ids):
    return targets.named(backend.rb_engine, task_ids)


def reasons(backend, action, chosen, broker=None):
    return [each.reason for each in Operator(backend.rb_engine, broker).act(action, chosen)]


@contextmanager
def before_each_write(backend, step, longest_id=255):
    """Let another process take a step between an action's read and its write."""
    store, inside = backend.rb_engine.store, []

    def write(changes, real=store.write):
        if not inside and len(changes[0].record.task_id) <= longest_id:
            inside.append(True)
            step()
            inside.clear()
        return real(changes)

    with patch.object(store, "write", write):
        yield


@pytest.mark.parametrize("action", ["forget", "retry", "cancel"])
def test_an_outcome_between_the_read_and_the_write_is_kept(backend, action):
    backend.store_result("t", None, "STARTED" if action == "cancel" else "FAILURE")
    chosen, queue = seen(backend, "t"), Queue()
    another_failure = partial(backend.mark_as_failure, "t", KeyError("new"))
    with (
        before_each_write(backend, another_failure, 256 if action == "retry" else 255),
        patch("result_backends._actions.reruns._PATIENCE", 0),
    ):
        (reason,) = reasons(backend, action, chosen, queue)
    assert reason.startswith(CHANGED)
    assert (backend.get_task_meta("t").result.args, queue.sent) == (("new",), [])


def test_a_retry_gives_up_on_a_receipt_that_never_lapses(backend):
    backend.store_result("t", None, "FAILURE")
    chosen, queue = seen(backend, "t"), Queue()
    with patch.object(reruns, "_PATIENCE", 3600):
        assert reruns.take(backend.rb_engine, chosen[0]) is None
    with patch.object(reruns, "_PATIENCE", 0):
        assert reasons(backend, "retry", chosen, queue) == ["another operator is still sending it"]
    assert queue.sent == []


def test_a_delete_leaves_nothing_and_spares_what_comes_after_it(backend):
    tags = ["a"] if "tags" in backend.capabilities else None
    backend.mark_as_started("t", name="old", tags=tags)
    if "journal" in backend.capabilities:
        backend.emit("t", "private")
    backend.mark_as_done("t", "private")
    assert backend.get_task_meta("t").ready  # and now a hot tier has it
    chosen, engine = seen(backend, "t"), backend.rb_engine
    assert reasons(backend, "forget", chosen) == [None]
    if backend.store_name in ("dict", "memcached"):  # whose delete is a write that expires at once
        expired(backend, "t")
    assert not backend.get_task_meta("t").exists
    if expiry := engine.store.expiry:
        assert expiry.count_expired() == 0
    backend.mark_as_done("t", "new")
    assert reasons(backend, "forget", chosen) == [CHANGED]
    meta = backend.get_task_meta("t")
    assert (meta.result, meta.name, meta.tags) == ("new", None, [])
    if "journal" in backend.capabilities:
        assert backend.history("t") == []


@pytest.mark.parametrize("action", ["forget", "retry", "cancel"])
def test_operators_at_once_take_each_task_once_and_account_for_all(backend, action):
    task_ids, state = [f"t{n}" for n in range(8)], "STARTED" if action == "cancel" else "FAILURE"
    backend.store_many(Write(task_id, None, state) for task_id in task_ids)
    chosen, operator = seen(backend, *task_ids), Operator(backend.rb_engine, queue := Queue())
    reports = together(3, lambda _: list(operator.act(action, chosen)))
    reports.append(list(operator.act(action, chosen)))
    outcomes = [outcome for report in reports for outcome in report]
    assert sorted(each.task_id for each in outcomes if each.reason is None) == task_ids
    assert [each for each in outcomes if each.reason and not each.was_done_already] == []
    assert sorted(queue.sent) == (task_ids if action == "retry" else [])


@pytest.mark.parametrize("action", ["forget", "cancel"])
def test_progress_before_every_write_does_not_save_a_task(backend, action):
    backend.mark_as_started("t")
    chosen = seen(backend, "t")
    progress = partial(backend.store_result, "t", {"done": 1}, "STARTED", if_state="STARTED")
    with before_each_write(backend, progress):
        assert reasons(backend, action, chosen) == [None]
    assert backend.get_task_meta("t").status == "REVOKED"


def test_a_rerun_is_not_taken_for_progress(backend):
    """A Celery task without tracking stores no start, so only its progress shows."""
    backend.store_result("t", 1, "PROGRESS")
    chosen, queue = seen(backend, "t"), Queue()
    backend.mark_as_failure("t", KeyError())
    assert reasons(backend, "retry", seen(backend, "t"), queue) == [None]
    backend.store_result("t", 1, "PROGRESS")
    assert reasons(backend, "cancel", chosen, queue) == [CHANGED]
    assert backend.get_task_meta("t").status == "PROGRESS"
    now = seen(backend, "t")
    backend.store_result("t", 2, "PROGRESS")
    assert reasons(backend, "cancel", now, queue) == [None]


def test_a_task_that_was_sent_anew_has_changed_but_not_one_that_retries(backend):
    needs(backend, "listing")
    for task_id in "anew", "forgotten", "progressing", "retrying":
        backend.mark_as_started(task_id, extra={"attempt": 1})
    chosen = targets.matching(backend.rb_engine, "cancel", select({}))
    backend.mark_as_failure("anew", KeyError())
    backend.forget("forgotten")
    backend.store_result("progressing", 0.5, "HALFWAY", extra={"attempt": 1})
    backend.mark_as_retry("retrying", KeyError(), extra={"attempt": 1})
    for task_id, attempt in ("anew", 1), ("forgotten", 1), ("retrying", 2):
        backend.mark_as_started(task_id, extra={"attempt": attempt})
    assert reasons(backend, "cancel", chosen) == [CHANGED, CHANGED, None, None]


def deliver(backend, place, *states, attempt=1):
    """Make a worker's writes, which under Celery's default settings have no start."""
    run = Run(backend.rb_engine, "t", Role.WORKER, place=place, attempt=attempt)
    return [bool(backend.rb_engine.write(run.prepare(s, 1)(), "store_result")) for s in states]


@pytest.mark.parametrize("action", ["forget", "cancel"])
def test_a_task_that_ended_and_was_sent_again_is_not_taken_for_progress(backend, action):
    needs(backend, "leases")
    deliver(backend, first := Place.first(), "PROGRESS")
    chosen = seen(backend, "t")
    deliver(backend, first, "FAILURE")
    deliver(backend, second := Place.first(), "PROGRESS")
    assert reasons(backend, action, chosen) == [CHANGED]
    chosen = seen(backend, "t")
    deliver(backend, second.next(), "PROGRESS", attempt=2)
    assert reasons(backend, action, chosen) == [None]


@pytest.mark.parametrize("size", [1, 50_000])
def test_a_run_that_reports_fast_is_cancelled_but_not_its_successor(backend, size):
    needs(backend, "leases")
    engine = backend.rb_engine
    for task_id, expected in ("fast", None), ("replaced", CHANGED):
        old, new = (Run(engine, task_id, Role.WORKER, extra={"user": 7}) for _ in range(2))
        writers = chain([old] * 4, repeat(new if expected else old))

        def report(writers=writers):
            assert engine.write(next(writers).prepare("PROGRESS", "x" * size)(), "store_result")

        report()
        chosen = seen(backend, task_id)
        with before_each_write(backend, report):
            assert reasons(backend, "cancel", chosen) == [expected]
    metas = backend.get_many(["fast", "replaced"]).values()
    assert [(m.status, m.extra) for m in metas] == [
        (s, {"user": 7}) for s in ("REVOKED", "PROGRESS")
    ]


def test_a_rerun_starts_afresh(backend):
    needs(backend, "leases")
    third = Place.first().next().next()
    run = Run(backend.rb_engine, "t", Role.WORKER, place=third, attempt=3, fields={"queue": "q"})
    failure = run.prepare("FAILURE", KeyError(), extra={"retries": 2, "user": 7})()
    assert backend.rb_engine.write(failure, "store_result")
    assert reasons(backend, "retry", seen(backend, "t"), Queue()) == [None]
    assert not backend.rb_engine.write(failure, "store_result")  # a late duplicate
    meta = backend.get_task_meta("t")
    assert (meta.status, meta.extra, meta.queue) == ("PENDING", {"user": 7}, "q")
    assert (meta.worker, meta.attempt, meta.error_type) == (None, None, None)
    assert deliver(backend, Place.first(), "STARTED", "SUCCESS") == [True, True]


def test_a_failure_that_cannot_be_sent_stays_as_it_is(backend):
    backend.mark_as_failure("t", KeyError())
    before, chosen, queue = backend.get_task_meta("t"), seen(backend, "t"), Queue()
    with patch.object(queue, "sent") as sent, pytest.raises(BrokerError):  # noqa: PT012
        sent.append.side_effect = BrokerError("gone")
        reasons(backend, "retry", chosen, queue)
    assert backend.get_task_meta("t") == before
    assert reasons(backend, "retry", chosen, queue) == [None]


def test_a_failure_that_is_deleted_as_it_is_sent_leaves_a_cancellation(backend):
    backend.mark_as_failure("t", KeyError())
    chosen, queue = seen(backend, "t"), Queue()
    with patch.object(queue, "sent") as sent:
        sent.append.side_effect = lambda _: reasons(backend, "forget", chosen)
        assert reasons(backend, "retry", chosen, queue) == [None]
    if backend.rb_engine.store.traits.tombstones:
        assert backend.get_task_meta("t").status == "REVOKED"


def test_a_delete_drops_a_write_that_is_being_retried(opened):
    backend = opened("memory://")
    backend.mark_as_started("t")

    def delete(seconds):
        assert reasons(backend, "forget", seen(backend, "t")) == [None]

    with (
        inject_failures(backend, on="write"),
        patch.object(backend.rb_engine.hooks, "own_sleep", lambda: delete),
    ):
        assert not backend.mark_as_done("t")
    assert backend.get_task_meta("t").status == "REVOKED"


def test_a_queued_task_that_has_started_is_left_unless_it_was_given_by_id(opened):
    backend = opened("memory://")
    backend.store_result("t", None, "PENDING")
    chosen, operator = seen(backend, "t"), Operator(backend.rb_engine)
    backend.mark_as_started("t")
    assert reasons(backend, "cancel", chosen) == [f"{CHANGED}, to STARTED"]
    assert list(operator.cancel(chosen, even_if_changed=True)) == [("t", None)]


@pytest.mark.parametrize("edited_time", [2**62, 2**64 - 1])
def test_a_retry_stores_no_time_that_came_from_its_form(url_of, opened, edited_time):
    backend, queue = opened(url_of("sqlite"), final_states="SUCCESS"), Queue()
    backend.mark_as_failure("t", KeyError())
    edited = [each._replace(updated_at=edited_time) for each in seen(backend, "t")]
    assert reasons(backend, "retry", edited, queue) == [None]
    backend.store_result("t", 1, "PROGRESS")
    chosen = seen(backend, "t")
    backend.store_result("t", 2, "PROGRESS")
    assert reasons(backend, "cancel", chosen, queue) == [None]


def test_a_lost_reply_does_not_make_a_delete_fail(opened):
    backend = opened("memory://")
    backend.mark_as_done("t")
    chosen = seen(backend, "t")
    with inject_failures(backend, on="write", lose_reply=True):
        (outcome,) = Operator(backend.rb_engine).forget(chosen)
    assert outcome.reason is None or outcome.was_done_already


def test_a_second_delete_finds_the_task_gone_where_the_first_has_yet_to_expire():
    backend = Scanned()
    backend.mark_as_done("t")
    chosen = seen(backend, "t")
    with patch("time.time", return_value=time.time()):
        answers = [reasons(backend, "forget", chosen) for _ in range(2)]
    assert answers == [[None], ["it is gone already"]]


def test_a_delete_that_fails_says_so(opened):
    backend = opened("memory://")
    backend.mark_as_done("t")
    failing = inject_failures(backend, None, on="write")
    with failing, pytest.raises(BackendError, match=r"^could not delete 't': .*injected"):
        reasons(backend, "forget", seen(backend, "t"))


def test_a_delete_removes_an_offloaded_result_only_with_its_task(url_of, opened, tmp_path):
    folder = tmp_path / "objects"
    options = {"offload": str(folder), "offload_over": 2000, "final_states": "SUCCESS"}
    backend = opened(url_of("sqlite"), **options)
    for task_id in "deleted", "overtaken":
        backend.store_result(task_id, "x" * 3000, "PROGRESS")
    chosen = seen(backend, "deleted", "overtaken")
    with before_each_write(backend, partial(backend.mark_as_done, "overtaken", "y" * 3000)):
        assert reasons(backend, "forget", chosen) == [None, f"{CHANGED}, to SUCCESS"]
    assert backend.get_task_meta("overtaken").result == "y" * 3000
    assert not [each for each in folder.rglob("*-*") if b"deleted" in each.read_bytes()]


def test_a_damaged_record_can_be_deleted_on_a_redis_that_is_full(own_server, opened):
    server = own_server(Redis())
    backend = opened(server.url())
    backend.mark_as_done("whole")
    with server.client() as client:
        client.set("rb:task:damaged", "junk")
        client.config_set("maxmemory", 1)
        assert reasons(backend, "forget", seen(backend, "damaged", "whole")) == [None, None]
    assert [record.state for record in backend._read(["damaged", "whole"])] == [DELETED] * 2

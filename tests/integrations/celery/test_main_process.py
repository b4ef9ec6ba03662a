"""A main process's services, taken step by step, with a broker that refuses what it is told to."""

import gc
import json
import math
import random
import weakref
from base64 import b64decode, b64encode
from types import SimpleNamespace
from unittest.mock import ANY, patch

import pytest
from celery import Celery
from celery.app.task import Context
from celery.exceptions import WorkerLostError

from result_backends import BackendError
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import internal_id, new_token
from result_backends._runs import queued
from result_backends._runs.callers import run_now
from result_backends._runs.keeper import Keeper
from result_backends._runtime import clock
from result_backends._spool import attach_spool, entries
from result_backends._spool.folder import Folder
from result_backends._upkeep import unheard
from result_backends._upkeep.roster import Member, Roster
from result_backends.integrations.celery import copies, deliveries, lookout
from result_backends.integrations.celery.announcer import Announcer
from result_backends.integrations.celery.copies import Copier
from result_backends.integrations.celery.long_tasks import start_over
from result_backends.integrations.celery.monitor import Monitor
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.integrations.celery.sweeper import Sweeper
from result_backends.testing.contract.helpers import eventually
from tests.support.spools import no_background_replay

HOLDER = 7


class Arguments(list):
    """Unlike a list, it can have a weak reference."""


def nothing(*args):
    pass


class MainProcess:
    """Its monitor is behind, as in an outage."""

    def __init__(self, url):
        self.app = Celery(set_as_current=False, broker="memory://", backend=f"rb+{url}")
        self.task = self.app.task(name="task", shared=False)(nothing)
        self.backend, self.setup = self.app.backend, self.app.backend.rb_setup
        self.engine = self.setup.engine
        self.spool = attach_spool(self.engine, for_workers=True)
        self.running, self.relay = {}, Relay(self.app, self.setup)
        self.lookout = lookout.Lookout(self.setup, lambda: [(r, 0) for r in self.running.values()])
        self.monitor = Monitor(self.backend, "node", HOLDER, self.lookout)
        self.monitor.is_behind = lambda: True
        self.announcer = Announcer(self.backend, self.monitor, self.lookout)
        self.worker = SimpleNamespace(is_shutting_down=False)
        self.copier = self.new_copier()
        #: What the broker has taken, its limit in bytes, and how many messages it is yet to fail.
        self.bodies, self.limit, self.failures = [], math.inf, 0

    def new_copier(self):
        return Copier(self.worker, self.setup, self.relay)

    def publish(self, body):
        self.failures -= 1
        if is_taken := self.failures < 0 and len(json.dumps(body)) <= self.limit:
            self.bodies.append(body)
        return is_taken

    def sent(self, kind):
        return [item for body in self.bodies for item in body.get(kind, ())]

    def announced(self):
        members = [Member.from_list(json.loads(b["worker"])) for b in self.bodies if "worker" in b]
        return [task for member in members for task in member.tasks]

    def start(self, task_id, *args):
        request = self.running[task_id] = SimpleNamespace(
            task=self.task,
            request_dict={"id": task_id, "task": "task", "hostname": "node", "retries": 0},
            message=SimpleNamespace(headers={}, payload=(args, {}, {})),
            args=args,
            kwargs={},
            delivery_info={},
            content_type="json",
        )
        deliveries.receive(request, HOLDER)
        return request

    def spool_as_a_child(self, task_id, value=None):
        folder = self.spool.folder
        folder.outbox.add(folder.put([changes.state(self.engine, task_id, value, "SUCCESS")]))


@pytest.fixture
def main(url_of):
    with no_background_replay():
        main = MainProcess(url_of("sqlite"))
        with patch.object(Relay, "_publish", lambda relay, body: main.publish(body)):
            yield main
        main.running.clear()
        main.monitor.step()
        main.backend.store.close()


def noise(size):
    return random.Random(size).randbytes(size)


def test_an_entry_is_copied_once_however_many_workers_share_its_spool(main):
    main.spool_as_a_child("a")
    for copier in main.copier, main.copier, main.new_copier():
        copier.step()
    assert len(main.sent("entries")) == 1


def test_nothing_stays_of_an_entry_that_is_forgotten_or_delivered(main):
    for task_id in "ab":
        main.spool.put([changes.state(main.engine, task_id, None, "SUCCESS")])
    assert len(main.spool.folder.uncopied()) == 2
    main.spool.forget(["a"])
    main.spool.deliver()
    assert list(main.spool.folder.path.rglob("*.entry*")) == []


def test_at_a_shutdown_what_has_no_copy_never_waits_behind_what_has(main):
    def last_sent():
        return entries.load(b64decode(main.sent("entries")[-1][1])).record.task_id

    main.spool_as_a_child("copied")
    main.copier.step()
    main.worker.is_shutting_down = True
    with patch.object(copies, "_FOR_REPEATS", 0.0):
        for task_id in "before", "during":
            main.spool_as_a_child(task_id)
            assert (main.copier.step(), last_sent()) == (0.0, task_id)
    main.copier.close()
    assert (len(main.sent("entries")), last_sent()) == (4, "copied")


def test_no_look_lists_the_whole_spool(main):
    main.start("a")
    main.announcer.step()
    main.spool_as_a_child("a")
    main.running.clear()
    with patch.object(Folder, "_names") as names:
        for service in main.announcer, main.copier, main.announcer:
            service.step()
    assert (len(main.sent("entries")), len(main.sent("ends")), names.called) == (1, 1, False)


@pytest.mark.parametrize("is_same_store", [True, False])
def test_another_login_goes_by_the_main_process_if_a_child_never_reached_the_store(
    main, is_same_store
):
    folder = main.spool.folder
    assert not main.spool.may_deliver(entries.Owner("another"))
    own, folder.owner = folder.owner, entries.Owner("another")
    main.spool_as_a_child("a")
    parcels = list(main.spool.parcels_of(folder.uncopied()))
    folder.owner, sender = own, entries.Owner("another", own.identity if is_same_store else "0")
    assert main.spool.receive(parcels, sender) == is_same_store
    assert main.backend.store.get_task_meta("a").ready == is_same_store


def test_a_large_entry_that_the_broker_fails_once_is_offered_again(main):
    main.spool_as_a_child("a", noise(600_000))
    main.failures = 1
    eventually(lambda: main.copier.step() and main.sent("entries"))


def test_an_entry_past_the_brokers_limit_holds_back_no_other_in_its_batch(main):
    main.limit = 100_000
    for task_id, size in enumerate([1, 200_000, 2, 3]):
        main.spool_as_a_child(str(task_id), noise(size))
    main.copier.step()
    assert len(main.sent("entries")) == 3


def test_a_start_past_the_brokers_limit_goes_without_its_arguments(main):
    main.limit = 100_000
    main.start("large", b64encode(noise(200_000)).decode())
    main.start("small")
    main.announcer.step()
    assert [task.task_id for task in main.announced()] == ["small"]
    eventually(lambda: main.announcer.step() and len(main.announced()) == 2)


def test_an_end_follows_its_outcome_even_just_after_the_spool_was_listed(main):
    main.start("a")
    main.announcer.step()
    with patch("result_backends._spool.forgetting.LISTING_SHARE", 1e-9):
        assert not main.spool.would_lose("a")
    main.spool_as_a_child("a")
    main.running.clear()
    main.announcer.step()
    assert not main.sent("ends")
    main.copier.step()
    main.announcer.step()
    assert main.sent("ends") == [("a", ANY, True)]


def test_ended_tasks_keep_no_arguments_and_only_so_many_leases(main, monkeypatch):
    monkeypatch.setattr(lookout, "MOST_WAITING", 3)
    references = []
    with patch.object(Keeper, "_review", side_effect=BackendError("down")):
        for number in range(10):
            references.append(weakref.ref(main.start(str(number), Arguments()).args[0]))
            main.lookout.look()
            main.running.clear()
            main.lookout.look()
            main.lookout.close_runs()
        gc.collect()
        assert not any(reference() is not None for reference in references)
        assert len(main.engine.service(Keeper).get()._leases) == 3


@pytest.mark.parametrize("is_sent_since", [False, True])
def test_a_dead_workers_start_does_not_replace_a_later_sending(main, is_sent_since):
    def send():
        main.engine.write(
            queued.pending(main.engine, "a", "task", new_token(), {}), "store_pending"
        )

    if not is_sent_since:  # as before a redelivery, which has a series of its own
        send()
    main.start("a")
    main.announcer.step()
    main.lookout.tasks()[0].run.lease.drop()
    announced_at = clock.now()
    eventually(lambda: clock.now() > announced_at)
    if is_sent_since:
        send()
    assert main.relay._note_runs(main.bodies[0])
    unheard.store_starts(main.engine, main.announced())
    assert main.backend.store.get_task_meta("a").status == (
        "PENDING" if is_sent_since else "STARTED"
    )


def test_a_lost_child_leaves_a_cancellation_that_cannot_be_read(main):
    request = Context(main.start("a").request_dict, args=(), kwargs={})
    main.backend.store.mark_as_revoked("a")
    with patch.object(CeleryRun, "read_head", return_value=None) as read_head:
        main.backend.mark_as_failure("a", WorkerLostError(), request=request)
    assert (read_head.called, main.backend.store.get_task_meta("a").status) == (True, "REVOKED")


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_start_that_lands_after_its_worker_was_swept_is_failed_by_the_next_sweep(main, is_listed):
    engine, store = main.engine, main.backend.store
    request = main.start("a")
    request.message.payload[2]["chain"] = [main.task.s().set(task_id="b")]
    main.monitor.member = main.monitor.member._replace(process="")
    main.lookout.look()
    (task,) = main.lookout.tasks()
    with patch("result_backends.integrations.celery.monitor.start_over", return_value=None):
        main.monitor.step()
    late = start_over(task.run, None)
    task.run.lease.drop()
    if not is_listed:
        main.running.clear()
        assert main.monitor._roster.store_own(main.monitor.member)
    engine.delete_stored([internal_id("alive", str(HOLDER))], "forget")

    sweeper, roster = Sweeper(main.backend, 8, main.relay, lambda _: set()), Roster(engine, 60)

    def sweep_after(seconds):
        sweeper.step()
        sweeper._silent_since[HOLDER] -= seconds
        sweeper.step()

    sweep_after(30)
    assert (roster.silent()[HOLDER].sweeps, store.get_task_meta("a").exists) == (1, False)
    assert engine.write(late, "store_result")
    sweep_after(120)
    assert [meta.error_type for meta in store.get_many(["a", "b"]).values()] == ["TaskStuck"] * 2
    assert not roster.silent()


@pytest.mark.parametrize("write", ["progress", "start"])
def test_of_the_writes_that_follow_a_forget_only_a_living_workers_is_stored(main, write):
    engine, store = main.engine, main.backend.store
    request = Context(main.start("a").request_dict, called_directly=False)
    run = CeleryRun(engine, main.setup, request, deliveries.delivery_of(request))
    run.acks_late = True
    with patch.object(Engine, "write", return_value=True) as on_its_way:
        run_now(run.progress(1))
    late = on_its_way.call_args.args[0] if write == "progress" else start_over(run, None)
    store.mark_as_done("a", "its redelivery's")
    store.forget("a")
    assert not engine.write(late, "store_result")
    if write == "progress":
        assert run_now(run.progress(2))
    else:
        main.monitor.step()
        main.monitor.step()
    assert store.get_task_meta("a").status == "STARTED"


def test_an_apps_dead_worker_is_left_to_that_apps_workers(main):
    roster = Roster(main.engine, 60)
    assert roster.store_own(Member(9, 60, "node", "", app="another"))
    assert roster.enrol(9)
    assert roster.take_turn("another", 10, 60)
    sweeper = Sweeper(main.backend, 8, main.relay, lambda _: set())
    sweeper.step()
    sweeper._silent_since[9] -= 600
    sweeper.step()
    assert roster.silent()[9].sweeps == 0

"""Faults to put into the library, which prove that the simulation can find them."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from result_backends._actions import reruns
from result_backends._actions.actions import Operator
from result_backends._engine import changes
from result_backends._engine.layers.offload import Offload
from result_backends._engine.layers.tiers import Tiers
from result_backends._engine.layers.timing import Timing
from result_backends._engine.options import DEFAULT_OPTIONS
from result_backends._engine.store import Skew
from result_backends._journal import steps
from result_backends._model import Change, RunInfo, change
from result_backends._runs import once
from result_backends._runs.leases import SignOfLife
from result_backends._runs.run import Run
from result_backends._runs.steps import Steps
from result_backends._spool import order, replay
from result_backends._spool.folder import Folder
from result_backends._spool.service import Spool
from result_backends.errors import BackendError
from result_backends.integrations.celery import aftermath, deliveries, rerunning, sequels
from result_backends.integrations.celery.chords import Chord
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.running import Running
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.stores import memory
from result_backends.stores.memory import MemoryBackend
from tests.simulation import fleet_workers

_ALL_FINAL = "SUCCESS", "FAILURE", "REVOKED"


class Mutant(NamedTuple):
    #: Given pytest's ``monkeypatch``, put the fault in.
    apply: Callable
    #: The pattern of the violation that it must lead to.
    violation: str
    #: The features that it needs. All others, and all the moves, are random.
    features: dict


MUTANTS = {}


def _leads_to(violation, **features):
    def register(apply):
        MUTANTS[apply.__name__] = Mutant(apply, violation, features)
        return apply

    return register


@_leads_to(
    "attempt-order: RETRY of celery run replaced FAILURE",
    runners=("celery",),
    final_states=("SUCCESS",),
)
def attempts_have_no_order(patch):
    is_late = RunInfo.comes_too_late
    patch.setattr(RunInfo, "comes_too_late", lambda a, b: a.id == b.id and is_late(a, b))


@_leads_to(
    "run-order: STARTED of .* replaced FAILURE", runners=("tracker",), final_states=("SUCCESS",)
)
def a_runs_writes_have_no_order(patch):
    is_late = RunInfo.comes_too_late
    patch.setattr(RunInfo, "comes_too_late", lambda a, b: a.id != b.id and is_late(a, b))


@_leads_to("stuck: spooled", runners=("plain", "tracker"), spool="named", final_states=_ALL_FINAL)
def a_sweep_has_the_last_word(patch):
    patch.setattr(Spool, "deliver", lambda spool: None)
    patch.setattr(Change, "is_outcome", False)


@_leads_to(
    "recreated: spooled .* replaced STARTED of claim", runners=("plain", "claim"), spool="named"
)
def a_spooled_outcome_lands_on_any_record(patch):
    def only_the_guard(change, head, evidence):
        return None if change.apply(head) else "the guard refuses it"

    forget_leaves_the_spool(patch)
    patch.setattr(replay, "why_too_late", only_the_guard)


@_leads_to("forget: spooled", runners=("plain",), spool="named")
def forget_leaves_the_spool(patch):
    patch.setattr(Spool, "forget", lambda spool, task_ids: None)


@_leads_to("once: .* over (?!None)", runners=("tracker",), final_states=("SUCCESS",), expires=None)
def a_record_remembers_one_run(patch):
    patch.setattr(change, "displaced", lambda new, stored: "")


@_leads_to("once: .* over None", runners=("plain", "tracker"), expires=None)
def forget_leaves_no_tombstone(patch):
    patch.setattr(MemoryBackend, "_tombstones", False)


@_leads_to("arrives: spooled", runners=("plain",), spool="named", skews=(-3, 3, 2, 0))
def writers_go_by_their_own_clocks(patch):
    patch.setattr(Timing, "skew", lambda *args, **kwargs: Skew(0, 0))


@_leads_to("own forget: ", runners=("plain",), expires=None)
def a_tombstone_names_no_unanswered_write(patch):
    patch.setattr(changes, "refusing", lambda deletion, tokens: deletion)


@_leads_to(
    "arrives: spooled .* over PENDING",
    runners=("plain",),
    spool="named",
    expires=None,
    final_states=_ALL_FINAL,
)
def a_late_pending_is_a_new_use(patch):
    patch.setattr(order, "_is_senders_note", lambda change, head: False)


@_leads_to("purge: another store's", switches=("offload",))
def stores_at_one_address_share_a_folder(patch):
    folder = Offload._folder
    patch.setattr(Offload, "_folder", lambda offload, identity: folder(offload, ""))


@_leads_to("read: .* outlived a write that expired", runners=("plain",), switches=("tiers",))
def a_hot_copy_stays_unless_it_is_replaced(patch):
    copy = Tiers._copy
    patch.setattr(Tiers, "_copy", lambda tiers, new, at, stale=(): copy(tiers, new, at))


@_leads_to("expiry: .*alive", runners=("claim",), expires=None)
def a_sign_of_life_never_expires(patch):
    internal = changes.internal

    def for_ever(record_id, state, payload, ttl, **options):
        return internal(record_id, state, payload, None if state == " alive" else ttl, **options)

    patch.setattr(changes, "internal", for_ever)


@_leads_to("fence: ", runners=("claim",))
def a_claim_has_no_fence(patch):
    patch.setattr(Run, "fence", None)


@_leads_to("healthy: TaskStuck", runners=("claim",))
def no_lease_is_renewed(patch):
    patch.setattr(SignOfLife, "write", lambda *args: None)


@_leads_to("final: ", runners=("plain",), final_states=_ALL_FINAL)
def no_state_is_final(patch):
    apply = Change.apply
    patch.setattr(Change, "apply", lambda new, old: apply(new._replace(never=frozenset()), old))


@_leads_to("arrives: the outcome of .* never arrived", runners=("plain",), spool="named")
def the_spool_writes_nothing(patch):
    patch.setattr(Spool, "put", lambda spool, changes: None)


@_leads_to("action: ", runners=("tracker",))
def an_action_takes_whatever_is_there(patch):
    patch.setattr(Operator, "_changed", lambda *args: set())


def _in_steps_leads_to(violation, runner="claim", final_states=("SUCCESS",)):
    return _leads_to(violation, resumes=True, runners=(runner,), final_states=final_states)


@_in_steps_leads_to("step replay: ")
def no_run_reads_the_steps(patch):
    patch.setattr(Steps, "_read", lambda *args: {})


@_in_steps_leads_to("step replay: ")
def a_step_in_doubt_counts_as_absent(patch):
    find = memory._Tables.find_step
    patch.setattr(memory._Tables, "find_step", lambda *args: (find(*args)[0], None))


@_in_steps_leads_to("step end: .* outlived a forget", "tracker")
def any_record_will_do_for_a_step(patch):
    patch.setattr(
        Steps, "_read_head", lambda self: self._run.standing.read("step", DEFAULT_OPTIONS)
    )


@_in_steps_leads_to("step value: ", "tracker")
def the_last_value_of_a_step_wins(patch):
    add = memory._Tables.add_step

    def overwrite(tables, record, step):
        tables.remove_steps(record, [step.key])
        return add(tables, record, step)

    patch.setattr(memory._Tables, "add_step", overwrite)


@_in_steps_leads_to("step stored: ")
def a_step_is_done_though_the_store_fails(patch):
    def add(engine, record, step, add=steps.add):
        with suppress(BackendError):
            return add(engine, record, step) or step.data
        return step.data

    patch.setattr(steps, "add", add)


@_in_steps_leads_to("step fence: ")
def a_step_has_no_fence(patch):
    add = steps.add
    patch.setattr(steps, "add", lambda *args: add(*args[:-1], args[-1]._replace(if_run=None)))


@_in_steps_leads_to("step end: steps outlived a forget")
def forget_leaves_the_steps(patch):
    def write(tables, change, write=memory._Tables.write):
        logs, is_accepted = dict(tables.logs), write(tables, change)
        tables.logs = logs | tables.logs
        return is_accepted

    patch.setattr(memory._Tables, "write", write)


@_leads_to("step end: .* of an earlier use", resumes=True, runners=("claim",), expires=20)
def steps_belong_to_an_id(patch):
    def log(tables, record):
        return tables.logs.get(record.task_id) or memory._Log(record.first_token)

    patch.setattr(memory._Tables, "_log", log)


@_in_steps_leads_to("step end: .* of an earlier use", final_states=())
def a_success_leaves_its_steps_to_the_next_use(patch):
    patch.setattr("result_backends._runs.steps._ends_a_use", lambda change: False)


@_in_steps_leads_to("key value: .* second value", "once", ())
def a_value_gives_way_to_the_next_call(patch):
    patch.setattr(once, "_FINAL", frozenset())
    patch.setattr(once, "_OPTIONS", once.CallOptions(final_states=frozenset()))


@_in_steps_leads_to("key fence: .* which was refused", "once")
def a_runner_keeps_its_late_value(patch):
    async def store(call, run, state, value, store=once._Call._store):
        stored = await store(call, run, state, value)
        return stored or (state == "SUCCESS" and run.prepare(state, value)().record)

    patch.setattr(once._Call, "_store", store)


@_in_steps_leads_to("key call: ", "once")
def each_claim_runs_the_function(patch):
    def run_over(call, old, run_over=once._Call._run_over):
        call._outcome = None
        return run_over(call, old)

    patch.setattr(once._Call, "_run_over", run_over)


@_in_steps_leads_to("key error: ", "once")
def a_failure_stays(patch):
    patch.setattr(once, "_FINAL", frozenset(_ALL_FINAL))


@_in_steps_leads_to("key conflict: ", "once")
def all_arguments_are_alike(patch):
    patch.setattr(once, "fingerprint", lambda *args: "alike")


def _in_a_fleet_leads_to(violation, *moves):
    """Some faults need several rare moves in a row, which come sooner where others are left out."""
    return _leads_to(violation, runners=("fleet",), moves=("send", "receive", "wait", *moves))


@_in_a_fleet_leads_to("healthy: a living task", "cut_off")
def the_broker_is_no_sign_of_life(patch):
    patch.setattr(fleet_workers.Worker, "_ask", lambda worker, members: set())
    a_start_in_an_outage_stays_unknown(patch)


@_in_a_fleet_leads_to("healthy: a task that is acknowledged late", "pause")
def no_lease_is_advisory(patch):
    receive = deliveries.receive
    patch.setattr(deliveries, "receive", lambda request, holder: receive(request, abs(holder)))


@_in_a_fleet_leads_to("ends: a later step", "kill")
def a_sweep_forgets_what_follows(patch):
    patch.setattr(aftermath, "see_to", lambda *args: True)


@_in_a_fleet_leads_to("arrives: an outcome was lost", "cut_off", "tell", "stop")
def a_spool_goes_with_its_disk(patch):
    patch.setattr(Relay, "send_entries", lambda *args: True)


@_in_a_fleet_leads_to("arrives: an outcome was lost", "cut_off", "tell", "kill")
def only_a_shutdown_saves_an_early_outcome(patch):
    patch.setattr(Folder, "uncopied", lambda folder: [])


@_in_a_fleet_leads_to("ends: ", "cut_off", "kill")
def a_start_in_an_outage_stays_unknown(patch):
    patch.setattr(Relay, "send_starts", lambda *args: True)


@_in_a_fleet_leads_to("cancel: a cancelled task started", "cancel")
def no_worker_asks_before_a_start(patch):
    patch.setattr(CeleryRun, "read_head", lambda *args, **kwargs: None)


@_in_a_fleet_leads_to("cancel: a step followed", "cancel", "tell")
def a_cancelled_step_sends_the_next(patch):
    patch.setattr(Running, "flags_for_next_step", lambda running: deliveries.RECORDED)


@_in_a_fleet_leads_to("resume: a task ran again", "tell", "rerun_twice")
def a_worker_runs_each_message_of_a_rerun(patch):
    patch.setattr(reruns, "is_the_one", lambda *args: True)


@_in_a_fleet_leads_to("resume: a task ran again", "kill_after_sending", "rerun")
def a_step_that_a_killed_run_has_sent_runs_too(patch):
    patch.setattr(sequels, "may_begin", lambda *args: True)


@_in_a_fleet_leads_to("(resume|ends): ", "tell", "rerun")
def a_rerun_reports_to_the_round_that_it_failed_in(patch):
    patch.setattr(rerunning, "sequels_in_later_round", dict)
    patch.setattr(Chord, "obstacle", lambda *args: None)

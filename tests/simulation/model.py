"""What the actors did and what the store accepted, and the rules that must hold between them.

The model orders writes by the world's true time, and knows their runs from the threads that made
them. It reads none of the fields by which the library itself orders them.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from result_backends import DecodeError
from tests.simulation.internals import FORGET_HOLDS_FOR
from tests.simulation.network import ATTEMPT_TIMEOUT
from tests.simulation.world import Process

#: Each is also the id of a key of a function under ``once``.
TASK_IDS = tuple(f"job:{key}" for key in "abcdef")
LEASE = 6.0
_OUTCOMES = "SUCCESS", "FAILURE"
_READY = *_OUTCOMES, "REVOKED"
#: Seconds after its last hindrance by which a process must have renewed its leases.
RECOVERY = ATTEMPT_TIMEOUT + LEASE
#: Seconds after an outage of its own in which a sweeper fails nothing.
_GRACE = 2.0
#: How many other runs and forgets a record remembers a write for, at the least.
_RUNS_REMEMBERED = 5
#: How many of its process's unanswered writes a tombstone names.
_WRITES_NAMED = 4
#: Seconds within which no clock tells two machines' writes apart.
_SAME_MOMENT = 0.0021

RULES = {
    "final": "A final state never changes, but for an outcome over a sweep's TaskStuck.",
    "arrives": "An acknowledged outcome arrives, unless something that outranks it is there.",
    "run-order": "No write of a run replaces a later write of that run.",
    "attempt-order": "No write of an earlier attempt replaces one of a later attempt.",
    "stuck": "A task's own outcome replaces a sweep's TaskStuck, unless its run had a claim.",
    "once": "No write lands again once it has been replaced or deleted.",
    "forget": "No spooled outcome lands after a forget that was made later.",
    "own forget": "No write that a process has sent lands after that process's later delete.",
    "delete": "No copy or retry of a delete removes a record that was created after it had landed.",
    "recreated": "A spooled outcome never lands on a later use of its id.",
    "fence": "A run that has lost its claim never writes.",
    "healthy": "A healthy run is never failed, taken over or cancelled.",
    "outage": "A sweep fails nothing just after an outage.",
    "action": "An operator's action changes only what was shown, and sends a task only once.",
    "resume": "A resumed workflow goes on to its end, with every value, and repeats no success.",
    "upkeep": "A write for a lease changes neither the state nor the result.",
    "purge": "A purge deletes no object of another store.",
    "search": "A search equals a filtered scan.",
    "read": "Once all is quiet, every process reads what the store last accepted.",
    "expiry": "Nothing is left after expiry, or after forget where nothing expires.",
    "cancel": "A cancelled task never starts, nor do its later steps, if the store can be asked.",
    "ends": "Every task of a workflow ends, whichever workers die.",
    "view": "Celery sees no STARTED that it has not asked for.",
    "sender": "A sender never waits for the store.",
    "step replay": "A stored step is never called again while its task's record lasts.",
    "step value": "All attempts get one value for a step.",
    "step stored": "A step that was not stored never counts as done.",
    "step fence": "A run that has lost its claim stores no step.",
    "step end": "Nothing of a task's steps is left after a forget, expiry or the end of a use.",
    "key value": "A caller of a key gets the one value that its record had during the call.",
    "key error": "A caller of a key gets no error from before its call.",
    "key fence": "A runner's late value reaches nobody once another has run.",
    "key call": "One call runs the function at most once.",
    "key conflict": "Other arguments get KeyConflict while the record lasts, and no others do.",
    "crash": "No thread raises an unexpected error, or hangs.",
}
#: What the library cannot promise. The model lets these cases pass, and counts them.
EXCUSES = {
    "plain retry": "A plain call's retry stored its unfinished state again, over another's write.",
    "plain order": "A plain call's unfinished state landed late, after the call had not succeeded.",
    "plain action": "An action took a plain call's write for progress of the run that was shown.",
    "same moment": "A spooled outcome was made within 2 ms of the write that it was judged by.",
    "late start": "A spooled outcome landed on a newer record, on which its own run had started.",
    "expired since": "A late write landed after the record or the tombstone that knew it expired.",
    "many runs": "A write landed again after more runs and forgets than a record remembers.",
    "many writes": "A write landed after its process had sent more than a tombstone names.",
    "repeated": "A write that landed again, with one of those excuses, broke another rule too.",
    "unknown run": "A worker died before the store knew of it, its task's start or its task's end.",
    "expired": "An outcome's lifetime ended before it could be delivered.",
    "late delete": "A hot tier kept its copy, having heard nothing of a delete that landed late.",
    "gone anyway": "An operator's unanswered delete counted as done, as its record had gone.",
    "skewed expiry": "A run took its record's expiry for a forget, by its writer's wrong clock.",
    "raced step": "A step was called again, as another run stored it after this one had looked.",
    "unnoticed forget": "A run with no claim took a forget for an expiry, and stored its step.",
    "second claim": "A runner stored its late value under a new claim, as its successor had none.",
    "skew in tier": "A hot copy outlived its record, as it expires by its writers' clocks.",
}


class Violation(NamedTuple):
    rule: str
    text: str

    def __str__(self):
        return f"{self.rule}: {self.text}"


@dataclass(eq=False)
class Act:
    """One thing that a process does, such as a sweep, or a run of a task."""

    name: str
    kind: str
    process: Process
    task_id: str | None
    began_at: float
    #: For an operator's action: the write that the operator was shown.
    seen: "Write | None" = None


@dataclass(eq=False)
class Run(Act):
    """One delivery of a task to a worker."""

    #: The same for the runs that one sending and its retries lead to.
    series: object = field(default_factory=object)
    attempt: int = 1
    #: For a main process's report: the run whose process has died.
    child: "Run | None" = None
    claims: bool = False
    leased: bool = False
    #: When its function began, and when that returned a value or raised its last error.
    entered_at: float = math.inf
    outcome_at: float = math.inf
    ended: bool = False
    #: Whether a step has told it that it has lost its task.
    was_stopped: bool = False
    #: When the call that stores its outcome returned.
    acknowledged_at: float = math.inf
    #: Whether its outcome has landed, or was refused or dropped for a good reason.
    accounted_for: bool = False
    #: The rule and the words for the last refusal of its outcome that had no good reason.
    refusal: tuple[str, str] | None = None
    #: Whether anything has happened to its record that may tell it to stop.
    disturbed: bool = False
    #: When its own process first forgot its id, after the acknowledgement.
    forgotten_at: float = math.inf


@dataclass(eq=False)
class Write:
    act: Act | None
    state: str
    made_at: float
    #: The same moment, by its maker's clock.
    reading: int
    #: The run whose write this one replaced.
    replaced: Run | None = None
    #: The live runs of the process whose heartbeat last rewrote this write's record.
    kept_by: tuple[Run, ...] = ()
    #: When the copy that last reached the store was sent, and when its sender had last found the
    #: store down by then.
    sent_at: float = -math.inf
    turned_away_at: float = -math.inf
    #: How often an operator has sent its task again.
    retried: int = 0
    #: Its place in its id's history, once the store has accepted it.
    place: int | None = None
    #: Whether it has landed more than once, for which there was an excuse.
    is_repeated: bool = False

    @property
    def run(self):
        return self.act if isinstance(self.act, Run) else None

    @property
    def is_outcome(self):
        return bool(self.run) and self.state in _OUTCOMES

    @property
    def is_stuck(self):
        return bool(self.act) and self.act.kind == "sweep"

    @property
    def is_provisional(self):
        return self.is_stuck and not (self.replaced and self.replaced.claims)

    def __str__(self):
        state = "TaskStuck" if self.is_stuck else self.state
        return f"{state} of {self.act.name if self.act else 'a background thread'}"


@dataclass(eq=False)
class Copy:
    """One sending of a write."""

    write: Write
    #: The last delete that its own process sent after it, and that the store accepted.
    deleted_by: "Copy | None" = None


def _label(sent):
    return "delete" if sent.deletes else "upkeep" if sent.is_upkeep else sent.state


def _why_close(one, other):
    return "same moment" if abs(one.made_at - other.made_at) < _SAME_MOMENT else None


def _sent_before(delete, copies):
    """Return the copies of the writes that had left a process when this delete first did."""
    before = itertools.takewhile(lambda c: not delete.act or c.write.act is not delete.act, copies)
    writes = {copy.write for copy in before}
    return [copy for copy in copies if copy.write in writes]


def _is_running(*writes):
    return all(write.state not in (*_READY, "PENDING") for write in writes)


class Model:
    def __init__(self, world, network, features, log):
        self._world, self._network, self._features, self._log = world, network, features, log
        self._expires = features.expires or math.inf
        self.runs = []
        #: By task id: the last write that the store accepted, and all since the record was made.
        self.stored, self._accepted_writes = {}, {}
        self._writes, self._deleted_late = {}, set()
        #: By task id: all that has landed, through any number of records. None is an expiry.
        self._history = defaultdict(list)
        #: By task id: the last delete, and when its tombstone expires.
        self._deletes, self._tombstone_ends = {}, {}
        #: By act: the first of its deletes that has landed.
        self._first_deletes = {}
        #: By process and task id: the copies that have been sent, in order.
        self._copies = defaultdict(list)
        self._numbers = itertools.count(1)
        self.violations = []
        #: How often each rule has met a case that it applies to.
        self.checked = Counter()
        self.excused = Counter()

    def check(self, rule, holds, text, excuse=None):
        """Report a violation unless the rule holds, or one of ``EXCUSES`` is given."""
        self.checked[rule] += 1
        if not holds and excuse:
            self._excuse(excuse, text)
        elif not holds:
            self.violations.append(Violation(rule, text))
            self._log("VIOLATION", self.violations[-1])

    def _excuse(self, excuse, text):
        self.excused[excuse] += 1
        self._log("excused", f"{excuse}: {text}")

    # What the actors do.

    def new_act(self, kind, process, task_id=None, seen=None):
        return Act(f"{process.name}'s {kind}", kind, process, task_id, self._world.time, seen)

    def new_run(self, kind, process, task_id, **fields):
        name = f"{kind} run {next(self._numbers)}"
        run = Run(name, kind, process, task_id, self._world.time, **fields)
        if old := self.stored.get(task_id):  # a task that has ended tells any later run to stop
            run.disturbed = old.state == "REVOKED" or self._is_final(old)
        self.runs.append(run)
        return run

    def is_ready(self, task_id):
        return task_id in self.stored and self.stored[task_id].state in _READY

    def _is_final(self, write):
        return write.state in self._features.final_states and not write.is_provisional

    def holds_record(self, run):
        return run.task_id in self.stored and self.stored[run.task_id].run is run

    def forgetting(self, act):
        """Hear that a forget begins, which may drop its process's spooled outcomes."""
        for run in self._runs_forgotten_by(act):
            run.accounted_for |= run.outcome_at < math.inf

    def forgot(self, act):
        self.forgetting(act)
        for run in self._runs_forgotten_by(act):
            if run.acknowledged_at <= act.began_at:
                run.forgotten_at = min(run.forgotten_at, self._world.time)

    def _runs_forgotten_by(self, act):
        return [run for run in self._runs_of(act.task_id) if run.process.name == act.process.name]

    def _runs_of(self, task_id):
        return [run for run in self.runs if run.task_id == task_id]

    def _leased_runs(self, process, task_id):
        runs = self._runs_of(task_id)
        return tuple(run for run in runs if run.process is process and run.leased and not run.ended)

    def sent(self, act):
        """Hear that a message has gone to the broker."""
        if act.kind == "retry action":
            act.seen.retried += 1
            self.check("action", act.seen.retried == 1, f"{act.seen} was retried twice")

    def looked(self, run, cancelled):
        """Hear what a run has learnt from ``cancelled``."""
        expired = not self._is_healthy(run, run.began_at) and run.claims
        if not (run.disturbed or expired):
            is_gone = None in self._history[run.task_id][-2:] and any(self._features.skews)
            text = f"{run.name} was told to stop, for no reason"
            self.check("healthy", not cancelled, text, is_gone and "skewed expiry")

    def swept(self, act):
        """Count the healthy runs that a sweep has passed over."""
        running = [run for run in self.runs if run.leased and not run.ended]
        self.checked["healthy"] += sum(
            self.holds_record(run) and self._is_healthy(run, act.began_at) for run in running
        )

    # What the store does.

    def describe(self, batch):
        tasks = [sent for sent in batch if sent.task_id in TASK_IDS]
        labels = [f"{_label(sent)} for {sent.task_id}" for sent in tasks]
        return ", ".join(labels) or "internal write"

    def sending(self, batch, thread, apply, content_of):
        """Hear that a batch leaves a thread. Return what applies it, and judges the result.

        ``content_of`` gives a record's state and payload, or None if it is absent.
        """
        sent_at, turned_away_at = self._world.time, thread.process.turned_away_at
        writes = {i: self._write_of(s) for i, s in enumerate(batch) if s.task_id in TASK_IDS}
        copies = {index: Copy(write) for index, write in writes.items()}
        earlier = {
            index: _sent_before(write, self._copies[thread.process, batch[index].task_id])
            for index, write in writes.items()
            if batch[index].deletes
        }
        heartbeats = {i: self._leased_runs(thread.process, batch[i].task_id) for i in writes}
        for index, copy in copies.items():
            self._copies[thread.process, batch[index].task_id].append(copy)

        def land():
            before = {index: content_of(batch[index].task_id) for index in writes}
            for index in writes:
                if before[index] is None:
                    self._found_absent(batch[index].task_id)
            accepted = apply()
            for index, write in writes.items():
                sent, task_id = batch[index], batch[index].task_id
                write.sent_at, write.turned_away_at = sent_at, turned_away_at
                spooled_at = sent_at if write.is_outcome and thread.act is not write.act else None
                after = content_of(task_id)
                if sent.is_upkeep:
                    self.check("upkeep", after in (before[index], None), f"{task_id} was changed")
                    if accepted[index]:
                        self._log("stored", f"{task_id}: upkeep by {thread.process.name}")
                        self._history[task_id].append(write)
                        if stored := self.stored.get(task_id):
                            stored.kept_by = heartbeats[index]
                elif not accepted[index]:
                    # A replay that finds the record changed judges its entry again.
                    if spooled_at is None and not sent.deletes:
                        self._refused(task_id, write)
                elif sent.deletes:
                    self._check_action(self.stored.get(task_id), write)
                    self._deleted_by(task_id, write)
                    for copy in earlier[index]:
                        copy.deleted_by = copies[index]
                elif write is not self.stored.get(task_id):
                    self._check_own_forget(thread.process, task_id, copies[index])
                    self._accepted(task_id, write, spooled_at)
                    if after is None:
                        self._found_absent(task_id)
                        self.deleted([task_id])
            return accepted

        return land

    def sending_step(self, task_id, thread, apply):
        """Hear that a step leaves a thread. Return what applies it, and judges the result."""
        raise NotImplementedError("only the runs of resuming.py take steps")

    def _check_own_forget(self, process, task_id, copy):
        excuse = None
        if delete := copy.deleted_by:
            sent = self._copies[process, task_id]
            between = {each.write for each in sent[sent.index(copy) : sent.index(delete)]}
            is_crowded_out = len(between) > _WRITES_NAMED
            excuse = self._why_unknown(task_id, delete.write) or (is_crowded_out and "many writes")
        self.check("own forget", not delete, f"{copy.write} outlived its process's delete", excuse)

    def dropped(self, sent):
        """Hear that a replay has dropped an entry, as too late for the record that is there."""
        self._refused(sent.task_id, self._write_of(sent), is_spooled=True)

    def _write_of(self, sent):
        if sent.is_upkeep:
            return Write(None, sent.state, self._world.time, sent.reading)
        if sent.token not in self._writes:
            act, made_at = self._world.readings.get(sent.reading, (None, self._world.time))
            self._writes[sent.token] = Write(act, sent.state, made_at, sent.reading)
        return self._writes[sent.token]

    def _found_absent(self, task_id):
        """Hear that an id has no record, and take note if that or its tombstone has expired."""
        tombstone_has_ended = self._tombstone_ends.get(task_id, math.inf) <= self._world.time
        if self.stored.pop(task_id, None) or tombstone_has_ended:
            self._history[task_id].append(None)
            self._tombstone_ends.pop(task_id, None)

    def _landed(self, task_id, write):
        write.place = len(self._history[task_id])
        self._history[task_id].append(write)
        self._tombstone_ends.pop(task_id, None)

    def _why_unknown(self, task_id, write):
        """Return why the store may no longer know that this write has landed, if it may not."""
        since = [] if write.place is None else self._history[task_id][write.place + 1 :]
        if None in since:
            return "expired since"
        if any(each.is_repeated for each in since):
            return "repeated"
        writers = itertools.groupby(each.act or each for each in since)
        return "many runs" if len(list(writers)) > _RUNS_REMEMBERED else None

    def _deleted_by(self, task_id, delete):
        old = self.stored.get(task_id)
        # A record that has come back is still the one that the delete was meant for.
        is_newer = old and delete.place is not None and not old.is_repeated
        self.check("delete", not is_newer, f"a late delete removed {old}")
        first = self._first_deletes.setdefault(delete.act or delete, delete)
        if first is not delete:
            excuse = self._why_unknown(task_id, first)
            self.check("delete", not old, f"a retry of a forget removed {old}", excuse)
        self._landed(task_id, delete)
        self._deletes[task_id] = delete
        if self._world.time > delete.sent_at + 0.01:
            self._deleted_late.add(task_id)
        self._tombstone_ends[task_id] = self._world.time + FORGET_HOLDS_FOR
        self.deleted([task_id])

    def deleted(self, task_ids):
        for task_id in set(task_ids) & set(TASK_IDS):
            self.stored.pop(task_id, None)
            for run in self._runs_of(task_id):
                run.disturbed = True

    def _accepted(self, task_id, new, spooled_at):
        old, run = self.stored.get(task_id), new.run
        words = f"{'spooled ' if spooled_at is not None else ''}{new}"
        self._log("stored", f"{task_id}: {words}")
        if run and run.claims and new.made_at > run.entered_at:
            self.check("fence", self.holds_record(run), f"{words} replaced {old}")
        if spooled_at is not None:
            self.check("forget", spooled_at < run.forgotten_at, f"{words} outlived a forget")
        if spooled_at is not None and old is None and (delete := self._deletes.get(task_id)):
            excuse = self._why_unknown(task_id, delete) or _why_close(delete, new)
            self.check("forget", delete.made_at < new.made_at, f"{words} outlived a forget", excuse)
        excuse = self._why_unknown(task_id, new)
        if not excuse and new.state not in _READY and not (run and run.kind != "plain"):
            excuse = "plain retry"
        self.check("once", new.place is None, f"{words} landed again, over {old}", excuse)
        new.is_repeated = new.place is not None
        self._landed(task_id, new)
        self._check_action(old, new)
        if old is None:
            self._accepted_writes[task_id] = []
        else:
            self._check_replacement(old, new, f"{words} replaced {old}")
            if spooled_at is not None:
                self._check_age(task_id, new, f"{words} replaced {old}")
        self._accepted_writes[task_id].append(new)
        new.replaced = old and old.run
        self.stored[task_id] = new
        if new.is_outcome:
            run.accounted_for = True
        for other in self._runs_of(task_id):
            other.disturbed |= other is not run

    def _check_age(self, task_id, outcome, text):
        """Check that a spooled outcome is not older than the present use of its id."""
        writes = self._accepted_writes[task_id]
        creator, run = writes[0], outcome.run
        has_own_write = any(write.run and write.run.series is run.series for write in writes)
        excuse = "late start" if has_own_write else _why_close(creator, outcome)
        is_newer = creator.made_at > outcome.made_at and creator.run is not run
        if [write.state for write in writes] == ["REVOKED"] and outcome.state == "SUCCESS":
            is_newer = False  # a cancellation is no new use of the id
        is_waiting = not writes[-1].run and writes[-1].state not in _READY
        if is_waiting and self._is_final(outcome) and "STARTED" not in [w.state for w in writes]:
            delete = self._deletes.get(task_id)  # without one, its sender may just have been slow
            is_newer = is_newer and delete and delete.made_at > outcome.made_at
            if is_newer:
                excuse = excuse or self._why_unknown(task_id, delete) or _why_close(delete, outcome)
        self.check("recreated", not is_newer, text, excuse)

    def _check_action(self, old, new):
        if not (new.act and new.act.kind.endswith("action")):
            return
        if new.act.kind == "forget action" and new.state == "REVOKED":
            was_in_doubt = not old and new.act.process.hindered_until >= new.act.began_at
            holds = new.act in self._first_deletes and not old
            self.check("action", holds, f"{new} replaced {old}", was_in_doubt and "gone anyway")
            return
        seen = new.act.seen
        holds, excuse = old is seen, None
        if old and seen and new.act.kind != "retry action" and _is_running(old, seen):
            runs = [write.run for write in (old, seen)]
            holds |= all(runs) and old.run.series is seen.run.series
            # The run that was shown still lives, and its heartbeat has taken the record back.
            holds |= seen.run in old.kept_by
            excuse = not all(run and run.kind != "plain" for run in runs) and "plain action"
        self.check("action", holds, f"{new.act.name} replaced {old}, having seen {seen}", excuse)

    def _check_replacement(self, old, new, text):
        if old.state in self._features.final_states:
            self.check("final", old.is_provisional and new.is_outcome, text)
        if new.is_outcome and self._is_own_stuck(old, new.run):
            self.checked["stuck"] += 1
        if old.run and new.run:
            is_plain = new.run.kind == "plain" and not new.is_outcome
            excuse = "repeated" if new.is_repeated else is_plain and "plain order"
            if old.run is new.run.child or old.run.child is new.run:
                own = old if new.run.child else new
                self.check("run-order", (own is new) == own.is_outcome, text, excuse)
            elif old.run is new.run:
                # A retry's PENDING only fills a gap, and in order it would have been refused.
                is_in_order = old.made_at < new.made_at or old.state == "PENDING"
                self.check("run-order", is_in_order, text, excuse)
            elif old.run.series is new.run.series:
                self.check("attempt-order", old.run.attempt < new.run.attempt, text, excuse)
        if new.is_stuck:
            self.check("outage", new.turned_away_at + _GRACE <= new.sent_at, text)
        takes_over = new.run and new.run.claims and new.run is not old.run
        if (new.is_stuck or takes_over) and old.run and old.run.leased:
            is_running = not old.run.ended and old.state not in _READY
            is_running &= old.run.claims or old.state != "RETRY"  # which waits in the queue
            is_healthy = is_running and self._is_healthy(old.run, new.act.began_at)
            self.check("healthy", not is_healthy, text)
            if new.is_stuck and is_running:
                could_renew_from = self._network.hindered_until(old.run.process)
                waited_from = max(new.act.began_at, new.turned_away_at)
                self.check("outage", could_renew_from > waited_from, f"{text}, which had no time")

    def _is_healthy(self, run, since):
        return self._network.hindered_until(run.process) + RECOVERY < since

    def _refused(self, task_id, write, is_spooled=False):
        words = f"spooled {write}" if is_spooled else str(write)
        old, run = self.stored.get(task_id), write.run
        if old and old.state in self._features.final_states:
            self.checked["final"] += 1
        if run and run.claims and write.made_at > run.entered_at and not self.holds_record(run):
            self.checked["fence"] += 1
            return
        if not write.is_outcome or old is write:
            return
        self._log("refused", f"{task_id}: {words}")
        text = f"{words} was refused over {old}"
        earlier = self._accepted_writes[task_id] if old else []
        if self._was_forgotten(task_id, write) or (old and self._outranks(earlier, write)):
            run.accounted_for = True
        else:
            run.refusal = "stuck" if old and old.is_provisional else "arrives", text

    def _was_forgotten(self, task_id, outcome):
        """Return whether a forget came after this outcome, or after a later write of its series."""
        if not (delete := self._deletes.get(task_id)):
            return False
        runs = [each for each in self._history[task_id][: delete.place] if each and each.run]
        own = [write for write in runs if write.run.series is outcome.run.series]
        return delete.made_at > outcome.made_at or any(self._supersedes(w, outcome) for w in own)

    def _is_own_stuck(self, old, run):
        victim = old.replaced if old.is_stuck else None
        is_own = victim and victim.series is run.series and victim.attempt <= run.attempt
        return bool(is_own) and not victim.claims

    def _outranks(self, writes, outcome):
        """Return whether a record's writes so far give a good reason to refuse this outcome."""
        first = writes[0]
        if self._is_final(writes[-1]):
            return True
        if outcome.run.child and writes[-1].state == "REVOKED":  # a loss hides no cancellation
            return True
        # Celery's PENDING names its sending. A plain one may be the outcome's own, stored late.
        is_waiting = all(not write.run and write.state == "PENDING" for write in writes)
        may_be_own = is_waiting and "celery" not in self._features.runners
        slack = FORGET_HOLDS_FOR / 2 if may_be_own and self._is_final(outcome) else 0
        if first.made_at > outcome.made_at + slack and first.run is not outcome.run:
            return True
        return any(self._supersedes(write, outcome) for write in writes)

    def _supersedes(self, write, outcome):
        run = outcome.run
        if write.run and write.run is run.child:
            return write.is_outcome
        if write.run and write.run.series is run.series:
            return (write.run.attempt, write.made_at) > (run.attempt, outcome.made_at) and (
                write.run.child is not run
            )
        is_a_rerun_or_an_end = write.run or (write.state in _READY and not write.is_provisional)
        return bool(is_a_rerun_or_an_end) and write.made_at > outcome.made_at

    # The end.

    def check_read(self, process, meta, exists):
        """Check what a process has read of a record. ``exists`` is False if that has expired."""
        write = self.stored.get(meta.task_id) if exists else None
        text = f"{process.name} read {meta.status}, and not {write}"
        holds = meta.exists and meta.status == write.state if write else not meta.exists
        excuse = self._why_stale(meta, exists)
        if holds and meta.status == "SUCCESS":
            try:
                holds = meta.result.strip() == write.act.name
            except DecodeError:
                holds, text = False, f"{process.name} found the offloaded result of {write} gone"
                excuse = "repeated" if write.is_repeated else excuse
        self.check("read", holds, text, excuse)

    def _why_stale(self, meta, exists):
        """Return the excuse of a hot tier that cannot know that its copy is out of date."""
        if "tiers" not in self._features.switches:
            return None
        if meta.task_id in self._deleted_late and meta.status == "SUCCESS":  # no other stays hot
            return "late delete"
        has_expired = not exists and self._world.time > self._expires
        # A write that lands late may have made a new record, of which no tier has heard.
        has_expired |= meta.status == "SUCCESS" and None in self._history[meta.task_id][-2:]
        return "skew in tier" if has_expired and any(self._features.skews) else None

    def _was_stopped(self, run):
        """Return whether a run has stopped when it was cancelled, or an operator has deleted it."""
        acts = [w.act for w in self._history[run.task_id] if w and w.act and w.state == "REVOKED"]
        if run.kind not in ("celery", "report"):
            return any(act.kind == "forget action" for act in acts)
        is_final = "REVOKED" in self._features.final_states  # so its own REVOKED is refused
        stored = self.stored.get(run.task_id)
        is_final |= bool(stored and stored.state in self._features.final_states)
        return any(is_final or act is run or act.kind == "forget action" for act in acts)

    def check_outcomes(self):
        """Check, once the spools are empty, that no acknowledged outcome is missing."""
        for run in self.runs:
            if run.acknowledged_at == math.inf:
                continue
            has_expired = run.outcome_at + self._expires < self._world.time
            was_fenced = run.claims and (run.disturbed or not self.holds_record(run))
            was_fenced |= run.kind != "plain" and self._was_stopped(run)
            rule, text = run.refusal or ("arrives", f"the outcome of {run.name} never arrived")
            excuse = has_expired and not run.refusal and "expired"
            self.check(rule, run.accounted_for or was_fenced, text, excuse)

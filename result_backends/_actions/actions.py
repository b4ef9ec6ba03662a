"""Retrying, cancelling and forgetting the tasks that an operator saw, each only if it is unchanged.

The store decides that, in the same step as the write. So an action may be submitted twice, or by
two operators at once, and it is still carried out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from result_backends._actions import reruns
from result_backends._actions.targets import (
    Action,
    Target,
    ended_states,
    has_only_progressed,
    may_still_run,
    named,
    target_of,
)
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, OMITTED, REVOKED, Change, Record, root_of
from result_backends._model.unsent import never_ran
from result_backends._runtime import clock
from result_backends._search.walking import batched
from result_backends._workflows import reading
from result_backends._workflows.reading import Causes
from result_backends.errors import BackendError, BackendStoreError, DecodeError, EncodeError
from result_backends.meta import TaskMeta

Sending = Callable[[], object]

UNKNOWN = "it is unknown or has expired"
#: How the reason starts for a task that was left because cancelling it would drop its ``extra``.
UNDECODABLE = "its record cannot be rewritten here"
_CHANGED = "it has changed meanwhile"
_ALREADY = {
    "retry": "it has been retried already",
    "cancel": "it has been cancelled already",
    "forget": "it is gone already",
}
ENDED = "it has ended in {}"
_BATCH = 100
#: After this many writes that progress has overtaken, the next one allows for more progress.
_EXACT_TRIES = 3
_MOST_TRIES = 50


class Refused(Exception):
    """Says why one task is left as it is."""


class BrokerError(BackendError):
    """Says that the broker has failed, so no further task is tried."""


class Broker(Protocol):
    """Stands for the task system, which does what a store cannot."""

    def connect(self, dry_run: bool) -> AbstractContextManager[Broker]:
        """Return the broker to use for one action. Raises ``BrokerError`` if it does not answer."""

    def sending(self, meta: TaskMeta) -> Sending:
        """Return what sends this failed task again. Either may raise ``Refused``."""


class ActionResult(NamedTuple):
    """Says what an action did with one task."""

    task_id: str
    #: Why nothing was done to the task, or None if the action was carried out.
    reason: str | None = None

    @property
    def was_done_already(self) -> bool:
        """Return whether the task is already as the action would leave it."""
        return self.reason in _ALREADY.values()


@dataclass
class Plan:
    """Holds the tasks that an action can take, and those that it cannot, for a confirmation."""

    targets: list[Target] = field(default_factory=list)
    left: list[ActionResult] = field(default_factory=list)


def _how_it_changed(action: Action, seen: Target, now: Target) -> str:
    if now.state is None:
        return _ALREADY[action] if action == "forget" else UNKNOWN
    if action == "cancel" and now.state == REVOKED:
        return _ALREADY[action]
    return _CHANGED if now.state == seen.state else f"{_CHANGED}, to {now.state}"


def keep_from_running(engine: Engine, deleted: Iterable[Record]) -> None:
    """Store a bare cancellation in the place of each deleted record whose task may still run."""
    heads = list(deleted)
    resent = reruns.since(engine, [target_of(engine, h) for h in heads if h.state == FAILURE])
    open_ones = [head for head in heads if may_still_run(engine, head) or head.task_id in resent]
    if open_ones:
        engine.write_many([changes.bare_cancellation(engine, head) for head in open_ones], "forget")


class Operator:
    """Carries out actions. Each yields a result for each target, in their order, as it goes."""

    def __init__(self, engine: Engine, broker: Broker | None = None, dry_run: bool = False) -> None:
        self._engine, self._broker, self.dry_run = engine, broker, dry_run
        #: The workflow that was last looked into, by its root.
        self._workflow: dict[str, Causes] = {}

    def plan(self, action: Action, targets: Sequence[Target]) -> Plan:
        """Try an action without changing anything."""
        by_id, plan = {target.task_id: target for target in targets}, Plan()
        for outcome in Operator(self._engine, self._broker, dry_run=True).act(action, targets):
            if outcome.reason is None:
                plan.targets.append(by_id[outcome.task_id])
            else:
                plan.left.append(outcome)
        return plan

    def act(self, action: Action, targets: Iterable[Target]) -> Iterator[ActionResult]:
        if action == "retry":
            return self.retry(targets)
        return self.cancel(targets) if action == "cancel" else self.forget(targets)

    def _connected(self) -> AbstractContextManager[Broker | None]:
        return self._broker.connect(self.dry_run) if self._broker else nullcontext()

    def retry(
        self, targets: Iterable[Target], per_second: float | None = None
    ) -> Iterator[ActionResult]:
        engine, due, self._workflow = self._engine, clock.monotonic(), {}
        with self._connected() as broker:
            for batch in batched(targets, _BATCH):
                failed = [target.task_id for target in batch if target.state == FAILURE]
                records = engine.read_many(failed, "retry", fresh=True) if broker else {}
                for target in batch:
                    try:
                        failure, send = self._sending(broker, target, records.get(target.task_id))
                        if not self.dry_run:
                            engine.sleep(max(0.0, due - clock.monotonic()))
                            due = clock.monotonic() + (1 / per_second if per_second else 0)
                            self._send_again(failure, send)
                    except Refused as refusal:
                        yield ActionResult(target.task_id, str(refusal))
                    else:
                        yield ActionResult(target.task_id)

    def _sending(
        self, broker: Broker | None, target: Target, record: Record | None
    ) -> tuple[Record, Sending]:
        """Return the failure and what sends it again, or raise ``Refused``."""
        if target.state != FAILURE:
            raise Refused(f"it is {target.state}, not FAILURE" if target.state else UNKNOWN)
        if broker is None:
            raise Refused("that needs the Celery app: start the command with -A yourapp")
        if FAILURE in self._engine.settings.final_states:
            raise Refused("FAILURE is among final_states, so a new result would be refused")
        if record is None or record.token != target.token:
            raise self._too_late(target)
        if never_ran(record):
            raise Refused(self._what_to_retry(record))
        return record, broker.sending(self._engine.meta(target.task_id, record))

    def _what_to_retry(self, step: Record) -> str:
        """Return why a step that has failed without running is left, and what to do instead."""
        if self._engine.store.search is None:
            return "it never ran. Retry the step that failed before it"
        if (root_id := root_of(step)) not in self._workflow:
            self._workflow = {root_id: Causes(reading.records(self._engine, step.task_id)[1])}
        if cause := self._workflow[root_id].of(step):
            return f"it never ran, because {cause.task_id} failed. Retry that task"
        return "it never ran, and no step before it is a FAILURE that could be retried"

    def _too_late(self, target: Target) -> Refused:
        (now,) = named(self._engine, [target.task_id])
        was_sent = reruns.was_sent(self._engine, target, now.state)
        return Refused(_ALREADY["retry"] if was_sent else _how_it_changed("retry", target, now))

    def _send_again(self, failure: Record, send: Sending) -> None:
        """Send a task, unless it has changed or another operator sends it. ``reruns`` says how."""
        engine, target = self._engine, target_of(self._engine, failure)
        while (receipt := reruns.take(engine, target)) == reruns.SENDING:
            engine.sleep(reruns.PAUSE)
        if receipt == reruns.SENT:
            raise Refused(_ALREADY["retry"])
        is_sent = False
        try:
            head = engine.read_head(target.task_id, "retry")
            if head and head.token == failure.token:
                send()
                is_sent = True
        finally:
            if not is_sent:
                with suppress(BackendError):  # it lapses soon
                    reruns.give_up(engine, target)
        if not is_sent:
            raise self._too_late(target)
        with suppress(BackendError):  # the task has been sent, and the report must say so
            reruns.requeue(engine, failure)
            reruns.confirm(engine, target)

    def cancel(
        self,
        targets: Iterable[Target],
        reason: str = "cancelled",
        even_if_unknown: bool = False,
        even_if_changed: bool = False,
    ) -> Iterator[ActionResult]:
        """Revoke tasks. ``even_if_changed`` is for those that nobody was shown."""
        revoking = partial(self._revoking, reason, even_if_unknown)
        for batch in batched(targets, _BATCH):
            yield from self._swap("cancel", batch, revoking, even_if_changed)

    def _revoking(self, reason: str, blind: bool, task_id: str, record: Record | None) -> Change:
        engine = self._engine
        if record is None:
            if not blind:
                raise Refused(UNKNOWN)
            return changes.state(engine, task_id, reason, REVOKED, if_absent=True)
        if record.state in ended_states(engine):
            raise Refused(ENDED.format(record.state))
        try:
            return changes.ending(engine, record, REVOKED, reason)
        except (DecodeError, EncodeError) as exc:
            raise Refused(f"{UNDECODABLE}: {exc}") from None

    def forget(self, targets: Iterable[Target]) -> Iterator[ActionResult]:
        """Delete tasks, and drop the writes that this process still has for them.

        Of a task that may still run, a bare cancellation stays.
        """
        for batch in batched(targets, _BATCH):
            heads: dict[str, Record] = {}
            try:
                outcomes = self._swap("forget", batch, partial(self._deleting, heads))
            except BackendStoreError as exc:  # its own words are of storing a state
                cause = str(exc).removeprefix(str(BackendStoreError(exc.task_id, exc.state)))
                raise BackendError(f"could not delete {exc.task_id!r}{cause}") from exc
            deleted = [outcome.task_id for outcome in outcomes if outcome.reason is None]
            if deleted and not self.dry_run:
                self._engine.drop_waiting_writes(deleted)
                keep_from_running(self._engine, [heads[task_id] for task_id in deleted])
            yield from outcomes

    def _deleting(self, heads: dict[str, Record], task_id: str, head: Record | None) -> Change:
        if head is None:
            raise Refused(UNKNOWN)
        heads[task_id] = head
        return changes.deleting(task_id, head, lasts=self._engine.store.traits.tombstones)

    def _swap(
        self,
        action: Action,
        targets: Sequence[Target],
        change_for: Callable[[str, Record | None], Change],
        even_if_changed: bool = False,
    ) -> list[ActionResult]:
        """Write a change over each unchanged target, unless ``change_for`` raises ``Refused``."""
        engine, reasons = self._engine, dict[str, str]()
        waiting = {target.task_id: target for target in targets}
        for tries in range(_MOST_TRIES):
            found = self._read(action, list(waiting))
            now = {k: target_of(engine, found[k]) if k in found else Target(k) for k in waiting}
            changed = set() if even_if_changed else self._changed(action, waiting, now)
            batch = {}
            for task_id, seen in waiting.items():
                try:
                    if task_id in changed:
                        raise Refused(_how_it_changed(action, seen, now[task_id]))
                    batch[task_id] = change_for(task_id, found.get(task_id))
                except Refused as refusal:
                    reasons[task_id] = str(refusal)
                    continue
                if tries >= _EXACT_TRIES and now[task_id].run:
                    batch[task_id] = changes.if_still_running(batch[task_id], found[task_id])
            if not (
                waiting := {task_id: waiting[task_id] for task_id in self._write(action, batch)}
            ):
                break
        reasons |= dict.fromkeys(waiting, "the store keeps refusing to change it")
        return [ActionResult(target.task_id, reasons.get(target.task_id)) for target in targets]

    def _read(self, action: Action, task_ids: list[str]) -> dict[str, Record]:
        """Return the heads, but the whole of each record whose extra a cancellation must keep."""
        engine, ended = self._engine, ended_states(self._engine)
        found = engine.read_many(task_ids, action, heads=True, fresh=True)
        large = [
            k for k, head in found.items() if head.payload == OMITTED and head.state not in ended
        ]
        if action != "cancel" or not large:
            return found
        small = {task_id: head for task_id, head in found.items() if task_id not in large}
        return small | engine.read_many(large, action, fresh=True)

    def _write(self, action: Action, batch: dict[str, Change]) -> list[str]:
        """Send the changes, and return the ids of those that the store refuses."""
        if self.dry_run or not batch:
            return []
        results = self._engine.write_many(list(batch.values()), action)
        return [task_id for task_id, result in zip(batch, results, strict=True) if not result]

    def _changed(self, action: Action, seen: dict[str, Target], now: dict[str, Target]) -> set[str]:
        """Return the ids that have changed by more than the progress of a run."""
        written = [t for k, t in seen.items() if (t.state, t.token) != (now[k].state, now[k].token)]
        progressed = [
            target
            for target in written
            if has_only_progressed(target, now[target.task_id])
            and (action == "cancel" or target.state == now[target.task_id].state)
        ]
        same_run = {t.task_id for t in progressed} - reruns.since(self._engine, progressed).keys()
        return {target.task_id for target in written} - same_run

"""Retrying, cancelling and forgetting the tasks that an operator saw, each only if it is unchanged.

The store decides that, in the same step as the write. So an action may be submitted twice, or by
two operators at once, and it is still carried out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from result_backends._actions import reruns
from result_backends._actions.results import (
    ENDED,
    UNDECODABLE,
    UNKNOWN,
    ActionResult,
    Refused,
    how_it_changed,
)
from result_backends._actions.retrying import Broker, Retrying
from result_backends._actions.targets import (
    Action,
    Target,
    ended_states,
    has_only_progressed,
    may_still_run,
    target_of,
)
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, OMITTED, REVOKED, Change, Record
from result_backends._runtime import clock
from result_backends._search.walking import batched
from result_backends.errors import BackendError, BackendStoreError, DecodeError, EncodeError

_BATCH = 100
#: After this many writes that progress has overtaken, the next one allows for more progress.
_EXACT_TRIES = 3
_MOST_TRIES = 50


@dataclass
class Plan:
    """Holds the tasks that an action can take, and those that it cannot, for a confirmation."""

    targets: list[Target] = field(default_factory=list)
    left: list[ActionResult] = field(default_factory=list)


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

    def retry(
        self, targets: Iterable[Target], per_second: float | None = None
    ) -> Iterator[ActionResult]:
        engine, due = self._engine, clock.monotonic()
        with self._broker.connect(self.dry_run) if self._broker else nullcontext() as broker:
            retrying = Retrying(engine, broker)
            for batch in batched(targets, _BATCH):
                failed = [target.task_id for target in batch if target.state == FAILURE]
                records = engine.read_many(failed, "retry", fresh=True) if broker else {}
                for target in batch:
                    try:
                        failure, send = retrying.check(target, records.get(target.task_id))
                        if not self.dry_run:
                            engine.sleep(max(0.0, due - clock.monotonic()))
                            due = clock.monotonic() + (1 / per_second if per_second else 0)
                            retrying.send(failure, send)
                    except Refused as refusal:
                        yield ActionResult(target.task_id, str(refusal))
                    else:
                        yield ActionResult(target.task_id)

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
                        raise Refused(how_it_changed(action, seen, now[task_id]))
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

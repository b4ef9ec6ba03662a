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
    despite_progress,
    ended_states,
    has_only_progressed,
    heads_of,
    if_unchanged,
    named,
    target_of,
)
from result_backends._engine.engine import Engine
from result_backends._model import (
    AT_ONCE,
    FAILURE,
    PENDING,
    REVOKED,
    Change,
    Record,
    new_record,
    new_token,
    time_to_live,
)
from result_backends._runtime import clock
from result_backends._search.filters import STEP
from result_backends._search.walking import batched
from result_backends._upkeep.sweeping import ending
from result_backends.errors import BackendError, BackendStoreError, DecodeError, EncodeError
from result_backends.meta import TaskMeta

Sending = Callable[[], object]

UNKNOWN = "it is unknown or has expired"
#: How the reason starts for a task that was left because cancelling it would drop its ``extra``.
UNDECODABLE = "its record cannot be rewritten here"
_CHANGED = "it has changed meanwhile"
_NOT_TOLD = (
    "it is marked as revoked, but the workers may not have been told. "
    "To tell them, give its id to the command 'cancel'"
)
_ALREADY = {
    "retry": "it has been retried already",
    "cancel": "it has been cancelled already",
    "forget": "it is gone already",
}
_ENDED = "it has ended in {}"
#: The reasons of a cancellation's outcomes whose tasks are REVOKED in the store.
_IS_REVOKED = None, _ALREADY["cancel"], _ENDED.format(REVOKED)
_BATCH = 100
#: After this many writes that progress has overtaken, the next one allows for more progress.
_EXACT_TRIES = 3
_MOST_TRIES = 50


class Refused(Exception):
    """Why one task is left as it is."""


class BrokerError(BackendError):
    """The broker failed, so no further task is tried."""


class Broker(Protocol):
    """The task system, for what a store cannot do."""

    def connect(self) -> AbstractContextManager[Broker]:
        """Return the broker to use for one action. Raises ``BrokerError`` if it does not answer."""

    def sending(self, meta: TaskMeta) -> Sending:
        """Return what sends this failed task again. Either may raise ``Refused``."""

    def revoke(self, task_ids: Sequence[str]) -> None: ...


class Outcome(NamedTuple):
    task_id: str
    #: Why nothing was done to the task, or None if the action was carried out.
    reason: str | None = None

    @property
    def was_done_already(self) -> bool:
        """Whether the task is as the action would leave it, as after an earlier submission."""
        return self.reason in _ALREADY.values()


@dataclass
class Plan:
    """What a confirmation shows: the tasks that an action can take, and those that it cannot."""

    targets: list[Target] = field(default_factory=list)
    left: list[Outcome] = field(default_factory=list)


def _how_it_changed(action: Action, seen: Target, now: Target) -> str:
    if now.state is None:
        return _ALREADY[action] if action == "forget" else UNKNOWN
    if action == "cancel" and now.state == REVOKED:
        return _ALREADY[action]
    return _CHANGED if now.state == seen.state else f"{_CHANGED}, to {now.state}"


class Operator:
    """Each action yields one outcome for each target, in their order, as it goes."""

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

    def act(self, action: Action, targets: Iterable[Target]) -> Iterator[Outcome]:
        if action == "retry":
            return self.retry(targets)
        return self.cancel(targets) if action == "cancel" else self.forget(targets)

    def _connected(self) -> AbstractContextManager[Broker | None]:
        if self._broker is None or self.dry_run:
            return nullcontext(self._broker)
        return self._broker.connect()

    def retry(
        self, targets: Iterable[Target], per_second: float | None = None
    ) -> Iterator[Outcome]:
        engine, due = self._engine, clock.monotonic()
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
                        yield Outcome(target.task_id, str(refusal))
                    else:
                        yield Outcome(target.task_id)

    def _sending(
        self, broker: Broker | None, target: Target, record: Record | None
    ) -> tuple[Record, Sending]:
        """Return the failure and what sends it again, or raise ``Refused``."""
        if target.state != FAILURE:
            raise Refused(f"it is {target.state}, not FAILURE" if target.state else UNKNOWN)
        if broker is None:
            raise Refused("that needs the Celery app: use 'celery -A yourapp result-backend'")
        if FAILURE in self._engine.settings.final_states:
            raise Refused("FAILURE is among final_states, so a new result would be refused")
        if record is None or record.token != target.token:
            raise self._too_late(target)
        return record, broker.sending(self._engine.meta(target.task_id, record))

    def _too_late(self, target: Target) -> Refused:
        (now,) = named(self._engine, [target.task_id])
        was_sent = reruns.was_sent(self._engine, target, now.state)
        return Refused(_ALREADY["retry"] if was_sent else _how_it_changed("retry", target, now))

    def _send_again(self, failure: Record, send: Sending) -> None:
        """Send a task if this operator is the one who turns its FAILURE into PENDING."""
        engine, task_id = self._engine, failure.task_id
        target = target_of(engine, failure)
        queued = engine.prepare(task_id, None, PENDING, extra=engine.meta(task_id, failure).extra)
        reruns.record(engine, target, reruns.SENDING)
        if not engine.write(if_unchanged(engine, queued, target), "retry"):
            raise self._too_late(target)
        try:
            send()
        except BaseException:
            self._restore(failure, queued.record)
            reruns.record(engine, target, reruns.UNSENT)
            raise
        with suppress(BackendError):  # the task has been sent, and the report must say so
            reruns.record(engine, target, reruns.SENT)

    def _restore(self, failure: Record, queued: Record) -> None:
        # A write like any other, so its time is now: waiters pass over an older one.
        engine, record = self._engine, failure._replace(token=new_token(), source=None)
        ttl = time_to_live(record)
        change = Change(record, ttl and max(ttl, 1.0))
        change = engine.noted(change) if engine.settings.history else change
        # The store may have moved the PENDING's time forward, so its token alone must tell.
        change = if_unchanged(engine, change, target_of(engine, queued))._replace(before=None)
        engine.write(change, "retry")

    def cancel(
        self,
        targets: Iterable[Target],
        reason: str = "cancelled",
        even_if_unknown: bool = False,
        even_if_changed: bool = False,
    ) -> Iterator[Outcome]:
        """Revoke tasks. ``even_if_changed`` is for those that nobody was shown."""
        # Celery's workers never ask the store, and a queued task need not have a record.
        revoking = partial(self._revoking, reason, even_if_unknown or self._broker is not None)
        with self._connected() as broker:
            for batch in batched(targets, _BATCH):
                outcomes = self._swap("cancel", batch, revoking, even_if_changed)
                # Workers hear of it second, so that they discard no task that has changed. They
                # hear again of one that was revoked before, in case that telling failed.
                revoked = {each.task_id for each in outcomes if each.reason in _IS_REVOKED}
                try:
                    if revoked and broker and not self.dry_run:
                        broker.revoke(sorted(revoked))
                except BrokerError:
                    for outcome in outcomes:
                        untold = outcome.task_id in revoked
                        yield Outcome(outcome.task_id, _NOT_TOLD) if untold else outcome
                    raise
                yield from outcomes

    def _revoking(self, reason: str, blind: bool, task_id: str, head: Record | None) -> Change:
        if head is None:
            if not blind:
                raise Refused(UNKNOWN)
            return self._engine.prepare(task_id, reason, REVOKED)
        if head.state in ended_states(self._engine):
            raise Refused(_ENDED.format(head.state))
        try:
            return ending(self._engine, head, REVOKED, reason)
        except (DecodeError, EncodeError) as exc:
            raise Refused(f"{UNDECODABLE}: {exc}") from None

    def forget(self, targets: Iterable[Target]) -> Iterator[Outcome]:
        """Delete tasks, each by a write that expires at once, since a delete takes no guard."""
        engine = self._engine
        nothing = engine.codec.encode("", None, None, None)

        def removal(task_id: str, head: Record | None) -> Change:
            if head is None:
                raise Refused(UNKNOWN)
            # For its one millisecond it reads as an unknown id does.
            return Change(new_record(task_id, PENDING, nothing, AT_ONCE), AT_ONCE, verbatim=True)

        for batch in batched(targets, _BATCH):
            try:
                outcomes = self._swap("forget", batch, removal)
            except BackendStoreError as exc:  # its own words are of storing PENDING
                cause = str(exc).removeprefix(str(BackendStoreError(exc.task_id, exc.state)))
                raise BackendError(f"could not delete {exc.task_id!r}{cause}") from exc
            if not self.dry_run and any(outcome.reason is None for outcome in outcomes):
                self._remove_expired()
            yield from outcomes

    def _remove_expired(self) -> None:
        """Let the removals expire, and take their rows and journals off the disk."""
        engine = self._engine
        engine.sleep(3 * AT_ONCE)
        if engine.store.traits.purges:
            with suppress(BackendError):  # nobody can read them, and a later purge finds them
                engine.run("forget", engine.store.purge, STEP)

    def _swap(
        self,
        action: Action,
        targets: Sequence[Target],
        change_for: Callable[[str, Record | None], Change],
        even_if_changed: bool = False,
    ) -> list[Outcome]:
        """Write a change over each unchanged target, unless ``change_for`` raises ``Refused``."""
        engine, reasons = self._engine, dict[str, str | None]()
        earlier: dict[str, Target] = {}
        waiting, tries = {target.task_id: target for target in targets}, 0
        while waiting:
            heads = heads_of(engine, list(waiting), action)
            now = {k: target_of(engine, heads[k]) if k in heads else Target(k) for k in waiting}
            changed = set() if even_if_changed else self._changed(action, waiting, now)
            changes = {}
            for task_id, seen in waiting.items():
                current = now[task_id]
                try:
                    if task_id in changed:
                        raise Refused(_how_it_changed(action, seen, current))
                    if tries == _MOST_TRIES:
                        raise Refused("the store keeps refusing to change it")
                    change = change_for(task_id, heads.get(task_id))
                except Refused as refusal:
                    reasons[task_id] = str(refusal)
                    continue
                if tries >= _EXACT_TRIES and current.run:
                    changes[task_id] = despite_progress(engine, change, earlier[task_id], current)
                else:
                    changes[task_id] = if_unchanged(engine, change, current)
            accepted = [True] * len(changes)
            if changes and not self.dry_run:
                accepted = engine.write_many(list(changes.values()), action)
            waiting = {k: waiting[k] for k, ok in zip(changes, accepted, strict=True) if not ok}
            earlier, tries = now, tries + 1
        return [Outcome(target.task_id, reasons.get(target.task_id)) for target in targets]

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

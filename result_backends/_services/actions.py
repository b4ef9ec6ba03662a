"""Retrying, cancelling and forgetting tasks for an operator: one, or all that match filters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Literal, NamedTuple, Protocol

from result_backends._core.engine import Engine
from result_backends._services.cancelling import cancel_task, ended_states
from result_backends._services.filters import Selection
from result_backends._services.listing import count_by_state
from result_backends._services.walking import batched, walk
from result_backends.errors import BackendError
from result_backends.meta import TaskMeta
from result_backends.records import (
    FAILURE,
    PENDING,
    READY_STATES,
    REVOKED,
    Change,
    Record,
    fenced,
    new_token,
    stamp_of,
    time_to_live,
)

Action = Literal["retry", "cancel", "forget"]
Sending = Callable[[], object]

_UNKNOWN = "it is unknown or has expired"
_CHANGED = "it has changed meanwhile"
_BATCH = 100


class Refused(Exception):
    """Why one task is left as it is."""


class BrokerError(BackendError):
    """The broker failed, so no further task is tried."""


class Broker(Protocol):
    """The task system, for what a store cannot do."""

    def connect(self) -> None:
        """Raises ``BrokerError`` if nothing could be sent now."""

    def sending(self, meta: TaskMeta) -> Sending:
        """What sends this failed task again. Either may raise ``Refused``."""

    def revoke(self, task_ids: Sequence[str]) -> None: ...


class Target(NamedTuple):
    """A task as it was when the operator chose it."""

    task_id: str
    #: Both are None if it had no record.
    state: str | None
    token: int | None


class Outcome(NamedTuple):
    task_id: str
    #: Why the task was left, or None if the action was carried out.
    reason: str | None = None


def narrowed(engine: Engine, action: Action, selection: Selection) -> Selection:
    """Only the states that ``action`` applies to."""
    states = selection.states
    if action == "retry":
        states = frozenset({FAILURE}) & ({FAILURE} if states is None else states)
    elif action == "cancel":
        states = frozenset(count_by_state(engine) if states is None else states) - ended_states(
            engine
        )
    return Selection(selection.search, states)


def matching(engine: Engine, selection: Selection) -> list[Target]:
    """The oldest first. They are all chosen before any is touched, so none is taken twice."""
    found = {
        record.task_id: (record.created_at, Target(record.task_id, record.state, record.token))
        for record in walk(engine, "list_tasks", selection)
    }
    return [target for _, target in sorted(found.values())]


def named(engine: Engine, task_ids: Sequence[str]) -> list[Target]:
    heads = engine.read_many(task_ids, "get_many", heads=True, fresh=True)
    return [
        Target(task_id, head.state, head.token)
        if (head := heads.get(task_id))
        else Target(task_id, None, None)
        for task_id in task_ids
    ]


def _is_as_seen(now: Target, seen: Target) -> bool:
    """More progress is no change, but another outcome is."""
    return now == seen if seen.state in READY_STATES else now.state == seen.state


class Operator:
    """Each action yields an outcome for each target, as it goes."""

    def __init__(self, engine: Engine, broker: Broker | None = None, dry_run: bool = False) -> None:
        self._engine, self._broker, self._dry_run = engine, broker, dry_run

    def retry(
        self, targets: Iterable[Target], per_second: float | None = None
    ) -> Iterator[Outcome]:
        if self._broker and not self._dry_run:
            self._broker.connect()
        due = monotonic()
        for target in targets:
            try:
                failure, send = self.plan_retry(target)
                if not self._dry_run:
                    self._engine.sleep(max(0.0, due - monotonic()))
                    due = monotonic() + (1 / per_second if per_second else 0)
                    self._send_again(failure, send)
            except Refused as refusal:
                yield Outcome(target.task_id, str(refusal))
            else:
                yield Outcome(target.task_id)

    def plan_retry(self, target: Target) -> tuple[Record, Sending]:
        """Raises ``Refused`` if the task cannot be run again."""
        engine, task_id = self._engine, target.task_id
        if target.state != FAILURE:
            raise Refused(f"it is {target.state}, not FAILURE" if target.state else _UNKNOWN)
        if self._broker is None:
            raise Refused("that needs the Celery app: use 'celery -A yourapp result-backend'")
        if FAILURE in engine.settings.final_states:
            raise Refused("FAILURE is among final_states, so a new result would be refused")
        failure = engine.read_many([task_id], "retry", fresh=True).get(task_id)
        if failure is None or failure.token != target.token:
            raise Refused(_CHANGED)
        return failure, self._broker.sending(engine.meta(task_id, failure))

    def _send_again(self, failure: Record, send: Sending) -> None:
        """Whoever turns the FAILURE into PENDING sends the task, so two operators send it once."""
        engine, task_id = self._engine, failure.task_id
        extra = engine.meta(task_id, failure).extra
        queued = engine.prepare(task_id, None, PENDING, extra=extra)
        if not engine.write(self._over(failure, queued, failure.updated_at), "retry"):
            raise Refused(_CHANGED)
        try:
            send()
        except BaseException:
            # A write like any other, so its time is now: waiters pass over an older one.
            record = failure._replace(token=new_token(), source=None)
            ttl = time_to_live(record)
            restored = Change(record, ttl and max(ttl, 1.0))
            restored = engine.noted(restored) if engine.settings.history else restored
            engine.write(self._over(queued.record, restored, None), "retry")
            raise

    def _over(self, old: Record, change: Change, updated_at: int | None) -> Change:
        before = updated_at and updated_at + 1
        change = change._replace(only=frozenset({old.state}), create=False, before=before)
        return fenced(change, stamp_of(old.token)) if self._engine.store.traits.leases else change

    def cancel(
        self, targets: Iterable[Target], reason: str = "cancelled", even_if_unknown: bool = False
    ) -> Iterator[Outcome]:
        if self._broker and not self._dry_run:
            self._broker.connect()
        ended, blind = ended_states(self._engine), even_if_unknown or self._broker is not None
        for batch in batched(targets, _BATCH):
            # Celery's workers never ask the store, and a queued task need not have a record.
            live = [target.task_id for target in batch if target.state not in ended]
            if live and self._broker and not self._dry_run:
                self._broker.revoke(live)
            for target in batch:
                yield Outcome(target.task_id, self._cancel(target, reason, blind))

    def _cancel(self, target: Target, reason: str, blind: bool) -> str | None:
        was = target.state
        if was not in ended_states(self._engine) and (was or blind):
            if self._dry_run:
                return None
            cancelled, was = cancel_task(self._engine, target.task_id, reason, blind)
            if cancelled or (self._broker and was == REVOKED):  # a worker has already obeyed
                return None
        return f"it has ended in {was}" if was else _UNKNOWN

    def forget(self, targets: Iterable[Target]) -> Iterator[Outcome]:
        engine = self._engine
        for batch in batched(targets, _BATCH):
            current = named(engine, [target.task_id for target in batch])
            outcomes = [
                Outcome(new.task_id, None if _is_as_seen(new, old) else _CHANGED)
                if new.state
                else Outcome(new.task_id, _UNKNOWN)
                for old, new in zip(batch, current, strict=True)
            ]
            due = [outcome.task_id for outcome in outcomes if outcome.reason is None]
            if due and not self._dry_run:
                engine.run("forget", engine.store.delete, due)
            yield from outcomes

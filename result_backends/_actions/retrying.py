"""Sending failed tasks again, through their task system's ``Broker``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from result_backends._actions import reruns
from result_backends._actions.results import ALREADY, UNKNOWN, Refused, how_it_changed
from result_backends._actions.targets import Target, named, target_of
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, Record, root_of
from result_backends._model.unsent import never_ran
from result_backends._workflows import reading
from result_backends.errors import BackendError
from result_backends.meta import TaskMeta

Sending = Callable[[], object]


class BrokerError(BackendError):
    """Says that the broker has failed, so no further task is tried."""


class Broker(Protocol):
    """Stands for the task system, which does what a store cannot."""

    def connect(self, dry_run: bool) -> AbstractContextManager[Broker]:
        """Return the broker to use for one action. Raises ``BrokerError`` if it does not answer."""

    def sending(self, meta: TaskMeta) -> Sending:
        """Return what sends this failed task again. Either may raise ``Refused``."""


class Retrying:
    """Serves one action, with a broker that is connected. Its methods may raise ``Refused``."""

    def __init__(self, engine: Engine, broker: Broker | None) -> None:
        self._engine, self._broker = engine, broker
        #: The workflow that was last looked into, by its root.
        self._causes: dict[str, reading.Causes] = {}

    def check(self, target: Target, record: Record | None) -> tuple[Record, Sending]:
        """Return the failure and what sends it again. This changes nothing."""
        if target.state != FAILURE:
            raise Refused(f"it is {target.state}, not FAILURE" if target.state else UNKNOWN)
        if self._broker is None:
            raise Refused("that needs its app: start the command with -A yourapp")
        if FAILURE in self._engine.settings.final_states:
            raise Refused("FAILURE is among final_states, so a new result would be refused")
        if record is None or record.token != target.token:
            raise self._too_late(target)
        if never_ran(record):
            raise Refused(self._what_to_retry(record))
        return record, self._broker.sending(self._engine.meta(target.task_id, record))

    def _what_to_retry(self, step: Record) -> str:
        """Return why a step that has failed without running is left, and what to do instead."""
        if self._engine.store.search is None:
            return "it never ran. Retry the step that failed before it"
        if (root_id := root_of(step)) not in self._causes:
            self._causes = {root_id: reading.Causes(reading.records(self._engine, step.task_id)[1])}
        if cause := self._causes[root_id].of(step):
            return f"it never ran, because {cause.task_id} failed. Retry that task"
        return "it never ran, and no step before it is a FAILURE that could be retried"

    def _too_late(self, target: Target) -> Refused:
        (now,) = named(self._engine, [target.task_id])
        was_sent = reruns.was_sent(self._engine, target, now.state)
        return Refused(ALREADY["retry"] if was_sent else how_it_changed("retry", target, now))

    def send(self, failure: Record, send: Sending) -> None:
        """Send a task, unless it has changed or another operator sends it. ``reruns`` says how."""
        engine, target = self._engine, target_of(self._engine, failure)
        if receipt := reruns.take_in_turn(engine, target):
            is_done = receipt == reruns.SENT
            raise Refused(ALREADY["retry"] if is_done else "another operator is still sending it")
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

"""The announcer, by which a worker tells the broker what its monitor cannot tell the store."""

from __future__ import annotations

import math
from typing import NamedTuple

from result_backends._runtime import clock
from result_backends._spool import spool_of
from result_backends._upkeep import unheard
from result_backends.integrations.celery.long_tasks import EndedRun, LongTask, by_tenant, start_over
from result_backends.integrations.celery.lookout import Lookout
from result_backends.integrations.celery.monitor import Monitor
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.writing import Writing

#: In one outage, a worker gives the broker so many bytes of messages with their arguments.
MOST_BYTES = 2**23
#: A message of up to so many bytes always goes whole.
_SMALL = 2**11
#: A start that a working broker has refused so often loses its arguments, or is given up.
_TO_SHORTEN, _TO_GIVE_UP = 2, 4


class _Start(NamedTuple):
    task: LongTask
    #: Its STARTED, as a ``RosterTask`` holds that, and its message.
    text: str
    payload: bytes


class Announcer:
    """Serves one worker in an outage, so that its long tasks end rightly even if it dies."""

    def __init__(self, backend: Writing, monitor: Monitor, lookout: Lookout) -> None:
        self._backend, self._setup = backend, backend.rb_setup
        self._monitor, self._member, self._lookout = monitor, monitor.member, lookout
        self._relay = Relay(backend.app, backend.rb_setup)
        self._retry_at = self._life_due = -math.inf
        self._room = MOST_BYTES

    def step(self) -> float:
        """Send whatever is due, and return the seconds until the next look."""
        if not self._monitor.is_behind():
            self._room = MOST_BYTES
        elif clock.monotonic() >= self._retry_at:
            self._lookout.look()
            if not all((self._tell_of_ended(), self._tell_of_running())):
                self._retry_at = clock.monotonic() + self._lookout.retry_pause
        return self._lookout.pause

    def close(self) -> None:
        self._retry_at = -math.inf
        self.step()

    def _tell_of_running(self) -> bool:
        """Send each start that a sweep would need, and now and then that the worker lives."""
        if not all(map(self._offer_starts, by_tenant(self._lookout.take_unannounced()))):
            return False
        is_due = clock.monotonic() >= self._life_due
        return not (is_due and any(t.is_firm for t in self._lookout.tasks())) or self._send([])

    def _offer_starts(self, tasks: list[LongTask]) -> bool:
        starts, room = list[_Start](), self._room
        for each in tasks:
            its_room = max(room, _SMALL) if each.refusals < _TO_SHORTEN else 0
            message = each.keeping(self._backend, self._member.lease, its_room)
            if message is None or each.refusals >= _TO_GIVE_UP:
                each.announced = ""
                continue
            run = each.run
            text = unheard.start_as_text(run.engine, start_over(run, None) if run.lease else None)
            starts.append(_Start(each, text, message.record.payload))
            room -= len(message.record.payload)
        with self._setup.tenants.named(tasks[0].tenant):
            is_up = self._relay.offer(starts, lambda s: len(s.text) + len(s.payload), self._send)
        for each in tasks:
            each.refusals += is_up and each.announced is None
        return is_up

    def _send(self, starts: list[_Start]) -> bool:
        """Say that the worker lives, and has begun these tasks."""
        listed = (task.as_listed()._replace(start=text) for task, text, _ in starts)
        payloads = {start.task.run.id: start.payload for start in starts}
        if not self._relay.send_starts(self._member._replace(tasks=tuple(listed)), payloads):
            return False
        self._life_due = clock.monotonic() + self._member.lease / 3
        for start in starts:
            start.task.announced = start.text
            self._room -= len(start.payload)
        return True

    def _tell_of_ended(self) -> bool:
        unsent = [each for each in self._lookout.ended() if not each.is_relayed]
        return all(map(self._offer_ends, by_tenant(unsent)))

    def _offer_ends(self, runs: list[EndedRun]) -> bool:
        with self._setup.tenants.named(runs[0].tenant):
            due = filter(self._may_end, runs)
            return self._relay.offer(due, lambda run: len(run.task_id) + 32, self._send_ends)

    def _send_ends(self, runs: list[EndedRun]) -> bool:
        is_sent = self._relay.send_ends([(e.task_id, e.run_id, e.has_outcome) for e in runs])
        for each in runs:
            each.is_relayed = is_sent
        return is_sent

    def _may_end(self, run: EndedRun) -> bool:
        """Return whether a run's end may be sent. It undoes a start, so any outcome goes first."""
        spool = spool_of(self._setup.engine)
        is_at_risk = (
            spool and run.may_be_announced and any(map(spool.folder.outbox.has, run.uncopied))
        )
        return not is_at_risk

"""The announcer, by which a worker tells the broker what its monitor cannot tell the store."""

from __future__ import annotations

import math

from result_backends._runtime import clock
from result_backends._spool import spool_of
from result_backends._upkeep import unheard
from result_backends._upkeep.roster import RosterTask
from result_backends.integrations.celery.long_tasks import EndedRun, LongTask, by_tenant, start_over
from result_backends.integrations.celery.lookout import Lookout
from result_backends.integrations.celery.monitor import Monitor
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.writing import Writing

#: In one outage, a worker gives the broker so many bytes of messages with their arguments.
MOST_BYTES = 2**23
#: A message of up to so many bytes always goes whole.
_SMALL = 2**11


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
        if new := self._lookout.take_unannounced():
            is_sent = all(map(self._send_starts, by_tenant(new)))
        elif clock.monotonic() >= self._life_due and any(t.is_firm for t in self._lookout.tasks()):
            is_sent = self._relay.send_starts(self._member, {})
        else:
            return True
        if is_sent:
            self._life_due = clock.monotonic() + self._member.lease / 3
        return is_sent

    def _send_starts(self, tasks: list[LongTask]) -> bool:
        listed, payloads, room = list[RosterTask](), dict[int, bytes](), self._room
        for each in tasks:
            if message := each.keeping(self._backend, self._member.lease, max(room, _SMALL)):
                run = each.run
                start = unheard.start_as_text(start_over(run, None) if run.lease else None)
                listed.append(RosterTask(each.tenant, run.task_id, run.id, start))
                payloads[run.id] = message.record.payload
                room -= len(message.record.payload)
        with self._setup.tenants.named(tasks[0].tenant):
            if not self._relay.send_starts(self._member._replace(tasks=tuple(listed)), payloads):
                return False
        self._room = room
        starts = {each.run_id: each.start for each in listed}
        for each in tasks:
            each.announced = starts.get(each.run.id, "")
        return True

    def _tell_of_ended(self) -> bool:
        unsent = [each for each in self._lookout.ended() if not each.is_relayed]
        return all(map(self._send_ends, by_tenant(unsent)))

    def _send_ends(self, runs: list[EndedRun]) -> bool:
        with self._setup.tenants.named(runs[0].tenant):
            ends = [(e.task_id, e.run_id, e.has_outcome) for e in self._with_safe_outcomes(runs)]
            if not self._relay.send_ends(ends):
                return False
        for each in runs:
            each.is_relayed = True
        return True

    def _with_safe_outcomes(self, runs: list[EndedRun]) -> list[EndedRun]:
        """Return the runs whose end may be sent. It undoes a start, so any outcome goes first."""
        at_risk = [each.task_id for each in runs if each.has_outcome and each.may_be_announced]
        sent, spool = set[str](), spool_of(self._setup.engine)
        if not spool or self._relay.send_entries(spool.parcels_for(at_risk), sent):
            return runs
        lacking = {key for key in at_risk for f in spool.would_lose(key) if f.name not in sent}
        return [each for each in runs if each.task_id not in lacking]

"""The announcer, by which a worker tells the broker what its monitor cannot tell the store."""

from __future__ import annotations

import math
from collections.abc import Sequence

from result_backends._runs.leases import retry_pause
from result_backends._runtime import clock
from result_backends._upkeep import unheard
from result_backends._upkeep.roster import Member, RosterTask
from result_backends.integrations.celery.long_tasks import LongTask, by_tenant, start_over
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.writing import Writing


class Announcer:
    """Serves one worker in an outage, so that its long tasks end rightly even if it dies."""

    def __init__(self, backend: Writing, member: Member) -> None:
        self._backend, self._member = backend, member
        self._tenants = backend.rb_setup.tenants
        self._relay = Relay(backend.app, backend.rb_setup)
        self._retry_at = self._life_due = -math.inf

    def tell_of_running(self, tasks: Sequence[LongTask]) -> None:
        """Send each start that a sweep would need, and now and then that the worker lives."""
        firm, lease = [each for each in tasks if each.is_firm], self._member.lease
        if not firm or clock.monotonic() < self._retry_at:
            return
        new = [each for each in firm if not (each.is_stored or each.is_announced)]
        if not new and clock.monotonic() < self._life_due:
            return
        if all(map(self._send_starts, by_tenant(new))) if new else self._send_life():
            self._life_due = clock.monotonic() + lease / 3
        else:
            self._retry_at = clock.monotonic() + retry_pause(lease)

    def tell_of_ended(self, tasks: Sequence[LongTask]) -> None:
        for some in by_tenant(each for each in tasks if not each.is_relayed):
            ends = [(each.run.task_id, each.run.id, each.is_spooled()) for each in some]
            with self._tenants.named(some[0].tenant):
                is_sent = self._relay.send_ends(ends)
            for each in some:
                each.is_relayed = is_sent

    def _send_life(self) -> bool:
        return self._relay.send_starts(self._member, {})

    def _send_starts(self, tasks: list[LongTask]) -> bool:
        listed, payloads = list[RosterTask](), dict[int, bytes]()
        for each in tasks:
            if message := each.keeping(self._backend, self._member.lease):
                run = each.run
                start = unheard.start_as_text(start_over(run, None) if run.lease else None)
                listed.append(RosterTask(each.tenant, run.task_id, run.id, start))
                payloads[run.id] = message.record.payload
        with self._tenants.named(tasks[0].tenant):
            is_sent = self._relay.send_starts(self._member._replace(tasks=tuple(listed)), payloads)
        for each in tasks:
            each.may_be_announced, each.is_announced = True, is_sent
        return is_sent

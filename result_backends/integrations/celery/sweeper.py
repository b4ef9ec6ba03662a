"""The sweeper, by which the workers take turns at ending the tasks of those that have died.

Failing a living task is worse than finding a dead one late. So a worker counts as dead only if
its sign of life stays away while the store is up, and it answers neither here nor on the broker.
Each is swept twice, since its last write may still be on its way the first time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from result_backends._engine.changes import TOMBSTONE_LIFETIME
from result_backends._engine.options import BRIEF
from result_backends._model import READY_STATES, REVOKED, Record
from result_backends._runs.leases import USUAL_LEASE, can_have_lease
from result_backends._runtime import clock
from result_backends._runtime.process import is_running_here
from result_backends._upkeep import sweeping, unheard
from result_backends._upkeep.roster import Member, Roster, RosterTask
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.integrations.celery import aftermath, connections
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.workers import app_mark

#: The remote command to which a worker answers with the name of its sign of life.
ALIVE = "result_backends_alive"
#: Seconds that workers have to answer it.
_ANSWER_WITHIN = 2.0
#: The fewest and the most seconds between two steps.
_QUICKEST, _SLOWEST = 0.25, 5.0
#: A sweeper loses its turn after missing this many steps.
_STEPS_IN_A_TURN = 3
#: How often a dead worker is swept, and the seconds for which a write can be on its way.
_SWEEPS, IN_FLIGHT = 2, TOMBSTONE_LIFETIME


def answering(app: Any, members: Sequence[Member]) -> set[int] | None:
    """Return the workers that answer on the broker, or None if the broker itself does not."""
    try:
        with connections.connected(app) as connection:
            connection.default_channel  # noqa: B018 (which connects)
            can_ask = connection.supports_exchange_type("fanout")
            if not (can_ask and app.conf.worker_enable_remote_control):
                return set()
            replies = app.control.broadcast(
                ALIVE,
                pattern=None,
                destination=None if len(members) > 100 else [each.node for each in members],
                limit=2**31,  # a worker that has taken a dead one's name answers too
                connection=connection,
                reply=True,
                timeout=_ANSWER_WITHIN,
            )
    except Exception as exc:
        connections.warn(app, "ask a silent worker whether it lives", exc)
        return None
    texts = {str(answer.get("ok")) for reply in replies or () for answer in reply.values()}
    return {member.holder for member in members if str(member.holder) in texts}


class Sweeper:
    """Serves one worker and one backend. ``ask`` does what ``answering`` does."""

    def __init__(
        self,
        backend: Any,
        holder: int,
        relay: Relay,
        ask: Callable[[Sequence[Member]], set[int] | None],
    ) -> None:
        self._backend, self._setup, self._holder = backend, backend.rb_setup, holder
        self._relay, self._ask, self._app = relay, ask, app_mark(backend.app)
        self._engine = self._setup.tenants.public.rb_engine.using(BRIEF)
        lease = self._setup.lease or USUAL_LEASE
        self._roster = Roster(self._engine, lease)
        self._pause = min(max(lease / 12, _QUICKEST), _SLOWEST)
        #: Since when each worker has been silent, with the store up and this one watching.
        self._silent_since: dict[int, float] = {}
        #: How many outages had ended at the last step, or None if that failed.
        self._outages: int | None = None
        self._stepped_at = -math.inf

    def step(self) -> float:
        """Sweep if it is this worker's turn, and return the seconds until the next step."""
        try:
            self._step()
        except BackendError:  # which has been logged
            self._outages = None
            return min(self._pause, 1.0)
        return self._pause

    def close(self) -> None:
        self._relay.close()

    def _step(self) -> None:
        turn = _STEPS_IN_A_TURN * self._pause
        has_turn = self._roster.take_turn(self._app, self._holder, turn)
        outages = self._engine.outage.ended
        follows_outage, self._outages = outages != self._outages, outages
        if follows_outage or not has_turn or clock.monotonic() > self._stepped_at + turn:
            self._silent_since.clear()
        if self._engine.spool and (has_turn or follows_outage):
            self._relay.drain(self._backend.rb_deliver_report)
        if not has_turn:
            self._relay.close()
        elif self._setup.lease:
            self._look()
        self._stepped_at = clock.monotonic()

    def _look(self) -> None:
        silent, moment = self._roster.silent(), clock.monotonic()
        silent.pop(self._holder, None)
        self._silent_since = {each: self._silent_since.get(each, moment) for each in silent}
        suspects = []
        for holder, member in silent.items():
            if member is None:
                self._roster.replace(holder, None, None)
            elif member.app != self._app:
                continue
            elif member.sweeps < _SWEEPS and is_running_here(member.process):
                del self._silent_since[holder]
            elif moment - self._silent_since[holder] >= _silence_before_a_sweep(member):
                suspects.append(member)
            elif member.sweeps:
                self._see_to(member, is_sweep=False)
        alive = self._ask(suspects) if suspects else None
        if alive is None or self._engine.outage.ended != self._outages:
            return
        for member in suspects:
            if member.holder in alive:
                self._silent_since[member.holder] = clock.monotonic()
            else:
                self._sweep(member)

    def _sweep(self, member: Member) -> None:
        """End a dead worker's tasks: those on its list, and any that it had no time to list."""
        if spool := self._engine.spool:
            spool.deliver()
        self._see_to(member, is_sweep=True)

    def _fail_unlisted(self, member: Member) -> None:
        def in_one_store() -> None:
            engine = self._setup.engine
            lapsed = sweeping.with_lapsed_leases(engine) if engine.store.search else ()
            heads = [head for head, _ in lapsed if head.run and head.run.holder == member.holder]
            aftermath.after_sweep(self._backend, self._fail(member, heads))

        for in_tenant in self._setup.tenants.each():
            in_tenant(in_one_store)

    def _fail(self, member: Member, heads: list[Record]) -> list[str]:
        failed, left = sweeping.fail_lost(self._setup.engine, heads, self._setup.failure_expires)
        for task_id in failed:
            logger.warning("failed %r, since its worker %r has died", task_id, member.node)
        for task_id, reason in left.items():
            logger.warning("%r is stuck, and is left as it is: %s", task_id, reason)
        return failed

    def _see_to(self, member: Member, is_sweep: bool) -> None:
        """See to the tasks on a dead worker's list, and keep those that have yet to end."""
        left, sweeps = list[RosterTask](), member.sweeps + is_sweep
        for tenant in sorted({task.tenant for task in member.tasks}):
            with self._setup.tenants.named(tenant):
                tasks = [task for task in member.tasks if task.tenant == tenant]
                left += self._see_to_tasks(member, tasks, is_sweep)
        if is_sweep:
            self._fail_unlisted(member)
        swept = member._replace(tasks=tuple(left), sweeps=sweeps)
        self._roster.replace(member.holder, member, swept if left or sweeps < _SWEEPS else None)

    def _see_to_tasks(
        self, member: Member, tasks: list[RosterTask], is_sweep: bool
    ) -> list[RosterTask]:
        engine, may_be_written = self._setup.engine, member.sweeps + is_sweep < _SWEEPS
        if is_sweep and not member.sweeps:
            unheard.store_starts(engine, tasks)
        task_ids = list({task.task_id: None for task in tasks})
        heads = engine.read_many(task_ids, "fail_stuck", heads=True, fresh=True)
        held = [head for head in heads.values() if _shows_lease(head, member.holder)]
        # A task may be in a later run than the one that its worker had time to list.
        tenant, listed = tasks[0].tenant, {task.run_id for task in tasks}
        later = [(head.task_id, head.run.id) for head in held if head.run]
        tasks = [*tasks, *(RosterTask(tenant, *run) for run in later if run[1] not in listed)]
        if is_sweep and self._fail(member, held):
            heads = engine.read_many(task_ids, "fail_stuck", heads=True, fresh=True)
        left = []
        for task in tasks:
            head = heads.get(task.task_id)
            is_own = head and (head.state == REVOKED or (head.run and head.run.id == task.run_id))
            if head and is_own and head.state not in READY_STATES:
                is_done = not _shows_lease(head, member.holder, -member.holder)
                is_done = is_done and aftermath.see_to(
                    self._backend, task.task_id, task.run_id, None
                )
            elif (
                not is_own and may_be_written and aftermath.goes_by_its_record(engine, task.run_id)
            ):
                is_done = False
            else:
                record = head if is_own else None
                is_done = aftermath.see_to(self._backend, task.task_id, task.run_id, record)
            if not is_done:
                left.append(task)
        return left


def _silence_before_a_sweep(member: Member) -> float:
    """Return the seconds of silence after which a worker is next to be swept."""
    first = member.lease / 2
    return {0: first, 1: first + IN_FLIGHT}.get(member.sweeps, math.inf)


def _shows_lease(head: Record, *holders: int) -> bool:
    return bool(head.run and head.run.holder in holders and can_have_lease(head.state, False))

"""The one thread that renews a process's leases, and notices cancellations."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from result_backends._engine.engine import Engine
from result_backends._model import (
    OMITTED,
    READY_STATES,
    Change,
    Record,
    fenced,
    stamp_of,
    time_to_live,
)
from result_backends._runs import markers
from result_backends._runs.holds import Hold
from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import Background
from result_backends._spool import spool_of
from result_backends.errors import BackendError
from result_backends.events import logger

#: Seconds between looks at a task that has asked whether it is cancelled.
_LOOK_EVERY = 1.0
#: Seconds before a release that has had to wait is tried again.
_RELEASE_AGAIN = 0.5
#: How long the thread stays with nothing to keep, in case another run is on its way.
_LINGER = 1.0


class Keeper:
    """Callers only add and remove holds and set their times, so they take no lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._name = secrets.token_hex(16)
        self._holds: dict[Hold, None] = {}
        self._bell: Inbox[None] = Inbox()
        self._thread = Background("leases", self._run, self._holds.__len__)
        #: When the thread will next look at the holds' times.
        self._wakes_at = math.inf
        self._failing = False

    def _add(self, hold: Hold, due: float) -> None:
        self._holds[hold] = None
        if due < self._wakes_at:
            self._bell.put(None)
        self._thread.wake()

    def renew(self, hold: Hold) -> None:
        """From now until ``end``."""
        if hold.seconds and not hold.ended:
            hold.renew_at = hold.began + hold.seconds / 3
            self._add(hold, hold.renew_at)

    def watch(self, hold: Hold) -> None:
        """Notice a cancellation sooner than a renewal would."""
        if hold.look_at == math.inf and not (hold.ended or hold.cancelled):
            hold.look_at = clock.monotonic() + _LOOK_EVERY / 10
            self._add(hold, hold.look_at)

    def end(self, hold: Hold, blocking: bool) -> None:
        """Give the lease up. What cannot be done at once is left to the thread."""
        was_over, hold.ended, hold.look_at = hold.ended, True, math.inf
        if was_over:
            return
        self._holds.pop(hold, None)
        if not hold.marked:
            return
        if blocking and self._releasable([hold]):
            with suppress(BackendError):
                self._briefly(hold.seconds, retries=0).write(hold.release(), "release")
                return
        hold.release_at = 0.0
        self._add(hold, 0.0)

    def _releasable(self, holds: Sequence[Hold]) -> Sequence[Hold]:
        """Those whose outcome cannot be waiting in the spool. A claim's never is."""
        if (spool := spool_of(self._engine)) is None:
            return holds
        if spool.store_is_down():
            return []
        sure = [hold for hold in holds if hold.claimed or hold.settled or spool.put_at < hold.began]
        if len(sure) == len(holds):  # spares a look at the disk
            return holds
        return sure if spool.has_entries() else holds

    def _briefly(self, seconds: float | None, retries: int = 2) -> Engine:
        """The retries are for connections that died while they were idle."""
        timeout = max((seconds or 0) / 6, 1.0)
        return self._engine.hurrying({"call_timeout": timeout, "max_retries": retries})

    def _run(self) -> None:
        while True:
            self._wakes_at = math.inf
            while len(self._bell):
                self._bell.get()
            holds, moment = list(self._holds), clock.monotonic()
            due = min((min(h.renew_at, h.look_at, h.release_at) for h in holds), default=math.inf)
            if due <= moment:
                self._step(holds, moment)
                continue
            self._wakes_at = min(due, moment + _LINGER)
            try:
                self._bell.get(self._wakes_at - moment)
            except Empty:
                if not (holds or self._holds):
                    return

    def _step(self, holds: Sequence[Hold], moment: float) -> None:
        """Renewals go first, and no part's failure keeps another from its turn."""
        parts: list[Callable[[], object]] = [
            partial(self._renew, [h for h in holds if h.seconds == each and h.renew_at < math.inf])
            for each in sorted({hold.seconds or 0 for hold in holds if hold.renew_at <= moment})
        ]
        if ended := [hold for hold in holds if hold.release_at <= moment]:
            parts.append(partial(self._release, ended))
        parts.append(partial(self._look_if_due, holds))
        failing = False
        for part in parts:
            try:
                part()
            except Exception as exc:
                if not (failing or self._failing):
                    logger.warning(
                        "could not look after running tasks, and will keep trying: %s", exc
                    )
                failing = True
        self._failing = failing

    def _look_if_due(self, holds: Sequence[Hold]) -> None:
        if any(hold.look_at <= clock.monotonic() for hold in holds):
            self._look(self._briefly(None), [hold for hold in holds if hold.look_at < math.inf])

    def _release(self, holds: Sequence[Hold]) -> None:
        try:
            if free := self._releasable(holds):
                for hold in free:
                    hold.renew_at = math.inf
                self._briefly(None).write_many([hold.release() for hold in free], "release")
                for hold in free:
                    self._holds.pop(hold, None)
        finally:
            for hold in holds:
                hold.release_at = clock.monotonic() + _RELEASE_AGAIN

    def _renew(self, holds: Sequence[Hold]) -> None:
        """These have leases of one length."""
        seconds, started = holds[0].seconds or 0, clock.monotonic()
        engine, holder = self._briefly(seconds), f"{self._name} {seconds}"
        unmarked = [hold for hold in holds if hold.mark_at <= started]
        next_at = started + seconds / 6
        try:
            changes = [
                markers.sign_of_life(holder, seconds),
                *(h.marking(holder) for h in unmarked),
            ]
            engine.write_many(changes, "renew")
            for hold in unmarked:
                hold.mark_at = started + (hold.life or math.inf)
            heads = self._look(engine, holds)
            if displaced := _displaced(engine, holds):
                unmarked += displaced
                engine.write_many([hold.marking(holder) for hold in displaced], "renew")
            self._extend(engine, holds, heads)
            next_at = started + seconds / 3
        finally:
            for hold in holds:
                hold.renew_at = next_at
            for hold in unmarked:
                if hold.ended:  # its own release may have come before our write
                    hold.release_at, self._holds[hold] = 0.0, None

    def _look(self, engine: Engine, holds: Sequence[Hold]) -> dict[str, Record]:
        asked_at = clock.monotonic()
        for hold in holds:
            if hold.look_at < math.inf:
                hold.look_at = asked_at + _LOOK_EVERY
        task_ids = list({hold.task_id: None for hold in holds})
        heads = engine.read_many(task_ids, "renew", heads=True, fresh=True)
        for hold in holds:
            hold.see(head := heads.get(hold.task_id), asked_at)
            if hold.cancelled or (hold.claimed and head and head.state in READY_STATES):
                hold.look_at = math.inf
                if hold.renew_at == hold.release_at == math.inf:
                    self._holds.pop(hold, None)
        return heads

    def _extend(self, engine: Engine, holds: Sequence[Hold], heads: dict[str, Record]) -> None:
        """Give a record that has used half of its life a whole one. No waiter sees a change."""
        lives = {
            hold.task_id: hold.life
            for hold in holds
            if hold.life
            and not hold.cancelled
            and (head := heads.get(hold.task_id))
            and head.state not in READY_STATES
            and (time_to_live(head) or math.inf) < hold.life / 2
        }
        if not lives:
            return
        if large := [task_id for task_id in lives if heads[task_id].payload == OMITTED]:
            heads |= engine.read_many(large, "renew", fresh=True)
        changes = [_longer(heads[i], life) for i, life in lives.items()]
        engine.write_many([c for c in changes if c.record.payload != OMITTED], "renew")


def _displaced(engine: Engine, holds: Sequence[Hold]) -> list[Hold]:
    """All heartbeats of a task share a marker, which a redelivery may have replaced or removed."""
    beating = {hold.marker_id(): hold for hold in holds if not (hold.claimed or hold.settled)}
    found = engine.read_many(list(beating), "renew") if beating else {}
    return [hold for key, hold in beating.items() if not markers.is_of(found.get(key), hold.stamp)]


def _longer(record: Record, life: float) -> Change:
    longer = record._replace(expires_at=clock.now() + round(life * 1e6), source=None)
    change = Change(longer, life, READY_STATES, before=record.updated_at + 1, verbatim=True)
    return fenced(change, stamp_of(record.token))

"""The one thread that renews a process's leases, gives them up, and notices cancellations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._model import Change, Record, is_of_run, time_to_live
from result_backends._runs.leases import SignOfLife, live_among, retry_pause
from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import Background
from result_backends.errors import BackendError
from result_backends.events import logger

#: Seconds between looks at the tasks that have asked whether they are cancelled.
_LOOK_EVERY = 1.0
#: Seconds before a lease that could not be given up is tried again.
_RELEASE_AGAIN = 0.5
#: Seconds that the thread stays with nothing to keep, in case another run is on its way.
_LINGER = 1.0


class Observer(Protocol):
    """Lists what the keeper needs of a run's ``Standing``."""

    id: int
    task_id: str

    def expects_record(self) -> bool: ...

    def observe(self, head: Record | None, was_expected: bool) -> None: ...


class KeptLease(Protocol):
    """Lists what the keeper needs of a ``HeldLease``."""

    run: Observer
    seconds: float
    shared_holder: int
    ends_at: float

    def repair(self, record: Record, is_held: bool) -> Record | None: ...


def _briefly(engine: Engine, seconds: float = 0.0, retries: int = 2) -> Engine:
    """Return an engine for short calls. Its retries are for connections that died while idle."""
    return engine.using(CallOptions({"max_retries": retries}, max(retry_pause(seconds), 1.0)))


class Keeper:
    """Looks after this process's runs. Callers only add and remove them, and so take no lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: The sign that new runs join, by the length of their lease and any holder that it names.
        self._signs: dict[tuple[float, int], SignOfLife] = {}
        self._leases: dict[KeptLease, SignOfLife] = {}
        self._watched: dict[Observer, None] = {}
        #: When each thing is next due, by ``clock.monotonic``.
        self._renew_at: dict[SignOfLife, float] = {}
        self._look_at = self._release_at = 0.0
        self._wakes_at = math.inf
        self._bell: Inbox[None] = Inbox()
        self._thread = Background("leases", self._run, self._has_work)
        self._failing = False

    # What runs ask for.

    def join(self, lease: KeptLease) -> SignOfLife:
        """Renew this lease until its ``ends_at``, and return its sign of life.

        The caller writes the sign if that is not fresh.
        """
        key = seconds, _ = lease.seconds, lease.shared_holder
        sign = self._signs.get(key) or self._signs.setdefault(key, SignOfLife(*key))
        self._leases[lease] = sign
        self._wake_by(self._renew_at.setdefault(sign, clock.monotonic() + seconds / 3))
        return sign

    def has(self, lease: KeptLease) -> bool:
        return lease in self._leases

    def renew_now(self, sign: SignOfLife) -> None:
        self._renew_at[sign] = 0.0
        self._wake_by(0.0)

    def reschedule(self, lease: KeptLease) -> None:
        """Take note that the lease's ``ends_at`` has moved closer."""
        self._wake_by(lease.ends_at)

    def leave(self, lease: KeptLease) -> None:
        """Stop renewing a lease, and leave its task's record as it is."""
        self._leases.pop(lease, None)

    def release(self, lease: KeptLease) -> None:
        """Try once, on this thread, to give up a lease that has ended. If not, ``step`` will."""
        spool = self._engine.spool
        if not (spool and spool.store_is_down()):
            with suppress(BackendError):
                self._review(_briefly(self._engine, retries=0), [lease], "release")

    def watch(self, run: Observer) -> None:
        """Look at this run's record once a second, to notice a cancellation."""
        if run not in self._watched:
            soon = clock.monotonic() + _LOOK_EVERY / 10
            self._look_at = min(self._look_at, soon) if self._watched else soon
            self._watched[run] = None
            self._wake_by(self._look_at)

    def unwatch(self, run: Observer) -> None:
        self._watched.pop(run, None)

    def close(self) -> None:
        """Leave the claims that no ``with`` block holds to lapse, without reconnecting for them."""
        for lease, sign in self._leases.copy().items():
            if clock.monotonic() < lease.ends_at < math.inf:
                self._retire(sign)
                self.leave(lease)

    # The thread.

    def _has_work(self) -> bool:
        return bool(self._leases or self._watched)

    def _wake_by(self, moment: float) -> None:
        if moment < self._wakes_at:
            self._bell.put(None)
        self._thread.wake()

    def _run(self) -> None:
        while True:
            self._wakes_at = math.inf
            while len(self._bell):
                self._bell.get()
            had_work = self._has_work()
            self._wakes_at = min(self.step(), clock.monotonic() + _LINGER)
            try:
                self._bell.get(max(0.0, self._wakes_at - clock.monotonic()))
            except Empty:
                if not (had_work or self._has_work()):
                    return

    def step(self) -> float:
        """Do whatever is due, and return when something next will be.

        Renewals go first, and no part's failure keeps another from its turn.
        """
        moment, kept = clock.monotonic(), self._leases.copy()
        by_sign: dict[SignOfLife, list[KeptLease]] = {}
        for lease, sign in kept.items():
            if lease.ends_at > moment:
                by_sign.setdefault(sign, []).append(lease)
        self._drop_idle_signs(moment)
        parts: list[Callable[[], None]] = [
            partial(self._renew, sign, leases)
            for sign, leases in sorted(by_sign.items(), key=lambda each: each[0].seconds)
            if self._renew_at.get(sign, moment) <= moment
        ]
        ended = [lease for lease in kept if lease.ends_at <= moment]
        if ended and self._release_at <= moment:
            parts.append(partial(self._release, ended))
        if self._watched and self._look_at <= moment:
            parts.append(self._look)
        if parts:
            self._do_each(parts)
        return self._next_due()

    def _drop_idle_signs(self, moment: float) -> None:
        in_use = set(self._leases.copy().values())
        for sign, due in self._renew_at.copy().items():
            if due <= moment and sign not in in_use:
                del self._renew_at[sign]
                self._retire(sign)

    def _retire(self, sign: SignOfLife) -> None:
        """Let no new run join this sign, so that it lapses once its present runs have ended."""
        for key, each in self._signs.copy().items():
            if each is sign:
                self._signs.pop(key, None)

    def _next_due(self) -> float:
        kept = self._leases.copy()
        first_end = min((lease.ends_at for lease in kept), default=math.inf)
        moment = clock.monotonic()
        signs = {sign for lease, sign in kept.items() if lease.ends_at > moment}
        renewals = (self._renew_at.get(sign, 0.0) for sign in signs)
        look_at = self._look_at if self._watched else math.inf
        return min(max(first_end, self._release_at), look_at, *renewals)

    def _do_each(self, parts: Sequence[Callable[[], None]]) -> None:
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

    def _renew(self, sign: SignOfLife, leases: Sequence[KeptLease]) -> None:
        started, engine = clock.monotonic(), _briefly(self._engine, sign.seconds)
        self._renew_at[sign] = started + retry_pause(sign.seconds)
        sign.write(engine, "renew")
        self._review(engine, leases, "renew")
        self._renew_at[sign] = started + sign.seconds / 3

    def _release(self, leases: Sequence[KeptLease]) -> None:
        try:
            if left := list(filter(self.has, leases)):  # a renewal may just have seen to them
                self._review(_briefly(self._engine), left, "release")
        finally:
            if any(map(self.has, leases)):
                self._release_at = clock.monotonic() + _RELEASE_AGAIN

    def _look(self) -> None:
        self._look_at = clock.monotonic() + _LOOK_EVERY
        _observe(_briefly(self._engine), list(self._watched), "renew")

    def _review(self, engine: Engine, leases: Sequence[KeptLease], operation: str) -> None:
        """Make each record show its lease as that is, and leave the leases that have ended."""
        heads = _observe(engine, [lease.run for lease in leases], operation)
        moment = clock.monotonic()
        ended = [lease for lease in leases if lease.ends_at <= moment]
        unrepaired = _repair(engine, leases, heads, operation)
        for lease in ended:
            if sign := self._leases.get(lease):
                self._retire(sign)  # a write that is still on its way would bring the lease back
                if lease not in unrepaired and lease.ends_at <= moment:
                    self.leave(lease)


def _observe(engine: Engine, runs: Sequence[Observer], operation: str) -> dict[str, Record]:
    """Read the runs' heads, and show each run its own."""
    expected = [run.expects_record() for run in runs]
    task_ids = list({run.task_id: None for run in runs})
    heads = engine.read_many(task_ids, operation, heads=True, fresh=True)
    for run, was_expected in zip(runs, expected, strict=True):
        run.observe(heads.get(run.task_id), was_expected)
    return heads


def _repair(
    engine: Engine, leases: Sequence[KeptLease], heads: Mapping[str, Record], operation: str
) -> set[KeptLease]:
    """Write the repairs that the leases need. Return those whose record has changed meanwhile."""
    found = {lease: head for lease in leases if (head := heads.get(lease.run.task_id))}
    wrong = {lease: head for lease, head in found.items() if lease.repair(head, False)}
    others = [head for lease, head in wrong.items() if not is_of_run(head, lease.run.id)]
    held = live_among(engine, operation, others)
    repairs, unrepaired = dict[KeptLease, Change](), set[KeptLease]()
    for lease, head in wrong.items():
        if (old := engine.read_whole(head, operation)) is None:
            unrepaired.add(lease)
        elif new := lease.repair(old, old.task_id in held):
            repairs[lease] = changes.rewriting(old, new, time_to_live(new), durable=False)
    results = engine.write_many(list(repairs.values()), operation) if repairs else []
    return unrepaired | {lease for lease, ok in zip(repairs, results, strict=True) if not ok}

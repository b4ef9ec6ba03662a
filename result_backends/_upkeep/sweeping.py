"""Sweeps, which fail the tasks whose worker has died or gone quiet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import compress
from typing import Any, NamedTuple

from result_backends._config import parsing
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.lifetimes import Wanted
from result_backends._engine.requests import REFUSED, WriteResult, Writes
from result_backends._model import (
    FAILURE,
    OMITTED,
    PENDING,
    READY_STATES,
    STARTED,
    UNREADABLE,
    Change,
    Record,
    check_states,
    is_internal,
    time_to_live,
)
from result_backends._model.search import Search
from result_backends._retention import Fallback
from result_backends._runs import messages
from result_backends._runs.leases import Lease, leases_of, live_among, require_leases, time_to_renew
from result_backends._runtime import clock
from result_backends._search.filters import STEP, Selection
from result_backends._search.listing import possible_states
from result_backends._search.walking import batched, is_ordered, reread, walk
from result_backends.errors import DecodeError, TaskStuck
from result_backends.events import logger
from result_backends.meta import DEFAULT, Duration

#: Seconds after an outage in which workers deliver what they had to hold back.
_AFTER_AN_OUTAGE = 2.0
#: If the store fails during this many waits for the workers, the tasks are left to the next sweep.
_MOST_GRACES = 3


def check_unfinished(states: str | Iterable[str]) -> frozenset[str]:
    wanted = check_states(states)
    if ready := wanted & READY_STATES:
        raise ValueError(f"a task in {min(ready)} has finished, so it cannot be stuck")
    return wanted


def _walk(
    engine: Engine, states: frozenset[str] | None, cutoff: int | None
) -> Iterator[list[Record]]:
    """Yield batches of heads from before ``cutoff``. With no ``states``, take any running one."""

    def wanted(record: Record) -> bool:
        listed = _may_be_running(record.state) if states is None else record.state in states
        return listed and (cutoff is None or record.updated_at < cutoff)

    some = states
    if states is None and is_ordered(engine):
        some = frozenset(filter(_may_be_running, possible_states(engine)))
    selection = Selection(Search(STEP, until=cutoff), some)
    for batch in batched(filter(wanted, walk(engine, "fail_stuck", selection))):
        heads = batch if is_ordered(engine) else reread(engine, "fail_stuck", batch, heads=True)
        yield list(filter(wanted, heads))


def _may_be_running(state: str) -> bool:
    return not (state in READY_STATES or state in (PENDING, UNREADABLE) or is_internal(state))


def find_stuck(
    engine: Engine, older_than: Duration | None, states: str | Iterable[str] | None
) -> Iterator[list[Record]]:
    """Yield the heads that ``Backend.fail_stuck`` would fail, in batches.

    ``states`` is None where the caller gave none.
    """
    return (suspects.confirm() for suspects in _suspects(engine, older_than, states))


def _suspects(
    engine: Engine, older_than: Duration | None, states: str | Iterable[str] | None
) -> Iterator[_Suspects]:
    if older_than is None:
        require_leases(engine)
        wanted, cutoff = None if states is None else check_unfinished(states), None
    else:
        wanted = check_unfinished(STARTED if states is None else states)
        cutoff = _cutoff(older_than)
    lapsed = dict[float, dict[str, Record]]()
    for batch in _walk(engine, wanted, cutoff):
        leases = leases_of(engine, "fail_stuck", batch)
        for record in batch:
            lease = leases.get(record.task_id)
            if lease and not lease.live and (cutoff is not None or not lease.advisory):
                lapsed.setdefault(lease.seconds, {})[record.task_id] = record
        if cutoff is not None:
            quiet = [record for record in batch if record.task_id not in leases]
            yield _Suspects(engine, quiet, clock.monotonic(), 0.0)
    found_at = clock.monotonic()
    for seconds, by_id in sorted(lapsed.items()):
        for batch in batched(by_id.values()):
            yield _Suspects(engine, batch, found_at, time_to_renew(seconds))


def _cutoff(older_than: Duration) -> int:
    try:
        return round(max(0, clock.now() - parsing.duration(older_than) * 1e6))
    except ValueError as exc:
        raise ValueError(f"bad value for older_than: {exc}") from None


class _Suspects:
    """Gives the workers of some tasks time to show themselves, since after an outage all look dead.

    They have ``seconds`` from ``found_at``, and again from the end of any outage.
    """

    def __init__(
        self, engine: Engine, heads: list[Record], found_at: float, seconds: float
    ) -> None:
        self._engine = engine
        self._heads = heads
        self._found_at, self._seconds = found_at, seconds
        #: How many outages had ended when the heads were last confirmed.
        self._outages: int | None = None

    def confirm(self) -> list[Record]:
        """Return the heads with no live lease. Unless an outage has come since, ask only once."""
        for _ in range(_MOST_GRACES):
            if not self._heads or self._is_confirmed():
                return self._heads
            self._wait_and_look()
        if not self._is_confirmed():
            self._heads = []
        return self._heads

    def _is_confirmed(self) -> bool:
        outage = self._engine.outage
        return outage.since is None and outage.ended == self._outages

    def _wait_and_look(self) -> None:
        engine, outage, seconds = self._engine, self._engine.outage, self._seconds
        if outage.since is not None:
            engine.run("fail_stuck", engine.store.ping)
        self._outages = outage.ended
        until = max(self._found_at + seconds, outage.ended_at + max(seconds, _AFTER_AN_OUTAGE))
        if (wait := until - clock.monotonic()) > 0:
            engine.sleep(wait)
        if wait > 0 or seconds:
            live = live_among(engine, "fail_stuck", self._heads)
            self._heads = [head for head in self._heads if head.task_id not in live]


class _Failures(Writes):
    """Sends a sweep's failures. A retry would be the first write after an outage, so it waits."""

    def __init__(self, engine: Engine, failures: Sequence[Change], suspects: _Suspects) -> None:
        super().__init__(engine, "fail_stuck", failures)
        self._suspects = suspects
        self._stuck: set[str] = set()

    def attempt(self) -> Any:
        self._stuck = {head.task_id for head in self._suspects.confirm()}
        return super().attempt()

    def _store(self, changes: Sequence[Change]) -> list[WriteResult]:
        stuck = [change.record.task_id in self._stuck for change in changes]
        results = iter(super()._store(list(compress(changes, stuck))) if any(stuck) else ())
        return [next(results) if is_stuck else REFUSED for is_stuck in stuck]


def with_lapsed_leases(engine: Engine) -> Iterator[tuple[Record, Lease]]:
    """Yield each head whose lease has lapsed, with that lease. After an outage, some may live."""
    for batch in _walk(engine, None, None):
        leases = leases_of(engine, "fail_stuck", batch)
        for record in batch:
            if (lease := leases.get(record.task_id)) and not lease.live:
                yield record, lease


class Swept(NamedTuple):
    """Tells what a sweep did with the stuck tasks."""

    failed: list[str]
    #: Why each of these was left as it is.
    left: dict[str, str]


def sweep(
    engine: Engine,
    older_than: Duration | None,
    states: str | Iterable[str] | None,
    dry_run: bool = False,
    expires: Wanted = DEFAULT,
) -> Swept:
    """Fail the stuck tasks, except those that would lose their extra.

    A dry run fetches no large payload, and so takes each for one that can be decoded.
    """
    if engine.spool and not dry_run:
        engine.spool.deliver()
    found = _suspects(engine, older_than, states)
    return _fail(engine, found, older_than is None, expires, dry_run)


def fail_lost(engine: Engine, heads: list[Record], expires: Wanted) -> Swept:
    """Fail these tasks as ``sweep`` would, for a caller who knows that their worker has died."""
    found = (_Suspects(engine, batch, clock.monotonic(), 0.0) for batch in batched(heads))
    return _fail(engine, found, True, expires, False)


def _fail(
    engine: Engine, found: Iterable[_Suspects], lapsed: bool, expires: Wanted, dry_run: bool
) -> Swept:
    swept = Swept([], {})
    for suspects in found:
        failures = []
        for head in suspects.confirm():
            if dry_run and head.payload == OMITTED:
                swept.failed.append(head.task_id)
                continue
            try:
                if record := engine.read_whole(head, "fail_stuck"):
                    failures.append(_failure(engine, record, lapsed, expires))
            except DecodeError as exc:
                swept.left[head.task_id] = str(exc)
        if failures and not dry_run:
            failures = list(
                compress(failures, engine.finish(_Failures(engine, failures, suspects)))
            )
        swept.failed.extend(change.record.task_id for change in failures)
    return swept


def spare(engine: Engine, task_id: str, run_id: int) -> None:
    """Take a run's lease out of its record, since it has ended and its task goes on elsewhere."""
    for _ in range(_MOST_GRACES):
        head = engine.read_head(task_id, "release")
        if not (head and head.run and head.run.id == run_id and head.run.holder):
            return
        if old := engine.read_whole(head, "release"):
            new = old._replace(run=head.run._replace(lease=0, holder=0))
            if engine.write(changes.rewriting(old, new, time_to_live(old)), "release"):
                return


def fail_stuck(
    engine: Engine, older_than: Duration | None, states: str | Iterable[str] | None
) -> list[str]:
    failed, left = sweep(engine, older_than, states)
    for task_id, reason in left.items():
        logger.warning("%r is stuck, and is left as it is: %s", task_id, reason)
    return failed


def _failure(engine: Engine, record: Record, lapsed: bool, expires: Wanted) -> Change:
    idle = timedelta(seconds=round((clock.now() - record.updated_at) / 1e6))
    why = "its worker stopped renewing the lease" if lapsed else f"no update for {idle}"
    error = TaskStuck(f"{why} in state {record.state}")
    # A claim's run is fenced from here on, so nothing can replace its failure.
    was_claimed = record.run is not None and record.run.claimed
    message = messages.read(engine, record.run.id) if record.run and not was_claimed else None
    return changes.ending(
        *(engine, record, FAILURE, error, not was_claimed),
        message=message and message.extra,
        expires=Fallback(message.expires[0]) if message and message.expires else expires,
    )

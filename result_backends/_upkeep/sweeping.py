"""Sweeps, which fail the tasks whose worker has died or gone quiet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

from result_backends._config import parsing
from result_backends._engine import changes
from result_backends._engine.engine import Engine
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
)
from result_backends._model.search import Search
from result_backends._runs.leases import leases_of, live_among, require_leases, time_to_renew
from result_backends._runtime import clock
from result_backends._search.filters import STEP, Selection
from result_backends._search.listing import possible_states
from result_backends._search.walking import batched, is_ordered, reread, walk
from result_backends.errors import DecodeError, TaskStuck
from result_backends.events import logger
from result_backends.meta import Duration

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
    if older_than is None:
        require_leases(engine)
        wanted, cutoff = None if states is None else check_unfinished(states), None
    else:
        wanted = check_unfinished(STARTED if states is None else states)
        cutoff = _cutoff(older_than)
    grace, lapsed = _Grace(engine), dict[float, dict[str, Record]]()
    for batch in _walk(engine, wanted, cutoff):
        leases = leases_of(engine, "fail_stuck", batch)
        for record in batch:
            if (lease := leases.get(record.task_id)) and not lease.live:
                lapsed.setdefault(lease.seconds, {})[record.task_id] = record
        if cutoff is not None:
            yield grace.confirm([record for record in batch if record.task_id not in leases], 0.0)
    grace.restart()
    for seconds, by_id in sorted(lapsed.items()):
        for batch in batched(by_id.values()):
            yield grace.confirm(batch, time_to_renew(seconds))


def _cutoff(older_than: Duration) -> int:
    try:
        return round(max(0, clock.now() - parsing.duration(older_than) * 1e6))
    except ValueError as exc:
        raise ValueError(f"bad value for older_than: {exc}") from None


class _Grace:
    """Gives living workers time to show themselves, since after an outage all look dead."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.restart()

    def restart(self) -> None:
        self._since = clock.monotonic()

    def confirm(self, heads: list[Record], seconds: float) -> list[Record]:
        """Return the heads with no live lease, once the store has answered for so many seconds."""
        engine, outage = self._engine, self._engine.outage
        for _ in range(_MOST_GRACES if heads else 0):
            outages = outage.ended
            until = max(self._since + seconds, outage.ended_at + max(seconds, _AFTER_AN_OUTAGE))
            if (wait := until - clock.monotonic()) > 0:
                engine.sleep(wait)
            live = live_among(engine, "fail_stuck", heads) if wait > 0 or seconds else set()
            if outage.ended == outages:
                return [head for head in heads if head.task_id not in live]
        return []


def with_lapsed_leases(engine: Engine) -> Iterator[tuple[Record, float]]:
    """Yield each head whose lease has lapsed, with its length. After an outage, some may live."""
    for batch in _walk(engine, None, None):
        leases = leases_of(engine, "fail_stuck", batch)
        for record in batch:
            if (lease := leases.get(record.task_id)) and not lease.live:
                yield record, lease.seconds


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
) -> Swept:
    """Fail the stuck tasks, except those that would lose their extra.

    A dry run fetches no large payload, and so takes each for one that can be decoded.
    """
    swept = Swept([], {})
    if engine.spool and not dry_run:
        engine.spool.deliver()
    for heads in find_stuck(engine, older_than, states):
        failures = []
        for head in heads:
            if dry_run and head.payload == OMITTED:
                swept.failed.append(head.task_id)
                continue
            try:
                if record := engine.read_whole(head, "fail_stuck"):
                    failures.append(_failure(engine, record, older_than is None))
            except DecodeError as exc:
                swept.left[head.task_id] = str(exc)
        if failures and not dry_run:
            failures = list(compress(failures, engine.write_many(failures, "fail_stuck")))
        swept.failed.extend(change.record.task_id for change in failures)
    return swept


def fail_stuck(
    engine: Engine, older_than: Duration | None, states: str | Iterable[str] | None
) -> list[str]:
    failed, left = sweep(engine, older_than, states)
    for task_id, reason in left.items():
        logger.warning("%r is stuck, and is left as it is: %s", task_id, reason)
    return failed


def _failure(engine: Engine, record: Record, lapsed: bool) -> Change:
    idle = timedelta(seconds=round((clock.now() - record.updated_at) / 1e6))
    why = "its worker stopped renewing the lease" if lapsed else f"no update for {idle}"
    error = TaskStuck(f"{why} in state {record.state}")
    # A claim's run is fenced from here on, so nothing can replace its failure.
    was_claimed = record.run is not None and record.run.claimed
    return changes.ending(engine, record, FAILURE, error, provisional=not was_claimed)

"""Failing stuck tasks, and removing expired records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._engine.facts import RunExtra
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
    new_record,
)
from result_backends._model.search import Search
from result_backends._runs.markers import leases_of, require_leases
from result_backends._runtime import clock
from result_backends._search.filters import STEP, Selection
from result_backends._search.listing import possible_states
from result_backends._search.walking import batched, is_ordered, reread, walk
from result_backends.errors import DecodeError, TaskStuck
from result_backends.events import logger
from result_backends.meta import Duration

#: The longest pause between two batches of a purge.
_LONGEST_REST = 0.1
#: If the store fails during this many waits for a renewal, those tasks are left to the next sweep.
_MOST_GRACES = 3


def check_unfinished(states: str | Iterable[str]) -> frozenset[str]:
    wanted = check_states(states)
    if ready := wanted & READY_STATES:
        raise ValueError(f"a task in {min(ready)} has finished, so it cannot be stuck")
    return wanted


def _walk(
    engine: Engine, states: frozenset[str] | None, cutoff: int | None
) -> Iterator[list[Record]]:
    """Batches of heads that were updated before ``cutoff``. None: in any running state."""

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
    """Batches of heads. ``Backend.fail_stuck`` says which, and None is its default ``states``."""
    if older_than is None:
        require_leases(engine)
        yield from _lapsed(engine, None if states is None else check_unfinished(states))
        return
    try:
        cutoff = round(max(0, clock.now() - parsing.duration(older_than) * 1e6))
    except ValueError as exc:
        raise ValueError(f"bad value for older_than: {exc}") from None
    for batch in _walk(engine, check_unfinished(STARTED if states is None else states), cutoff):
        leases = leases_of(engine, "fail_stuck", batch)
        yield [r for r in batch if not (r.task_id in leases and leases[r.task_id].live)]


def with_lapsed_leases(
    engine: Engine, states: frozenset[str] | None = None
) -> Iterator[tuple[Record, float]]:
    """Each head, with the length of its lease. After an outage, the living are among them."""
    for batch in _walk(engine, states, None):
        leases = leases_of(engine, "fail_stuck", batch)
        for record in batch:
            if (lease := leases.get(record.task_id)) and not lease.live:
                yield record, lease.seconds


def _lapsed(engine: Engine, states: frozenset[str] | None) -> Iterator[list[Record]]:
    by_length: dict[float, dict[str, Record]] = {}
    for record, seconds in with_lapsed_leases(engine, states):
        by_length.setdefault(seconds, {})[record.task_id] = record
    since, outages = clock.monotonic(), engine.outage.ended
    for seconds, by_id in sorted(by_length.items()):
        for batch in batched(by_id.values()):
            # After an outage every lease has lapsed, and the living need time to renew theirs.
            for _ in range(_MOST_GRACES):
                engine.sleep(max(0.0, since + seconds / 2 - clock.monotonic()))
                leases = leases_of(engine, "fail_stuck", batch)
                if engine.outage.ended == outages:
                    yield [r for r in batch if r.task_id in leases and not leases[r.task_id].live]
                    break
                since, outages = clock.monotonic(), engine.outage.ended


class Swept(NamedTuple):
    """What a sweep did with the stuck tasks."""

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
    for heads in find_stuck(engine, older_than, states):
        changes = []
        for head in heads:
            if dry_run and head.payload == OMITTED:
                swept.failed.append(head.task_id)
                continue
            try:
                changes.append(_failure(engine, head, older_than is None))
            except DecodeError as exc:
                swept.left[head.task_id] = str(exc)
        accepted = [True] * len(changes) if dry_run else engine.write_many(changes, "fail_stuck")
        swept.failed.extend(change.record.task_id for change in compress(changes, accepted))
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
    return ending(engine, record, FAILURE, TaskStuck(f"{why} in state {record.state}"))


def ending(engine: Engine, record: Record, state: str, result: object) -> Change:
    """Return the write that ends another writer's task, if it is unchanged.

    The task keeps its extra and its lifetime. Raises ``DecodeError`` if its extra would be lost.
    """
    whole: Record | None = record
    if record.payload == OMITTED:
        whole = engine.read_many([record.task_id], "fail_stuck", fresh=True).get(record.task_id)
    meta = engine.meta(record.task_id, whole)
    if (extra := meta.extra) and not engine.codec.storable([extra]):
        raise DecodeError(
            f"cannot keep the extra of {record.task_id!r}. "
            "Set serializer and max_result_bytes as its writer did"
        )
    ttl = None if record.expires_at is None else (record.expires_at - record.updated_at) / 1e6
    if ttl is not None and ttl <= 0:  # an earlier writer's clock was ahead
        ttl = engine.settings.expires
    payload = engine.codec.encode(record.task_id, result, None, extra)
    run = RunExtra({}, worker=meta.worker, queue=meta.queue, attempt=meta.attempt)
    change = Change(
        engine.described(new_record(record.task_id, state, payload, ttl), result, run),
        ttl,
        engine.settings.final_states,
        only=frozenset({record.state}),
        create=False,
        before=record.updated_at + 1,
    )
    return engine.noted(change) if engine.settings.history else change


def purge_expired(engine: Engine) -> int:
    total = 0
    while True:
        started = clock.monotonic()
        removed = engine.run("purge_expired", engine.store.purge, STEP)
        total += removed
        # A short batch ends it. An empty one may never come, as records keep expiring.
        if removed < STEP:
            _remove_unused_objects(engine)
            return total
        # Without a pause, SQLite's other writers would never find its one lock free.
        engine.sleep(min(clock.monotonic() - started, _LONGEST_REST))


def _remove_unused_objects(engine: Engine) -> None:
    if engine.settings.offload:
        from result_backends._engine.layers.offload import Offload

        if isinstance(store := engine.store, Offload):
            names = engine.run("purge_expired", store.old_objects)
            for start in range(0, len(names), 100):
                engine.run("purge_expired", store.remove_unused, names[start : start + 100])

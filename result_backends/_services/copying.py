"""Copying one store's records to another, as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from result_backends._core.engine import Engine
from result_backends._core.search import Search
from result_backends._core.store import Tip
from result_backends._services.filters import STEP
from result_backends._services.journal import Reader
from result_backends._services.walking import batched, pages, reread, scan
from result_backends.codec.facts import latest_of
from result_backends.codec.payload import POINTER
from result_backends.errors import ResultTooLarge
from result_backends.records import (
    SAVED_GROUP,
    UNREADABLE,
    Change,
    Record,
    facts_of,
    is_internal,
    time_to_live,
    with_facts,
)


@dataclass
class Tally:
    """What became of the source's records."""

    copied: int = 0
    #: The destination had the very same write.
    unchanged: int = 0
    #: The destination had a final or a newer record, which stays.
    kept: int = 0
    #: Saved groups that were copied. The counts above are of tasks alone.
    groups: int = 0
    #: Why each of these ids could not be copied.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def seen(self) -> int:
        return self.copied + self.unchanged + self.kept + len(self.failed)


def copy_records(source: Engine, destination: Engine, tally: Tally) -> Iterator[None]:
    """Copy every live record, undecoded, and yield after each batch.

    The source is only read, and each write is guarded, so both may be in use and it may be rerun.
    """
    scans = source.store.traits.listing != "index"
    records = scan(source, "copy") if scans else pages(source, "copy", Search(STEP), False, True)
    wanted = (r for r in records if r.state == SAVED_GROUP or not is_internal(r.state))
    for batch in batched(wanted, STEP):
        whole = reread(source, "copy", batch) if scans else batch
        copy_batch(whole, destination, tally)
        if source.store.traits.journal and destination.store.traits.journal:
            _copy_journals(source, destination, [record.task_id for record in whole], tally)
        yield


def _copy_journals(source: Engine, destination: Engine, task_ids: list[str], tally: Tally) -> None:
    def tips(engine: Engine, task_ids: list[str]) -> dict[str, Tip]:
        found = engine.run("copy", engine.store.tips, task_ids) if task_ids else ()
        return {tip.record.task_id: tip for tip in found}

    ours = {task_id: tip for task_id, tip in tips(source, task_ids).items() if tip.last}
    for task_id, theirs in tips(destination, list(ours)).items():
        tip, reader = ours[task_id], Reader("copy", theirs.last)
        if theirs.record.first_token != tip.record.first_token:
            continue
        if _have_diverged(source, tip, destination, theirs):
            tally.failed[task_id] = "its journal has grown in both stores, so each keeps its own"
            continue
        while reader.after < tip.last:
            if page := reader.page(source, tip):
                limit = tip.last - tip.first + 1
                destination.run("copy", destination.store.restore, tip.record, page, limit)


def _have_diverged(source: Engine, ours: Tip, destination: Engine, theirs: Tip) -> bool:
    """Whether the newest number that both have is that of two different entries."""
    seq = min(ours.last, theirs.last)
    if seq < max(ours.first, theirs.first, 1):
        return False
    tokens = {
        entry.token
        for engine, tip in ((source, ours), (destination, theirs))
        for entry in engine.run("copy", engine.store.entries, tip.record, seq - 1, seq)
    }
    return len(tokens) > 1


def copy_batch(
    records: list[Record],
    destination: Engine,
    tally: Tally,
    is_undated: Callable[[Record], bool] = lambda record: False,
    is_mirror: Callable[[Record, Record], bool] = lambda record, old: False,
) -> None:
    """An undated record may be of any age. It replaces no dated one, and any other replaces it."""
    there = destination.read_many(
        list({record.task_id: 0 for record in records}), "copy", heads=True
    )
    changes = []
    for record in records:
        ttl, old = time_to_live(record), there.get(record.task_id)
        if record.state == UNREADABLE:
            tally.failed[record.task_id] = "it is damaged, or no record of this library"
        elif record.payload.startswith(POINTER):
            tally.failed[record.task_id] = (
                "it is offloaded, and SRC lacks its writer's ?offload=, or the object is lost"
            )
        elif old is not None and old.token == record.token:
            tally.unchanged += not is_internal(record.state)
        elif old is not None and is_mirror(record, old):
            tally.kept += not is_internal(record.state)
        elif ttl is None or ttl > 0:
            final = destination.settings.final_states
            record = _for(destination, record)
            change = Change(record, ttl, final, before=record.updated_at, verbatim=True)
            if old is not None and is_undated(old):
                change = change._replace(before=old.updated_at + 1)
            elif is_undated(record):
                change = change._replace(only=frozenset())
            changes.append(change)
    _write(changes, destination, tally)


def _for(destination: Engine, record: Record) -> Record:
    """With any facts that only its payload shows, so that searches there find it."""
    if not destination.store.traits.tags or is_internal(record.state):
        return Record(*record)
    if not any(latest := latest_of(record, destination.codec)):
        return record
    return with_facts(record, facts_of(record)._replace(latest=latest))


def _write(changes: list[Change], destination: Engine, tally: Tally) -> None:
    try:
        outcomes = destination.write_many(changes, "copy")
    except ResultTooLarge as exc:
        if len(changes) == 1:
            tally.failed[changes[0].record.task_id] = str(exc)
            return
        # One record has failed its batch. Batches before that one have landed.
        outcomes = exc.outcomes
    for change, accepted in zip(changes, outcomes, strict=True):
        if accepted is None:
            _write([change], destination, tally)
        elif is_internal(change.record.state):
            tally.groups += accepted
        elif accepted:
            tally.copied += 1
        else:
            tally.kept += 1

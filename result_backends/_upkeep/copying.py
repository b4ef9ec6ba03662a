"""Copying one store's records to another, as they are, and naming whatever stays behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from result_backends._engine.engine import Engine
from result_backends._engine.facts import MOST_TAGS
from result_backends._engine.store import Tip
from result_backends._groups.groups import count_open
from result_backends._groups.keys import KEY
from result_backends._journal.journal import Reader
from result_backends._model import (
    NO_FACTS,
    PENDING,
    SAVED_GROUP,
    SUCCESS,
    UNREADABLE,
    Change,
    Record,
    RequiredTags,
    facts_of,
    is_internal,
    time_to_live,
    with_facts,
)
from result_backends._model.search import Search
from result_backends._search.filters import STEP
from result_backends._search.walking import batched, pages, reread, scan
from result_backends.codec.fields import latest_of
from result_backends.codec.payload import POINTER
from result_backends.errors import ResultTooLarge


class Copy(NamedTuple):
    """What became of one record."""

    record: Record
    verdict: Literal["copied", "unchanged", "kept"]
    #: The head that the destination had under its id.
    old: Record | None


@dataclass
class Tally:
    """What became of the source's records. Each task is counted in one place."""

    copied: int = 0
    #: The destination had the very same write.
    unchanged: int = 0
    #: The destination had a final or a newer record, which stays.
    kept: int = 0
    #: Saved groups that were copied. The counts above are of tasks alone.
    groups: int = 0
    #: Why each of these ids could not be copied whole.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def seen(self) -> int:
        return self.copied + self.unchanged + self.kept + len(self.failed)

    def add(self, copies: Iterable[Copy]) -> None:
        for record, verdict, _ in copies:
            if record.state == SAVED_GROUP:
                self.groups += verdict == "copied"
            elif not (is_internal(record.state) or record.task_id in self.failed):
                setattr(self, verdict, getattr(self, verdict) + 1)


def copy_records(source: Engine, destination: Engine, tally: Tally) -> Iterator[int]:
    """Copy every live record, undecoded. For each batch, yield how many open chords it left.

    The source is only read, and each write is guarded, so both may be in use and it may be rerun.
    """
    scans = source.store.traits.listing != "index"
    records = scan(source, "copy") if scans else pages(source, "copy", Search(STEP), False, True)
    for batch in batched(records, STEP):
        wanted = [r for r in batch if r.state in (SAVED_GROUP, KEY) or not is_internal(r.state)]
        _copy_whole(source, destination, reread(source, "copy", wanted) if scans else wanted, tally)
        yield count_open(source, batch)


def _copy_whole(source: Engine, destination: Engine, records: list[Record], tally: Tally) -> None:
    ours = {key: tip for key, tip in _tips(source, records).items() if tip.last}
    fitting = [record for record in records if _fits(record, destination, tally)]
    copies = _place(fitting, destination, tally)
    theirs = _tips(destination, [copy.record for copy in copies if copy.record.task_id in ours])
    for copy in copies:
        task_id = copy.record.task_id
        if is_internal(copy.record.state):
            continue
        reasons = [_conflict(copy), _tags_left(copy, destination)]
        if task_id in ours:
            reasons.append(_copy_journal(source, ours[task_id], destination, theirs.get(task_id)))
        if any(reasons):
            tally.failed[task_id] = "; ".join(filter(None, reasons))
    tally.add(copies)


def _fits(record: Record, destination: Engine, tally: Tally) -> bool:
    try:
        destination.codec.check_size(record.task_id, record.payload)
    except ResultTooLarge as exc:
        tally.failed[record.task_id] = f"DST's readers would refuse it: {exc}"
        return False
    return True


def _tags(record: Record | None) -> tuple[str, ...]:
    return (record and facts_of(record).tags) or ()


def _conflict(copy: Copy) -> str | None:
    """Say what one store knows of this task that the other's record does not continue."""
    record, verdict, old = copy
    if old is None or verdict == "unchanged":
        return None
    created_twice = old.first_token != record.first_token
    if verdict == "copied":
        ran_there = created_twice and old.state != PENDING
        return f"it ran in both stores, and SRC's {record.state} is newer" if ran_there else None
    stays = f"DST keeps its {old.state}"
    if created_twice and record.state != PENDING:
        return f"it ran in both stores. {stays}, and its other run is in SRC alone"
    same_value = (old.state, old.payload) == (record.state, record.payload)
    if not same_value and (record.state == SUCCESS or record.updated_at > old.updated_at):
        return f"it went on in both stores. {stays}, and SRC has {record.state}"
    return None


def _tags_left(copy: Copy, destination: Engine) -> str | None:
    ours, theirs = set(_tags(copy.record)), set(_tags(copy.old))
    if ours and not destination.store.traits.tags:
        return "its tags are left behind, since DST keeps none"
    if copy.verdict == "kept" and ours - theirs:
        return "some of its tags are in SRC alone"
    return None


def _tips(engine: Engine, records: Iterable[Record]) -> dict[str, Tip]:
    task_ids = [record.task_id for record in records]
    asks = task_ids and engine.store.traits.journal
    found = engine.run("copy", engine.store.tips, task_ids) if asks else ()
    return {tip.record.task_id: tip for tip in found}


def _copy_journal(source: Engine, ours: Tip, destination: Engine, theirs: Tip | None) -> str | None:
    """Add the entries that the destination lacks. Return why that cannot be done."""
    if not destination.store.traits.journal:
        return "its journal is left behind, since DST keeps none"
    if theirs is None:  # it has just expired or been forgotten
        return None
    if theirs.record.first_token != ours.record.first_token:
        return "the journal of its run in SRC is left behind"
    if _have_diverged(source, ours, destination, theirs):
        return "its journal has grown in both stores, so each keeps its own"
    reader, limit = Reader("copy", theirs.last), ours.last - ours.first + 1
    while reader.after < ours.last:
        if page := reader.page(source, ours):
            destination.run("copy", destination.store.restore, ours.record, page, limit)
    return None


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
    is_undated: Callable[[Record], bool],
    is_mirror: Callable[[Record, Record], bool],
) -> None:
    """Store imported records.

    An undated record may be of any age. It replaces no dated one, and any other replaces it.
    """
    tally.add(_place(records, destination, tally, is_undated, is_mirror))


def _heads(engine: Engine, records: Iterable[Record]) -> Mapping[str, Record]:
    return engine.read_many(list({record.task_id: 0 for record in records}), "copy", heads=True)


def _place(
    records: list[Record],
    destination: Engine,
    tally: Tally,
    is_undated: Callable[[Record], bool] = lambda record: False,
    is_mirror: Callable[[Record, Record], bool] = lambda record, old: False,
) -> list[Copy]:
    """Write the records that are news there. Any that cannot be stored go to ``tally.failed``."""
    there = _heads(destination, records)
    others = [o for r in records if (o := there.get(r.task_id)) and o.first_token != r.first_token]
    journaled = {key for key, tip in _tips(destination, others).items() if tip.last}
    copies, changes, sent = [], [], []
    for record in records:
        ttl, old = time_to_live(record), there.get(record.task_id)
        if record.state == UNREADABLE:
            tally.failed[record.task_id] = "it is damaged, or no record of this library"
        elif record.payload.startswith(POINTER) and not is_internal(record.state):
            tally.failed[record.task_id] = (
                "it is offloaded, and SRC lacks its writer's ?offload=, or the object is lost"
            )
        elif old is not None and old.token == record.token:
            copies.append(Copy(record, "unchanged", old))
        elif old is not None and is_mirror(record, old):
            copies.append(Copy(record, "kept", old))
        elif len(_tags(new := _for(destination, record, old))) > MOST_TAGS:
            tally.failed[record.task_id] = f"its two records have over {MOST_TAGS} tags in all"
        elif ttl is None or ttl > 0:
            # A journal lasts only as long as its record does, so that one is updated in place.
            verbatim, final = record.task_id not in journaled, destination.settings.final_states
            change = Change(new, ttl, final, before=record.updated_at, verbatim=verbatim)
            if old is not None and is_undated(old):
                change = change._replace(before=old.updated_at + 1)
            elif is_undated(record):
                change = change._replace(only=frozenset())
            changes.append(change)
            sent.append(record)
    outcomes = list(zip(sent, _write(changes, destination, tally), strict=True))
    # Another writer may have come first, since the destination was read.
    winners = _heads(destination, [record for record, accepted in outcomes if accepted is False])
    return copies + [
        Copy(r, "copied", there.get(r.task_id)) if ok else Copy(r, "kept", winners.get(r.task_id))
        for r, ok in outcomes
        if ok is not None
    ]


def _for(destination: Engine, record: Record, old: Record | None) -> Record:
    """Add the facts that only its payload shows, and the tags of another run that it replaces."""
    if not destination.store.traits.tags or is_internal(record.state):
        return Record(*record)
    facts = facts_of(record)
    if any(latest := latest_of(record, destination.codec)):
        facts = facts._replace(latest=latest)
    others = _tags(old) if old and old.first_token != record.first_token else ()
    if tags := RequiredTags(dict.fromkeys([*_tags(record), *others])):
        facts = facts._replace(tags=tags)
    return record if facts == NO_FACTS else with_facts(record, facts)


def _write(changes: list[Change], destination: Engine, tally: Tally) -> list[bool | None]:
    """Return whether each change was accepted, or None for one that is too large."""
    try:
        return [*destination.write_many(changes, "copy")]
    except ResultTooLarge as exc:
        if len(changes) == 1:
            tally.failed[changes[0].record.task_id] = str(exc)
            return [None]
        # One record has failed its batch. Batches before that one have landed.
        outcomes = exc.outcomes
    return [
        _write([change], destination, tally)[0] if accepted is None else accepted
        for change, accepted in zip(changes, outcomes, strict=True)
    ]

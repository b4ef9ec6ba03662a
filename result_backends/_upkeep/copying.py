"""Copying one store's records to another, as they are, and naming whatever stays behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.store import JournalRange
from result_backends._groups.groups import count_open
from result_backends._groups.keys import KEY
from result_backends._journal import steps
from result_backends._journal.journal import Reader, journal_of
from result_backends._model import (
    FIRST_OPTIONAL,
    MOST_TAGS,
    NO_OPTIONAL_FIELDS,
    PENDING,
    SAVED_GROUP,
    SUCCESS,
    UNREADABLE,
    Change,
    NewStep,
    Record,
    is_internal,
    time_to_live,
)
from result_backends._model.search import Search
from result_backends._search.filters import STEP
from result_backends._search.walking import batched, listed, reread, scan, searcher_of
from result_backends.codec.fields import with_payload_fields
from result_backends.codec.payload import POINTER
from result_backends.errors import ResultTooLarge


class Copy(NamedTuple):
    """Says what became of one record."""

    record: Record
    verdict: Literal["copied", "unchanged", "kept"]
    #: The head that the destination had under its id.
    old: Record | None


@dataclass
class CopyCounts:
    """Counts what became of the source's records. Each task is counted in one place."""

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


def copy_records(source: Engine, destination: Engine, counts: CopyCounts) -> Iterator[int]:
    """Copy every live record, undecoded. For each batch, yield how many open chords it left.

    The source is only read, and each write is guarded, so both may be in use and it may be rerun.
    """
    scans = searcher_of(source).list is None
    records = scan(source, "copy") if scans else listed(source, "copy", Search(STEP))
    for batch in batched(records, STEP):
        wanted = [r for r in batch if r.state in (SAVED_GROUP, KEY) or not is_internal(r.state)]
        _copy_whole(
            source, destination, reread(source, "copy", wanted) if scans else wanted, counts
        )
        yield count_open(source, batch)


def _copy_whole(
    source: Engine, destination: Engine, records: list[Record], counts: CopyCounts
) -> None:
    ours = _journals(source, records, with_entries=True)
    fitting = [record for record in records if _fits(record, destination, counts)]
    copies = _place(fitting, destination, counts)
    theirs = _journals(destination, [copy.record for copy in copies if copy.record.task_id in ours])
    for copy in copies:
        task_id = copy.record.task_id
        if is_internal(copy.record.state):
            continue
        reasons = [_conflict(copy), _tags_left(copy, destination)]
        if task_id in ours:
            reasons.append(_copy_journal(source, ours[task_id], destination, theirs.get(task_id)))
        if any(reasons):
            counts.failed[task_id] = "; ".join(filter(None, reasons))
    counts.add(copies)


def _fits(record: Record, destination: Engine, counts: CopyCounts) -> bool:
    try:
        destination.codec.check_size(record.task_id, record.payload)
    except ResultTooLarge as exc:
        counts.failed[record.task_id] = f"DST's readers would refuse it: {exc}"
        return False
    return True


def _tags(record: Record | None) -> tuple[str, ...]:
    return (record and record.tags) or ()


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
    if ours and not destination.store.traits.whole_records:
        return "its tags are left behind, since DST keeps none"
    if copy.verdict == "kept" and ours - theirs:
        return "some of its tags are in SRC alone"
    return None


def _journals(
    engine: Engine, records: Iterable[Record], with_entries: bool = False
) -> dict[str, JournalRange]:
    """Return the range of each live record's journal, or only of those that hold anything."""
    task_ids = [record.task_id for record in records]
    journal = engine.store.journal
    found = engine.run("copy", journal.ranges, task_ids) if journal and task_ids else ()
    return {span.record.task_id: span for span in found if _has_any(span) or not with_entries}


def _has_any(span: JournalRange) -> bool:
    return bool(span.last or span.has_steps)


def _copy_journal(
    source: Engine, ours: JournalRange, destination: Engine, theirs: JournalRange | None
) -> str | None:
    """Add the steps and entries that the destination lacks. Return why that cannot be done."""
    what = "journal and steps" if ours.has_steps else "journal"
    left = "are left behind" if ours.has_steps else "is left behind"
    if (journal := destination.store.journal) is None:
        return f"its {what} {left}, since DST keeps none"
    if theirs is None:  # it has just expired or been forgotten
        return None
    if theirs.record.first_token != ours.record.first_token:
        return f"the {what} of its run in SRC {left}"
    if ours.has_steps:
        there = {key for key, _ in steps.each(destination, theirs.record, "copy")}
        for key, data in steps.each(source, ours.record, "copy"):
            if key not in there:
                destination.run("copy", journal.add_step, theirs.record, NewStep(key, data))
    if _have_diverged(source, ours, destination, theirs):
        return "its journal has grown in both stores, so each keeps its own"
    reader, limit = Reader("copy", theirs.last), ours.last - ours.first + 1
    while reader.after < ours.last:
        if page := reader.page(source, ours):
            destination.run("copy", journal.restore, ours.record, page, limit)
    return None


def _have_diverged(
    source: Engine, ours: JournalRange, destination: Engine, theirs: JournalRange
) -> bool:
    """Return whether the newest number that both have is that of two different entries."""
    seq = min(ours.last, theirs.last)
    if seq < max(ours.first, theirs.first, 1):
        return False
    tokens = {
        entry.token
        for engine, span in ((source, ours), (destination, theirs))
        for entry in engine.run("copy", journal_of(engine).entries, span.record, seq - 1, seq)
    }
    return len(tokens) > 1


def copy_batch(
    records: list[Record],
    destination: Engine,
    counts: CopyCounts,
    is_undated: Callable[[Record], bool],
    is_mirror: Callable[[Record, Record], bool],
) -> None:
    """Store imported records.

    An undated record may be of any age. It replaces no dated one, and any other replaces it.
    """
    counts.add(_place(records, destination, counts, is_undated, is_mirror))


def _heads(engine: Engine, records: Iterable[Record]) -> Mapping[str, Record]:
    return engine.read_many(list({record.task_id: 0 for record in records}), "copy", heads=True)


def _place(
    records: list[Record],
    destination: Engine,
    counts: CopyCounts,
    is_undated: Callable[[Record], bool] = lambda record: False,
    is_mirror: Callable[[Record, Record], bool] = lambda record, old: False,
) -> list[Copy]:
    """Write the records that are news there. Any that cannot be stored go to ``counts.failed``."""
    there = _heads(destination, records)
    others = [o for r in records if (o := there.get(r.task_id)) and o.first_token != r.first_token]
    journaled = _journals(destination, others, with_entries=True)
    copies, batch, sent = [], [], []
    for record in records:
        ttl, old = time_to_live(record), there.get(record.task_id)
        if record.state == UNREADABLE:
            counts.failed[record.task_id] = "it is damaged, or no record of this library"
        elif record.payload.startswith(POINTER) and not is_internal(record.state):
            counts.failed[record.task_id] = (
                "it is offloaded, and SRC lacks its writer's ?offload=, or the object is lost"
            )
        elif old is not None and old.token == record.token:
            copies.append(Copy(record, "unchanged", old))
        elif old is not None and is_mirror(record, old):
            copies.append(Copy(record, "kept", old))
        elif len(_tags(new := _for(destination, record, old))) > MOST_TAGS:
            counts.failed[record.task_id] = f"its two records have over {MOST_TAGS} tags in all"
        elif ttl is None or ttl > 0:
            # A journal lasts only as long as its record does, so that one is updated in place.
            in_place, final = record.task_id in journaled, destination.settings.final_states
            before = old.updated_at + 1 if old is not None and is_undated(old) else None
            change = changes.copying(new, ttl, final, before=before, in_place=in_place)
            only_if_absent = before is None and is_undated(record)
            batch.append(changes.if_unchanged(change, None) if only_if_absent else change)
            sent.append(record)
    outcomes = list(zip(sent, _write(batch, destination, counts), strict=True))
    # Another writer may have come first, since the destination was read.
    winners = _heads(destination, [record for record, accepted in outcomes if accepted is False])
    return copies + [
        Copy(r, "copied", there.get(r.task_id)) if ok else Copy(r, "kept", winners.get(r.task_id))
        for r, ok in outcomes
        if ok is not None
    ]


def _for(destination: Engine, record: Record, old: Record | None) -> Record:
    """Return the record as the destination should have it, which is without its lease.

    It gains the fields that only its payload shows, and the tags of another run that it replaces.
    """
    if not destination.store.traits.whole_records or is_internal(record.state):
        return Record._make(record[:FIRST_OPTIONAL] + NO_OPTIONAL_FIELDS)
    others = _tags(old) if old and old.first_token != record.first_token else ()
    return with_payload_fields(record, destination.codec)._replace(
        tags=tuple(dict.fromkeys([*_tags(record), *others])) or record.tags,
        run=record.run._replace(lease=0, holder=0) if record.run else None,
    )


def _write(batch: list[Change], destination: Engine, counts: CopyCounts) -> list[bool | None]:
    """Return whether each change was accepted, or None for one that is too large."""
    try:
        return [bool(result) for result in destination.write_many(batch, "copy")]
    except ResultTooLarge as exc:
        if len(batch) == 1:
            counts.failed[batch[0].record.task_id] = str(exc)
            return [None]
        # One record has failed its batch. Batches before that one have landed.
        outcomes = exc.outcomes
    return [
        _write([change], destination, counts)[0] if accepted is None else accepted
        for change, accepted in zip(batch, outcomes, strict=True)
    ]

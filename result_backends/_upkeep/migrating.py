"""Bringing a store up to date: its schema, and then the facts of its older records."""

from __future__ import annotations

from collections.abc import Iterator

from result_backends._engine.engine import Engine
from result_backends._model import (
    FAILURE,
    OMITTED,
    UNREADABLE,
    Change,
    Record,
    facts_of,
    fenced,
    is_internal,
    stamp_of,
    time_to_live,
    with_facts,
)
from result_backends._search.filters import select
from result_backends._search.walking import batched, is_ordered, reread, scan, walk
from result_backends.codec.facts import latest_of
from result_backends.meta import decoded


def describe_old_records(engine: Engine) -> Iterator[int]:
    """Write again, as they are, the records that searches would miss. Yields how many, in steps.

    That is all of them where an index is kept by hand, as on Redis, since a write repairs it.
    """
    traits = engine.store.traits
    if not (traits.tags and traits.listing):
        return
    by_hand = traits.finds and traits.listing == "scan"
    scans = by_hand or not is_ordered(engine)
    every = scan(engine, "migrate") if scans else walk(engine, "migrate", select({}))
    for batch in batched(r for r in every if r.state != UNREADABLE and not is_internal(r.state)):
        heads = reread(engine, "migrate", batch, heads=True) if scans else batch
        due = [head for head in heads if by_hand or facts_of(head).latest is None]
        yield _rewrite(engine, [head for head in due if head.payload != OMITTED], by_hand)
        for large in (head for head in due if head.payload == OMITTED):
            yield _rewrite(engine, reread(engine, "migrate", [large]), by_hand)


def _rewrite(engine: Engine, records: list[Record], even_without_facts: bool) -> int:
    changes = []
    for record in records:
        latest, ttl = latest_of(record, engine.codec), time_to_live(record)
        if any(latest) or (record.state == FAILURE and _is_readable(engine, record)):
            record = with_facts(record, facts_of(record)._replace(latest=latest))
        elif not even_without_facts:
            continue
        if ttl is None or ttl > 0:
            change = Change(record, ttl, before=record.updated_at + 1, verbatim=True)
            changes.append(fenced(change, stamp_of(record.token)))
    return sum(engine.write_many(changes, "migrate"))


def _is_readable(engine: Engine, record: Record) -> bool:
    """If not, a process with another ``accept`` may yet find its facts."""
    return decoded(engine.meta(record.task_id, record))["decode_error"] is None

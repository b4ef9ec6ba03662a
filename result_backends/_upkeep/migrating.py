"""Converting a store's records, once its schema is up to date."""

from __future__ import annotations

from collections.abc import Iterator

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._migrations.leases import MARKER, lease_in, marker_ids
from result_backends._migrations.offload import adopt_old_objects
from result_backends._model import (
    OMITTED,
    READY_STATES,
    UNREADABLE,
    Record,
    is_internal,
    time_to_live,
)
from result_backends._model.search import Search
from result_backends._search.filters import STEP, Selection, select
from result_backends._search.listing import possible_states
from result_backends._search.walking import batched, listed, reread, scan, searcher_of, walk
from result_backends.codec.fields import has_fields, with_payload_fields


def convert_old_records(engine: Engine) -> Iterator[int]:
    """Convert the records of older formats, and yield how many in each step."""
    cursor = None
    while schema := engine.store.schema:
        count, cursor = engine.run("migrate", schema.convert, cursor)
        yield count
        if cursor is None:
            break
    yield from adopt_old_objects(engine)
    if engine.store.search and engine.store.traits.whole_records:
        yield from _make_searchable(engine)
        _remove_unused_markers(engine)


def _make_searchable(engine: Engine) -> Iterator[int]:
    """Give the records that searches would miss the fields that their payloads show."""
    scans = searcher_of(engine).list is None
    every = scan(engine, "migrate") if scans else walk(engine, "migrate", select({}))
    tasks = (r for r in every if r.state != UNREADABLE and not is_internal(r.state))
    for batch in batched(record for record in tasks if not has_fields(record)):
        heads = reread(engine, "migrate", batch, heads=True) if scans else batch
        yield _add_fields(engine, [head for head in heads if head.payload != OMITTED])
        for large in (head for head in heads if head.payload == OMITTED):
            yield _add_fields(engine, reread(engine, "migrate", [large]))


def _add_fields(engine: Engine, records: list[Record]) -> int:
    batch = []
    for old in records:
        new, ttl = with_payload_fields(old, engine.codec), time_to_live(old)
        if new != old and (ttl is None or ttl > 0):
            batch.append(changes.rewriting(old, new, ttl))
    return sum(map(bool, engine.write_many(batch, "migrate")))


def _remove_unused_markers(engine: Engine) -> None:
    """Delete the markers of format 2's leases that no unfinished task has."""
    if not (markers := {marker.task_id: marker for marker in _markers_of_the_dead(engine)}):
        return
    unfinished = Selection(Search(STEP), possible_states(engine) - READY_STATES)
    for record in walk(engine, "migrate", unfinished):
        for marker_id in marker_ids(record):
            markers.pop(marker_id, None)
    for batch in batched(markers.values()):
        deletions = [changes.deleting(each.task_id, each, lasts=False) for each in batch]
        engine.write_many(deletions, "migrate")


def _markers_of_the_dead(engine: Engine) -> Iterator[Record]:
    """Yield the markers whose process has ended. A living one marks a task before it starts it."""
    if searcher_of(engine).list:
        every = listed(engine, "migrate", Search(STEP, state=MARKER))
    else:
        every = scan(engine, "migrate")
    for batch in batched(record for record in every if record.state == MARKER):
        markers = [marker for marker in reread(engine, "migrate", batch) if marker.state == MARKER]
        signs = [lease_in(marker)[1] for marker in markers]
        alive = engine.read_many(list(set(signs)), "migrate")
        yield from (m for m, sign in zip(markers, signs, strict=True) if sign not in alive)

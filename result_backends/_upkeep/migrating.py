"""Converting a store's records, once its schema is up to date."""

from __future__ import annotations

from collections.abc import Iterator

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, UNREADABLE, Record, is_internal, time_to_live
from result_backends._search.filters import select
from result_backends._search.walking import batched, is_ordered, reread, scan, walk
from result_backends.codec.fields import has_fields, with_payload_fields


def convert_old_records(engine: Engine) -> Iterator[int]:
    """Convert the records of older formats, and yield how many in each step."""
    cursor = None
    while schema := engine.store.schema:
        count, cursor = engine.run("migrate", schema.convert, cursor)
        yield count
        if cursor is None:
            break
    if engine.store.search and engine.store.traits.whole_records:
        yield from _make_searchable(engine)


def _make_searchable(engine: Engine) -> Iterator[int]:
    """Write again the records that searches would miss, with the fields that their payloads show.

    That is all of them where a store that scans keeps an index, since a write repairs it.
    """
    search = engine.store.search
    assert search is not None
    has_own_index = search.finder is not None and search.list is None
    scans = has_own_index or not is_ordered(engine)
    every = scan(engine, "migrate") if scans else walk(engine, "migrate", select({}))
    for batch in batched(r for r in every if r.state != UNREADABLE and not is_internal(r.state)):
        heads = reread(engine, "migrate", batch, heads=True) if scans else batch
        due = [head for head in heads if has_own_index or not has_fields(head)]
        yield _rewrite(engine, [head for head in due if head.payload != OMITTED], has_own_index)
        for large in (head for head in due if head.payload == OMITTED):
            yield _rewrite(engine, reread(engine, "migrate", [large]), has_own_index)


def _rewrite(engine: Engine, records: list[Record], even_if_the_same: bool) -> int:
    batch = []
    for old in records:
        new, ttl = with_payload_fields(old, engine.codec), time_to_live(old)
        if (new != old or even_if_the_same) and (ttl is None or ttl > 0):
            batch.append(changes.rewriting(old, new, ttl))
    return sum(map(bool, engine.write_many(batch, "migrate")))

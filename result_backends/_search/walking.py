"""Going through the records that match, in bounded memory, by the best means that a store has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from result_backends._engine.batches import read_batches
from result_backends._engine.engine import Engine
from result_backends._engine.store import Searcher
from result_backends._model import (
    FAILURE,
    INTERNAL_CREATED_AT,
    OMITTED,
    Record,
    is_internal,
)
from result_backends._model.search import Search, found_of
from result_backends._search.filters import STEP, Selection
from result_backends.codec.fields import has_fields, with_payload_fields
from result_backends.errors import lacks

T = TypeVar("T")

#: A store reads an index for each state. Past this many, all states are read and sifted here.
_MOST_STATES = 64


def batched(items: Iterable[T], size: int = STEP) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def searcher_of(engine: Engine) -> Searcher:
    """Return the store's means of listing, or raise ``UnsupportedOperation``."""
    if (search := engine.store.search) is None:
        raise lacks(engine.store.traits.name, "list its records")
    return search


def is_ordered(engine: Engine) -> bool:
    """Whether each of ``walks`` comes newest first, and with payloads that are not cut short."""
    search = searcher_of(engine)
    return bool(search.finder or search.list)


def scan(engine: Engine, operation: str) -> Iterator[Record]:
    cursor, step = None, searcher_of(engine).scan
    assert step is not None
    while True:
        records, cursor = engine.run(operation, step, cursor)
        yield from records
        if cursor is None:
            return


def pages(
    engine: Engine, operation: str, search: Search, heads: bool, by_hook: bool = False
) -> Iterator[Record]:
    """An ordered store's records. Those from its hook match no more than ``search.query()``."""
    store = searcher_of(engine)
    while True:
        if store.finder and not by_hook:
            records, below = engine.run(operation, store.finder.find, search, heads)
        else:
            assert store.list is not None
            listed = engine.run(operation, store.list, search.query())
            records, below = found_of(listed, search.limit)
        yield from records
        if below is None:
            return
        # The caller is skipping records, so later pages are larger, to save round trips.
        limit = max(search.limit, min(4 * search.limit, STEP))
        search = search._replace(limit=limit, below=below)


def reread(
    engine: Engine, operation: str, records: Sequence[Record], heads: bool = False
) -> list[Record]:
    """Whole, or as heads. Any that have gone meanwhile are left out."""
    task_ids = list(dict.fromkeys(record.task_id for record in records))
    read, found = engine.store.heads if heads else engine.store.read, dict[str, Record]()
    for batch in read_batches(engine.store, task_ids):
        found |= engine.run(operation, lambda ids: {r.task_id: r for r in read(ids, True)}, batch)
    return [found[task_id] for task_id in task_ids if task_id in found]


def store_search(selection: Selection) -> Search:
    """Return what to ask a store, clear of the library's own records. It may match more states.

    It is one search, because a task could move from the matches of a second to those of the first.
    """
    search, states = selection.search, tuple(sorted(selection.states or ()))
    search = search._replace(since=max(search.since or 0, INTERNAL_CREATED_AT + 1))
    if len(states) == 1:
        return search._replace(state=states[0])
    return search._replace(states=states) if 1 < len(states) <= _MOST_STATES else search


def needs_latest(search: Search) -> bool:
    return (search.error_type, search.worker, search.queue) != (None, None, None)


def walks(
    engine: Engine, operation: str, selection: Selection, heads: bool = True, facts: bool = False
) -> Iterator[Iterator[Record]]:
    """The matches, in parts. With ``facts`` each has its own, from its payload if need be.

    From a scan they come in any order, and with payloads that may be cut short.
    """
    search, states = selection.search, selection.states
    facts = facts or needs_latest(search)
    if not is_ordered(engine):
        records = filter(search.matches_head, _of_tasks(scan(engine, operation), states))
        if facts or search.tag is not None or search.sample:
            again = (
                r for batch in batched(records) for r in reread(engine, operation, batch, True)
            )
            records = filter(search.matches_head, _of_tasks(again, states))
        yield _matching(engine, operation, search, records, facts)
        return
    if states == frozenset():
        return
    search = store_search(selection)
    found = filter(search.matches_head, _of_tasks(pages(engine, operation, search, heads), states))
    yield _matching(engine, operation, search, found, facts and not searcher_of(engine).finder)


def walk(
    engine: Engine, operation: str, selection: Selection, facts: bool = False
) -> Iterator[Record]:
    for part in walks(engine, operation, selection, facts=facts):
        yield from part


def _of_tasks(records: Iterable[Record], states: frozenset[str] | None) -> Iterator[Record]:
    if states is None:
        return (record for record in records if not is_internal(record.state))
    return (record for record in records if record.state in states)


def _matching(
    engine: Engine, operation: str, search: Search, records: Iterator[Record], facts: bool
) -> Iterator[Record]:
    if facts:
        records = (_with_latest(engine, operation, record) for record in records)
    return filter(search.matches_fields, records) if facts or search.tag is not None else records


def _with_latest(engine: Engine, operation: str, record: Record) -> Record:
    """A failure's payload is never very large. Any other that is stays where it is."""
    if record.payload == OMITTED and record.state == FAILURE and not has_fields(record):
        record = next(iter(reread(engine, operation, [record])), record)
    return with_payload_fields(record, engine.codec)

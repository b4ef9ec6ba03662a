"""Going through the records that match, in bounded memory, by the best means that a store has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from result_backends._engine.batches import read_batches
from result_backends._engine.engine import Engine
from result_backends._model import (
    FAILURE,
    INTERNAL_CREATED_AT,
    OMITTED,
    Record,
    facts_of,
    is_internal,
    with_facts,
)
from result_backends._model.search import Search, found_of
from result_backends._search.filters import STEP, Selection
from result_backends.codec.facts import latest_of

T = TypeVar("T")

#: A store reads an index for each state. Past this many, all states are read and sifted here.
_MOST_STATES = 64


def batched(items: Iterable[T], size: int = STEP) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def is_ordered(engine: Engine) -> bool:
    """Whether each of ``walks`` comes newest first, and with payloads that are not cut short."""
    traits = engine.store.traits
    return traits.finds or traits.listing == "index"


def scan(engine: Engine, operation: str) -> Iterator[Record]:
    cursor = None
    while True:
        records, cursor = engine.run(operation, engine.store.scan, cursor)
        yield from records
        if cursor is None:
            return


def pages(
    engine: Engine, operation: str, search: Search, heads: bool, by_hook: bool = False
) -> Iterator[Record]:
    """An ordered store's records. Those from its hook match no more than ``search.query()``."""
    store = engine.store
    while True:
        if store.traits.finds and not by_hook:
            records, below = engine.run(operation, store.find, search, heads)
        else:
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
    if facts and engine.store.traits.finds:
        described = pages(engine, operation, search._replace(described=True), heads)
        yield _matching(engine, operation, search, _of_tasks(described, states), False)
        yield _of_tasks(undescribed(engine, operation, search, heads), states)
    else:
        found = _of_tasks(pages(engine, operation, search, heads), states)
        yield _matching(engine, operation, search, filter(search.matches_head, found), facts)


def walk(
    engine: Engine, operation: str, selection: Selection, facts: bool = False
) -> Iterator[Record]:
    for part in walks(engine, operation, selection, facts=facts):
        yield from part


def undescribed(
    engine: Engine, operation: str, search: Search, heads: bool = True
) -> Iterator[Record]:
    """The matches that the store cannot tell, since their facts are in their payloads alone."""
    wider = search._replace(error_type=None, worker=None, queue=None, described=False)
    records = _of_tasks(pages(engine, operation, wider, heads), None)
    return _matching(engine, operation, search, records, True)


def _of_tasks(records: Iterable[Record], states: frozenset[str] | None) -> Iterator[Record]:
    if states is None:
        return (record for record in records if not is_internal(record.state))
    return (record for record in records if record.state in states)


def _matching(
    engine: Engine, operation: str, search: Search, records: Iterator[Record], facts: bool
) -> Iterator[Record]:
    if facts:
        records = (_with_latest(engine, operation, record) for record in records)
    return filter(search.matches_facts, records) if facts or search.tag is not None else records


def _with_latest(engine: Engine, operation: str, record: Record) -> Record:
    """A failure's payload is never very large. Any other that is stays where it is."""
    known, whole = facts_of(record), record
    if known.latest is not None:
        return record
    if record.payload == OMITTED and record.state == FAILURE:
        whole = next(iter(reread(engine, operation, [record])), record)
    return with_facts(record, known._replace(latest=latest_of(whole, engine.codec)))

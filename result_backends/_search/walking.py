"""Going through the records that match, in bounded memory, by the best means that a store has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

from result_backends._engine.batches import read_batches
from result_backends._engine.engine import Engine
from result_backends._engine.store import Searcher
from result_backends._model import INTERNAL_CREATED_AT, Record, is_internal, position
from result_backends._model.search import Found, Search, found_of
from result_backends._search.filters import STEP, Selection
from result_backends.codec.fields import with_payload_fields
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
    """Return whether ``walk`` comes newest first, and with payloads that are not cut short."""
    search = searcher_of(engine)
    return bool(search.finder or search.list)


def scan(engine: Engine, operation: str) -> Iterator[Record]:
    """Yield every record of a store that scans, with payloads that may be cut short."""
    cursor, step = None, searcher_of(engine).scan
    assert step is not None
    while True:
        records, cursor = engine.run(operation, step, cursor)
        yield from records
        if cursor is None:
            return


def _pages(search: Search, read: Callable[[Search], Found]) -> Iterator[Record]:
    while True:
        records, below = read(search)
        yield from records
        if below is None:
            return
        # The caller is skipping records, so later pages are larger, to save round trips.
        limit = max(search.limit, min(4 * search.limit, STEP))
        search = search._replace(limit=limit, below=below)


def listed(engine: Engine, operation: str, search: Search) -> Iterator[Record]:
    """Yield the whole records that a store's ``_list`` gives for ``search.query()``."""
    hook = searcher_of(engine).list
    assert hook is not None
    return _pages(search, lambda s: found_of(engine.run(operation, hook, s.query()), s.limit))


def reread(
    engine: Engine, operation: str, records: Sequence[Record], heads: bool = False
) -> list[Record]:
    """Read these records again, whole or as heads. Any that have gone meanwhile are left out."""
    task_ids = list(dict.fromkeys(record.task_id for record in records))
    read, found = engine.store.heads if heads else engine.store.read, dict[str, Record]()
    for batch in read_batches(engine.store, task_ids):
        found |= engine.run(operation, lambda ids: {r.task_id: r for r in read(ids, True)}, batch)
    return [found[task_id] for task_id in task_ids if task_id in found]


def walk_workflow(
    engine: Engine, operation: str, root_id: str, task_ids: Iterable[str] | None, heads: bool
) -> Iterator[Record]:
    """Yield the records of a root and of these tasks, newest first. With None, find the tasks."""
    if task_ids is None:
        every = walk(engine, operation, Selection(Search(STEP)))
        task_ids = [record.task_id for record in every if record.root_id == root_id]
    found = engine.read_many(list({root_id, *task_ids}), operation, heads=heads, fresh=True)
    yield from sorted(found.values(), key=position, reverse=True)


def store_search(selection: Selection) -> Search:
    """Return what to ask a store, clear of the library's own records. It may match more states.

    It is one search, because a task could move from the matches of a second to those of the first.
    """
    search, states = selection.search, tuple(sorted(selection.states or ()))
    search = search._replace(since=max(search.since or 0, INTERNAL_CREATED_AT + 1))
    if len(states) == 1:
        return search._replace(state=states[0])
    return search._replace(states=states) if 1 < len(states) <= _MOST_STATES else search


def walk(
    engine: Engine,
    operation: str,
    selection: Selection,
    *,
    heads: bool = True,
    needs_fields: bool = False,
) -> Iterator[Record]:
    """Yield the matches. Unless ``is_ordered``, they come in any order and may lack payloads.

    With ``needs_fields``, a store that does not keep whole records gives what its payloads show.
    """
    searcher, states, search = searcher_of(engine), selection.states, store_search(selection)
    if states == frozenset():
        return iter(())
    finder = None if search.root_id else searcher.finder
    records: Iterator[Record]
    if search.root_id:
        task_ids = engine.run(operation, searcher.workflow, search.root_id)
        records = walk_workflow(engine, operation, search.root_id, task_ids, heads)
    elif finder:
        records = _pages(search, lambda page: engine.run(operation, finder.find, page, heads))
    else:
        records = listed(engine, operation, search) if searcher.list else scan(engine, operation)

    def matches_head(record: Record) -> bool:
        is_wanted = record.state in states if states else not is_internal(record.state)
        return is_wanted and selection.search.matches_head(record)

    records = filter(matches_head, records)
    by_fields = (search.error_type, search.worker, search.queue) != (None, None, None)
    if (needs_fields or by_fields) and not engine.store.traits.whole_records:
        if not is_ordered(engine):
            batches = batched(records)
            again = chain.from_iterable(reread(engine, operation, batch) for batch in batches)
            records = filter(matches_head, again)
        records = (with_payload_fields(record, engine.codec) for record in records)
    return records if finder else filter(search.matches_fields, records)

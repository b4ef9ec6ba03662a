"""A workflow's shape: which tasks follow each other, and which run side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from result_backends._model import Record, run_start
from result_backends._model.unsent import failed_unsent, was_planned, workflow_time_of


class Node(NamedTuple):
    record: Record
    #: In how many branches it lies, one within another.
    depth: int
    #: Whether it is the first of its branch.
    starts_branch: bool


@dataclass(eq=False)
class _Branch:
    """Holds tasks that follow each other, and between them the branches that they fan out into."""

    outer: _Branch | None = None
    items: list[Record | _Branch] = field(default_factory=list)


def _children(records: Sequence[Record]) -> defaultdict[str | None, list[Record]]:
    children = defaultdict[str | None, list[Record]](list)
    for record in records:
        children[record.parent_id].append(record)
    return children


def relinked(records: Sequence[Record]) -> list[Record]:
    """Return the records, with each callback that has replaced a task put after its members.

    Such a callback has the id of the task that sent them. Until it runs, it is their parent.
    """
    children, changed = _children(records), dict[str, Record]()
    for callback in filter(failed_unsent, records):
        members = [each for each in children[callback.task_id] if not was_planned(each)]
        if not members:
            continue
        changed |= {each.task_id: each._replace(parent_id=callback.parent_id) for each in members}
        last, seen = members[-1], {callback.task_id}
        while steps := [
            each
            for each in children[last.task_id]
            if was_planned(each) and each.task_id not in seen
        ]:
            seen.add((last := steps[-1]).task_id)
        changed[callback.task_id] = callback._replace(
            parent_id=last.task_id, started_at=None, run_started_at=None
        )
    return [changed.get(record.task_id, record) for record in records]


def nodes(ordered: Sequence[Record], in_chord: Callable[[Record], bool]) -> Iterator[Node]:
    """Yield records that are in the order of sending, one branch after another."""
    ordered = relinked(ordered)
    seen: dict[str, Record] = {}
    parents: dict[str, str | None] = {}
    callbacks = set[str]()
    for record in ordered:
        parent = seen.get(record.parent_id or "")
        parents[record.task_id] = parent and parent.task_id
        if _is_callback(record, parent, in_chord):
            callbacks.add(record.task_id)
        seen[record.task_id] = record
    children = Counter(parent for key, parent in parents.items() if key not in callbacks)

    trunk = _Branch()
    homes = defaultdict[str | None, _Branch](lambda: trunk)
    for record in ordered:
        home = homes[parent_id := parents[record.task_id]]
        if record.task_id in callbacks:
            home = home.outer or home
        elif children[parent_id] > 1:
            branch = _Branch(home)
            home.items.append(branch)
            home = branch
        home.items.append(record)
        homes[record.task_id] = home
    return _flattened(trunk)


def _is_callback(record: Record, parent: Record | None, in_chord: Callable[[Record], bool]) -> bool:
    if parent is None:
        return bool(workflow_time_of(record)) and not record.parent_id
    # A task that the member's own code has sent was created while that ran.
    is_older = record.created_at < (run_start(parent) or record.created_at + 1)
    return is_older and in_chord(parent)


def _flattened(trunk: _Branch) -> Iterator[Node]:
    """Yield the nodes without recursion, since tasks may send tasks to any depth."""
    stack = [enumerate(trunk.items)]
    while stack:
        place, item = next(stack[-1], (0, None))
        if item is None:
            stack.pop()
        elif isinstance(item, _Branch):
            stack.append(enumerate(item.items))
        else:
            yield Node(item, len(stack) - 1, len(stack) > 1 and place == 0)

"""Lifetimes that depend on a task's name. A lifetime is seconds, or None for ever."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from result_backends._model.record import Record
from result_backends._model.search import as_glob

#: Pairs of a pattern and a lifetime. The first that matches counts. The last has the pattern None,
#: which matches every task.
ByName = tuple[tuple[str | None, float | None], ...]


def is_like(name: str | None, pattern: str | None) -> bool:
    """Return whether a name matches as in the filter ``name_like``. Any matches None."""
    return pattern is None or (name is not None and fnmatchcase(name, as_glob(pattern)))


def for_name(by_name: ByName, head: Record | None) -> float | None:
    """Return the lifetime for the name that this head has, or for none."""
    name = head.name if head else None
    return next(ttl for pattern, ttl in by_name if is_like(name, pattern))


def lasting(record: Record, ttl: float | None) -> Record:
    """Return the record with an ``expires_at`` that is ``ttl`` seconds after its last write."""
    return record._replace(expires_at=None if ttl is None else record.updated_at + round(ttl * 1e6))


def outlasts(one: float | None, other: float | None) -> bool:
    """Return whether the first lifetime is the longer."""
    return other is not None and (one is None or one > other)


def longest(lifetimes: Iterable[float | None]) -> float | None:
    """Return the longest of one or more lifetimes."""
    return max(lifetimes, key=lambda ttl: (ttl is None, ttl or 0))

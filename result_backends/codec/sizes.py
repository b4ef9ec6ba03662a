"""Estimating a value's stored size without writing it out.

A list that holds one list twice, thirty levels deep, is small in memory and has a billion leaves.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from result_backends.codec import arrays, plain
from result_backends.codec.values import is_registered

_DEEPEST = 100
_SAMPLE = 32
#: A collection of this size is measured once, however often it occurs.
_WORTH_REMEMBERING = 1000
#: The least that each takes, besides the byte that every item is counted with.
_SCALARS = {int: 0, bool: 0, type(None): 0, float: 2}
_PLAIN = {dict, list, tuple}


def size_over(value: Any, limit: int, show: Callable[[Any], str] | None = None) -> int | None:
    """A lower bound of the size, if that is over ``limit``. ``show`` prints unknown objects."""
    size = _Measure(limit, sys.maxsize, show).of(value, 0)
    return size if size > limit else None


def evident_size_over(value: Any, limit: int) -> int | None:
    """``size_over``, unless a sample of each large collection says that there is no need."""
    if _Measure(limit, _SAMPLE, None).of(value, 0) <= limit:
        return None
    return size_over(value, limit)


def is_tiny(value: Any) -> bool:
    """Return True for most results, at a fraction of the cost of measuring them."""
    items = [value]
    for item in items:
        kind = type(item)
        if kind is str:
            if len(item) > 1000:
                return False
        elif kind not in _SCALARS:
            if kind not in _PLAIN or len(items) + len(item) > 100:
                return False
            items += item.values() if kind is dict else item
    return True


class _Measure:
    __slots__ = ("_known", "_limit", "_sample", "_show")

    def __init__(self, limit: int, sample: int, show: Callable[[Any], str] | None) -> None:
        self._limit = limit
        self._sample = sample
        self._show = show
        #: Sizes by id. A collection that holds itself counts as empty there.
        self._known: dict[int, int] = {}

    def of(self, value: Any, depth: int) -> int:
        kind = type(value)
        if kind is dict or kind is list or kind is str or self._show or not is_registered(kind):
            if isinstance(value, dict):
                return self._of_parts(value, depth, dict.keys(value), dict.values(value))
            if isinstance(value, (str, bytes, bytearray)):
                return len(value)
            if isinstance(value, (list, tuple, set, frozenset, deque)):
                return self._of_parts(value, depth, value)
            if isinstance(value, BaseException):
                return self._of_parts(value, depth, value.args)
            if not self._show and plain.converting.get():
                fields = plain.fields_of(value)
                if fields is None:
                    return arrays.size_of(value)
                # By the object's id, since its fields are a new dict each time.
                return self._of_parts(value, depth, fields.values())
        return len(self._show(value)) if self._show and depth else 0

    def _of_parts(self, value: Any, depth: int, *parts: Collection[Any]) -> int:
        known, key, size = self._known, id(value), 0
        if key in known or depth > _DEEPEST:
            return known.get(key, 0)
        known[key] = 0
        for part in parts:
            count = len(part)
            size += count
            step = count // self._sample or 1
            for item in part if step == 1 else islice(part, (count - 1) % step, None, step):
                if size > self._limit:
                    return size
                kind = type(item)
                inner = len(item) if kind is str else _SCALARS.get(kind)
                size += step * (self.of(item, depth + 1) if inner is None else inner)
        if size < _WORTH_REMEMBERING:
            del known[key]
        else:
            known[key] = size
        return size

"""Keeping only a table's most recent entries, with no lock."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

V = TypeVar("V")


def put_newest(table: OrderedDict[str, V], key: str, value: V, most: int) -> None:
    """Make this the table's newest entry, and drop the oldest if there are more than ``most``."""
    table[key] = value
    with suppress(KeyError):  # another thread has just removed the oldest
        table.move_to_end(key)
        if len(table) > most:
            table.popitem(last=False)

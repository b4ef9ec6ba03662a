"""Keeping a stored value from outliving the rollback of the rows that its function wrote.

The store has connections of its own, so it knows nothing of a caller's transaction. Django's are
the only ones that can be found without being told.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_WRITES = re.compile(
    r"\s*(with\b.*?\b(insert\s+into|update\s+\S+\s+set|delete\s+from)"
    r"|insert|update|delete|merge|replace|call|copy|create|alter|drop|truncate)\b",
    re.IGNORECASE | re.DOTALL,
)


def open_ones() -> list[Any]:
    """Return this thread's Django connections that are in a transaction, but for a test's own."""
    if "django.db" not in sys.modules or not sys.modules["django.conf"].settings.configured:
        return []
    return list(filter(_is_open, sys.modules["django.db"].connections.all(initialized_only=True)))


def _is_open(connection: Any) -> bool:
    if not connection.in_atomic_block or connection.needs_rollback:
        return False
    from django.db import transaction

    try:
        with transaction.atomic(connection.alias, savepoint=False, durable=True):
            return False
    except RuntimeError:
        return True


@contextmanager
def before_each_write(connections: list[Any], call: Callable[[Any], object]) -> Iterator[None]:
    """Call with the connection whenever the block is about to change rows on one of these."""

    def watch(execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        if _WRITES.match(str(sql)):
            call(context["connection"])
        return execute(sql, params, many, context)

    with ExitStack() as stack:
        for connection in connections:
            stack.enter_context(connection.execute_wrapper(watch))
        yield


def after_commits(connections: list[Any], call: Callable[[], object]) -> None:
    """Call once all these connections have committed, and never if one rolls back."""
    if connections:
        connections[0].on_commit(lambda: after_commits(connections[1:], call), robust=True)
    else:
        call()

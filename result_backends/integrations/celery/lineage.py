"""``Lineage``: what a task inherits from whatever sends it, and where that is found.

Celery gives each member of a chord a root of its own, unless a task has sent that chord. So a
message names its workflow's root apart, wherever Celery's ``root_id`` is another.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from result_backends._model import MOST_TAGS
from result_backends.integrations._runs import tags_in
from result_backends.integrations.celery import deliveries

#: The option in which the callback of a chord that has begun keeps its lineage.
OPTION = "rb_lineage"


class Lineage(NamedTuple):
    """Says which workflow a task belongs to."""

    #: As in ``Sent``. It is None where that does not follow from the sender.
    workflow_at: int | None = 0
    root_id: str | None = None
    tags: Sequence[str] = ()
    #: For a chord's callback: which round of the chord a member reports to.
    round: int = 0

    def with_tags_in(self, headers: Mapping[str, Any] | None) -> Lineage:
        """Return the lineage that a task with these headers has, and passes on."""
        own = tags_in(headers)
        return self._replace(tags=_joined(own, self.tags)) if own else self


_current: ContextVar[Lineage | None] = ContextVar("lineage", default=None)


def _joined(own: Iterable[str], inherited: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*own, *inherited]))[:MOST_TAGS]


def of_request(request: Any) -> Lineage:
    """Return the lineage of a message that has arrived, or of a request that stands for a task."""
    if given := getattr(request, OPTION, None):
        return Lineage(*given)
    sent = deliveries.sent_of(request)
    root_id = sent.root_id or getattr(request, "root_id", None) or getattr(request, "id", None)
    found = Lineage(sent.workflow_at, root_id and str(root_id))
    return found.with_tags_in(getattr(request, "headers", None))


def of_callback(callback: Mapping[str, Any]) -> Lineage:
    """Return the lineage of a chord's callback, which is empty unless this library began it."""
    return Lineage(*(callback.get("options") or {}).get(OPTION) or ())


def current() -> Lineage | None:
    """Return the lineage that ``passing_on`` has given to what this thread sends."""
    return _current.get()


@contextmanager
def passing_on(lineage: Lineage) -> Iterator[None]:
    """Give this lineage to the tasks that a block sends."""
    token = _current.set(lineage)
    try:
        yield
    finally:
        _current.reset(token)

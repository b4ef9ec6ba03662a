"""How much a worker needs a call to succeed, which decides how long the call keeps trying."""

from __future__ import annotations

from contextvars import ContextVar
from enum import Enum, auto

#: Seconds of retries for a call that has something better to do than to wait.
BRIEFLY = 2.0


class Need(Enum):
    """Under any of these, a store that refuses a login or is full counts as down."""

    #: STARTED, progress and the like. They are retried briefly, and the task goes on without them.
    OPTIONAL = auto()
    #: A task's outcome. It is retried as the settings say, and then goes to the spool.
    OUTCOME = auto()
    #: A chord's step, which nothing can make up for later. It is retried without limit.
    ESSENTIAL = auto()


_need: ContextVar[Need | None] = ContextVar("need", default=None)
current_need = _need.get


class needing:  # a generator would cost each task's outcome several times as much
    """For the calls in this block, blocking or awaited."""

    def __init__(self, need: Need | None) -> None:
        self._need = need

    def __enter__(self) -> None:
        self._token = _need.set(self._need)

    def __exit__(self, *exc_info: object) -> None:
        _need.reset(self._token)

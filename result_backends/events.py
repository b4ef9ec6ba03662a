"""The events that observers get, and the library's logger."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

logger = logging.getLogger("result_backends")


@dataclass(frozen=True, kw_only=True)
class Event:
    """A retry, a give-up, or a finished call (whether it failed or not)."""

    kind: Literal["retry", "give_up", "call"]
    store: str
    #: The name of the method that was called, such as ``"store_result"``.
    operation: str
    #: The number of the attempt that just ended, from 1.
    attempt: int
    #: Seconds since the call began.
    duration: float
    #: For a retry, the seconds until the next attempt.
    delay: float | None = None
    error: BaseException | None = field(default=None, repr=False)
    #: The error as one line, without passwords.
    cause: str | None = None
    #: For a call, how many of its writes were refused.
    refused: int = 0
    #: For a call, how many of its writes gave a task each state, in the store or in the spool.
    states: Mapping[str, int] = field(default_factory=dict)
    #: For a call, how many of the records that it read came from each store.
    sources: Mapping[str, int] = field(default_factory=dict)
    #: For a call, how many of its writes went to the spool.
    spooled: int = 0
    #: After a call that spooled or replayed: as in ``Health``. Otherwise None.
    backlog: int | None = None
    backlog_age: float | None = None


Observer = Callable[[Event], object]


def emit(
    observers: Iterable[Observer], event: Event, pass_through: tuple[type[BaseException], ...]
) -> None:
    for observer in observers:
        try:
            observer(event)
        except pass_through:
            raise
        except Exception:
            logger.exception("an on_event observer failed")

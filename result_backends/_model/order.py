"""Giving each write of a run its place, by which a store refuses one that arrives too late."""

from __future__ import annotations

import re
from typing import NamedTuple

from result_backends._model.record import LAST_ATTEMPT, Record, new_token
from result_backends._model.states import FAILURE, READY_STATES
from result_backends._runtime import clock

# A run's writes are numbered as they are made, and its outcomes from these higher bases. So
# nothing that it did before an outcome can replace that, and its own outcome beats a supervisor's.
_SUPERVISOR, _OUTCOME, _FINAL = 2**59, 2**60, 2**61
#: What is stored in the background has these numbers, and so gives way to all that a run writes:
#: the sender's PENDING, the start of a long run, and the end of one that has no outcome.
SENDERS_SEQ, START_SEQ, END_SEQ = range(3)
_TEXT = re.compile(r"([0-9a-f]{1,16})\.([0-9]{1,9})")


class Place(NamedTuple):
    """Says which sending of a task a message belongs to, and which attempt of that it is."""

    series: int
    attempt: int = 1

    @classmethod
    def first(cls) -> Place:
        """Return the place of a task that is sent anew, or delivered again."""
        return cls(new_token())

    def next(self) -> Place:
        """Return the place for the message that a run sends to try its task again."""
        return Place(self.series, self.attempt + 1)

    def previous(self) -> Place:
        """Return the place of the sender's own write, which comes before the message's run."""
        return Place(self.series, max(0, self.attempt - 1))

    def to_text(self) -> str:
        return f"{self.series:x}.{self.attempt}"

    @classmethod
    def from_text(cls, text: object) -> Place:
        """Return the place that a message's header gives, or a first one if it gives none."""
        match = _TEXT.fullmatch(text) if isinstance(text, str) else None
        return cls(int(match[1], 16) % 2**63, int(match[2])) if match else cls.first()


def has_ended_it(record: Record) -> bool:
    """Return whether a ready record is its run's own last word, and not another's about it."""
    return bool(record.run and record.run.seq >= _SUPERVISOR and record.worker)


def is_supervisors(record: Record) -> bool:
    """Return whether a record was written for a run whose process had died."""
    return bool(record.run and _SUPERVISOR <= record.run.seq < _OUTCOME)


class Numbering:
    """Numbers one run's writes by the microseconds of this machine's monotonic clock.

    A counter would not do, since a process that the task forks writes for the same run.
    """

    def __init__(self, place: Place, is_supervisor: bool) -> None:
        self._attempt = place.attempt
        self._is_supervisor = is_supervisor
        self._base = _SUPERVISOR if is_supervisor else 0
        self._last = 0

    def for_state(self, state: str, is_final: bool) -> tuple[int, int]:
        """Return the attempt and the ``seq`` for the run's next write."""
        # A supervisor's FAILURE says only that this run has died, perhaps after sending its retry.
        if is_final and not (self._is_supervisor and state == FAILURE):
            return LAST_ATTEMPT, self._next(_FINAL)
        if state in READY_STATES and not self._is_supervisor:
            self._base = _OUTCOME
        return self._attempt, self._next(self._base)

    def go_past(self, seq: int) -> None:
        """Make the next write come after the one with this number."""
        self._last = max(self._last, seq)

    def _next(self, base: int) -> int:
        self._last = seq = max(self._last + 1, base + round(clock.monotonic() * 1e6))
        return seq

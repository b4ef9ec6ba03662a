"""``StepList``: what a page shows of a task's steps. Their values may be private, and stay out."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from result_backends._engine.engine import Engine
from result_backends._journal import steps
from result_backends._journal.steps import Replays, StoredStep
from result_backends._model import Record
from result_backends.meta import time_of

_LAST_STEPS = 1000
#: No more of the attempts that have replayed a step are named.
_MOST_NAMED = 3


class StepLine(NamedTuple):
    key: int
    name: str
    started_at: datetime
    seconds: float
    #: The attempt that ran it.
    attempt: int
    #: The attempts that have replayed it, in words, or empty if none has.
    replays: str


class StepList:
    """Holds a task's last steps, in the order in which they began."""

    def __init__(self, engine: Engine, record: Record) -> None:
        stored, replays = dict[int, StoredStep](), defaultdict[int, list[int]](list)
        for key, data in steps.each(engine, record, "history"):
            fact = steps.unpack(record.task_id, data)
            if isinstance(fact, StoredStep):
                stored[key] = fact._replace(payload=b"")
            for replayed in fact.keys if isinstance(fact, Replays) else ():
                replays[replayed].append(fact.attempt)
        keys = sorted(stored, key=lambda key: (stored[key].attempt, stored[key].started_at))
        self.lines = [_line(key, stored[key], replays[key]) for key in keys[-_LAST_STEPS:]]
        #: How many come before ``lines``.
        self.earlier = len(keys) - len(self.lines)


def _line(key: int, step: StoredStep, replayed_in: list[int]) -> StepLine:
    seconds, attempts = max(0, step.at - step.started_at) / 1e6, sorted(set(replayed_in))
    if len(attempts) > _MOST_NAMED:
        replays = f"in {len(attempts)} attempts"
    else:
        which = ", ".join(map(str, attempts))
        replays = which and f"in attempt{'s' * (len(attempts) > 1)} {which}"
    return StepLine(key, step.name, time_of(step.started_at), seconds, step.attempt, replays)

"""What clients saw of a store, and the checker that judges it."""

import math
from collections import defaultdict
from dataclasses import dataclass

FINAL = ("SUCCESS", "FAILURE", "REVOKED")


@dataclass
class Step:
    """One call's part on one id. Times are ``time.monotonic()``, which processes share."""

    kind: str  # "write", "read" or "wait"
    task_id: str
    start: float
    end: float = math.inf
    #: The state and the value that were written, or seen. No two writes have the same value.
    state: str | None = None
    value: str | None = None
    accepted: bool | None = None
    error: str | None = None


def violations(history, stored, dirty_reads=False):
    """Every broken promise, as ``(rule, steps)``.

    ``stored`` maps each id to the ``(state, value)`` that it held after the run. ``dirty_reads``
    is for stores that show a write before it is safe: a crash may then undo what a reader saw,
    provided that the write had not been acknowledged.
    """
    by_id = defaultdict(list)
    for step in history:
        by_id[step.task_id].append(step)
    return [
        found
        for task_id, steps in by_id.items()
        for found in _judge(steps, stored[task_id], dirty_reads)
    ]


def _judge(steps, stored, dirty_reads):
    for step in steps:
        if step.kind == "wait" and step.state not in FINAL:
            yield "a wait did not end", [step]
        elif step.error or step.end == math.inf:
            yield "a call failed", [step]
    finals = {s.value: s for s in steps if s.kind == "write" and s.state in FINAL}
    winners = [step for step in finals.values() if step.accepted]
    all_known = all(step.accepted is not None for step in finals.values())
    if len(winners) > 1 or (finals and all_known and not winners):
        yield "not one winner", winners or list(finals.values())
    if winners and stored not in [(step.state, step.value) for step in winners]:
        yield "an acknowledged write is missing", winners
    accepted = [step for step in steps if step.accepted]
    if accepted and not winners and stored[1] is None:
        yield "an acknowledged write is missing", accepted

    seen = [step for step in steps if step.kind != "write" and step.state]
    witnesses = winners + [
        step
        for step in seen
        if step.state in FINAL
        and not (dirty_reads and step.value in finals and finals[step.value].end > step.start)
    ]
    if not witnesses:
        return
    first = min(witnesses, key=lambda step: step.end)
    later = [step for step in seen + accepted if step.start > first.end]
    for step in witnesses + later:
        if (step.state, step.value) != (first.state, first.value):
            yield "a final state changed", [first, step]
            return
    if stored != (first.state, first.value):
        yield "a final state changed", [first]

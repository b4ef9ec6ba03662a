"""Timing rivals in turns, so that a busy moment costs each of them alike."""

from __future__ import annotations

import gc
import operator
import os
import statistics
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter, process_time
from typing import NamedTuple

VALUE = {"status": "ok", "pages": 3, "ratio": 0.75, "tags": ["a", "b"]}

Rivals = Mapping[str, Callable[[int], object]]


class Cost(NamedTuple):
    """Seconds on the clock, and of this process's CPU."""

    seconds: float
    cpu: float


def new_ids(count: int) -> list[str]:
    return [str(uuid.uuid4()) for _ in range(count)]


def costs(rivals: Rivals, rounds: int, calls: int = 1) -> dict[str, Cost]:
    """Each rival's median for one of the ``calls`` in ``rival(round)``. Round 0 warms up.

    A shared machine's speed drifts, so each round is first scaled to the pace of the median one.
    Otherwise one rival's median may come from a quick round, and another's from a slow one.
    """
    names = list(rivals)
    samples: dict[str, list[Cost]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        gc.collect()
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            cpu, started = process_time(), perf_counter()
            rivals[name](turn)
            if turn:
                samples[name].append(Cost(perf_counter() - started, process_time() - cpu))
    each_round = zip(*samples.values(), strict=True)
    paces = [statistics.geometric_mean(cost.seconds for cost in row) for row in each_round]
    scales = [statistics.median(paces) / pace / calls for pace in paces]

    def typical(figures: Iterable[float]) -> float:
        return statistics.median(map(operator.mul, figures, scales))

    return {name: Cost(*map(typical, zip(*rows, strict=True))) for name, rows in samples.items()}


def interleaved(rivals: Rivals, rounds: int) -> dict[str, float]:
    """``costs``, by the clock alone."""
    return {name: cost.seconds for name, cost in costs(rivals, rounds).items()}


@contextmanager
def one_core() -> Iterator[None]:
    """Pins this thread, and every thread and server that it starts in the block."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"

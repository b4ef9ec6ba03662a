"""Timing rivals in turns, so that a busy moment costs each of them alike."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter

VALUE = {"status": "ok", "pages": 3, "ratio": 0.75, "tags": ["a", "b"]}


def interleaved(rivals: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """Each rival's median seconds for ``rival(round)``, after one round to warm up."""
    names = list(rivals)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        gc.collect()
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            started = perf_counter()
            rivals[name](turn)
            seconds[name].append(perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"

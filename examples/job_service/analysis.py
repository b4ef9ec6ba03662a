"""The job itself: a bootstrap confidence interval for the mean of a CSV column."""

from __future__ import annotations

import csv
import io
import math
import random
from collections.abc import Callable
from statistics import fmean, quantiles


def read_column(text: str, column: str) -> list[float]:
    """The column's numbers. Empty cells are passed over."""
    rows = csv.reader(io.StringIO(text.lstrip("\ufeff\r\n"), newline=""))
    header = [name.strip() for name in next(rows, [])]
    if column.strip() not in header:
        raise ValueError(f"there is no column {column!r} among {header}")
    index, values = header.index(column.strip()), []
    for row in rows:
        if cell := "".join(row[index : index + 1]).strip():
            try:
                values.append(float(cell))
            except ValueError:
                values.append(math.nan)
            if not math.isfinite(values[-1]):
                raise ValueError(f"line {rows.line_num}: {cell!r} is not a number")
    if len(values) < 2:
        raise ValueError(f"the column {column!r} needs at least two numbers")
    return values


def bootstrap(
    values: list[float], resamples: int, seed: int, progress: Callable[[float], None]
) -> dict[str, float]:
    """The mean, and the middle 95% of the means of samples drawn with replacement."""
    draw, means = random.Random(seed).choices, []
    for done in range(resamples):
        progress(done / resamples)
        means.append(fmean(draw(values, k=len(values))))
    low, *_, high = quantiles(means, n=40, method="inclusive")
    return {"count": len(values), "mean": fmean(values), "low": low, "high": high}


def describe(column: str, estimate: dict[str, float]) -> str:
    interval = "mean {mean:.4g}, 95% interval {low:.4g} to {high:.4g}, from {count} values"
    return f"{column}: {interval.format(**estimate)}"

"""Printing the table of ``stats --by-name``."""

from __future__ import annotations

from dataclasses import asdict

from result_backends.cli import output, terminal
from result_backends.codec.jsonable import jsonable
from result_backends.meta import Stats

_TIMES = "queue_median", "queue_p95", "run_median", "run_p95"
_FAILED_TIMES = "failed_median", "failed_p95"


def _times(row: Stats) -> list[float | None]:
    timings = row.queue_time, row.run_time, row.failed_run_time
    return [getattr(timing, share, None) for timing in timings for share in ("median", "p95")]


def _is_sampled(row: Stats) -> bool:
    return any(
        timing and timing.sampled for timing in (row.queue_time, row.run_time, row.failed_run_time)
    )


def _csv_row(row: Stats, states: list[str]) -> list[object]:
    counts, times = (row.counts.get(state, 0) for state in states), _times(row)
    return [row.name, row.start, *counts, *times[:-2], _is_sampled(row), *times[-2:]]


def show(rows: list[Stats], as_json: bool, as_csv: bool) -> None:
    states = sorted({state for row in rows for state in row.counts})
    if as_json:
        output.say_json({"items": [jsonable(asdict(row)) for row in rows]})
    elif as_csv:
        header = ["name", "start", *states, *_TIMES, "sampled", *_FAILED_TIMES]
        output.say_csv(header, (_csv_row(row, states) for row in rows))
    elif rows:
        _show_table(rows, states)
    else:
        output.note("No tasks found.")


def _show_table(rows: list[Stats], states: list[str]) -> None:
    stepped = rows[0].start is not None
    times = [name.replace("_", " ") for name in (*_TIMES, *_FAILED_TIMES)]
    # With a space, which no state begins with, so that none can repeat another column's title.
    header = ["name", *["from"] * stepped, *(f" {state}" for state in states), *times]
    lines = [
        [
            row.name or "-",
            *[output.moment(row.start)] * stepped,
            *(f"{row.counts.get(state, 0):,}" for state in states),
            *("-" if t is None else "~" * _is_sampled(row) + output.span(t) for t in _times(row)),
        ]
        for row in rows
    ]
    terminal.table(header, lines, spare=[*times[:2], times[-2]], right=header[1 + stepped :])
    if any(map(_is_sampled, rows)):
        output.note("Times with ~ come from a sample. Counts are exact.")

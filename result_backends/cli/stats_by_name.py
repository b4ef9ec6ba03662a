"""Printing the table of ``stats --by-name``."""

from __future__ import annotations

from dataclasses import asdict

from result_backends.cli import output, terminal
from result_backends.codec.jsonable import jsonable
from result_backends.meta import Stats

_TIMES = "queue_median", "queue_p95", "run_median", "run_p95"


def _times(row: Stats) -> list[float | None]:
    timings = row.queue_time, row.run_time
    return [getattr(timing, share, None) for timing in timings for share in ("median", "p95")]


def _is_sampled(row: Stats) -> bool:
    return any(timing and timing.sampled for timing in (row.queue_time, row.run_time))


def show(rows: list[Stats], as_json: bool, as_csv: bool) -> None:
    states = sorted({state for row in rows for state in row.counts})
    if as_json:
        output.say_json({"items": [jsonable(asdict(row)) for row in rows]})
    elif as_csv:
        output.say_csv(
            ["name", "start", *states, *_TIMES, "sampled"],
            (
                [r.name, r.start, *(r.counts.get(s, 0) for s in states), *_times(r), _is_sampled(r)]
                for r in rows
            ),
        )
    elif rows:
        _show_table(rows, states)
    else:
        output.note("No tasks found.")


def _show_table(rows: list[Stats], states: list[str]) -> None:
    stepped, times = rows[0].start is not None, [name.replace("_", " ") for name in _TIMES]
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
    terminal.table(header, lines, spare=times[:2], right=header[1 + stepped :])
    if any(map(_is_sampled, rows)):
        output.note("Times with ~ come from a sample. Counts are exact.")

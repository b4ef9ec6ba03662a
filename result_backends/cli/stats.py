"""``stats``: counts, success rate, run times and stuck tasks."""

from __future__ import annotations

from typing import Any

import click

from result_backends._display.values import run_time
from result_backends._display.words import percent
from result_backends._model import FAILURE, STARTED, SUCCESS
from result_backends._model.search import Search
from result_backends._search import statistics, timings
from result_backends._search.filters import STEP, Selection
from result_backends._upkeep import sweeping
from result_backends.backend import Backend
from result_backends.cli import options, output, stats_by_name, terminal
from result_backends.cli.filters import any_given, filter_options, selection

_SAMPLE = 1000


def _run_times(backend: Backend, state: str) -> dict[str, Any] | None:
    newest = backend.list_tasks(state=state, limit=_SAMPLE, payload=False).items
    times = sorted(seconds for seconds in map(run_time, newest) if seconds is not None)
    if not times:
        return None
    shares = {"median": 0.5, "p95": 0.95, "max": 1}
    ranked = {name: timings.percentile(times, share) for name, share in shares.items()}
    return {"tasks": len(times), **ranked}


def _spread(times: dict[str, Any] | None) -> str:
    if times is None:
        return ""
    spread = ", ".join(f"{k} {output.span(times[k])}" for k in ("median", "p95", "max"))
    return f"{spread} ({output.counted(times['tasks'], 'task')})"


@click.command()
@click.option(
    "--stuck-after",
    type=options.DURATION,
    default="30m",
    show_default=True,
    help="A STARTED task is stuck after this long without an update.",
)
@click.option("--by-name", is_flag=True, help="A row for each name.")
@click.option(
    "--every",
    type=options.Parsed("duration", timings.read_step),
    help="A row for each name and each such step, such as 1h.",
)
@filter_options
@options.url_option
@options.json_option
@options.csv_option
def stats(
    stuck_after: float,
    by_name: bool,
    every: int | None,
    url: str | None,
    as_json: bool,
    as_csv: bool,
    **filters: Any,
) -> None:
    """Show counts, success rate, run time and stuck tasks.

    Any filter, --every or --csv implies --by-name.
    """
    backend = options.check(options.open_for_long_steps(url))
    if by_name or every or as_csv or any_given(filters):
        rows = timings.stats(backend.rb_engine, selection(backend, filters), every or 0)
        stats_by_name.show(rows, as_json, as_csv)
    else:
        _show_totals(backend, stuck_after, as_json)


def _own_failures(backend: Backend) -> int:
    """Count the failures, but for the steps that never ran."""
    wanted = Selection(Search(STEP, own_failures=True), [FAILURE])
    return statistics.count_states(backend.rb_engine, wanted).get(FAILURE, 0)


def _show_totals(backend: Backend, stuck_after: float, as_json: bool) -> None:
    counts = backend.count_by_state()
    total, successes = sum(counts.values()), counts.get(SUCCESS, 0)
    ended = successes + (_own_failures(backend) if FAILURE in counts else 0)
    rate = successes / ended if ended else None
    times = _run_times(backend, SUCCESS) if successes else None
    failed_times = _run_times(backend, FAILURE) if FAILURE in counts else None
    stuck = sum(map(len, sweeping.find_stuck(backend.rb_engine, stuck_after, STARTED)))
    if as_json:
        output.say_json(
            {
                "total": total,
                "counts": counts,
                "success_rate": rate,
                "run_time": times,
                "failed_run_time": failed_times,
                "stuck": stuck,
                "stuck_after": stuck_after,
            }
        )
        return
    rows: list[list[output.Cell]] = [[output.coloured(s), f"{n:,}"] for s, n in counts.items()]
    terminal.table(["state", "tasks"], [*rows, ["total", f"{total:,}"]], right=["tasks"])
    output.say()
    success = f"{percent(successes, ended, 1)} ({successes:,} of {ended:,})" if ended else "-"
    idle = f"{stuck:,} (STARTED, with no update for {output.span(stuck_after)})"
    output.fields(
        [
            ("success rate", success),
            ("run time", _spread(times) or "- (no successful task was stored as STARTED)"),
            ("failed after", _spread(failed_times)),
            ("stuck", idle),
        ]
    )

"""``retry``: running failed tasks again."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from result_backends._actions.actions import Operator
from result_backends._config import parsing
from result_backends.cli import options, output, projects
from result_backends.cli.acting import bulk_options, carry_out, check_choice
from result_backends.cli.exits import Exit, Failure


def _per_second(text: str) -> float:
    count, _, period = text.strip().lower().partition("/")
    try:
        period = period.strip() or "s"
        seconds = parsing.positive_duration(period if period[0].isdigit() else f"1{period}")
        if rate := parsing.number(count) / seconds:
            return rate
    except ValueError:
        pass
    raise ValueError(f"expected a rate such as 10/s or 100/m, got {text!r}")


@click.command()
@bulk_options
@click.option("--rate", type=options.Parsed("rate", _per_second), help="At most, such as 10/s.")
@options.url_option
def retry(
    task_ids: tuple[str, ...], dry_run: bool, rate: float | None, url: str | None, **given: Any
) -> None:
    """Run failed tasks again, by id or by filter. This needs their app."""
    check_choice(task_ids, given)
    if (broker := projects.broker_of(url)) is None:
        raise click.UsageError("only their app can send tasks: give -A yourapp, and no --url.")
    backend = options.check(options.open_for_long_steps(url))
    operator = Operator(backend.rb_engine, broker, dry_run)
    act = partial(operator.retry, per_second=rate)
    _, left = carry_out("retry", operator, backend, act, task_ids, **given)
    if left:
        raise Failure(f"could not retry {output.counted(len(left), 'task')}", Exit.TASK_FAILED)

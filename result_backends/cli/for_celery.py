"""The subcommands of ``celery result-backend``, which have the app and so the broker."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from result_backends._actions.actions import Operator
from result_backends._config import parsing
from result_backends._engine.proxy import pinned
from result_backends.cli import options, output
from result_backends.cli.acting import (
    bulk_options,
    cancels_as_found,
    carry_out,
    check_choice,
    fail_if_undecodable,
    reason_option,
)
from result_backends.cli.exits import Exit, Failure, one_line_errors
from result_backends.cli.upkeep import fail_if_left, sweep_options, sweep_store
from result_backends.cli.web import serve, web_options
from result_backends.integrations.celery.rerunning import CeleryBroker


def _app() -> Any:
    return click.get_current_context().obj.app


def _operator(dry_run: bool) -> Operator:
    store = options.check(_app().backend.store)
    return Operator(store.rb_engine, CeleryBroker(_app()), dry_run)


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
@one_line_errors()
def retry(task_ids: tuple[str, ...], dry_run: bool, rate: float | None, **given: Any) -> None:
    """Run failed tasks again, by id or by filter."""
    check_choice(task_ids, given)
    operator = _operator(dry_run)
    act = partial(operator.retry, per_second=rate)
    _, left = carry_out("retry", operator, _app().backend.store, act, task_ids, **given)
    if left:
        raise Failure(f"could not retry {output.counted(len(left), 'task')}", Exit.TASK_FAILED)


@click.command()
@bulk_options
@reason_option
@one_line_errors()
def cancel(task_ids: tuple[str, ...], dry_run: bool, reason: str, **given: Any) -> None:
    """Revoke tasks in the store and in the workers, by id or by filter."""
    check_choice(task_ids, given)
    operator = _operator(dry_run)
    act = partial(operator.cancel, reason=reason, even_if_changed=cancels_as_found(task_ids, given))
    _, left = carry_out("cancel", operator, _app().backend.store, act, task_ids, **given)
    fail_if_undecodable(left)


@click.command()
@web_options
@one_line_errors()
def web(**given: Any) -> None:
    """Serve the dashboard, which here can also run tasks again."""
    store = pinned(_app().backend.store)
    serve(store, CeleryBroker(_app(), store), **given)


@click.command()
@sweep_options
@options.json_option
@one_line_errors()
def sweep(
    older_than: float | None, states: tuple[list[str], ...], dry_run: bool, as_json: bool
) -> None:
    """Fail tasks that are stuck, and their chords, and print their ids."""
    app, store = _app(), _app().backend.store
    app.loader.import_default_modules()  # the errbacks are among the tasks
    spelt = options.stored_spellings(store, states)
    task_ids, left = sweep_store(store, older_than, spelt, dry_run)
    if as_json:
        output.say_json({"dry_run": dry_run, "task_ids": task_ids})
    for task_id in [] if as_json else task_ids:
        output.say(task_id)
    if dry_run:
        output.note(f"Would fail {output.counted(len(task_ids), 'task')}.")
    else:
        in_chords = app.backend.fail_chords_of(task_ids)
        output.note(f"Failed {len(task_ids):,}, of which {len(in_chords):,} in chords.")
    fail_if_left(left)

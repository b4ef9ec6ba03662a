"""``sweep``: failing the tasks that are stuck."""

from __future__ import annotations

from collections import Counter
from shlex import quote
from typing import Any

import click
from click.core import ParameterSource

from result_backends._model import STARTED, STATES, UNREADABLE
from result_backends._runs import messages
from result_backends._upkeep import sweeping
from result_backends.backend import Backend
from result_backends.cli import options, output, projects
from result_backends.cli.exits import Exit, Failure
from result_backends.meta import DEFAULT, decoded


@click.command()
@click.option(
    "--older-than",
    type=options.DURATION,
    help="How long without an update, such as 30m. Default: go by leases.",
)
@click.option(
    "--state",
    "states",
    type=options.UNFINISHED_STATES,
    multiple=True,
    default=[STARTED],
    help="The states to look in. Default: STARTED with an age, and any without.",
)
@options.dry_run_option
@options.url_option
@options.json_option
def sweep(
    older_than: float | None,
    states: tuple[list[str], ...],
    dry_run: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Fail tasks that are stuck, and print their ids. With their app, also run their errbacks."""
    backend, app = options.check(options.open_for_long_steps(url)), projects.app_of(url)
    wanted = options.stored_spellings(backend, states)
    usual = click.get_current_context().get_parameter_source("states") is ParameterSource.DEFAULT
    expires = app.backend.rb_setup.failure_expires if app else DEFAULT
    task_ids, left = sweeping.sweep(
        backend.rb_engine, older_than, None if usual else wanted, dry_run, expires
    )
    if app is None:
        _warn_of_workflows(backend, task_ids)
    elif task_ids and not dry_run:
        _fail_workflows(app, task_ids)
    if older_than is not None:
        _note_other_states(backend, older_than, wanted)
    if as_json:
        output.say_json({"dry_run": dry_run, "task_ids": task_ids})
    else:
        _say_swept(task_ids, older_than, dry_run)
    for task_id, reason in left.items():
        output.note(f"Left {task_id}: {reason}.")
    if left:
        raise Failure(f"left {output.counted(len(left), 'stuck task')}", Exit.STORE_FAILED)


def _fail_workflows(app: Any, task_ids: list[str]) -> None:
    from result_backends.integrations.celery.aftermath import after_sweep

    app.loader.import_default_modules()  # the errbacks are among the tasks
    after_sweep(app.backend, task_ids)


def _warn_of_workflows(backend: Backend, task_ids: list[str]) -> None:
    engine, count = backend.rb_engine, 0
    for task_id, head in engine.read_many(task_ids, "sweep", heads=True).items():
        in_chord = (decoded(engine.meta(task_id, head))["extra"] or {}).get("in_chord")
        message = head.run and messages.read(engine, head.run.id)
        then = message.then if message else {}
        count += bool(in_chord or any(map(then.get, ("chain", "chord", "errbacks"))))
    if count:
        output.note(
            f"Warning: {output.counted(count, 'task')} in a Celery chain or chord, or with an "
            "errback. Only a worker, or a sweep with -A yourapp, can see to those."
        )


def _note_other_states(backend: Backend, older_than: float, states: list[str]) -> None:
    others = backend.count_by_state().keys() - STATES - {*states, UNREADABLE, "IGNORED"}
    batches = sweeping.find_stuck(backend.rb_engine, older_than, others) if others else ()
    for state, count in Counter(record.state for batch in batches for record in batch).items():
        output.note(f"Passed over {output.counted(count, 'task')}; add --state {quote(state)}.")


def _say_swept(task_ids: list[str], older_than: float | None, dry_run: bool) -> None:
    for task_id in task_ids:
        output.say(task_id)
    tasks = output.counted(len(task_ids), "task")
    verb = "Would fail" if dry_run else "Failed"
    if older_than is None:
        output.note(f"{verb} {tasks} whose lease has lapsed. To go by age, use --older-than.")
    else:
        output.note(f"{verb} {tasks} with no update for {output.span(older_than)}.")

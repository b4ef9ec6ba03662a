"""``workflow``: a pipeline as a tree."""

from __future__ import annotations

import click

from result_backends._display.values import summary
from result_backends._display.workflow import Row, WorkflowView
from result_backends._model import FAILURE
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.tasks import whole_id_hint
from result_backends.codec.jsonable import jsonable
from result_backends.meta import Workflow, decoded


def _as_json(found: Workflow) -> dict[str, object]:
    return {
        "root_id": found.root_id,
        "status": found.status,
        "first_failure": found.first_failure and found.first_failure.task_id,
        "tasks": [jsonable(decoded(meta)) for meta in found.tasks],
    }


def _cells(row: Row) -> list[output.Cell]:
    name = row.branches + (row.name or "-")
    if row.meta is None:
        return [f"{name} ({row.count:,} more)", output.coloured(row.state), "", "", "", "", ""]
    times = ["-" if seconds is None else output.span(seconds) for seconds in (row.waited, row.ran)]
    note = "(never ran)" if row.never_ran and row.state == FAILURE else summary(row.meta)
    attempt = str(row.meta.attempt or "-")
    return [name, output.coloured(row.state), row.meta.task_id, *times, attempt, note or "-"]


@click.command()
@click.argument("task_id", metavar="ID", type=options.ID)
@click.option("--all", "everything", is_flag=True, help="Do not fold large groups.")
@options.url_option
@options.json_option
def workflow(task_id: str, everything: bool, url: str | None, as_json: bool) -> None:
    """Show the chain or chord that a task belongs to, with all that it has sent."""
    backend = options.check(options.open_for_long_steps(url))
    if as_json:
        if (found := backend.workflow(task_id)).tasks:
            output.say_json(_as_json(found))
            return
    elif (view := WorkflowView(backend.rb_engine, task_id, folds=not everything)).rows:
        output.say(f"Workflow {view.root_id}: {view.status}, {output.counted(view.size, 'task')}")
        if failure := view.first_failure:
            output.say(f"First failure: {failure.task_id} {summary(failure)}")
        output.say()
        terminal.table(
            ["task", "state", "id", "waited", "ran", "attempt", "result"],
            list(map(_cells, view.rows)),
            spare=["waited", "attempt", "ran", "result"],
            cut="result",
            right=["waited", "ran", "attempt"],
        )
        if view.left_out:
            output.say(f"And {view.left_out:,} more, which --all lists.")
        return
    raise Failure(f"unknown or expired: {task_id!r}{whole_id_hint([task_id])}", Exit.UNKNOWN_TASK)

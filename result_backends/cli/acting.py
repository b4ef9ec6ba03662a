"""Carrying out an action from a terminal: choosing, confirming, progress and the report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from result_backends._display.words import DONE
from result_backends._services import actions
from result_backends._services.actions import Action, Outcome, Target
from result_backends.backend import Backend, engine_of
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.filters import any_given, filter_options, selection
from result_backends.records import check_ids

reason_option = click.option(
    "--reason", default="cancelled", show_default=True, help="Stored as the result."
)


def bulk_options(command: options.F) -> options.F:
    """The command takes ``task_ids`` and ``dry_run``, and passes the rest to ``carry_out``."""
    for option in (
        options.json_option,
        options.dry_run_option,
        click.option("--yes", "-y", is_flag=True, help="Do not ask before acting on a filter."),
        click.option("--all", "everything", is_flag=True, help="Every task, with no filter."),
        filter_options,
        click.argument("task_ids", metavar="[ID]...", nargs=-1, type=options.ID),
    ):
        command = option(command)
    return command


def check_choice(task_ids: Sequence[str], given: dict[str, Any]) -> None:
    filtered = any_given({k: v for k, v in given.items() if k not in ("yes", "as_json")})
    if bool(task_ids) == filtered:
        both = ", not both" if filtered else ""
        raise click.UsageError(f"give task ids, or a filter such as --name or --all{both}.")


def carry_out(
    action: Action,
    backend: Backend,
    act: Callable[[Iterable[Target]], Iterator[Outcome]],
    task_ids: Sequence[str],
    dry_run: bool,
    *,
    everything: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> tuple[int, int]:
    """Returns how many tasks it acted on, and how many it left."""
    engine = engine_of(backend)
    if task_ids:
        targets = actions.named(engine, check_ids(task_ids))
    else:
        wanted = actions.narrowed(engine, action, selection(backend, filters))
        targets = actions.matching(engine, wanted)
        if not targets:
            output.note(f"No task to {action} matches.")
            return 0, 0
        if not (yes or dry_run):
            _confirm(f"{action.title()} {output.counted(len(targets), 'task')}")
    verb, done, left = f"Would {action}" if dry_run else DONE[action], 0, 0
    try:
        with terminal.progress_bar(action.title(), len(targets)) as show_count:
            for task_id, reason in act(targets):
                done, left = done + (reason is None), left + (reason is not None)
                show_count(done + left)
                if as_json:
                    line = {"task_id": task_id, "done": reason is None, "reason": reason}
                    output.say_json({**line, "dry_run": dry_run})
                else:
                    output.say(f"Left {task_id}: {reason}." if reason else f"{verb} {task_id}.")
    finally:  # also after Ctrl-C or a fault, to say how far it came
        rest = {"left": left, "did not reach": len(targets) - done - left}
        others = "".join(f"; {what} {count:,}" for what, count in rest.items() if count)
        output.note(f"{verb} {output.counted(done, 'task')}{others}.")
    return done, left


def _confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise Failure(f"{question}? Add --yes, as there is no terminal to ask on.", Exit.USAGE)
    try:
        click.confirm(f"{question}?", abort=True, err=True)
    except click.Abort:
        raise Failure("nothing was changed", Exit.INTERRUPTED) from None

"""Carrying out an action from a terminal: choosing, confirming, progress and the report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import click

from result_backends._actions import targets
from result_backends._actions.actions import Operator, Plan
from result_backends._actions.results import UNDECODABLE, ActionResult
from result_backends._actions.targets import Action, Target
from result_backends._display.words import DONE
from result_backends._model import check_ids
from result_backends.backend import Backend
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.filters import any_given, filter_options, pattern_hint, selection
from result_backends.cli.tasks import named, whole_id_hint

_MOST_NAMED = 20
_NO_FILTERS = "yes", "as_json", "workflow"

reason_option = click.option(
    "--reason", default="cancelled", show_default=True, help="Stored as the result."
)


def bulk_options(command: options.F) -> options.F:
    """Add the arguments ``task_ids`` and ``dry_run``, and the options that ``carry_out`` takes."""
    for option in (
        options.json_option,
        options.dry_run_option,
        click.option("--yes", "-y", is_flag=True, help="Do not ask before acting on a filter."),
        click.option("--all", "everything", is_flag=True, help="Every task, with no filter."),
        click.option("--workflow", is_flag=True, help="Take the whole workflow of each task."),
        filter_options,
        click.argument("task_ids", metavar="[ID]...", nargs=-1, type=options.ID),
    ):
        command = option(command)
    return command


def check_choice(task_ids: Sequence[str], given: dict[str, Any]) -> None:
    filtered = any_given({k: v for k, v in given.items() if k not in _NO_FILTERS})
    if bool(task_ids) == filtered:
        both = ", not both" if filtered else ""
        raise click.UsageError(f"give task ids, or a filter such as --name or --all{both}.")


def cancels_as_found(task_ids: Sequence[str], given: dict[str, Any]) -> bool:
    """Return whether ``cancel`` also takes a task that has changed since it was listed.

    It does if nobody is shown the tasks, unless such a change can take a task out of the filter.
    """
    by_run = any(given[name] for name in ("states", "worker", "queue", "error_type"))
    return bool(task_ids) or (given["yes"] and not by_run)


def carry_out(
    action: Action,
    operator: Operator,
    backend: Backend,
    act: Callable[[Iterable[Target]], Iterator[ActionResult]],
    task_ids: Sequence[str],
    *,
    everything: bool,
    workflow: bool,
    yes: bool,
    as_json: bool,
    kills: bool = False,
    **filters: Any,
) -> tuple[int, list[ActionResult]]:
    """Return how many tasks it acted on, and those that it could not. ``act`` is the operator's."""
    dry_run, refused = operator.dry_run, list[ActionResult]()
    chosen, unknown = _choose(action, backend, task_ids, filters, workflow, kills)
    if not chosen:
        _fail_for_unknown(unknown)
        where = "is in that workflow" if task_ids else "matches"
        output.note(f"No task to {action} {where}.{pattern_hint(filters)}")
        return 0, []
    if not (task_ids or yes or dry_run):
        plan = operator.plan(action, chosen)
        chosen, refused = plan.targets, plan.left
        if chosen:
            _confirm(action, plan)
    verb, total = f"Would {action}" if dry_run else DONE[action], len(chosen) + len(refused)
    done, left = 0, list[ActionResult]()
    try:
        with terminal.progress_bar(action.title(), total) as show_count:
            for outcome in chain(refused, act(chosen) if chosen else ()):
                task_id, reason = outcome
                done += reason is None
                left += [outcome] if reason else []
                show_count(done + len(left))
                if as_json:
                    line = {"task_id": task_id, "done": reason is None, "reason": reason}
                    output.say_json({**line, "dry_run": dry_run})
                else:
                    output.say(f"Left {task_id}: {reason}." if reason else f"{verb} {task_id}.")
    finally:  # also after Ctrl-C or a fault, to say how far it came
        rest = {"left": len(left), "did not reach": total - done - len(left)}
        others = "".join(f"; {what} {count:,}" for what, count in rest.items() if count)
        output.note(f"{verb} {output.counted(done, 'task')}{others}.")
    _fail_for_unknown(unknown)
    return done, [outcome for outcome in left if not outcome.was_done_already]


def _choose(
    action: Action,
    backend: Backend,
    task_ids: Sequence[str],
    filters: Any,
    workflow: bool,
    kills: bool,
) -> tuple[list[Target], list[str]]:
    """Return the tasks to act on, and the ids that name no workflow."""
    engine, unknown = backend.rb_engine, []
    if not task_ids:
        # A workflow is chosen by any of its tasks, whatever that one's state.
        chosen = targets.matching(
            engine, "forget" if workflow else action, selection(backend, filters)
        )
    else:
        chosen = targets.named(engine, check_ids(task_ids))
    if workflow:
        absent = [each.task_id for each in chosen if each.state is None]
        unknown = [each for each in absent if not backend.count_tasks(root_id=each)]
        chosen = targets.of_workflows(engine, action, (each.task_id for each in chosen), kills)
    return targets.without_followers(action, chosen), unknown


def _fail_for_unknown(task_ids: list[str]) -> None:
    if task_ids:
        hint = whole_id_hint(task_ids)
        raise Failure(f"unknown or expired: {named(task_ids)}{hint}", Exit.UNKNOWN_TASK)


def fail_if_undecodable(left: Iterable[ActionResult]) -> None:
    if task_ids := [each.task_id for each in left if str(each.reason).startswith(UNDECODABLE)]:
        raise Failure(f"cannot decode, and so did not cancel: {named(task_ids)}", Exit.STORE_FAILED)


def _confirm(action: Action, plan: Plan) -> None:
    question = f"{action.title()} {output.counted(len(plan.targets), 'task')}?"
    if not sys.stdin.isatty():
        raise Failure(f"{question} Add --yes, as there is no terminal to ask on.", Exit.USAGE)
    for target in plan.targets[:_MOST_NAMED]:
        output.note(f"{target.task_id}  {target.state}  {target.name or ''}".rstrip())
    _say_how_many_more(len(plan.targets))
    for task_id, reason in plan.left[:_MOST_NAMED]:
        output.note(f"Cannot {action} {task_id}: {reason}.")
    _say_how_many_more(len(plan.left))
    try:
        click.confirm(question, abort=True, err=True)
    except click.Abort:
        raise Failure("nothing was changed", Exit.INTERRUPTED) from None


def _say_how_many_more(count: int) -> None:
    if count > _MOST_NAMED:
        output.note(f"And {count - _MOST_NAMED:,} more, which --dry-run lists.")

"""``forget`` and ``cancel``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import click

from result_backends._actions.actions import Operator, keep_from_running
from result_backends._actions.results import ENDED, ActionResult
from result_backends._actions.targets import Target
from result_backends._model import RETRY, REVOKED
from result_backends._search.walking import batched
from result_backends.cli import output, projects
from result_backends.cli.acting import (
    bulk_options,
    cancels_as_found,
    carry_out,
    check_choice,
    fail_if_undecodable,
    reason_option,
)
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.options import (
    check,
    open_for_long_steps,
    open_store,
    url_option,
)
from result_backends.cli.tasks import fail_if_unknown, named, states_of
from result_backends.meta import parts_of


@click.command()
@bulk_options
@url_option
def forget(task_ids: tuple[str, ...], dry_run: bool, url: str | None, **given: Any) -> None:
    """Delete tasks, by id or by filter. One that may still run stays as a bare REVOKED."""
    check_choice(task_ids, given)
    if task_ids and not (dry_run or given["workflow"]):
        _forget_by_id(url, task_ids, given["as_json"])
        return
    backend = check(open_for_long_steps(url))
    operator = Operator(backend.rb_engine, dry_run=dry_run)
    carry_out("forget", operator, backend, operator.forget, task_ids, **given)


def _forget_by_id(url: str | None, task_ids: Iterable[str], as_json: bool) -> None:
    backend = open_store(url)
    metas = states_of(backend, task_ids)
    for meta in metas:
        backend.forget(meta.task_id)
        keep_from_running(backend.rb_engine, filter(None, [parts_of(meta)[1]]))
        if as_json:
            output.say_json({"task_id": meta.task_id, "existed": meta.exists})
        elif meta.exists:
            output.say(f"Forgot {meta.task_id} ({meta.status}).")
    fail_if_unknown(metas)


@click.command()
@bulk_options
@reason_option
@click.option("--unknown", is_flag=True, help="Also ids with no record, which may be queued.")
@click.option("--terminate", is_flag=True, help="Also kill those that run. This needs their app.")
@url_option
def cancel(
    task_ids: tuple[str, ...],
    dry_run: bool,
    reason: str,
    unknown: bool,
    terminate: bool,
    url: str | None,
    **given: Any,
) -> None:
    """Revoke tasks that have not finished, by id or by filter."""
    check_choice(task_ids, given)
    app, is_short = projects.app_of(url), task_ids and not given["workflow"]
    if terminate and app is None:
        raise click.UsageError(
            "only their Celery app can kill tasks: give -A yourapp, and no --url."
        )
    backend = open_store(url) if is_short else check(open_for_long_steps(url))
    operator = Operator(backend.rb_engine, dry_run=dry_run)
    metas = states_of(backend, task_ids if is_short else ())
    missing = [meta.task_id for meta in metas if not (meta.exists or unknown)]
    as_found = cancels_as_found(task_ids, given)
    act = partial(operator.cancel, reason=reason, even_if_unknown=unknown, even_if_changed=as_found)
    running: list[str] = []
    if not terminate:
        act = partial(_noting_the_running, running, act)
    elif not dry_run:
        act = partial(_and_terminate, app, act)
    try:
        _, left = carry_out("cancel", operator, backend, act, task_ids, kills=terminate, **given)
    finally:
        if running:
            output.note(_still_running(running, dry_run, can_kill=app is not None))
    fail_if_undecodable(left)
    if missing:
        hint = "For a task that is queued and has no record, add --unknown"
        raise Failure(f"unknown or expired: {named(missing)}. {hint}", Exit.UNKNOWN_TASK)


def _noting_the_running(
    running: list[str],
    cancel: Callable[[Iterable[Target]], Iterator[ActionResult]],
    chosen: Iterable[Target],
) -> Iterator[ActionResult]:
    """Cancel tasks, and add to ``running`` each cancelled one that was running when chosen."""
    targets = list(chosen)
    for target, outcome in zip(targets, cancel(targets), strict=True):
        if outcome.reason is None and target.run and target.state != RETRY:
            running.append(target.task_id)
        yield outcome


def _still_running(task_ids: list[str], dry_run: bool, can_kill: bool) -> str:
    """Return the warning that a cancellation interrupts no code.

    It names the tasks, because no filter or ``--workflow`` takes one that is REVOKED already.
    """
    is_one = len(task_ids) == 1
    were, go = ("was", "goes") if is_one else ("were", "go")
    if dry_run:
        were, go = "is" if is_one else "are", "would go"
    until = "it ends or checks" if is_one else "they end or check"
    line = (
        f"{output.counted(len(task_ids), 'task')} {were} running, and {go} on until {until} "
        f"for a cancellation: {named(task_ids)}."
    )
    how = "--terminate" if dry_run else "'cancel --terminate ID'"
    return f"{line} {how} kills a running task." if can_kill else line


def _and_terminate(
    app: Any, cancel: Callable[[Iterable[Target]], Iterator[ActionResult]], chosen: Iterable[Target]
) -> Iterator[ActionResult]:
    """Cancel tasks, and then have the workers kill any of them that is running."""
    from result_backends.integrations.celery.rerunning import CeleryBroker

    with CeleryBroker(app).connect(dry_run=False) as broker:
        for batch in batched(cancel(chosen)):
            # An earlier cancellation has not stopped a task that does not look for it.
            task_ids = [r.task_id for r in batch if r.reason in (None, ENDED.format(REVOKED))]
            if task_ids:
                broker.terminate(task_ids)
            yield from batch

"""``forget`` and ``cancel``."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import click

from result_backends._actions.actions import Operator, keep_from_running
from result_backends.cli import output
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
    if task_ids and not dry_run:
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
@url_option
def cancel(
    task_ids: tuple[str, ...],
    dry_run: bool,
    reason: str,
    unknown: bool,
    url: str | None,
    **given: Any,
) -> None:
    """Revoke tasks that have not finished, by id or by filter."""
    check_choice(task_ids, given)
    backend = open_store(url) if task_ids else check(open_for_long_steps(url))
    operator = Operator(backend.rb_engine, dry_run=dry_run)
    missing = [m.task_id for m in states_of(backend, task_ids) if not (m.exists or unknown)]
    as_found = cancels_as_found(task_ids, given)
    act = partial(operator.cancel, reason=reason, even_if_unknown=unknown, even_if_changed=as_found)
    _, left = carry_out("cancel", operator, backend, act, task_ids, **given)
    fail_if_undecodable(left)
    if missing:
        hint = "For a task that is queued and has no record, add --unknown"
        raise Failure(f"unknown or expired: {named(missing)}. {hint}", Exit.UNKNOWN_TASK)

"""``get``, ``wait``, ``forget`` and ``cancel``."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import click

from result_backends._display.values import run_time, shown
from result_backends._display.words import MAY_STILL_RUN
from result_backends._services.actions import Operator
from result_backends.backend import Backend, engine_of
from result_backends.cli import output
from result_backends.cli.acting import bulk_options, carry_out, check_choice, reason_option
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.options import (
    DURATION,
    check,
    ids_argument,
    json_option,
    open_for_long_steps,
    open_store,
    url_option,
)
from result_backends.meta import TaskMeta, decoded
from result_backends.records import SUCCESS, check_ids


def _show(metas: Iterable[TaskMeta], as_json: bool) -> list[TaskMeta]:
    """Print each task as it comes. One that cannot be decoded is an error once all are out."""
    seen: list[TaskMeta] = []
    problem = None
    for meta in metas:
        task = decoded(meta)
        problem = problem or task["decode_error"]
        if as_json:
            click.echo(meta.to_json())
        elif meta.exists:
            if any(earlier.exists for earlier in seen):
                output.say()
            took, result = run_time(meta), task["result"]
            silent = result is None and (meta.status != SUCCESS or task["decode_error"])
            output.fields(
                [
                    ("id", meta.task_id),
                    ("state", output.coloured(meta.status)),
                    ("name", meta.name or ""),
                    ("tags", " ".join(meta.tags)),
                    ("worker", meta.worker or ""),
                    ("queue", meta.queue or ""),
                    ("created", output.moment(meta.created_at)),
                    ("started", output.moment(meta.started_at)),
                    ("finished" if meta.ready else "updated", output.moment(meta.updated_at)),
                    ("run time", "" if took is None else output.span(took)),
                    ("expires", output.moment(meta.expires_at) or "never"),
                    ("source", meta.source or ""),
                    ("extra", shown(task["extra"]) if task["extra"] else ""),
                    ("result", "" if silent else shown(result)),
                ]
            )
            for line in task["traceback"].rstrip().split("\n") if task["traceback"] else ():
                output.say("  " + line.removesuffix("\r").expandtabs(4))
        seen.append(meta)
    if problem:
        raise Failure(problem, Exit.STORE_FAILED)
    return seen


def _states(backend: Backend, task_ids: Iterable[str]) -> list[TaskMeta]:
    return list(engine_of(backend).states(check_ids(task_ids), "get_many").values())


def _named(task_ids: list[str]) -> str:
    more = f" and {len(task_ids) - 3:,} more" if len(task_ids) > 3 else ""
    return ", ".join(map(repr, task_ids[:3])) + more


def _fail_if_unknown(metas: Iterable[TaskMeta]) -> None:
    if unknown := [meta.task_id for meta in metas if not meta.exists]:
        raise Failure(f"unknown or expired: {_named(unknown)}", Exit.UNKNOWN_TASK)


@click.command()
@ids_argument
@url_option
@json_option
def get(task_ids: tuple[str, ...], url: str | None, as_json: bool) -> None:
    """Show tasks' states and results."""
    _fail_if_unknown(_show(open_store(url).get_many(task_ids).values(), as_json))


@click.command()
@ids_argument
@click.option("--timeout", type=DURATION, help="For all the tasks, such as 30s. Default: none.")
@url_option
@json_option
def wait(task_ids: tuple[str, ...], timeout: float | None, url: str | None, as_json: bool) -> None:
    """Wait for tasks, and show each as it finishes."""
    backend = open_store(url)
    # Read first, because a wait would take a mistyped URL for an outage and never end.
    unknown = [meta.task_id for meta in _states(backend, task_ids) if not meta.exists]
    if unknown and timeout is None:
        output.note(f"Waiting for what is not stored yet: {_named(unknown)}")
    metas = _show(backend.as_completed(task_ids, timeout), as_json)
    if failed := [meta.task_id for meta in metas if meta.status != SUCCESS]:
        raise Failure(f"did not succeed: {_named(failed)}", Exit.TASK_FAILED)


@click.command()
@bulk_options
@url_option
def forget(task_ids: tuple[str, ...], dry_run: bool, url: str | None, **given: Any) -> None:
    """Delete tasks, finished or not, by id or by filter."""
    check_choice(task_ids, given)
    if task_ids and not dry_run:
        _forget_by_id(url, task_ids, given["as_json"])
        return
    backend = check(open_for_long_steps(url))
    act = Operator(engine_of(backend), dry_run=dry_run).forget
    carry_out("forget", backend, act, task_ids, dry_run, **given)


def _forget_by_id(url: str | None, task_ids: Iterable[str], as_json: bool) -> None:
    backend = open_store(url)
    metas = _states(backend, task_ids)
    for meta in metas:
        backend.forget(meta.task_id)
        if as_json:
            output.say_json({"task_id": meta.task_id, "existed": meta.exists})
        elif meta.exists:
            output.say(f"Forgot {meta.task_id} ({meta.status}).")
    _fail_if_unknown(metas)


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
    operator = Operator(engine_of(backend), dry_run=dry_run)
    missing = [m.task_id for m in _states(backend, task_ids) if not (m.exists or unknown)]
    act = partial(operator.cancel, reason=reason, even_if_unknown=unknown)
    if carry_out("cancel", backend, act, task_ids, dry_run, **given)[0] and not dry_run:
        output.note(f"{MAY_STILL_RUN} Use 'celery -A yourapp result-backend cancel' there.")
    if missing:
        hint = "For a task that is queued and has no record, add --unknown"
        raise Failure(f"unknown or expired: {_named(missing)}. {hint}", Exit.UNKNOWN_TASK)

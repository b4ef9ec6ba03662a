"""``get`` and ``wait``."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

import click

from result_backends._display.values import run_time, shown
from result_backends._model import SUCCESS, check_ids
from result_backends.backend import Backend
from result_backends.cli import output
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.options import (
    DURATION,
    ids_argument,
    json_option,
    open_store,
    url_option,
)
from result_backends.meta import TaskMeta, decoded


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
                    ("workflow", "" if meta.root_id == meta.task_id else meta.root_id or ""),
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


def states_of(backend: Backend, task_ids: Iterable[str]) -> list[TaskMeta]:
    return list(backend.rb_engine.states(check_ids(task_ids), "get_many").values())


def named(task_ids: list[str]) -> str:
    more = f" and {len(task_ids) - 3:,} more" if len(task_ids) > 3 else ""
    return ", ".join(map(repr, task_ids[:3])) + more


def whole_id_hint(unknown: Iterable[str]) -> str:
    """Return what to add to the news of unknown ids, if one looks like the start of an id."""
    unknown = list(unknown)
    if "procrastinate" in sys.modules and any(map(str.isdecimal, unknown)):
        return ". A job's record has an id such as 42-9f3c01ab, which the command list shows"
    is_cut = any(re.fullmatch(r"[0-9a-f]{4}[0-9a-f-]{0,26}…?", each) for each in unknown)
    return ". Give the whole id, not only its start" if is_cut else ""


def fail_if_unknown(metas: Iterable[TaskMeta]) -> None:
    if unknown := [meta.task_id for meta in metas if not meta.exists]:
        raise Failure(
            f"unknown or expired: {named(unknown)}{whole_id_hint(unknown)}", Exit.UNKNOWN_TASK
        )


@click.command()
@ids_argument
@url_option
@json_option
def get(task_ids: tuple[str, ...], url: str | None, as_json: bool) -> None:
    """Show tasks' states and results."""
    fail_if_unknown(_show(open_store(url).get_many(task_ids).values(), as_json))


@click.command()
@ids_argument
@click.option("--timeout", type=DURATION, help="For all the tasks, such as 30s. Default: none.")
@url_option
@json_option
def wait(task_ids: tuple[str, ...], timeout: float | None, url: str | None, as_json: bool) -> None:
    """Wait for tasks, and show each as it finishes."""
    backend = open_store(url)
    # Read first, because a wait would take a mistyped URL for an outage and never end.
    unknown = [meta.task_id for meta in states_of(backend, task_ids) if not meta.exists]
    if unknown and timeout is None:
        output.note(f"Waiting for what is not stored yet: {named(unknown)}")
    metas = _show(backend.as_completed(task_ids, timeout), as_json)
    if failed := [meta.task_id for meta in metas if meta.status != SUCCESS]:
        raise Failure(f"did not succeed: {named(failed)}", Exit.TASK_FAILED)

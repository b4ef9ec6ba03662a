"""``list``: a page of tasks."""

from __future__ import annotations

from datetime import datetime
from functools import partial

import click

from result_backends._services import listing
from result_backends.backend import engine_of
from result_backends.cli import options, output
from result_backends.cli.values import run_time, shown
from result_backends.codec.jsonable import jsonable
from result_backends.meta import TaskMeta, decoded, parts_of
from result_backends.records import LONGEST_ID, OMITTED, check_text

_NAME = options.Parsed("name", partial(check_text, "a name", longest=LONGEST_ID))
_CURSOR = options.Parsed("cursor", lambda text: text and listing.read_cursor(text) and text)


def _row(meta: TaskMeta) -> list[output.Cell]:
    task, took = decoded(meta), run_time(meta)
    if (record := parts_of(meta)[1]) and record.payload == OMITTED:
        result = "(large)"
    elif task["result"] is not None:
        result = shown(task["result"], brief=True)
    else:
        result = "(cannot decode)" if task["decode_error"] else "-"
    return [
        meta.task_id,
        output.coloured(meta.status),
        meta.name or "-",
        output.moment(meta.created_at),
        "-" if took is None else output.span(took),
        result,
    ]


@click.command("list")
@click.option(
    "--state",
    "states",
    type=options.STATE_LIST,
    multiple=True,
    help="Only these states, such as failure,retry.",
)
@click.option("--name", type=_NAME, help="Only tasks with exactly this name.")
@click.option("--since", type=options.TIME, help="Since 30m, yesterday or 2026-03-01T12:00.")
@click.option("--until", type=options.TIME, help="Created before then. Times are UTC by default.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, metavar="N")
@click.option("--cursor", type=_CURSOR, help="Go on from the page that printed this.")
@options.url_option
@options.json_option
def list_tasks(
    states: tuple[list[str], ...],
    name: str | None,
    since: datetime | None,
    until: datetime | None,
    limit: int,
    cursor: str | None,
    url: str | None,
    as_json: bool,
) -> None:
    """List tasks, newest first."""
    backend = options.check(options.open_for_long_steps(url))
    wanted = options.stored_spellings(backend, states) or None
    filters = wanted, name, since, until, limit, cursor
    page = listing.list_tasks(engine_of(backend), *filters, "all" if as_json else "small")
    if as_json:
        items = [jsonable(decoded(meta)) for meta in page.items]
        output.say_json({"items": items, "next_cursor": page.next_cursor})
        return
    if page.items:
        output.table(
            ["id", "state", "name", "created", "run time", "result"],
            [_row(meta) for meta in page.items],
            spare=["run time", "created", "result", "name"],
            cut="result",
            right=["run time"],
        )
    else:
        output.note("No tasks found.")
    if page.next_cursor:
        output.note(f"For more, add: --cursor {page.next_cursor}")

"""``list``: a page of tasks."""

from __future__ import annotations

from typing import Any

import click

from result_backends._display.values import run_time, summary
from result_backends._search import listing
from result_backends.cli import options, output, terminal
from result_backends.cli.filters import filter_options, pattern_hint, selection
from result_backends.codec.jsonable import jsonable
from result_backends.meta import TaskMeta, decoded

_CURSOR = options.Parsed("cursor", lambda text: text and listing.read_cursor(text) and text)


_COLUMNS = (
    *("task_id", "status", "name", "created_at", "started_at", "date_done"),
    *("worker", "queue", "attempt", "error_type"),
)


def _csv_row(meta: TaskMeta) -> list[object]:
    return [*map(meta.get, _COLUMNS), " ".join(meta.tags), run_time(meta), summary(meta)]


def _row(meta: TaskMeta, tagged: bool) -> list[output.Cell]:
    took = run_time(meta)
    return [
        meta.task_id,
        output.coloured(meta.status),
        meta.name or "-",
        *[" ".join(meta.tags) or "-"] * tagged,
        output.moment(meta.created_at),
        "-" if took is None else output.span(took),
        summary(meta) or "-",
    ]


@click.command("list")
@filter_options
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, metavar="N")
@click.option("--cursor", type=_CURSOR, help="Go on from the page that printed this.")
@options.url_option
@options.json_option
@options.csv_option
def list_tasks(
    limit: int, cursor: str | None, url: str | None, as_json: bool, as_csv: bool, **filters: Any
) -> None:
    """List tasks, newest first."""
    backend = options.check(options.open_for_long_steps(url))
    wanted = selection(backend, filters)
    page = listing.list_tasks(
        backend.rb_engine, wanted, limit, cursor, "all" if as_json else "small"
    )
    if as_json:
        items = [jsonable(decoded(meta)) for meta in page.items]
        output.say_json({"items": items, "next_cursor": page.next_cursor})
        return
    if as_csv:
        output.say_csv([*_COLUMNS, "tags", "run_time", "result"], map(_csv_row, page.items))
    elif page.items:
        tagged = any(meta.tags for meta in page.items)
        terminal.table(
            ["id", "state", "name", *["tags"] * tagged, "created", "run time", "result"],
            [_row(meta, tagged) for meta in page.items],
            spare=[*["tags"] * tagged, "run time", "created", "result", "name"],
            cut="result",
            right=["run time"],
        )
    else:
        output.note(f"No tasks found.{pattern_hint(filters)}")
    if page.next_cursor:
        output.note(f"For more, add: --cursor {page.next_cursor}")

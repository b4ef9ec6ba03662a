"""Printing. Text goes out as text: never as markup, and never with control characters."""

from __future__ import annotations

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from result_backends._display.words import counted as counted
from result_backends._display.words import printable
from result_backends._display.words import span as span

#: A string, or a string and its style.
Cell = str | tuple[str, str]

_GAP = 2
#: The least room worth giving to a column that may be cut.
_LEAST_CUT = 16
_COLOURS = {
    word: colour
    for words, colour in [
        ("SUCCESS healthy", "green"),
        ("FAILURE UNREADABLE unhealthy", "red"),
        ("RETRY REVOKED degraded", "yellow"),
        ("STARTED", "cyan"),
    ]
    for word in words.split()
}


def coloured(status: str) -> Cell:
    return status, _COLOURS.get(status, "")


def moment(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M:%S}Z"


def say(line: str = "") -> None:
    click.echo(printable(line), sys.stdout)  # as it is now, which a progress bar replaces


def note(line: str) -> None:
    """A line for the person, which stays out of a pipe."""
    click.echo(printable(line), err=True)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, allow_nan=False))


def say_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(_csv_cell, r) for r in rows)])
    click.echo(text.getvalue(), nl=False)


def _csv_cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if not isinstance(value, str):
        return value
    # A spreadsheet would take it for a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count so far. Only a terminal shows anything."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda count: None
        return
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    # Lines that are printed meanwhile go above the bar, unless they are meant for a pipe.
    with progress.Progress(
        title, *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.update(task, completed=count, total=total and max(total, count))


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)


def _print(console: Console, lines: list[Text]) -> None:
    if console.is_terminal:
        console.print(Text("\n").join(lines), soft_wrap=True)
    else:
        click.echo("\n".join(line.plain for line in lines))


def fields(pairs: Sequence[tuple[str, Cell]]) -> None:
    """Labelled values, whole. Empty ones are left out."""
    rows = [(_text((label, "bold")), _text(value)) for label, value in pairs if value]
    width = max(label.cell_len for label, _ in rows) + _GAP
    lines = [Text.assemble(label, " " * (width - label.cell_len), value) for label, value in rows]
    _print(Console(), lines)


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[Cell]],
    *,
    spare: Sequence[str] = (),
    cut: str | None = None,
    right: Sequence[str] = (),
) -> None:
    """One line a row. In a terminal that is too narrow, the last column is shortened if ``cut``
    names it, and ``spare`` columns go, in that order. A pipe gets everything.
    """
    console = Console()
    grid = [[_text((name, "bold")) for name in header], *([*map(_text, row)] for row in rows)]
    widths = {name: max(cell_len(row[n].plain) for row in grid) for n, name in enumerate(header)}

    def excess() -> int:
        least = (min(width, _LEAST_CUT) if name == cut else width for name, width in widths.items())
        return sum(least) + _GAP * (len(widths) - 1) - console.width

    for name in spare:
        if console.is_terminal and excess() > 0:
            del widths[name]
    lines = []
    for row in grid:
        line = Text()
        for name, cell in zip(header, row, strict=True):
            if name in widths:
                room = " " * (widths[name] - cell.cell_len) if name != cut else ""
                line.append(Text.assemble(*((room, cell) if name in right else (cell, room))))
                line.append(" " * _GAP)
        line.rstrip()
        if console.is_terminal and cut in widths and excess() <= 0:
            line.truncate(console.width, overflow="ellipsis")
        lines.append(line)
    _print(console, lines)

"""Tables and progress bars, which fit the terminal. Rich draws them, and is slow to import."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from result_backends._display.words import printable
from result_backends.cli.output import GAP, Cell

#: The least room worth giving to a column that may be cut.
_LEAST_CUT = 16


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar in a terminal, and yield a function that takes the count so far."""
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


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[Cell]],
    *,
    spare: Sequence[str] = (),
    cut: str | None = None,
    right: Sequence[str] = (),
) -> None:
    """Print a table, with one line for each row.

    In a terminal that is too narrow, the last column is shortened if ``cut`` names it, and then
    ``spare`` columns go. A pipe gets everything.
    """
    console = Console()
    grid = [[_text((name, "bold")) for name in header], *([*map(_text, row)] for row in rows)]
    widths = {name: max(cell_len(row[n].plain) for row in grid) for n, name in enumerate(header)}

    def excess() -> int:
        least = (min(width, _LEAST_CUT) if name == cut else width for name, width in widths.items())
        return sum(least) + GAP * (len(widths) - 1) - console.width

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
                line.append(" " * GAP)
        line.rstrip()
        if console.is_terminal and cut in widths and excess() <= 0:
            line.truncate(console.width, overflow="ellipsis")
        lines.append(line)
    if console.is_terminal:
        console.print(Text("\n").join(lines), soft_wrap=True)
    else:
        click.echo("\n".join(line.plain for line in lines))

"""Printing. Text goes out as text: never as markup, and never with control characters."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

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


def printable(text: str) -> str:
    """One line, with whatever a terminal might act on written as a Python escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def coloured(status: str) -> Cell:
    return status, _COLOURS.get(status, "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M:%S}Z"


def span(seconds: float) -> str:
    """A duration in its two largest units, in a form that options accept."""
    if 0 < seconds < 0.9995:
        return f"{round(seconds * 1000, 3):.3g}ms"
    if seconds < 59.95:
        return f"{max(seconds, 0):.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    (large, unit), (small, small_unit) = parts[0 if days else 1 if hours else 2 :][:2]
    return f"{large}{unit}{small:02d}{small_unit}" if small else f"{large}{unit}"


def say(line: str = "") -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    """A line for the person, which stays out of a pipe."""
    click.echo(printable(line), err=True)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, allow_nan=False))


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

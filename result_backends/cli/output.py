"""Printing. Text goes out as text: never as markup, and never with control characters."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

from result_backends._display.words import counted as counted
from result_backends._display.words import printable
from result_backends._display.words import span as span

#: A string, or a string and its style.
Cell = str | tuple[str, str]

#: Spaces between two columns.
GAP = 2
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
    """Print a line for the person on standard error, so that it stays out of a pipe."""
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


def fields(pairs: Sequence[tuple[str, Cell]]) -> None:
    """Print labelled values whole, and leave out the empty ones."""
    rows = [(label, value) for label, value in pairs if value]
    width = max(len(label) for label, _ in rows) + GAP
    styled = True if os.environ.get("FORCE_COLOR") else None  # None: only on a terminal
    if os.environ.get("TERM") == "dumb":
        styled = False
    for label, value in rows:
        text, colour = (value, "") if isinstance(value, str) else value
        shown = printable(text)
        if colour and not os.environ.get("NO_COLOR"):
            shown = click.style(shown, fg=colour)
        click.echo(click.style(label.ljust(width), bold=True) + shown, color=styled)

"""``failures``: what has failed, by name and class of error."""

from __future__ import annotations

from dataclasses import asdict, astuple, fields
from typing import Any

import click

from result_backends._search import statistics
from result_backends.cli import options, output, terminal
from result_backends.cli.filters import filter_options, selection
from result_backends.codec.jsonable import jsonable
from result_backends.meta import FailureGroup


def _row(group: FailureGroup) -> list[output.Cell]:
    kind = f"{group.count:,}", group.name or "-", group.error_type or "-"
    return [*kind, output.moment(group.first), output.moment(group.last), group.example]


@click.command()
@filter_options
@options.url_option
@options.json_option
@options.csv_option
def failures(url: str | None, as_json: bool, as_csv: bool, **filters: Any) -> None:
    """Group failures by name and class of error, the most first."""
    backend = options.check(options.open_for_long_steps(url))
    groups = statistics.failures(backend.rb_engine, selection(backend, filters))
    if as_json:
        output.say_json({"items": [jsonable(asdict(group)) for group in groups]})
    elif as_csv:
        output.say_csv([field.name for field in fields(FailureGroup)], map(astuple, groups))
    elif groups:
        header = ["tasks", "name", "error", "first", "last", "example"]
        terminal.table(header, [*map(_row, groups)], spare=["first", "example"], right=["tasks"])
    else:
        output.note("No failures found.")

"""``failures``: what has failed, by name and class of error."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

import click

from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, RETRY
from result_backends._search import statistics
from result_backends._search.filters import Selection
from result_backends.cli import options, output, terminal
from result_backends.cli.filters import filter_options, selection
from result_backends.codec.jsonable import jsonable
from result_backends.meta import FailureGroup

_KEYS = *(field.name for field in fields(FailureGroup)), "first_seen"


def _groups(engine: Engine, wanted: Selection) -> list[dict[str, Any]]:
    groups = statistics.failures(engine, wanted)
    began = statistics.first_failures(engine, wanted.search) if groups else {}
    return [{**asdict(g), "first_seen": began.get((g.name, g.error_type), g.first)} for g in groups]


def _row(group: dict[str, Any]) -> list[output.Cell]:
    kind = f"{group['count']:,}", group["name"] or "-", group["error_type"] or "-"
    return [*kind, *map(output.moment, (group["first_seen"], group["last"])), group["example"]]


def _note_what_is_left_out(engine: Engine, wanted: Selection) -> None:
    """Tell of the tasks that have failed too, and that a reader would expect among the groups."""

    def count(state: str, **changes: Any) -> int:
        others = Selection(wanted.search._replace(own_failures=True, **changes), [state])
        return sum(statistics.count_states(engine, others).values())

    since, of_any_time = wanted.search.since, wanted.search.updated_since is None
    if (
        since
        and of_any_time
        and (n := count(FAILURE, since=None, until=since, updated_since=since))
    ):
        older = output.counted(n, "older task")
        output.note(f"{older} failed in that time. --finished-since goes by the time of failing.")
    if retries := count(RETRY, since=None, until=None, updated_since=None):
        waiting = output.counted(retries, "task")
        output.note(f"Waiting for a retry: {waiting}. 'list --state retry' shows the errors.")


@click.command()
@filter_options
@options.url_option
@options.json_option
@options.csv_option
def failures(url: str | None, as_json: bool, as_csv: bool, **filters: Any) -> None:
    """Group failures by name and class of error, the most first."""
    backend = options.check(options.open_for_long_steps(url))
    wanted = selection(backend, filters)
    groups = _groups(backend.rb_engine, wanted)
    if as_json:
        output.say_json({"items": jsonable(groups)})
    elif as_csv:
        output.say_csv(_KEYS, (list(group.values()) for group in groups))
    else:
        if groups:
            header = ["tasks", "name", "error", "first seen", "last", "example"]
            spare = ["first seen", "example"]
            terminal.table(header, [*map(_row, groups)], spare=spare, right=["tasks"])
        else:
            output.note("No failures found.")
        _note_what_is_left_out(backend.rb_engine, wanted)

"""``spool``: the results that wait on this machine for a store that was down."""

from __future__ import annotations

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

from result_backends._spool import by_hand
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import format_size


def _row(summary: dict[str, Any]) -> list[output.Cell]:
    age = "" if summary["backlog_age"] is None else output.span(summary["backlog_age"])
    counts = (
        f"{summary['backlog']:,}",
        age,
        format_size(summary["bytes"]),
        f"{summary['doubtful']:,}",
        f"{summary['damaged']:,}",
    )
    return [*counts, summary["store"]]


@click.command()
@click.option(
    "--dir",
    "directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The spool. Default: the URL's spool setting, or the user's state folder.",
)
@click.option("--drain", is_flag=True, help="Deliver the store's results now.")
@click.option(
    "--any-login",
    is_flag=True,
    help="With --drain, also deliver what was spooled under another user name.",
)
@click.option(
    "--doubtful",
    is_flag=True,
    help="With --drain, also deliver what was kept back because another write came at its time.",
)
@options.url_option
@options.json_option
def spool(
    directory: Path | None,
    drain: bool,
    any_login: bool,
    doubtful: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Show the results that wait on this machine, for every store."""
    if (any_login or doubtful) and not drain:
        raise Failure(f"{'--any-login' if any_login else '--doubtful'} needs --drain", Exit.USAGE)
    backend = options.open_for_long_steps(url, create_schema=True)
    engine = backend.rb_engine
    directory = directory or by_hand.directory_of(engine)
    drained: Counter[str] = Counter()
    if drain:
        check = partial(options.check, backend)
        drained = by_hand.drain(engine, directory, check, any_login=any_login, doubtful=doubtful)
    waiting = by_hand.show(directory)
    if as_json:
        output.say_json({"drained": drained, "spools": waiting})
    else:
        if drain:
            counts = by_hand.summary(drained)
            output.note(f"Drained {engine.store.uri()}: {counts or 'nothing was waiting'}.")
        if waiting:
            header = "waiting", "oldest", "size", "doubtful", "damaged", "store"
            terminal.table(header, [*map(_row, waiting)], right=header[:-1])
        else:
            output.note(f"Nothing waits in {directory}.")
    if left := drained["left"]:
        raise Failure(f"the store rejects {output.counted(left, 'result')}", Exit.STORE_FAILED)
    is_waiting = any(each["backlog"] or (doubtful and each["doubtful"]) for each in waiting)
    if drain and not drained and is_waiting:
        raise Failure(
            "what waits is for another store or login. Give its URL as --url, with the same user "
            "name, spelling of the host and ?namespace=. If only the user name has changed, add "
            "--any-login",
            Exit.USAGE,
        )

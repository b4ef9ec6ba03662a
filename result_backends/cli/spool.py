"""``spool``: the results that wait on this machine for a store that was down."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from result_backends._spool.folder import LABEL, Folder
from result_backends._spool.replay import Replay
from result_backends._spool.service import folder_of
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import format_size


def _facts(folder: Folder) -> dict[str, Any]:
    backlog = folder.count()
    return {
        "store": (folder.path / LABEL).read_text(errors="replace").strip(),
        "folder": str(folder.path),
        "backlog": backlog.entries,
        "backlog_age": backlog.age,
        "bytes": backlog.size,
        "damaged": folder.damaged(),
    }


def _row(facts: dict[str, Any]) -> list[output.Cell]:
    age = "" if facts["backlog_age"] is None else output.span(facts["backlog_age"])
    counts = f"{facts['backlog']:,}", age, format_size(facts["bytes"]), f"{facts['damaged']:,}"
    return [*counts, facts["store"]]


@click.command()
@click.option(
    "--dir",
    "directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The spool. Default: the URL's spool setting, or the user's state folder.",
)
@click.option("--drain", is_flag=True, help="Deliver the store's results now.")
@options.url_option
@options.json_option
def spool(directory: Path | None, drain: bool, url: str | None, as_json: bool) -> None:
    """Show the results that wait on this machine, for every store."""
    backend = options.open_for_long_steps(url, create_schema=True)
    engine = backend.rb_engine
    folder = folder_of(engine, directory)
    replay = Replay(engine, folder)
    if drain and folder.has_entries():
        options.check(backend)
        for _ in replay.batches():
            pass
    every = [
        _facts(Folder(label.parent)) for label in sorted(folder.path.parent.glob(f"*/{LABEL}"))
    ]
    waiting = [facts for facts in every if facts["backlog"] or facts["damaged"]]
    if as_json:
        output.say_json({"drained": replay.tally, "spools": waiting})
    else:
        if drain:
            counts = replay.summary()
            output.note(f"Drained {engine.store.uri()}: {counts or 'nothing was waiting'}.")
        if waiting:
            header = "waiting", "oldest", "size", "damaged", "store"
            terminal.table(header, [*map(_row, waiting)], right=header[:-1])
        else:
            output.note(f"Nothing waits in {folder.path.parent}.")
    if left := replay.tally["left"]:
        raise Failure(f"the store rejects {output.counted(left, 'result')}", Exit.STORE_FAILED)
    if drain and not replay.tally and any(facts["backlog"] for facts in waiting):
        raise Failure(
            "what waits is for another store. Give its URL as --url, with the same spelling of "
            "the host and any ?namespace=",
            Exit.USAGE,
        )

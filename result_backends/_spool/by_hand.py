"""Showing and draining a spool, for the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from result_backends._engine.engine import Engine
from result_backends._spool.folder import folders_in
from result_backends._spool.locating import folder_of, learn_identity
from result_backends._spool.replay import Replay, summary

__all__ = ["directory_of", "drain", "show", "summary"]


def directory_of(engine: Engine) -> Path:
    """Return the spool that the engine's settings name, or the default one."""
    return folder_of(engine).path.parent


def show(directory: Path) -> list[dict[str, Any]]:
    """Return a summary for each store that has entries there, whoever wrote them."""
    summaries = []
    for folder in folders_in(directory):
        backlog, doubtful, damaged = folder.count(), folder.doubtful(), folder.damaged()
        if backlog.entries or doubtful or damaged:
            summaries.append(
                {
                    "store": folder.read_label(),
                    "folder": str(folder.path),
                    "backlog": backlog.entries,
                    "backlog_age": backlog.age,
                    "bytes": backlog.size,
                    "doubtful": doubtful,
                    "damaged": damaged,
                }
            )
    return summaries


def drain(
    engine: Engine,
    directory: Path,
    check_store: Callable[[], object],
    *,
    any_login: bool,
    doubtful: bool,
) -> Counter[str]:
    """Deliver the store's entries, and return the counts of ``Replay``.

    ``check_store`` is called before the store is used, which it is not if nothing waits for it.
    """
    folder = folder_of(engine, directory)
    folder.takes_any_login, folder.takes_doubtful = any_login, doubtful
    replay = Replay(engine, folder)
    if folder.has_entries() or folder.other_writers():
        check_store()
        if folder.other_writers():
            engine.run("replay", learn_identity, engine.store, folder)
        for _ in replay.batches():
            pass
    return replay.counts

"""The options that choose tasks, which every command that takes them reads alike."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import click

from result_backends._model import LONGEST_ID, check_tag, check_text
from result_backends._search.filters import Selection, select
from result_backends.backend import Backend
from result_backends.cli import options


def _text(what: str) -> options.Parsed:
    return options.Parsed("text", partial(check_text, what, longest=LONGEST_ID))


_FILTERS = {
    "--name": (_text("a name"), "Only tasks with exactly this name."),
    "--name-like": (_text("a pattern"), "Only names that match, such as 'export.*'."),
    "--tag": (options.Parsed("text", check_tag), "Only tasks with this tag."),
    "--error-type": (_text("an error's class"), "Only failures of this class, such as KeyError."),
    "--worker": (_text("a worker"), "Only tasks of this worker."),
    "--queue": (_text("a queue"), "Only tasks from this queue."),
    "--root-id": (options.ID, "Only tasks of the workflow that began with this one."),
    "--since": (options.TIME, "Created since 30m, 9:00, yesterday or 2026-03-01T12:00."),
    "--until": (options.TIME, "Created before then. Times are UTC by default."),
    "--finished-since": (options.TIME, "Finished since then."),
    "--finished-until": (options.TIME, "Finished before then."),
}


def filter_options(command: options.F) -> options.F:
    """Add the filters' options, which the command takes as ``**filters`` for ``selection``."""
    for flag, (kind, about) in reversed(_FILTERS.items()):
        command = click.option(flag, type=kind, help=about)(command)
    about = "Only these states, such as failure,retry."
    states = click.option("--state", "states", type=options.STATE_LIST, multiple=True, help=about)
    return states(command)


def any_given(filters: Mapping[str, Any]) -> bool:
    return any(filters.values())


def pattern_hint(filters: Mapping[str, Any]) -> str:
    """Return what to add to the news that nothing matches, if ``--name`` was given a pattern."""
    is_pattern = "*" in (filters["name"] or "")
    return " --name takes an exact name. For a pattern, use --name-like." if is_pattern else ""


def selection(backend: Backend, filters: Mapping[str, Any]) -> Selection:
    rest = dict(filters)
    return select({"state": options.stored_spellings(backend, rest.pop("states")) or None, **rest})

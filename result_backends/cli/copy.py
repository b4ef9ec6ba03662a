"""``copy``: one store's records into another."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TypeVar

import click

from result_backends._upkeep.copying import CopyCounts, copy_records
from result_backends.backend import Backend
from result_backends.cli import celery_records, options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.stores.tiered import TieredBackend

T = TypeVar("T")

#: Without a terminal, progress is a line for every so many tasks.
_LINE_EVERY = 10_000


def _durable(backend: Backend) -> Backend:
    """Return the backend without any hot tier, which fills by itself as it is read."""
    return backend.durable if isinstance(backend, TieredBackend) else backend


def open_destination(url: str | None, **settings: Any) -> Backend:
    destination = _durable(options.open_for_long_steps(url, create_schema=True, **settings))
    if not destination.rb_engine.store.traits.shareable:
        raise click.UsageError("DST would end with this command; name a server or a file.")
    return destination


def _refuse_celerys_records(source: Backend) -> None:
    if celery_records.has_any(source):
        raise Failure(
            "SRC holds the results of Celery's own backend, and none of ours. Use "
            "'result-backends import SRC DST'.",
            Exit.USAGE,
        )


def show_progress(title: str, steps: Iterator[T], counts: CopyCounts, total: int | None) -> list[T]:
    """Take each step, and return what they gave."""
    lines, given = 0, []
    with terminal.progress_bar(title, total) as show_count:
        for step in steps:
            given.append(step)
            show_count(counts.seen)
            if counts.seen // _LINE_EVERY > lines and not sys.stderr.isatty():
                lines = counts.seen // _LINE_EVERY
                of = f" of {max(total, counts.seen):,}" if total else ""
                output.note(f"{counts.seen:,}{of} tasks")
    return given


@click.command()
@click.argument("src")
@click.argument("dst")
@options.json_option
def copy(src: str, dst: str, as_json: bool) -> None:
    """Copy every record from one store to another.

    SRC and DST are URLs. Times and expiry are kept. SRC is only read, and a final or newer record
    in DST stays, so it is safe to run again and while both are in use. A task of which anything
    stays behind is named, and the exit code is then 1.
    """
    source = _durable(options.open_for_long_steps(src))
    destination = open_destination(dst)
    origin, target = source.rb_engine, destination.rb_engine
    if origin.store.traits.place == target.store.traits.place:
        raise click.UsageError("SRC and DST are the same store.")
    if target.codec.redacts:
        raise click.UsageError("copy decodes no record, so it cannot redact; take that off DST.")
    # In this order, so that nothing is created for a source that cannot be read.
    try:
        total = sum(options.check(source).count_by_state().values())
    except Failure as failure:
        if "create_schema" in failure.message:  # it answers, but lacks our tables
            _refuse_celerys_records(source)
        raise
    if not total:
        _refuse_celerys_records(source)
    options.check(destination)
    counts = CopyCounts()
    if chords := sum(show_progress("Copying", copy_records(origin, target, counts), counts, total)):
        output.note(
            f"Warning: {output.counted(chords, 'chord')} in progress cannot be copied. "
            "Let the workers finish them on SRC, and copy again."
        )
    report("Copied", "copy", counts, as_json)


def report(done: str, verb: str, counts: CopyCounts, as_json: bool) -> None:
    if as_json:
        output.say_json(asdict(counts))
    else:
        others = {
            "already there": counts.unchanged,
            "kept as final or newer in the destination": counts.kept,
            "failed": len(counts.failed),
        }
        rest = "".join(f"; {count:,} {what}" for what, count in others.items() if count)
        own = f" and {output.counted(counts.groups, 'saved group')}" if counts.groups else ""
        output.say(f"{done} {output.counted(counts.copied, 'task')}{own}{rest}.")
        for task_id, reason in counts.failed.items():
            output.say(f"{task_id}: {reason}")
    if counts.failed:
        raise Failure(
            f"could not {verb} {output.counted(len(counts.failed), 'task')}", Exit.STORE_FAILED
        )

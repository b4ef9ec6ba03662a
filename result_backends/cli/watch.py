"""``watch`` and ``history``: one task's updates and items."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click

from result_backends._display.values import shown
from result_backends._engine import entries
from result_backends._journal.streaming import Stream
from result_backends._model import READY_STATES, SUCCESS
from result_backends._waiting.waiting import readings
from result_backends.backend import Backend
from result_backends.cli import options, output
from result_backends.cli.exits import Exit, Failure
from result_backends.codec.jsonable import jsonable
from result_backends.errors import DecodeError
from result_backends.meta import Entry, TaskMeta, decoded

Line = dict[str, Any]


def _line_of(meta: TaskMeta) -> Line:
    task = decoded(meta)
    value = DecodeError(task["decode_error"]) if task["decode_error"] else task["result"]
    known = {"at": meta.updated_at, "kind": "state", "state": meta.status, "value": value}
    return {"seq": None, **known, "worker": meta.worker, "attempt": meta.attempt}


def _changes(backend: Backend, task_id: str, timeout: float | None) -> Iterator[Line]:
    with closing(backend.watch(task_id, timeout)) as metas:
        for meta in metas:
            if not meta.exists:
                return
            yield _line_of(meta)


def _entries_and_changes(backend: Backend, task_id: str, timeout: float | None) -> Iterator[Line]:
    """Yield the journal, and whatever is seen of the writes that left no entry in it."""
    engine = backend.rb_engine
    stream, told = Stream(engine, task_id, None, timeout), set[int]()
    with closing(readings(stream.wait)) as seen:
        for reading in seen:
            if not (stream.see(reading) and stream.span):
                return
            while stream.is_behind():
                for stored in stream.fetch_stored():
                    entry = entries.decode(task_id, stored, engine.codec)
                    # The last line is the record's own, which has the result.
                    is_last = reading.ready and stored.token == stream.span.record.token
                    if not (is_last or stored.token in told):
                        told.update([stored.token] * (entry.kind == "state"))
                        yield entry._asdict()
            if stream.span.record.token not in told:
                record = engine.read_many([task_id], "watch", fresh=True).get(task_id)
                # One that has changed again comes with a later reading, after its entries.
                if record and (record.token == stream.span.record.token or reading.ready):
                    told.add(record.token)
                    yield _line_of(engine.meta(task_id, record))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else shown(value)


def _show(line: Line, as_json: bool) -> None:
    if as_json:
        output.say_json(jsonable(line))
    else:
        state = line["state"] or "item"
        output.say(f"{output.moment(line['at'])}  {state:<8}  {_text(line['value'])}".rstrip())


@click.command()
@click.argument("task_id", metavar="ID", type=options.ID)
@options.url_option
@options.json_option
@options.csv_option
def history(task_id: str, url: str | None, as_json: bool, as_csv: bool) -> None:
    """Show a task's journal: its items, and its states if its writers set history."""
    backend = options.open_store(url)
    entries = backend.history(task_id)
    if not (entries or backend.get_task_meta(task_id, payload=False).exists):
        raise Failure(f"unknown or expired: {task_id!r}", Exit.UNKNOWN_TASK)
    if as_csv:
        output.say_csv(Entry._fields, (e._replace(value=_text(e.value)) for e in entries))
    else:
        for entry in entries:
            _show(entry._asdict(), as_json)
    if not entries:
        output.note("Its journal is empty. For states to be kept, writers need history=True.")


@click.command()
@click.argument("task_id", metavar="ID", type=options.ID)
@click.option("--timeout", type=options.DURATION, help="Such as 30s. Default: none.")
@options.url_option
@options.json_option
def watch(task_id: str, timeout: float | None, url: str | None, as_json: bool) -> None:
    """Show a task's updates and items as they come, until it finishes."""
    backend = options.open_store(url)
    # Read first, because a wait would take a mistyped URL for an outage and never end.
    if not backend.get_task_meta(task_id, payload=False).exists and timeout is None:
        output.note(f"Waiting for what is not stored yet: {task_id!r}")
    lines = _entries_and_changes if "journal" in backend.capabilities else _changes
    state = value = None
    for line in lines(backend, task_id, timeout):
        state, value = line["state"], line["value"]
        _show(line, as_json)
    if state not in READY_STATES:
        raise Failure(f"forgotten or expired: {task_id!r}", Exit.UNKNOWN_TASK)
    if state == SUCCESS and isinstance(value, DecodeError):
        raise Failure(str(value), Exit.STORE_FAILED)
    if state != SUCCESS:
        raise Failure(f"did not succeed: {task_id!r}", Exit.TASK_FAILED)

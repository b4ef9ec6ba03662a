"""``import``: what one of Celery's own backends stored, into one of our stores."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, tzinfo
from itertools import islice
from typing import Any

import click

from result_backends._services.copying import Tally, copy_batch
from result_backends.backend import Backend, engine_of
from result_backends.cli import copy, options, output
from result_backends.cli.celery_records import rows_of
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import missing_driver
from result_backends.records import SUCCESS, now
from result_backends.stores._shared.history import Row, Where

_BATCH = 500


def _open_source(src: str) -> tuple[Backend, tzinfo]:
    """And the zone of any time there that names none."""
    if not src.strip().lower().startswith(("django-db", "django:")):
        return options.open_for_long_steps(src), UTC
    if options.project() is None:
        raise click.UsageError("for django-db, run 'manage.py result_backends import django-db'.")
    from result_backends.integrations.django.history import old_database

    url, driver_options, zone = old_database(src.strip())
    return options.open_for_long_steps(url, driver_options=driver_options), zone


@click.command("import")
@click.argument("src")
@click.argument("dst", required=False)
@click.option("--serializer", default="json", show_default=True, help="Its result_serializer.")
@click.option("--unpickle", is_flag=True, help="Read pickled records, which can run code.")
@click.option("--key-prefix", help="Redis: its global_keyprefix.")
@click.option("--table", help="SQL, MongoDB: its tasks' table or collection, as [SCHEMA.]NAME.")
@click.option("--group-table", help="The same, for its groups.")
@click.option(
    "--expires",
    type=options.DURATION,
    help="How long after its end a task is kept, where SRC does not say. Default: for ever.",
)
@options.json_option
def import_records(
    src: str,
    dst: str | None,
    serializer: str,
    unpickle: bool,
    expires: float | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Import the results of Celery's own backend, or of django-celery-results.

    SRC is the old result_backend, on Redis, SQL or MongoDB. DST is a URL, and may be the same.
    Under manage.py, SRC may be django-db, and DST is by default the project's store.

    SRC is only read, and a newer record in DST stays, so it is safe to run again while both are in
    use.
    """
    if dst is None and options.project() is None:
        raise click.UsageError("Missing argument 'DST'.")
    source, zone = _open_source(src)
    destination = copy.open_destination(dst, final_states=[SUCCESS])
    try:
        from result_backends.integrations.celery.history import Converter, is_mirror, is_undated
    except ModuleNotFoundError:
        raise missing_driver("celery", "celery") from None
    engine, tally = engine_of(destination), Tally()
    converter = Converter(engine, serializer.strip().lower(), unpickle, expires)
    rows = rows_of(source, Where(**where, zone=zone))
    first = list(islice(rows, _BATCH))
    if not first:
        raise Failure(
            f"{source.as_uri()} holds no results of Celery's. If its settings put them elsewhere, "
            "add --key-prefix or --table. For records of ours, use 'result-backends copy'.",
            Exit.STORE_FAILED,
        )
    options.check(destination)
    expired = 0

    def import_batch(batch: list[Row]) -> None:
        nonlocal expired
        records = []
        for row in batch:
            try:
                record = converter.record(row)
            except Exception as exc:
                tally.failed[row.id] = engine_of(source).store.describe(exc)
                continue
            expired += record.expires_at is not None and record.expires_at <= now()
            records.append(record)
        copy_batch(records, engine, tally, is_undated, is_mirror)

    def steps() -> Iterator[None]:
        batch = first
        while batch:
            import_batch(batch)
            yield
            batch = list(islice(rows, _BATCH))

    copy.show_progress("Importing", steps(), tally, None)
    if expired:
        output.note(f"Left out {output.counted(expired, 'record')} older than --expires.")
    copy.report("Imported", "import", tally, as_json)

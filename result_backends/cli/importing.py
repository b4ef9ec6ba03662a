"""``import``: what one of Celery's own backends stored, into one of our stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, tzinfo
from itertools import chain, islice
from typing import Any

import click

from result_backends._model import SUCCESS
from result_backends._runtime import clock
from result_backends._search.walking import batched
from result_backends._upkeep.copying import CopyCounts, copy_batch
from result_backends.backend import Backend
from result_backends.cli import copy, options, output
from result_backends.cli.celery_records import rows_of
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import missing_driver
from result_backends.stores._shared.history import Row, Where

_BATCH = 500


def _is_djangos(src: str) -> bool:
    return src.strip().lower().startswith(("django-db", "django:"))


def _open_source(src: str) -> tuple[Backend, tzinfo]:
    """Open the old store, and return it with the zone of any time there that names none."""
    if not _is_djangos(src):
        return options.open_for_long_steps(src), UTC
    if options.project() is None:
        raise click.UsageError("for django-db, run 'manage.py result_backends import django-db'.")
    from result_backends.integrations.django.history import old_database

    url, driver_options, zone = old_database(src.strip())
    return options.open_for_long_steps(url, driver_options=driver_options), zone


def _usual_serializer(src: str) -> str:
    """Return the serializer with which django-celery-results reads this project's rows."""
    if not _is_djangos(src):
        return "json"
    from result_backends.integrations.django.history import old_serializer

    return old_serializer()


def _schemas(src: str, dst: str | None) -> Sequence[str | None]:
    """Return the schemas to import, of which a project with tenants has one for each."""
    if not _is_djangos(src):
        return [None]
    from result_backends.integrations.django.history import old_schemas

    return old_schemas(src.strip(), to_the_project=dst is None)


@contextmanager
def _destination(dst: str | None, schema: str | None) -> Iterator[Backend]:
    """Open the store for that schema's rows, and close it before the next schema's is opened."""
    with ExitStack() as stack:
        if schema:
            from result_backends.integrations.django.tenancy import entering

            stack.enter_context(entering(schema))
        yield stack.enter_context(copy.open_destination(dst, final_states=[SUCCESS]))


@click.command("import")
@click.argument("src")
@click.argument("dst", required=False)
@click.option("--serializer", help="Its result_serializer. Default: json, or the project's.")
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
    serializer: str | None,
    unpickle: bool,
    expires: float | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Import the results of Celery's own backend, or of django-celery-results.

    SRC is the old result_backend, on Redis, SQL or MongoDB. DST is a URL, and may be the same.
    Under manage.py, SRC may be django-db, and DST is by default the project's store. With
    django-tenants, each tenant's rows go to that tenant.

    SRC is only read, and a newer record in DST stays, so it is safe to run again while both are in
    use.
    """
    if dst is None and options.project() is None:
        raise click.UsageError("Missing argument 'DST'.")
    source, zone = _open_source(src)
    serializer = (serializer or _usual_serializer(src)).strip().lower()
    counts, expired, found = CopyCounts(), 0, False
    failed: dict[str, str] = {}
    for schema in _schemas(src, dst):
        with closing(rows_of(source, Where(**where, schema=schema, zone=zone))) as rows:
            if first := list(islice(rows, _BATCH)):
                found = True
                with _destination(dst, schema) as destination:
                    job = _Import(source, destination, serializer, unpickle, expires, counts)
                    steps = map(job.batch, batched(chain(first, rows), _BATCH))
                    copy.show_progress(f"Importing {schema or ''}".strip(), steps, counts, None)
                    expired += job.expired
            # Two tenants may use the same id.
            failed |= {f"{schema}: {k}" if schema else k: why for k, why in counts.failed.items()}
            counts.failed.clear()
    if not found:
        raise Failure(
            f"{source.as_uri()} holds no results of Celery's. If its settings put them elsewhere, "
            "add --key-prefix or --table. For records of ours, use 'result-backends copy'.",
            Exit.STORE_FAILED,
        )
    if expired:
        output.note(f"Left out {output.counted(expired, 'record')} older than --expires.")
    copy.report("Imported", "import", replace(counts, failed=failed), as_json)


class _Import:
    """Converts rows, and writes them to one store."""

    def __init__(
        self,
        source: Backend,
        destination: Backend,
        serializer: str,
        unpickle: bool,
        expires: float | None,
        counts: CopyCounts,
    ) -> None:
        try:
            from result_backends.integrations.celery import history
        except ModuleNotFoundError:
            raise missing_driver("celery", "celery") from None
        self._history, self._source, self._counts = history, source.rb_engine, counts
        self._engine = destination.rb_engine
        self._converter = history.Converter(self._engine, serializer, unpickle, expires)
        options.check(destination)
        self.expired = 0

    def batch(self, rows: list[Row]) -> None:
        records, history = [], self._history
        for row in rows:
            try:
                record = self._converter.record(row)
            except Exception as exc:
                self._counts.failed[row.id] = self._source.store.describe(exc)
                continue
            self.expired += record.expires_at is not None and record.expires_at <= clock.now()
            records.append(record)
        copy_batch(records, self._engine, self._counts, history.is_undated, history.is_mirror)

"""``import``: what one of Celery's own backends stored, into one of our stores."""

from __future__ import annotations

from contextlib import closing, nullcontext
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
from result_backends.cli import copy, options, output, projects
from result_backends.cli.celery_records import rows_of
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import missing_driver
from result_backends.stores._shared.history import Row, Where

_BATCH = 500


def _django_results(src: str) -> projects.DjangoResults | None:
    """Return the project's django-celery-results if ``src`` names that, or else None."""
    if not src.lower().startswith(("django-db", "django:")):
        return None
    if (project := projects.project()) is None or project.django_results is None:
        raise click.UsageError("for django-db, run 'manage.py result_backends import django-db'.")
    return project.django_results


def _open_source(src: str, django: projects.DjangoResults | None) -> tuple[Backend, tzinfo]:
    """Open the old store, and return it with the zone of any time there that names none."""
    if django is None:
        return options.open_for_long_steps(src), UTC
    url, driver_options, zone = django.old_database(src)
    return options.open_for_long_steps(url, driver_options=driver_options), zone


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
@options.app_option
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
    With an app or under manage.py, DST is by default the project's store. Under manage.py, SRC may
    be django-db. With django-tenants, each tenant's rows go to that tenant.

    SRC is only read, and a newer record in DST stays, so it is safe to run again while both are in
    use.
    """
    if dst is None and projects.project() is None:
        raise click.UsageError("Missing argument 'DST'.")
    django = _django_results(src := src.strip())
    source, zone = _open_source(src, django)
    serializer = (serializer or (django.old_serializer() if django else "json")).strip().lower()
    counts, expired, found, has_rules = CopyCounts(), 0, False, False
    failed: dict[str, str] = {}
    for schema in django.old_schemas(src, to_the_project=dst is None) if django else [None]:
        with closing(rows_of(source, Where(**where, schema=schema, zone=zone))) as rows:
            if first := list(islice(rows, _BATCH)):
                found = True
                with (
                    django.entering(schema) if django and schema else nullcontext(),
                    copy.open_destination(dst, final_states=[SUCCESS]) as destination,
                ):
                    job = _Import(source, destination, serializer, unpickle, expires, counts)
                    steps = map(job.batch, batched(chain(first, rows), _BATCH))
                    copy.show_progress(f"Importing {schema or ''}".strip(), steps, counts, None)
                    expired += job.expired
                    has_rules = bool(destination.settings.retention)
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
        limit = "--expires or retention allows" if has_rules else "--expires"
        output.note(f"Left out {output.counted(expired, 'record')} older than {limit}.")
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

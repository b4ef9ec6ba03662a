"""``purge``, ``migrate`` and ``health``: looking after a store."""

from __future__ import annotations

from dataclasses import asdict
from itertools import accumulate

import click

from result_backends._engine.health import start_check
from result_backends._engine.store import Store
from result_backends._opening.schemes import SQL_STORES
from result_backends._upkeep.migrating import convert_old_records
from result_backends._upkeep.purging import count_expired
from result_backends.cli import options, output, terminal
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import ConfigurationError
from result_backends.meta import Health


@click.command()
@options.dry_run_option
@options.url_option
@options.json_option
def purge(dry_run: bool, url: str | None, as_json: bool) -> None:
    """Remove expired records that the store still holds."""
    backend = options.check(options.open_for_long_steps(url))
    engine = backend.rb_engine
    count = count_expired(engine) if dry_run else backend.purge_expired()
    if as_json:
        output.say_json({"dry_run": dry_run, "expired": count})
    else:
        verb = "Would remove" if dry_run else "Removed"
        output.say(f"{verb} {output.counted(count, 'expired record')}.")


def _check_whatever_its_schema(store: Store, timeout: float) -> Health:
    """Ping the store, and pass over a schema that is out of date or too busy for a quick change."""

    def ping() -> None:
        try:
            store.ping()
        except Exception as exc:
            fault = store.classify(exc)
            is_busy = fault.transient and not fault.broken
            if not (store.schema and (is_busy or isinstance(exc, ConfigurationError))):
                raise

    return start_check(store, timeout, ping)()


@click.command()
@click.option("--sql", "print_only", is_flag=True, help="Print the statements, and run none.")
@options.url_option
def migrate(print_only: bool, url: str | None) -> None:
    """Create missing tables, columns and indexes, and convert old records."""
    backend = options.open_for_long_steps(
        url, create_schema=not print_only, attempt_timeout=options.LONGEST_STEP
    )
    if print_only and backend.rb_engine.store.traits.name not in SQL_STORES:
        raise click.UsageError("--sql is for a SQL store.")
    engine = (
        backend if print_only else options.check(backend, _check_whatever_its_schema)
    ).rb_engine
    schema = engine.store.schema
    statements = engine.run("migrate", schema.migrate, not print_only) if schema else []
    if print_only and statements:
        click.echo("".join(f"{statement};\n" for statement in statements), nl=False)
    elif print_only:
        output.note("Nothing is missing.")
    else:
        count = 0
        with terminal.progress_bar("Converting old records", None) as show_count:
            for count in accumulate(convert_old_records(engine)):
                show_count(count)
        if count:
            output.note("Converted what earlier releases had stored.")
        output.say(f"{backend.as_uri()} is up to date.")


@click.command()
@click.option(
    "--timeout",
    type=options.DURATION,
    default=f"{options.PATIENCE:g}s",
    show_default=True,
    help="How long to wait for an answer.",
)
@options.url_option
@options.json_option
def health(timeout: float, url: str | None, as_json: bool) -> None:
    """Check that the store answers, and each of its tiers."""
    if not timeout:
        raise click.BadParameter("expected more than 0 seconds.", param_hint="'--timeout'")
    # A little less, so that a driver that knows the cause has time to give it.
    backend = options.open_store(url, attempt_timeout=0.8 * min(timeout, 3600))
    report = backend.health(timeout)
    if as_json:
        output.say_json({"url": backend.as_uri(), **asdict(report)})
    else:
        labels = ["", "hot: ", "durable: "]
        rows: list[list[output.Cell]] = [
            [label + part.store, output.coloured(part.status), output.span(part.latency)]
            for label, part in zip(labels, [report, *report.tiers], strict=False)
        ]
        terminal.table(["store", "status", "latency"], rows, right=["latency"])
        for warning in report.warnings:
            output.note(f"Warning: {warning}")
        if report.backlog:
            age = output.span(report.backlog_age or 0)
            output.note(f"{report.backlog:,} waiting in the spool, the oldest for {age}.")
    if report.cause:
        code = Exit.DEGRADED if report else Exit.STORE_FAILED
        raise Failure(f"{backend.as_uri()} is {report.status}: {report.cause}", code)

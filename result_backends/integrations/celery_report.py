"""The plugin of the ``celery`` program, for what must happen before the backend is loaded.

It keeps passwords out of ``celery report``, which never loads the backend, and notices the start
of a worker. It stays light because every ``celery`` command imports it.
"""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable
from typing import Any

import click
from celery import signals
from celery.app import utils

from result_backends import urls


def _mask_reports() -> None:
    """Mask what Celery would print: ``migrate_from``, and before 5.7 a URL's second password."""
    hidden = utils.HIDDEN_SETTINGS
    utils.HIDDEN_SETTINGS = re.compile(f"{hidden.pattern}|MIGRATE.FROM", hidden.flags)
    for name in "sanitize_url", "maybe_sanitize_url":
        if hasattr(utils, name):
            setattr(utils, name, _ours_first(getattr(utils, name)))


def _ours_first(sanitize: Callable[..., Any]) -> Callable[..., Any]:
    def either(url: Any, *args: Any, **keywords: Any) -> Any:
        if isinstance(url, str) and url.strip().lower().startswith("rb+"):
            return "rb+" + urls.masked(url)
        return sanitize(url, *args, **keywords)

    return either


def _on_worker_init(sender: Any, **_: Any) -> None:
    app = sender.app
    if str(app.backend_cls or app.conf.result_backend).startswith("rb+"):
        from result_backends.integrations.celery import lifecycle

        lifecycle.on_worker_init(sender)


@click.command(
    "result-backend", add_help_option=False, context_settings={"ignore_unknown_options": True}
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(ctx: click.Context, arguments: tuple[str, ...]) -> None:
    """Check the app's rb+ result backend, or run any command of result-backends on it."""
    if arguments:
        ctx.exit(
            pkgutil.resolve_name("result_backends.cli.app:run_for_app")(ctx.obj.app, arguments)
        )
    backend = ctx.obj.app.backend
    if not backend.as_uri().startswith("rb+"):
        raise click.ClickException("this app's result_backend does not start with rb+")
    health = backend.store.health()
    click.echo(f"{backend.as_uri()}: {health.status}{f' ({health.cause})' if health.cause else ''}")
    for warning in health.warnings:
        click.echo(f"warning: {warning}")
    if health.backlog:
        click.echo(f"spool: {health.backlog:,} waiting, the oldest for {health.backlog_age:.0f} s")
    ctx.exit(0 if health else 1)


_mask_reports()
signals.worker_init.connect(_on_worker_init)

"""``celery result-backend sweep``: with the app at hand, a stuck task's chord can fail too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from celery import exceptions

from result_backends._config import parsing
from result_backends.backend import USUAL_STATES
from result_backends.errors import BackendError


def sweep_app(app: Any, older_than: str | None, states: Sequence[str]) -> None:
    app.loader.import_default_modules()  # the errbacks are among the tasks
    wanted = [state for given in states for state in parsing.words(given)]
    try:
        task_ids = app.backend.store.fail_stuck(older_than, wanted or USUAL_STATES)
        for task_id in task_ids:
            click.echo(task_id if task_id.isprintable() else ascii(task_id))
        in_chords = app.backend.fail_chords_of(task_ids)
    except (BackendError, exceptions.BackendError) as exc:
        raise click.ClickException(str(exc)) from None
    except ValueError as exc:
        raise click.UsageError(str(exc)) from None
    click.echo(f"Failed {len(task_ids):,}, of which {len(in_chords):,} in chords.", err=True)

"""The command line under ``manage.py``, which has the project's store and any Celery app."""

from __future__ import annotations

from collections.abc import Sequence

from result_backends.cli import app
from result_backends.cli.exits import Failure, one_line_errors
from result_backends.cli.options import Project
from result_backends.integrations.django import history, project


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        with one_line_errors():
            source, celery = project.source(), project.app_of_store()
    except Failure as failure:
        failure.show()
        return failure.exit_code
    names = ["retry", "cancel", "sweep", "web"] if celery else []
    group = app.group_of(
        {name: f"for_celery:{name}" for name in names},
        "Task states and results in this project's store.",
    )
    try:
        given = Project(source.open, celery, history)
        group.main(list(arguments), "manage.py result_backends", obj=given)
    except SystemExit as end:
        return int(end.code or 0)

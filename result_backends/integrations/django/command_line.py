"""The command line under ``manage.py``, which has the project's store and any Celery app."""

from __future__ import annotations

from collections.abc import Sequence

from result_backends.cli.app import run_in
from result_backends.cli.projects import Project
from result_backends.integrations.django import history, project


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""

    def find_project() -> Project:
        return Project(project.source().open, project.app_of_store(), history)

    return run_in(find_project, "manage.py result_backends", arguments)

"""The command line under ``manage.py``, which has the project's store and its task systems."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from result_backends.backend import Backend
from result_backends.cli.app import run_in
from result_backends.cli.projects import Project
from result_backends.integrations.django import history, project, retrying


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""

    def find_project() -> Project:
        source = project.source()

        def open_store(**overrides: Any) -> Backend:
            backend = source.open(**overrides)
            return retrying.replacing_failures(backend) if may_retry else backend

        may_retry = bool(arguments) and arguments[0] in ("retry", "web")
        broker = retrying.broker(in_a_request=False) if may_retry else None
        return Project(open_store, project.app_of_store(), history, broker)

    return run_in(find_project, "manage.py result_backends", arguments)

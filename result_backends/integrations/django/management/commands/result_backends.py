"""``manage.py result_backends``."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from result_backends.integrations.django.command_line import run


class Command(BaseCommand):
    help = "Run the result-backends command line on this project's store."
    requires_system_checks = ()  # a bad setting is reported all the same

    def print_help(self, prog_name: str, subcommand: str) -> None:
        run(["--help"])

    def run_from_argv(self, argv: list[str]) -> None:
        """Run the command line on every argument but the two that Django has acted on."""
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        # It returns on success, so that all_tenants_command goes on to the next tenant.
        if code := run(djangos.parse_known_args(argv[2:])[1]):
            sys.exit(code)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """Run the command line for ``call_command``."""
        stdout, stderr = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        with redirect_stdout(stdout), redirect_stderr(stderr):
            code = run(args)
        if code:
            raise CommandError(f"result_backends ended with exit code {code}", returncode=code)

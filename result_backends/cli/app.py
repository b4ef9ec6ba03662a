"""The command group, and turning errors into one line."""

from __future__ import annotations

from typing import Any

import click

from result_backends.cli.demo import demo
from result_backends.errors import BackendError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BackendError as exc:
            raise click.ClickException(str(exc)) from None


@click.group(
    cls=_Commands, commands=[demo], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="result-backends")
def main() -> None:
    """Task states and results in Redis, MongoDB, SQL or Memcached."""

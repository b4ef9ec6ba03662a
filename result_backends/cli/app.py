"""The command group."""

from __future__ import annotations

import atexit
import gc
import io
import pkgutil
import sys
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import click

from result_backends.cli.exits import one_line_errors
from result_backends.cli.logs import showing_warnings

#: Each command's module and function, in the order of the help.
_COMMANDS = {
    **{name: f"tasks:{name}" for name in ("get", "wait")},
    **{name: f"watch:{name}" for name in ("watch", "history")},
    "list": "listing:list_tasks",
    "failures": "failures:failures",
    "stats": "stats:stats",
    "web": "web:web",
    **{name: f"ending:{name}" for name in ("cancel", "forget")},
    **{name: f"upkeep:{name}" for name in ("sweep", "purge", "migrate", "health")},
    "spool": "spool:spool",
    "copy": "copy:copy",
    "import": "importing:import_records",
    "backoff": "backoff:backoff",
    "demo": "demo:demo",
}


class _OnDemand(UserDict[str, Any]):
    """Imports only the command that is run."""

    def __getitem__(self, name: str) -> Any:
        found = self.data[name]
        return pkgutil.resolve_name(f"{__package__}.{found}") if isinstance(found, str) else found


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Hand the command any --url or --json that comes before its name."""
        at = 0
        while at < len(args) and args[at].partition("=")[0] in ("--url", "--json"):
            at += 2 if args[at] == "--url" else 1
        with one_line_errors():
            if args and at >= len(args):
                ctx.fail("Missing command.")
            return super().parse_args(ctx, args[at : at + 1] + args[:at] + args[at + 1 :] or ["-h"])

    def invoke(self, ctx: click.Context) -> Any:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with showing_warnings(), one_line_errors():
            return super().invoke(ctx)


def group_of(more: Mapping[str, str], about: str) -> click.Group:
    """Return the program, with ``more`` commands beside or in place of its own."""
    group = _Commands(
        "main",
        commands=_OnDemand({**_COMMANDS, **more}),
        help=about,
        context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
        epilog="Exit codes: 0 done, 1 the store failed, 2 bad usage, 3 unknown task, 4 the task "
        "failed or was revoked, 5 timed out, 6 degraded.",
    )
    return click.version_option(package_name="result-backends")(group)


main = group_of(
    {},
    "Task states and results in Redis, MongoDB, SQL, Memcached or Cosmos DB.\n\n"
    "The store is --url, or $RESULT_BACKEND_URL, or else sqlite:///results.db.",
)


def program() -> None:
    """Run ``main`` as a process of its own."""
    # Collecting garbage on the way out takes a fifth of a short command's time. Each command has
    # closed its stores and files by then.
    atexit.register(gc.freeze)
    main(prog_name="result-backends")

"""The command group."""

from __future__ import annotations

import atexit
import gc
import io
import pkgutil
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import click

from result_backends.cli.exits import Failure, one_line_errors
from result_backends.cli.logs import showing_warnings

#: Each command's module and function, in the order of the help.
_COMMANDS = {
    **{name: f"tasks:{name}" for name in ("get", "wait")},
    **{name: f"watch:{name}" for name in ("watch", "history")},
    "workflow": "workflow:workflow",
    "list": "listing:list_tasks",
    "failures": "failures:failures",
    "stats": "stats:stats",
    "web": "web:web",
    "retry": "retry:retry",
    **{name: f"ending:{name}" for name in ("cancel", "forget")},
    "sweep": "sweep:sweep",
    **{name: f"upkeep:{name}" for name in ("purge", "migrate", "health")},
    "spool": "spool:spool",
    "copy": "copy:copy",
    "import": "importing:import_records",
    "backoff": "backoff:backoff",
    "demo": "demo:demo",
}
_WITH_VALUE = "--url", "--app", "-A"
#: The dashboard's words for what the commands call otherwise.
_OTHER_WORDS = {"resume": "retry --workflow", "delete": "forget"}


class _OnDemand(UserDict[str, Any]):
    """Imports only the command that is run."""

    def __getitem__(self, name: str) -> Any:
        found = self.data[name]
        return pkgutil.resolve_name(f"{__package__}.{found}") if isinstance(found, str) else found


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Hand the command any --url, -A or --json that comes before its name."""
        at = 0
        while at < len(args) and args[at].partition("=")[0] in (*_WITH_VALUE, "--json"):
            at += 2 if args[at] in _WITH_VALUE else 1
        with one_line_errors():
            if args and at >= len(args):
                ctx.fail("Missing command.")
            if at and args[at] in ctx.help_option_names:
                args, at = args[at:], 0
            return super().parse_args(ctx, args[at : at + 1] + args[:at] + args[at + 1 :] or ["-h"])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (meant := _OTHER_WORDS.get(args[0].lower())) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with showing_warnings(), one_line_errors():
            return super().invoke(ctx)


def _group(about: str) -> click.Group:
    group = _Commands(
        "main",
        commands=_OnDemand(_COMMANDS),
        help=about,
        context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": _lower},
        epilog="Exit codes: 0 done, 1 the store failed, 2 bad usage, 3 unknown task, 4 the task "
        "failed or was revoked, 5 timed out, 6 degraded.",
    )
    return click.version_option(package_name="result-backends")(group)


def _lower(name: str) -> str:
    return name if name == "A" else name.lower()


main = _group(
    "Task states and results in Redis, MongoDB, SQL, Memcached or Cosmos DB.\n\n"
    "The store is --url, that of the app -A, $RESULT_BACKEND_URL, or else "
    "sqlite:///results.db."
)


def run_in(find_project: Callable[[], object], program: str, arguments: Sequence[str]) -> int:
    """Run one command on a project's store, as a part of that program. Return its exit code."""
    try:
        with one_line_errors():
            project = find_project()
        group = _group("Task states and results in this project's store.")
        group.main(list(arguments), program, obj=project)
    except Failure as failure:
        failure.show()
        return failure.exit_code
    except SystemExit as end:
        return int(end.code or 0)


def run_for_app(app: Any, arguments: Sequence[str]) -> int:
    """Run one command under the ``celery`` program."""
    from result_backends.cli.projects import of_app

    return run_in(lambda: of_app(app), "celery result-backend", arguments)


def program() -> None:
    """Run ``main`` as a process of its own."""
    # Collecting garbage on the way out takes a fifth of a short command's time. Each command has
    # closed its stores and files by then.
    atexit.register(gc.freeze)
    main(prog_name="result-backends")

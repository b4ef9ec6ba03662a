"""The options that commands share, and opening the store that they name."""

from __future__ import annotations

import atexit
import gc
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from result_backends._config import parsing
from result_backends._engine.answering import check_that_it_answers
from result_backends._engine.proxy import pinned
from result_backends._engine.store import Store
from result_backends._model import STATES, check_id, check_state
from result_backends._model.checks import state_like
from result_backends._opening.opening import open_tiers, tiers_of
from result_backends._upkeep.sweeping import check_unfinished
from result_backends.backend import Backend
from result_backends.cli import projects
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.output import note
from result_backends.meta import Health
from result_backends.settings import overridden_by_query
from result_backends.urls import Location

F = TypeVar("F", bound=Callable[..., Any])

#: Seconds that a dead server can hold up a command.
PATIENCE = 3.0
#: Seconds for one step of a long command, such as counting a large table.
_LONG_STEP = 60.0
#: Seconds for building an index.
LONGEST_STEP = 3600.0


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Checks a value with ``read``, which raises ValueError for a bad one."""

    def __init__(self, name: str, read: Callable[[Any], Any]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value)
        except ValueError as exc:
            self.fail(f"{exc}.", param, ctx)


def _seconds(text: str) -> float:
    parsing.refuse_months(text)
    try:
        return parsing.number(parsing.duration(text))
    except ValueError:
        got = parsing.quoted(text)
        raise ValueError(f"expected a duration such as 90s, 30m or 1h30m, got {got}") from None


def _states_in(text: str) -> list[str]:
    return [check_state(state) for state in parsing.words(text) or [""]]


DURATION = Parsed("duration", _seconds)
#: It stays text, since the end of a range may depend on its start.
TIME = Parsed("when", lambda text: parsing.moment(text) and text)
ID = Parsed("id", check_id)
STATE_LIST = Parsed("states", _states_in)
UNFINISHED_STATES = Parsed("states", lambda text: sorted(check_unfinished(_states_in(text))))


def _import_modules(ctx: click.Context, param: click.Parameter, names: Sequence[str]) -> None:
    if not names:
        return
    atexit.unregister(gc.freeze)  # the user's modules may leave files open
    if "" not in sys.path:
        sys.path.append("")  # the current folder
    for name in names:
        try:
            importlib.import_module(name.strip().removesuffix(".py").replace("/", "."))
        except Exception as exc:
            raise click.BadParameter(f"{type(exc).__name__}: {exc}.") from None


app_option = click.option(
    "--app",
    "-A",
    metavar="APP",
    expose_value=False,
    callback=projects.load_app,
    help="A Celery or Procrastinate app, or its module. Its store and settings are used.",
)


def url_option(command: F) -> F:
    """Add ``--url``, ``-A`` and ``--import``, which any command that reads a store may need."""
    command = app_option(command)
    command = click.option(
        "--import",
        metavar="MODULE",
        multiple=True,
        expose_value=False,
        callback=_import_modules,
        help="Import this first, for your own types and errors.",
    )(command)
    about = "The store. Default: the app's, $RESULT_BACKEND_URL, or sqlite:///results.db."
    return click.option("--url", metavar="URL", help=about)(command)


def _only_format(ctx: click.Context, param: click.Parameter, as_csv: bool) -> bool:
    if as_csv and ctx.params.get("as_json"):
        raise click.UsageError("give --json or --csv, not both.")
    return as_csv


json_option = click.option("--json", "as_json", is_flag=True, is_eager=True, help="Print JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, callback=_only_format, help="Print CSV.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Report, and change nothing.")
ids_argument = click.argument("task_ids", metavar="ID...", nargs=-1, required=True, type=ID)


def open_store(url: Location | None, **settings: Any) -> Backend:
    """Open a backend that creates nothing and gives up soon, unless its URL says otherwise."""
    defaults = {"create_schema": False, "attempt_timeout": PATIENCE, "call_timeout": 1, **settings}
    if configured := projects.project(url):
        backend = configured.open(**defaults)
    else:
        # Not through from_url, which would start to replay any spool that the URL names.
        tiers = tiers_of(url)
        backend = pinned(open_tiers(tiers, overridden_by_query(defaults, tiers[-1])))
    return click.get_current_context().with_resource(backend)


def open_for_long_steps(url: Location | None, **settings: Any) -> Backend:
    """Open a backend with time for large queries. ``check`` it, or a dead server gets that too."""
    patience = {"attempt_timeout": _LONG_STEP, "call_timeout": _LONG_STEP / 2}
    return open_store(url, **(patience | settings))


def check(
    backend: Backend, ask: Callable[[Store, float], Health] = check_that_it_answers
) -> Backend:
    """Return the backend, or fail soon if its store does not answer."""
    timeout = backend.settings.attempt_timeout
    # Not health(), which also waits for a hot tier.
    is_ours = timeout in (_LONG_STEP, LONGEST_STEP)
    report = ask(backend.rb_engine.store, PATIENCE if is_ours else timeout)
    if not report:
        raise Failure(f"cannot use {backend.as_uri()}: {report.cause}", Exit.STORE_FAILED)
    return backend


def stored_spellings(backend: Backend, given: Sequence[Sequence[str]]) -> list[str]:
    """Return a repeated option's states. A custom one stands for each stored spelling of it."""
    states = {state for group in given for state in group}
    custom = sorted(states - STATES)
    stored = backend.count_by_state() if custom else {}
    for state in custom:
        spellings = [each for each in stored if each.casefold() == state.casefold()]
        states.update(spellings)
        if not spellings:
            meant = state_like(state, {*STATES, *stored})
            hint = f" Did you mean {meant.lower()!r}?" if meant else ""
            note(f"No task is in the state {state!r}.{hint}")
    return sorted(states)

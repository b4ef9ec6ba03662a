"""The options that commands share, and opening the store that they name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from result_backends._config import parsing
from result_backends._config.opening import open_tiers, tiers_of
from result_backends._core.health import start_check
from result_backends.backend import Backend, engine_of
from result_backends.cli.exits import Exit, Failure
from result_backends.cli.output import note
from result_backends.records import STATES, check_id, check_state
from result_backends.settings import overridden_by_query

#: Seconds that a dead server can hold up a command.
PATIENCE = 3.0
#: Seconds for one step of a long command, such as counting a large table.
_LONG_STEP = 60.0


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A value that ``read`` checks, which raises ValueError."""

    def __init__(self, name: str, read: Callable[[Any], Any]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value)
        except ValueError as exc:
            self.fail(f"{exc}.", param, ctx)


def _seconds(text: str) -> float:
    try:
        return parsing.number(parsing.duration(text))
    except ValueError:
        raise ValueError(f"expected a duration such as 90s, 30m or 1h30m, got {text!r}") from None


def read_states(text: str) -> list[str]:
    return [check_state(state) for state in parsing.words(text) or [""]]


DURATION = Parsed("duration", _seconds)
TIME = Parsed("when", parsing.moment)
STATE_LIST = Parsed("states", read_states)

url_option = click.option(
    "--url", metavar="URL", help="The store. Default: $RESULT_BACKEND_URL, or sqlite:///results.db."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Report, and change nothing.")
ids_argument = click.argument(
    "task_ids", metavar="ID...", nargs=-1, required=True, type=Parsed("id", check_id)
)


def open_store(url: str | None, **settings: Any) -> Backend:
    """A backend that creates nothing and gives up soon, unless the URL's query says otherwise."""
    defaults = {"create_schema": False, "attempt_timeout": PATIENCE, "call_timeout": 1, **settings}
    # Not through from_url, which would start to replay any spool that the URL names.
    tiers = tiers_of(url)
    backend: Backend = open_tiers(tiers, overridden_by_query(defaults, tiers[-1]))
    return click.get_current_context().with_resource(backend)


def open_for_long_steps(url: str | None, **settings: Any) -> Backend:
    """A backend with time for large queries. ``check`` it first, or a dead server gets that too."""
    return open_store(url, attempt_timeout=_LONG_STEP, call_timeout=_LONG_STEP / 2, **settings)


def check(backend: Backend) -> Backend:
    timeout = backend.settings.attempt_timeout
    # Not health(), which also waits for a hot tier.
    report = start_check(engine_of(backend).store, PATIENCE if timeout == _LONG_STEP else timeout)()
    if not report:
        raise Failure(f"cannot use {backend.as_uri()}: {report.cause}", Exit.STORE_FAILED)
    return backend


def stored_spellings(backend: Backend, given: Sequence[Sequence[str]]) -> list[str]:
    """The states of a repeated option. A custom one stands for each stored spelling of it."""
    states = {state for group in given for state in group}
    custom = sorted(states - STATES)
    stored = backend.count_by_state() if custom else {}
    for state in custom:
        spellings = [each for each in stored if each.casefold() == state.casefold()]
        states.update(spellings)
        if not spellings:
            known = {each.lower() for each in [*STATES, *stored]}
            note(f"No task is in the state {state!r}.{parsing.suggestion(state, known)}")
    return sorted(states)

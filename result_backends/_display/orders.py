"""``Order``: an action that a page has asked for, from its confirmation to its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast
from urllib.parse import quote, unquote

from result_backends._core.engine import Engine
from result_backends._display.query import TaskQuery
from result_backends._display.words import MAY_STILL_RUN, counted
from result_backends._services import actions, statistics
from result_backends._services.actions import Action, Broker, Operator, Outcome, Target
from result_backends._services.filters import Selection
from result_backends.errors import BackendError
from result_backends.records import check_ids

#: Each action as a button, and once it is done.
VERBS = {
    "retry": ("Retry", "Retried"),
    "cancel": ("Cancel", "Cancelled"),
    "forget": ("Delete", "Deleted"),
}
_EFFECTS = {
    "retry": "Each is sent to its queue again, with the same id and arguments.",
    "cancel": "Each is marked as revoked. One that is running is not interrupted.",
    "forget": "Results and history are removed for good. A running task is not stopped.",
}
_MOST_NAMED = 200
_SECONDS_BETWEEN_COUNTS = 0.25


def field_of(task_id: str) -> str:
    """An id as a form's field, whose line breaks a browser would otherwise change."""
    return quote(task_id, safe="", errors="surrogatepass")


@dataclass
class Report:
    total: int
    done: int = 0
    #: How many were left for each reason, and the first of them.
    reasons: Counter[str] = field(default_factory=Counter)
    left: list[Outcome] = field(default_factory=list)
    #: What stopped it before the end.
    problem: str | None = None

    @property
    def seen(self) -> int:
        return self.done + self.reasons.total()

    def add(self, outcome: Outcome) -> None:
        if outcome.reason is None:
            self.done += 1
            return
        self.reasons[outcome.reason] += 1
        if len(self.left) < _MOST_NAMED:
            self.left.append(outcome)


class Order:
    """``form`` has an ``action``, and each task's ``id`` or with ``scope=filter`` the filters."""

    def __init__(self, engine: Engine, broker: Broker | None, form: Any) -> None:
        action = form.get("action", "")
        task_ids = [unquote(each, errors="surrogatepass") for each in form.getlist("id")]
        query = TaskQuery(form) if form.get("scope") == "filter" else None
        if action not in VERBS:
            raise ValueError(f"there is no action {action!r}")
        if not (task_ids or query):
            raise ValueError("no task is selected")
        self._engine, self._broker, self._confirmed = engine, broker, form.get("count", "")
        self.action = cast("Action", action)
        self.verb, self.past = VERBS[action]
        self.task_ids, self.query = [] if query else check_ids(task_ids), query

    @property
    def effect(self) -> str:
        unsure = self.action == "cancel" and self._broker is None
        return _EFFECTS[self.action] + f" {MAY_STILL_RUN}" * unsure

    def task_to_return_to(self, params: Mapping[str, str], after_acting: bool) -> str | None:
        """None for the list. ``params`` are the form's address's, and tell where it began."""
        is_gone = after_acting and self.action == "forget"
        return self.task_ids[0] if "task" in params and self.task_ids and not is_gone else None

    def _selection(self, query: TaskQuery) -> Selection:
        return actions.narrowed(self._engine, self.action, query.selection())

    def preview(self) -> Report:
        """A dry run for ids, or a count for a filter, which from here on takes no new task."""
        if self.query is None:
            report = Report(len(self.task_ids))
            for outcome in self._act(actions.named(self._engine, self.task_ids), dry_run=True):
                report.add(outcome)
            return report
        self.query = self.query.as_of_now()
        if self.action == "retry" and "finished_until" not in self.query.given:
            # So that a task which another operator retries, and which fails again, is left.
            self.query = self.query.but(finished_until="now").as_of_now()
        count = sum(statistics.count_states(self._engine, self._selection(self.query)).values())
        return Report(count, count)

    def targets(self) -> list[Target]:
        """For the form of a confirmation, which has the preview's ``count``."""
        if not self._confirmed.isdecimal():
            raise ValueError("the action has not been confirmed")
        confirmed = int(self._confirmed)
        if self.query is None:
            return actions.named(self._engine, self.task_ids)
        found = actions.matching(self._engine, self._selection(self.query))
        if len(found) > confirmed:
            raise ValueError(
                f"{counted(len(found), 'task')} match now, more than the {confirmed:,} that you "
                "confirmed. Nothing was changed"
            )
        return found

    def carry_out(self, targets: Sequence[Target], report: Report) -> Iterator[int]:
        """Fills in ``report``, and yields now and then how many it has seen."""
        due = monotonic() + _SECONDS_BETWEEN_COUNTS
        try:
            for outcome in self._act(targets, dry_run=False):
                report.add(outcome)
                if monotonic() >= due:
                    yield report.seen
                    due = monotonic() + _SECONDS_BETWEEN_COUNTS
        except BackendError as exc:
            report.problem = str(exc)

    def _act(self, targets: Sequence[Target], dry_run: bool) -> Iterator[Outcome]:
        operator = Operator(self._engine, self._broker, dry_run)
        outcomes: Iterator[Outcome] = getattr(operator, self.action)(targets)
        return outcomes

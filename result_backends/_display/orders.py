"""An action that a page has asked for, from its confirmation to its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast
from urllib.parse import quote, unquote

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._actions.results import UNKNOWN, ActionResult
from result_backends._actions.retrying import Broker
from result_backends._actions.targets import Action, Target
from result_backends._display import confirmation
from result_backends._display.confirmation import LONGEST_FIELD, MOST_TASKS
from result_backends._display.query import TaskQuery
from result_backends._display.task import TaskView
from result_backends._display.words import counted, sentence
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, check_ids
from result_backends.errors import BackendError

#: Each action as a button, and once it is done.
VERBS = {
    "retry": ("Retry", "Retried"),
    "cancel": ("Cancel", "Cancelled"),
    "forget": ("Delete", "Deleted"),
}
_EFFECTS = {
    "retry": "Each is sent to its queue again, with the same record and arguments. Any chain or "
    "chord goes on from there.",
    "cancel": "One that is queued never starts. One that is running is not interrupted.",
    "forget": "Results and history are removed for good. A task that may still run is cancelled.",
}
_MOST_NAMED = 200
_MOST_GROUPS = 10
_SECONDS_BETWEEN_COUNTS = 0.25


def field_of(task_id: str) -> str:
    """Return an id as a form's field, whose line breaks a browser would otherwise change."""
    return quote(task_id, safe="", errors="surrogatepass")


def obstacle_to_retry(engine: Engine, broker: Broker | None, task: TaskView) -> str | None:
    """Return why a failed task cannot be retried, if its page can tell without unpickling it."""
    if task.meta.status != FAILURE or task.needs_trust:
        return None
    left = Operator(engine, broker).plan("retry", targets.named(engine, [task.meta.task_id])).left
    return left[0].reason if left else None


def _largest(counts: Counter[str], others: str) -> list[tuple[str, int]]:
    """Return the largest counts, and one for all the rest, so that they still add up."""
    largest = counts.most_common(_MOST_GROUPS)
    rest = counts.total() - sum(count for _, count in largest)
    return [*largest, (others, rest)] if rest else largest


@dataclass
class Left:
    """Holds the tasks that an action leaves as they are."""

    outcomes: list[ActionResult] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def named(self) -> list[ActionResult]:
        return self.outcomes[:_MOST_NAMED]

    @property
    def reasons(self) -> list[tuple[str, int]]:
        return _largest(
            Counter(str(each.reason) for each in self.outcomes), "there are other reasons"
        )


@dataclass
class Preview:
    """Holds what a confirmation page shows, and in ``seen`` the field that its form sends."""

    targets: list[Target]
    left: Left
    seen: str

    @property
    def named(self) -> list[Target]:
        return self.targets[:_MOST_NAMED]

    @property
    def kinds(self) -> list[tuple[str, int]]:
        """The number of tasks for each name and state."""
        kinds = Counter(f"{each.name or 'No name'}, {each.state}" for each in self.targets)
        return _largest(kinds, "Others")


@dataclass
class Report:
    """Says what became of the confirmed tasks. Each is done, left, or among those ``to_go``."""

    targets: Sequence[Target]
    #: The ids that this request has acted on, and how many were so before it came to them.
    changed: list[str] = field(default_factory=list)
    done_already: int = 0
    left: Left = field(default_factory=Left)
    #: What stopped it before the end.
    problem: str | None = None

    @property
    def done(self) -> int:
        return len(self.changed) + self.done_already

    @property
    def to_go(self) -> int:
        return len(self.targets) - self.done - len(self.left)

    def add(self, outcome: ActionResult) -> None:
        if outcome.reason is None:
            self.changed.append(outcome.task_id)
        elif outcome.was_done_already:
            self.done_already += 1
        else:
            self.left.outcomes.append(outcome)


class Order:
    """Takes an action through its form.

    For ``preview`` the form has each task's ``id``, or with ``scope=filter`` the filters, or with
    ``scope=workflow`` the ``id`` of one of its tasks. For ``confirmed`` it has the preview's
    ``seen``.
    """

    def __init__(self, engine: Engine, broker: Broker | None, form: Any) -> None:
        action = form.get("action", "")
        if action not in VERBS:
            raise ValueError(f"there is no action {action!r}")
        self._engine, self._broker, self._form = engine, broker, form
        self.action = cast("Action", action)
        self.verb, self.past = VERBS[action]
        self.query = TaskQuery(form) if form.get("scope") == "filter" else None
        self.is_for_workflow = form.get("scope") == "workflow"
        ticked = [] if self.query else form.getlist("id")
        self.task_ids = check_ids(unquote(each, errors="surrogatepass") for each in ticked)

    @property
    def effect(self) -> str:
        return _EFFECTS[self.action]

    def preview(self, program: str, longest_field: int = LONGEST_FIELD) -> Preview:
        """Choose the tasks and try the action. An error for too many names ``program``."""
        engine, action = self._engine, self.action
        too_many = f"Narrow the filter, or use the command '{program} {action}', which has no limit"
        if self.is_for_workflow:
            too_many = f"Use the command '{program} {action} --workflow', which has no limit"
        if self.query:
            chosen = targets.matching(engine, action, self.query.selection(), MOST_TASKS + 1)
        elif self.is_for_workflow:
            chosen = targets.of_workflows(engine, action, self.task_ids[:1])
        elif self.task_ids:
            chosen = targets.named(engine, self.task_ids[: MOST_TASKS + 1])
        else:
            raise ValueError("no task is selected")
        if len(chosen) <= MOST_TASKS or not self.query:  # which has stopped short otherwise
            chosen = targets.without_followers(action, chosen)
        if len(chosen) > MOST_TASKS:
            raise ValueError(f"a page acts on at most {MOST_TASKS:,} tasks at once. {too_many}")
        # An id without a record may be another tenant's, so not even a broker hears of it.
        unknown = [ActionResult(each.task_id, UNKNOWN) for each in chosen if not each.state]
        plan = Operator(engine, self._broker).plan(action, [each for each in chosen if each.state])
        seen = confirmation.pack(engine, action, plan.targets)
        if len(seen) > longest_field:
            count = counted(len(plan.targets), "task")
            raise ValueError(f"{count} do not fit in a form that this site accepts. {too_many}")
        return Preview(plan.targets, Left(unknown + plan.left), seen)

    def confirmed(self) -> Report:
        """Return the report for ``carry_out`` to fill in."""
        return Report(confirmation.unpack(self._engine, self.action, self._form.get("seen", "")))

    def carry_out(self, report: Report) -> Iterator[int]:
        """Fill in ``report``, and yield now and then how many tasks it accounts for."""
        due = monotonic() + _SECONDS_BETWEEN_COUNTS
        try:
            for outcome in Operator(self._engine, self._broker).act(self.action, report.targets):
                report.add(outcome)
                if monotonic() >= due:
                    yield len(report.targets) - report.to_go
                    due = monotonic() + _SECONDS_BETWEEN_COUNTS
        except BackendError as exc:
            report.problem = str(exc)

    def headline(self, report: Report) -> str:
        total = len(report.targets)
        some = f"{report.done:,} of " if report.done < total else ""
        return f"{self.past} {some}{counted(total, 'task')}"

    def repeats(self, report: Report) -> str | None:
        """Return a sentence on the tasks that were done before this request, if there are any."""
        if not (count := report.done_already):
            return None
        which = "It" if report.done == 1 else f"{count:,} of them"
        expired = ", or had expired" * (self.action == "forget")
        return (
            f"{which} had been {self.past.lower()} already, by an earlier click or by someone "
            f"else{expired}. Nothing was done twice."
        )

    def stoppage(self, report: Report) -> str | None:
        """Return what stopped the action, if anything did."""
        if report.problem is None:
            return None
        how_far = f"It stopped with {report.to_go:,} to go. " if report.to_go else ""
        return how_far + sentence(report.problem)

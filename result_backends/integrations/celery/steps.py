"""The steps of a canvas that have yet to be sent: listing them, and ending them unsent."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from celery.app.task import Context
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_make_aware

from result_backends._model import LONGEST_ID
from result_backends.integrations.celery.lineage import OPTION, Lineage
from result_backends.integrations.celery.signatures import Signature, whole

#: The options by which a task reports to a chord.
_MEMBERSHIP = "chord", "group_id", "group_index"


class Step(NamedTuple):
    """Describes one task of a canvas."""

    signature: Signature
    #: The options that make it a member of a chord which has begun. They may be empty.
    membership: Mapping[str, Any]
    #: The id of the step that it follows, or of the last of those, if that is known.
    after: str | None = None
    #: Whether it is a member of a chord, begun or not.
    in_chord: bool = False
    #: Whether the callback of a chord that has not begun starts with it.
    after_chord: bool = False
    #: What it keeps of its message, if it fails because the broker did not take that.
    message: Mapping[str, Any] | None = None
    #: For ``end_steps``: its place among those that end, from 1, and whether it must be PENDING.
    place: int = 0
    if_pending: bool = False

    @property
    def is_awaited(self) -> bool:
        """Whether a chord that has begun waits for its report."""
        return bool(self.task_id and self.membership.get("chord") and self.membership["group_id"])

    @property
    def options(self) -> Mapping[str, Any]:
        return self.signature.get("options") or {}

    @property
    def name(self) -> str:
        return str(self.signature.get("task"))

    @property
    def task_id(self) -> str | None:
        """Its id, if it has been given one that can be stored."""
        given = self.options.get("task_id")
        return str(given) if given and len(str(given)) <= LONGEST_ID else None

    def turn(self) -> dict[str, Any]:
        """Return the extra of its PENDING, which says what it waits for and who waits for it."""
        # Only the callback of a chord that has begun is listed with no step before it.
        flags = {"in_chord": self.in_chord, "after_chord": self.after_chord or not self.after}
        extra: dict[str, Any] = {name: True for name, is_so in flags.items() if is_so}
        countdown, eta = map(self.options.get, ("countdown", "eta"))
        if isinstance(countdown, int | float) and countdown:
            extra["countdown"] = float(countdown)
        elif isinstance(eta, datetime):
            extra["eta"] = maybe_make_aware(eta).isoformat()
        return extra

    def request(self, lineage: Lineage) -> Any:
        """Return the request that stands for it, unsent, in a call to the backend."""
        request = Context(self.signature)
        request.update({**self.options, "chord": None, **self.membership})
        request.id, request.group = self.task_id, request.get("group_id")
        request.parent_id = self.after or request.parent_id
        setattr(request, OPTION, lineage.with_tags_in(self.options.get("headers")))
        request.rb_step = self
        return request


def step_of(request: Any) -> Step | None:
    """Return the unsent step that a request stands for, if it does."""
    return getattr(request, "rb_step", None)


def steps_of(signatures: Iterable[Signature] | None) -> Iterator[Step]:
    """Yield each task in these signatures, however deeply they are nested, in their order."""
    for signature in signatures or ():
        yield from _steps(whole(signature), Step({}, {}), True)


def later_steps(chain: Any, after: str | None) -> Generator[Step, None, str | None]:
    """Yield each task in the rest of a chain, which a message holds with its last step first."""
    return _in_turn(chain, after, True)


def steps_after(request: Any) -> Iterator[Step]:
    """Yield each task in the rest of a request's chain."""
    return later_steps(getattr(request, "chain", None), getattr(request, "id", None))


def _in_turn(chain: Any, after: str | None, reports: bool) -> Generator[Step, None, str | None]:
    for signature in reversed(chain or ()):
        after = yield from _steps(signature, Step({}, {}, after), reports)
    return after


def _steps(signature: Signature, outer: Step, reports: bool) -> Generator[Step, None, str | None]:
    """Yield a signature's tasks, and return the last one's id. ``outer`` says where it stands."""
    options, kind = signature.get("options") or {}, signature.get("subtask_type")
    if reports and options.get("chord"):
        membership = {name: options.get(name) for name in _MEMBERSHIP}
        outer = outer._replace(membership=membership, in_chord=True)
    parts, last = signature.get("kwargs") or {}, outer.after
    if kind == "chain":
        tasks = list(parts.get("tasks") or ())
        for place, task in enumerate(tasks, 1):
            around = outer if place == len(tasks) else Step({}, {})
            around = around._replace(after=last, after_chord=outer.after_chord and place == 1)
            last = yield from _steps(task, around, reports)
    elif kind == "group":
        for task in _members(parts.get("tasks")):
            last = yield from _steps(task, outer, reports)
    elif kind == "chord":  # which has not begun, so nothing waits for its members
        header = Step({}, {}, outer.after, True, outer.after_chord)
        for task in _members(parts.get("header")):
            last = yield from _steps(task, header, False)
        if body := parts.get("body"):
            after_chord = outer.after_chord or last != outer.after  # unless it has no member
            around = outer._replace(after=last, after_chord=after_chord)
            last = yield from _steps(body, around, reports)
    elif kind != "chunks":  # whose tasks are made when it is sent
        yield (step := outer._replace(signature=signature))
        last = step.task_id or last
    return (yield from _in_turn(options.get("chain"), last, reports))


def _members(tasks: Any) -> Iterable[Signature]:
    return maybe_list(tasks) or ()


def leave_errbacks_to_outer_chords(callback: Signature) -> None:
    """Unlink from a chord's callback the errbacks that a chord around it will run.

    Celery links those to an inner chord too, since on its own backends the outer one never ends.
    """

    def holders(signature: Signature) -> list[Any]:
        return [signature.get("options") or {}, *(step.options for step in steps_of([signature]))]

    def call(given: Signature) -> tuple[Any, ...]:
        errback = whole(given)
        return errback["task"], list(errback["args"]), errback["kwargs"]

    outer = [step.membership["chord"] for step in steps_of([callback]) if step.membership]
    theirs = [
        call(errback)
        for options in chain.from_iterable(map(holders, outer))
        for errback in maybe_list(options.get("link_error")) or ()
    ]
    for options in holders(callback) if theirs else ():
        if errbacks := maybe_list(options.get("link_error")):
            options["link_error"] = [each for each in errbacks if call(each) not in theirs]


def task_named(app: Any, name: str) -> Any:
    """Return the app's task of that name, if it has one. This does not finalize the app."""
    return app.tasks.get(name) if app.finalized else None


def stores_no_result(app: Any, step: Step) -> bool:
    """Return whether a step is known to store no result."""
    chosen = step.options.get("ignore_result")
    task = task_named(app, step.name)
    return bool(chosen or (task.ignore_result if task else app.conf.task_ignore_result))


def end_steps(
    backend: Any,
    steps: Iterable[Step],
    error: BaseException,
    state: str,
    traceback: str | None = None,
    *,
    lineage: Lineage,
    stores: bool = True,
    if_pending: bool = False,
) -> None:
    """Give steps that will never be sent this state, and tell the chords that wait for them."""
    for place, step in enumerate(steps, 1):
        if step.task_id is None:
            continue
        request = step._replace(place=place, if_pending=if_pending).request(lineage)
        if stores:
            backend.store_result(step.task_id, error, state, traceback=traceback, request=request)
        if request.chord:
            backend.on_chord_part_return(request, state, error)

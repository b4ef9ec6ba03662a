"""What an action says of each task: that it was carried out, or why it was not."""

from __future__ import annotations

from typing import NamedTuple

from result_backends._actions.targets import Action, Target
from result_backends._model import REVOKED

UNKNOWN = "it is unknown or has expired"
#: How the reason starts for a task that was left because cancelling it would drop its ``extra``.
UNDECODABLE = "its record cannot be rewritten here"
ENDED = "it has ended in {}"
ALREADY = {
    "retry": "it has been retried already",
    "cancel": "it has been cancelled already",
    "forget": "it is gone already",
}
_CHANGED = "it has changed meanwhile"


class Refused(Exception):
    """Says why one task is left as it is."""


class ActionResult(NamedTuple):
    """Says what an action did with one task."""

    task_id: str
    #: Why nothing was done to the task, or None if the action was carried out.
    reason: str | None = None

    @property
    def was_done_already(self) -> bool:
        """Return whether the task is already as the action would leave it."""
        return self.reason in ALREADY.values()


def how_it_changed(action: Action, seen: Target, now: Target) -> str:
    """Return the reason for a task that is no longer as the operator saw it."""
    if now.state is None:
        return ALREADY[action] if action == "forget" else UNKNOWN
    if action == "cancel" and now.state == REVOKED:
        return ALREADY[action]
    return _CHANGED if now.state == seen.state else f"{_CHANGED}, to {now.state}"

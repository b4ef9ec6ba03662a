"""``Body``: the call of a task's function, after which Celery sends what follows the task."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore, SoftTimeLimitExceeded, TaskPredicate

from result_backends._engine.options import BRIEF
from result_backends._model import FAILURE, PENDING, is_of_run
from result_backends._runtime import clock
from result_backends.errors import BackendError
from result_backends.integrations.celery import sequels
from result_backends.integrations.celery.internals import ignores_result
from result_backends.integrations.celery.recipes import Returned
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.integrations.celery.steps import steps_of
from result_backends.integrations.celery.translation import is_senders

#: Seconds for which one answer on a cancellation serves all the steps that a task sends.
_ANSWER_HOLDS = 0.5
_TAKEN_OVER = "a retry has taken its place"


class Body:
    """Serves one run. ``may_be_retried`` says whether its failure would keep its message."""

    def __init__(self, task: Any, run: CeleryRun, may_be_retried: bool) -> None:
        self._task, self._run, self._may_be_retried = task, run, may_be_retried
        #: What an earlier run has returned, as a list of one. It takes the function's place.
        self.earlier_value: Sequence[Any] = ()
        #: Once it has returned: the keys of the sequels that each id, or else each name, is in.
        self._keys: dict[str, list[int]] = {}
        self._asked_at = -math.inf

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Return the task's value. If a retry has taken this run's place, nothing follows it."""
        try:
            value = self.earlier_value[0] if self.earlier_value else function(*args, **kwargs)
        except Exception as exc:
            if not isinstance(exc, TaskPredicate) and self._taken_over():
                raise Ignore(_TAKEN_OVER) from exc
            raise
        if sequels.of(self._task.request) or sequels.of(self._run.request):
            self._before_sending(value)
        return value

    def _before_sending(self, value: Any) -> None:
        request, arrived, void = self._task.request, self._run.request, set[int]()
        is_unchanged = sequels.of(request) == sequels.of(arrived)
        with suppress(SoftTimeLimitExceeded):  # the task has returned in time
            void = self._taken_over()
        if void and not is_unchanged:  # the retry could not tell that from a stored value
            raise Ignore(_TAKEN_OVER)
        if self._may_be_retried:
            self._note_keys(void)
        for each in request, arrived:
            sequels.leave_out(each, void)
        is_stored = value is None or not ignores_result(self._task, arrived)
        arrived.rb_returned = Returned(value, is_stored and is_unchanged, list(request.chain or ()))

    def _taken_over(self) -> set[int]:
        """Return the places of the sequels that a retry is to send, and not this run."""
        run = self._run
        if not (self._may_be_retried and (places := sequels.places_in(run.request))):
            return set()
        try:
            head = run.read_head()
        finally:
            self._asked_at = clock.monotonic()
        run.is_cancelled_by(head)
        is_running = head and is_of_run(head, run.id) and head.state not in (PENDING, FAILURE)
        if head and not (is_running or is_senders(head)):
            with suppress(BackendError):
                return sequels.void_among(run.engine.using(BRIEF), run.delivery.sent_series, places)
        return set()

    def _note_keys(self, void: Collection[int]) -> None:
        series = self._run.delivery.sent_series
        for place, signature in sequels.of(self._run.request).items():
            for step in steps_of([signature] * (place not in void)):
                if step.after is None:
                    keys = self._keys.setdefault(step.task_id or step.name, [])
                    keys.append(sequels.key(series, place))

    def key_for(self, name: str, task_id: Any) -> int:
        """Return the key of the sequel that Celery is sending this message for, or else 0."""
        keys = self._keys.get(str(task_id)) or self._keys.get(name) or [0]
        return keys.pop(0) if len(keys) > 1 else keys[0]

    def was_cancelled(self) -> bool:
        """Return whether the run has been cancelled, asking the store unless it just has."""
        if clock.monotonic() > self._asked_at + _ANSWER_HOLDS:
            self._run.was_cancelled()
            self._asked_at = clock.monotonic()
        return self._run.cancellation is not None

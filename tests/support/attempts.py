"""Tasks with a past, for pages to show."""

import json
import traceback

from result_backends.testing.contract.helpers import ago

LONG_NAME = "billing.subscriptions.renewals.tasks.send_second_reminder_before_a_card_expires"


def ran(backend, task_id, error=None, *, ended=0, took=1, queued=1, name=None, **more):
    """Store a task that waited and ran for so many seconds, and ended so many ago."""
    with ago(ended + took + queued):
        backend.store_result(task_id, None, "PENDING", name=name)
    with ago(ended + took):
        backend.mark_as_started(task_id)
    with ago(ended):
        backend.store_result(task_id, error, "FAILURE" if error else "SUCCESS", **more)


def a_traceback():
    """Return Python's own text for a chained error, with frames from a library."""
    try:
        try:
            json.loads("{")
        except ValueError as exc:
            raise KeyError("a <b>\r\n feed") from exc
    except KeyError:
        return traceback.format_exc()


def long_error(attempt):
    return f"{'the mail server said no, ' * 40}and that ends attempt {attempt}"


def tried_three_times(backend, task_id):
    """Store three attempts with 300 updates each. Each fails with its ``long_error``."""
    for attempt in 1, 2, 3:
        extra = {"attempt": attempt, "worker": "celery@a-node-with-quite-a-long-name"}
        for done in range(300):
            backend.mark_as_started(task_id, {"done": done, "total": 300}, extra=extra)
        state, error = "RETRY" if attempt < 3 else "FAILURE", OSError(long_error(attempt))
        backend.store_result(task_id, error, state, a_traceback(), extra=extra)

"""Receipts, which tell other operators that a failed task has been sent again.

A task's own record cannot: once it runs again, nothing in it need show that it had failed.
"""

from __future__ import annotations

from collections.abc import Sequence

from result_backends._actions.targets import Target
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import PENDING, internal_id, internal_record
from result_backends._runtime import clock

SENDING, SENT, UNSENT = " sending", " sent", " unsent"
#: Seconds for which a receipt is kept, and so for which a page's confirmation holds.
LIFETIME = 3600.0
#: Seconds to wait for another operator's sending, which is longer than a broker is given.
_PATIENCE = 10.0


def _receipt_id(task_id: str) -> str:
    return internal_id("rerun", task_id)


def record(engine: Engine, failure: Target, state: str) -> None:
    """Store how far the sending has come. A receipt has the ``updated_at`` of its failure."""
    receipt = internal_record(_receipt_id(failure.task_id), state, b"", LIFETIME)
    receipt = receipt._replace(updated_at=failure.updated_at)
    # Each operator who tries writes SENDING, which must not replace the word of the one who won.
    before = failure.updated_at + (state != SENDING)
    engine.write(changes.copying(receipt, LIFETIME, before=before), "retry")


def since(engine: Engine, targets: Sequence[Target]) -> dict[str, str]:
    """Return the receipt's state for each task that an operator has retried since it was seen."""
    by_id = {_receipt_id(target.task_id): target for target in targets}
    receipts = engine.read_many(list(by_id), "retry", fresh=True) if by_id else {}
    return {
        by_id[key].task_id: receipt.state
        for key, receipt in receipts.items()
        if receipt.updated_at >= by_id[key].updated_at
    }


def was_sent(engine: Engine, failure: Target, state_now: str | None) -> bool:
    """Return whether this failure has been retried, waiting for an operator who is at it."""
    # Once the task is past PENDING, a sender has only its receipt left to write.
    end = clock.monotonic() + (_PATIENCE if state_now == PENDING else _PATIENCE / 10)
    while (
        state := since(engine, [failure]).get(failure.task_id)
    ) == SENDING and clock.monotonic() < end:
        engine.sleep(0.02)
    return state == SENT

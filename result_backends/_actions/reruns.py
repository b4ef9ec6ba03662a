"""Making sure that a failed task is run again only once, whoever tries and whoever is killed.

An operator takes a receipt, sends the task, and only then turns its FAILURE into PENDING. So a
killed operator leaves either the failure or a message. The receipt tells other operators that the
task has been sent, which its own record cannot: once it runs again, nothing need show the failure.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from result_backends._actions.targets import Target
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import PENDING, Change, Record, internal_id, internal_record
from result_backends._runs import messages
from result_backends._runtime import clock
from result_backends.errors import ConfigurationError

SENDING, SENT, _RUN = " sending", " sent", " run"
#: Seconds for which a receipt is kept, and so for which a page's confirmation holds.
LIFETIME = 3600.0
#: Seconds that an operator has for a sending, which is longer than a broker is given.
_PATIENCE = 10.0
_PAUSE = 0.02


def _receipt_id(task_id: str) -> str:
    return internal_id("rerun", task_id)


def _receipt(failure: Target, state: str, ttl: float) -> Change:
    """Return the change that says how far a sending has come. It has its failure's time."""
    receipt = internal_record(_receipt_id(failure.task_id), state, b"", ttl)
    receipt = receipt._replace(updated_at=failure.updated_at)
    return changes.copying(receipt, ttl, before=failure.updated_at + 1)


def take(engine: Engine, failure: Target) -> str | None:
    """Become the one who sends a task and return None, or return the state of another's receipt."""
    old = engine.read_head(_receipt_id(failure.task_id), "retry")
    if old and (old.state == SENDING or old.updated_at == failure.updated_at):
        return old.state
    change = _receipt(failure, SENDING, _PATIENCE)._replace(before=None)
    return None if engine.write(changes.if_unchanged(change, old), "retry") else SENDING


def take_in_turn(engine: Engine, failure: Target) -> str | None:
    """Do as ``take`` does, but wait for another operator until that one's receipt has lapsed."""
    end = clock.monotonic() + 1.5 * _PATIENCE
    while (state := take(engine, failure)) == SENDING and clock.monotonic() < end:
        engine.sleep(_PAUSE)
    return state


def give_up(engine: Engine, failure: Target) -> None:
    """Let another operator send the task at once."""
    change = _receipt(failure, SENDING, changes.AT_ONCE)
    engine.write(changes.sparing(change, SENT), "retry")


def requeue(engine: Engine, failure: Record) -> None:
    """Turn a failure into PENDING, if it is unchanged. Any journal that it has says when."""
    change, journal = changes.requeuing(engine, failure), engine.store.journal
    with suppress(ConfigurationError):  # this user has no right to the journals
        ranges = engine.run("retry", journal.ranges, [failure.task_id]) if journal else ()
        if change.entry is None and any(each.last for each in ranges):
            change = changes.with_entry(engine, change)
    engine.write(change, "retry")


def confirm(engine: Engine, failure: Target) -> None:
    engine.write(_receipt(failure, SENT, LIFETIME), "retry")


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
        engine.sleep(_PAUSE)
    return state == SENT


def is_the_one(engine: Engine, task_id: str, failure_token: int, series: int) -> bool:
    """Return whether a worker's message is the first to run that failure again.

    There is a second only if an operator has been killed, or a broker has taken one in silence.
    """
    key, own = internal_id("run", f"{failure_token} {task_id}"), f"{_RUN} {series}"
    change = changes.internal(key, own, b"", messages.lifetime(engine, 0), only=frozenset({own}))
    return bool(engine.write(change, "retry"))

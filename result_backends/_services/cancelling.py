"""Revoking a task for somebody who is not its writer."""

from __future__ import annotations

from result_backends._core.engine import Engine
from result_backends._services.upkeep import ending
from result_backends.records import READY_STATES, REVOKED, UNREADABLE


def ended_states(engine: Engine) -> frozenset[str]:
    """Those that cannot be cancelled."""
    return READY_STATES | engine.settings.final_states | {UNREADABLE}


def cancel_task(
    engine: Engine, task_id: str, reason: str, even_if_unknown: bool
) -> tuple[bool, str | None]:
    """Returns whether it was revoked, and the state that it was in, if it had a record."""
    while True:
        head = engine.read_many([task_id], "cancel", heads=True, fresh=True).get(task_id)
        if head is not None:
            if head.state in ended_states(engine):
                return False, head.state
            # However often it reports progress meanwhile.
            change = ending(engine, head, REVOKED, reason)._replace(before=None)
        elif even_if_unknown:
            change = engine.prepare(task_id, reason, REVOKED, if_absent=True)
        else:
            return False, None
        if engine.write(change, "cancel"):
            return True, head.state if head else None

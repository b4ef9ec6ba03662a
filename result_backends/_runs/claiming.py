"""Claiming a task, which gives it to one run at a time."""

from __future__ import annotations

from collections.abc import Callable

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import DEFAULT_OPTIONS
from result_backends._model import STARTED, UNREADABLE, Record
from result_backends._runs.held import HeldLease
from result_backends._runs.leases import live_among
from result_backends._runs.run import Run
from result_backends._runtime import clock
from result_backends.codec.fields import with_payload_fields
from result_backends.errors import BackendError, BackendStoreError, DecodeError


def raise_as_failed_start(task_id: str, exc: BaseException) -> None:
    """Tell the caller that STARTED could not be stored, whichever step of a start has failed."""
    if isinstance(exc, BackendError) and exc.attempts and not isinstance(exc, BackendStoreError):
        error = BackendStoreError(task_id, STARTED, str(exc))
        error.attempts, error.transient = exc.attempts, exc.transient
        raise error from exc.__cause__


def claim(run: Run) -> bool:
    """Store the run's start, unless its task is final or a live run holds it. This blocks.

    The lease then lasts for its length, unless ``keep`` is called.
    """
    return _holding(run, _take)


def claim_over(run: Run, old: Record | None) -> bool:
    """Do as ``claim`` does, if the task is still this record, which the caller has found free."""
    run.attempt = _tries_so_far(run, old) + 1 if old else 1
    return _holding(run, lambda run, lease: _start_over(run, lease, old, clock.monotonic()))


def _holding(run: Run, take: Callable[[Run, HeldLease], bool]) -> bool:
    lease = run.lease
    assert lease is not None
    with run.engine.traced("claim"):
        try:
            claimed = take(run, lease)
        except BaseException as exc:
            run.end()  # the start may have been stored all the same
            raise_as_failed_start(run.task_id, exc)
            raise
    if claimed:
        lease.end(after=lease.seconds)
    else:
        lease.drop()
    return claimed


class _LastClaim:
    """Remembers whether this process's last claim was of a new id, as the next then may be."""

    def __init__(self, engine: Engine) -> None:
        self.was_new = False


def _take(run: Run, lease: HeldLease) -> bool:
    engine, asked_at, was_refused = run.engine, clock.monotonic(), False
    refused_over: Record | None = None
    last = engine.service(_LastClaim).get()
    expects_none = last.was_new
    while True:
        head, old = None if expects_none else engine.read_head(run.task_id, "claim"), None
        last.was_new, was_read, expects_none = head is None, not expects_none, False
        if head and head.state != UNREADABLE:
            if head.state in engine.settings.final_states or live_among(engine, "claim", [head]):
                return False
            if (old := engine.read_whole(head, "claim")) is None:
                continue
            run.inherit(old)
            run.attempt = _tries_so_far(run, old) + 1
        if _start_over(run, lease, old, asked_at):
            return True
        if engine.forgotten.since(asked_at, run.task_id):
            return False
        if was_refused and head == refused_over:  # so it was no other writer that came between
            if head and old is None:
                raise DecodeError(
                    f"the record of {run.task_id!r} is damaged. Forget it to claim it"
                )
            return False
        was_refused, refused_over = was_read, head


def _start_over(run: Run, lease: HeldLease, old: Record | None, asked_at: float) -> bool:
    if lease.take():  # the sign goes first, so that nobody can find the claim without it
        lease.write_sign("claim", DEFAULT_OPTIONS)
    if run.engine.forgotten.since(asked_at, run.task_id):
        return False
    start = changes.if_unchanged(run.prepare(STARTED, None, starts=True)(), old)
    if result := run.engine.write(start, "claim"):
        run.accepted(start, result)
        run.new_record = None if old else start.record
    return bool(result)


def _tries_so_far(run: Run, old: Record) -> int:
    return (old.started_at and with_payload_fields(old, run.engine.codec).attempt) or 0

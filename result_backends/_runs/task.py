"""``RunningTask``: what a function knows of its own run, whoever started it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from typing import Any, NamedTuple, ParamSpec, Self

from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, LONGEST_ID, STARTED, SUCCESS, TaskId, check_text
from result_backends._runs import claiming, steps
from result_backends._runs.callers import AWAITED, BLOCKING, Caller, run_now
from result_backends._runs.leases import check_lease
from result_backends._runs.run import Role, Run
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.meta import Duration

P = ParamSpec("P")


class Current(NamedTuple):
    task: RunningTask
    run: Run
    #: What was current before ``make_current``.
    outer: Current | None = None


#: The task that this thread or coroutine is running.
current: ContextVar[Current | None] = ContextVar("result_backends.task", default=None)


def current_task() -> RunningTask:
    """Return the task that this thread or coroutine is running.

    Raises ``RuntimeError`` outside one. In a test, use ``testing.fake_task``.
    """
    if (running := current.get()) is None:
        raise RuntimeError(
            "current_task() works only in a function that a Tracker or once runs, in a claim's "
            "with block, in a task system's worker (Dramatiq's and Taskiq's need TrackStarted), "
            "or under result_backends.testing.fake_task()"
        )
    return running.task


@contextmanager
def as_current(run: Run, task: RunningTask | None = None) -> Iterator[None]:
    """Make ``current_task()`` give this run's task within the block."""
    token = current.set(Current(task or RunningTask(run), run))
    try:
        yield
    finally:
        current.reset(token)


def make_current(run: Run, task: RunningTask | None = None) -> None:
    """Make ``current_task()`` give this run's task, until ``leave_current``.

    It is for a task system whose hooks before and after a task are separate calls.
    """
    current.set(Current(task or RunningTask(run), run, current.get()))


def leave_current(run: Run) -> None:
    """Undo ``make_current``, if this run is the current one."""
    if (running := current.get()) and running.run is run:
        current.set(running.outer)


def current_run(task_id: str) -> Run | None:
    """Return the run of this thread or coroutine, if it is of that task."""
    running = current.get()
    return running.run if running and running.run.task_id == task_id else None


class RunningTask:
    """Stands for one run of a task. Get it from ``claim`` or ``current_task()``.

    Each call that stores something has a twin for coroutines, whose name ends in ``_async``.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entered: list[Token[Current | None]] = []
        #: Whether its outcome is stored and its lease is over, which leaves a block nothing to do.
        self._is_settled = False

    @property
    def task_id(self) -> str:
        """The task's id."""
        return self._run.task_id

    @property
    def attempt(self) -> int:
        """The number of this try, from 1."""
        return self._run.attempt

    @property
    def cancelled(self) -> bool:
        """Return whether the task has been revoked, forgotten or taken over, and so should stop.

        It does no I/O. From the first time that it is read, a thread looks once a second.
        """
        return self._run.is_cancelled()

    def progress(self, value: Any) -> bool:
        """Store ``value`` as the STARTED task's result. Return False if the task should stop.

        Progress that cannot be stored is dropped with a warning.
        """
        return run_now(self._run.progress(value))

    async def progress_async(self, value: Any) -> bool:
        """Store progress as ``progress`` does, from a coroutine."""
        return await self._run.progress(value, STARTED, AWAITED)

    def emit(self, value: Any) -> bool:
        """Add an item to the task's journal. Return False if the task should stop."""
        return run_now(self._run.emit(value))

    async def emit_async(self, value: Any) -> bool:
        """Add an item as ``emit`` does, from a coroutine."""
        return await self._run.emit(value, AWAITED)

    def step(
        self, name: str, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Call ``fun`` and store its value, unless an earlier attempt has. Return the stored value.

        If the process dies before the value is stored, the next attempt calls ``fun`` again.

        Raises:
            ValueError: This attempt has had a step of that name.
            TaskRevoked: The task has been cancelled, forgotten or taken over.
            BackendError: The store failed, or cannot take the value. The step is not done.
        """
        return run_now(steps.perform(self._run, name, fun, args, kwargs, BLOCKING))

    async def step_async(
        self, name: str, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Take a step as ``step`` does, from a coroutine. A plain function gets a thread."""
        return await steps.perform(self._run, name, fun, args, kwargs, AWAITED)

    def done(self, value: Any = None) -> bool:
        """Store SUCCESS, or FAILURE if ``value`` cannot be stored. Return False if refused."""
        return run_now(self._finish(SUCCESS, value, BLOCKING))

    async def done_async(self, value: Any = None) -> bool:
        """Store SUCCESS as ``done`` does, from a coroutine."""
        return await self._finish(SUCCESS, value, AWAITED)

    def fail(self, error: Any) -> bool:
        """Store FAILURE, with the error's traceback. Return False if that was refused."""
        return run_now(self._finish(FAILURE, error, BLOCKING))

    async def fail_async(self, error: Any) -> bool:
        """Store FAILURE as ``fail`` does, from a coroutine."""
        return await self._finish(FAILURE, error, AWAITED)

    def __enter__(self) -> Self:
        run = self._run
        if run.role is Role.CLAIM and run.lease and not run.standing.outcome:
            run.lease.keep()
        self._entered.append(current.set(Current(self, run)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_now(self._leave(error, BLOCKING))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(error, AWAITED)

    def __repr__(self) -> str:
        return f"<RunningTask {self.task_id!r}, attempt {self.attempt}>"

    async def _finish(self, state: str, value: Any, caller: Caller) -> bool:
        if self._run.standing.outcome:
            return False
        accepted = await self._run.finish(state, value, caller)
        self._is_settled = not self._run.end() and accepted
        return accepted

    async def _leave(self, error: BaseException | None, caller: Caller) -> None:
        with suppress(ValueError):  # it was entered in another context, as by a web framework
            current.reset(self._entered.pop())
        if self._entered or self._is_settled:
            return
        try:
            if isinstance(error, Exception):
                await self._run.fail(error, caller)
        except BackendError as exc:
            logger.error("%s", exc)  # the task's own error is the one to raise
        finally:
            await self._run.end_now(caller)


def claim(engine: Engine, task_id: TaskId, lease: Duration, name: str | None) -> RunningTask | None:
    """Claim a task for ``Backend.claim``."""
    name = name and check_text("a name", name, LONGEST_ID)
    run = Run(engine, task_id, Role.CLAIM, name=name, lease=check_lease(engine, lease))
    return RunningTask(run) if claiming.claim(run) else None

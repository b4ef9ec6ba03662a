"""Keeping calls to the store off the thread on which a worker talks to its broker.

That thread waits a moment for each call, so that things keep their usual order. Once a call is
slow, it waits for none until the slow ones have ended.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from result_backends._runtime import clock
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.process import PerProcess
from result_backends._runtime.threads import Workers
from result_backends.events import logger
from result_backends.integrations.celery.internals import current_worker_task

T = TypeVar("T")

#: Seconds that the main loop waits for a call.
_MOMENT = 0.25
_MOST_THREADS = 16

#: The process and the thread of each worker's main loop.
loops: set[tuple[int, int]] = set()
_threads = PerProcess(lambda: Workers("main", _MOST_THREADS))
#: The task that each call is about, if any.
_unfinished: PerProcess[dict[object, Any]] = PerProcess(dict)


class NoAnswerYet(Exception):
    """The call goes on in the background."""


def here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def is_here() -> bool:
    """Return whether this is a worker's main loop, and no task is running on it."""
    return bool(loops) and here() in loops and current_worker_task() is None


def call(work: Callable[[], T], *, task_id: Any = None, even_if_late: bool = True) -> T:
    """Do work on another thread, and return its result or raise ``NoAnswerYet``.

    Without ``even_if_late``, it is not begun if it would not be waited for.
    """
    unfinished, key = _unfinished.get(), object()
    answer: Inbox[tuple[Any, Exception | None]] = Inbox()
    is_awaited = [not unfinished]

    def run() -> None:
        value, error = None, None
        try:
            value = work()
        except Exception as exc:
            error = exc
            if even_if_late and not is_awaited[0]:
                logger.error("could not record what became of a task: %r", exc, exc_info=True)
        finally:
            del unfinished[key]
            answer.put((value, error))

    if is_awaited[0] or even_if_late:
        unfinished[key] = task_id
        _threads.get().submit(run)
    with suppress(Empty):
        value, error = answer.get(_MOMENT if is_awaited[0] else 0)
        if error:
            raise error
        return value  # type: ignore[no-any-return]
    is_awaited[0] = False
    raise NoAnswerYet("the store has not answered yet")


def is_busy_with(task_id: str) -> bool:
    """Return whether a call about this task has yet to end."""
    return task_id in list(_unfinished.get().values())


def finish(seconds: float) -> None:
    """Wait a while for the calls that go on in the background."""
    end = clock.monotonic() + seconds
    while _unfinished.get() and clock.monotonic() < end:
        clock.sleep(0.02)

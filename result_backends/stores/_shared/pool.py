"""Connections that callers share, first come, first served.

A signal handler can raise an exception, or call the library, between any two steps of the main
thread. The drivers' own pools then lose slots or deadlock. These take no lock: each change is one
operation on a list, and a connection that is dropped on the way is merely closed.
"""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from result_backends._runtime import deadline
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.stores._shared.sockets import forget_tls_errors
from result_backends.stores._shared.unsent import mark_unsent

C = TypeVar("C")
T = TypeVar("T")

#: A waiter looks this often, in seconds, in case whoever should have woken it was interrupted.
_LOOK_EVERY = 0.1


class PoolTimeout(TimeoutError):
    """Every connection is in use, and none has finished its work for some time."""


class Turnstile(ABC):
    """Lets ``most`` threads or greenlets work at once. The others wait in order."""

    def __init__(self, most: int = sys.maxsize) -> None:
        self._most = most
        #: The threads at work, and then those that wait.
        self._line: list[int] = []
        self._wakers: dict[int, Inbox[None]] = {}
        self._served = 0

    def depth(self) -> int:
        """Return how many calls this thread is in.

        Over 1 means that a signal handler is calling.
        """
        return self._line.count(threading.get_ident())

    @abstractmethod
    def serve(self, work: Callable[..., T], args: Any) -> T:
        """Do a caller's work, now that it is their turn."""

    def use(self, work: Callable[..., T], *args: Any) -> T:
        """``work(connection, *args)``, within this thread's attempt."""
        line, me = self._line, threading.get_ident()
        try:
            line.append(me)
            if len(line) > self._most:
                self._wait(me)
            result = self.serve(work, args)
            self._served += 1
            return result
        except Exception:
            forget_tls_errors()
            raise
        finally:
            line.remove(me)  # first, since nothing can interrupt before it
            if self._wakers:
                for thread in line[: self._most]:
                    if (waker := self._wakers.get(thread)) is not None:
                        waker.put(None)

    def _wait(self, me: int) -> None:
        """A line that moves is progress. Otherwise half of the attempt's time is the limit."""
        attempt, served, waker = deadline.current(), self._served, Inbox[None]()
        try:
            self._wakers[me] = waker
            while me not in self._line[: self._most]:
                if attempt.left() < attempt.timeout / 2:
                    error = PoolTimeout(f"all {self._most} connections are in use")
                    mark_unsent(error)
                    raise error
                with suppress(Empty):
                    waker.get(_LOOK_EVERY)
                if served != self._served:
                    served = self._served
                    attempt.extend()
        finally:
            self._wakers.pop(me, None)


class Pool(Turnstile, Generic[C]):
    """Keeps up to ``keep`` idle connections. One that is no longer ``usable`` is replaced."""

    def __init__(
        self,
        connect: Callable[[], C],
        close: Callable[[C], object],
        timeout: float,
        *,
        most: int = sys.maxsize,
        keep: int = sys.maxsize,
        usable: Callable[[C], bool] = bool,
    ) -> None:
        super().__init__(most)
        self._connect = connect
        self._close = close
        self._timeout = timeout
        self._keep = keep
        self._usable = usable
        self._idle: list[C] = []

    def serve(self, work: Callable[..., T], args: Any) -> T:
        idle = self._idle
        connection = self.take()
        try:
            result = work(connection, *args)
        except BaseException:
            # Also on Ctrl-C or a time limit, or the next caller would read this one's reply.
            self.discard(connection)
            raise
        idle.append(connection)
        if idle is not self._idle or len(idle) > self._keep:
            self._trim(idle)
        return result

    def take(self) -> C:
        """A connection of the caller's own, which it must ``discard``."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if self._usable(connection):
                return connection
            self.discard(connection)
        idle = self._idle
        try:
            # One that comes too late serves a later attempt. Otherwise a server or a link under
            # strain would get ever more logins, and no work done.
            return connect_in_time(self._open, lambda late: self._put_back(idle, late))
        except Exception as exc:
            mark_unsent(exc)
            raise

    def _open(self) -> C:
        deadline.start(self._timeout)
        return self._connect()

    def _put_back(self, idle: list[C], connection: C) -> None:
        idle.append(connection)
        self._trim(idle)

    def discard(self, connection: C) -> None:
        self._close(connection)

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        idle, self._idle = self._idle, []
        self._trim(idle)

    def _trim(self, idle: list[C]) -> None:
        """Close the connections that are too many, or from before a ``close``."""
        with suppress(IndexError):
            while idle is not self._idle or len(idle) > self._keep:
                self.discard(idle.pop())


def connect_in_time(connect: Callable[[], C], too_late: Callable[[C], object]) -> C:
    """Connect on another thread, since nothing interrupts a name lookup or libpq's login."""
    if (seconds := deadline.left()) <= 0:
        raise TimeoutError("timed out before connecting")
    done = Inbox[None]()
    made: list[C] = []
    failed: list[BaseException] = []
    abandoned: list[bool] = []

    def hand_over() -> None:
        with suppress(IndexError):
            too_late(made.pop())

    def run() -> None:
        try:
            made.append(connect())
        except BaseException as exc:
            failed.append(exc)
        done.put(None)
        if abandoned:
            hand_over()

    try:
        try:
            spawn("connect", run)
        except RuntimeError:  # no new threads while the interpreter exits
            run()
        try:
            done.get(min(seconds, 1e6))
        except Empty:
            raise TimeoutError("timed out while connecting") from None
        if failed:
            raise failed.pop()
        return made.pop()
    except BaseException:
        abandoned.append(True)
        hand_over()
        raise

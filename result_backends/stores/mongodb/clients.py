"""One process's clients, and attempts on them that survive signals."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from bson.errors import InvalidBSON, InvalidDocument
from pymongo import MongoClient, errors

from result_backends._runtime import deadline
from result_backends._runtime.threads import spawn
from result_backends.errors import BackendError
from result_backends.stores._shared.pool import Turnstile, connect_in_time
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document
from result_backends.stores.mongodb.internals import take_over_context

T = TypeVar("T")
Client = MongoClient[Document]


class Clients(Turnstile):
    """pymongo's locks are not reentrant, and an interruption can leave one held. So a call from a
    signal handler gets a client of its own, and a client that was interrupted is replaced.

    Neither can be done for a ``ready`` client.
    """

    def __init__(
        self,
        make: Callable[[], Client],
        connect: Callable[[Client], Connection],
        most: int,
        ready: bool,
    ) -> None:
        super().__init__(most)
        self._make = make
        self._connect = connect
        self._ready = ready
        #: Both by how many calls deep their caller is.
        self._clients: dict[int, Client] = {}
        self._connections: dict[int, Connection] = {}

    def attempt(self, timeout: float, work: Callable[..., T], *args: Any) -> T:
        """``work(connection, *args)``, under one deadline for all of its round trips."""
        # In a context of its own, since take_over_context never restores what it sets.
        return copy_context().run(self._attempt, timeout, work, args)

    def _attempt(self, timeout: float, work: Callable[..., T], args: Any) -> T:
        deadline.start(timeout)
        return self.use(work, *args)

    def serve(self, work: Callable[..., T], args: Any) -> T:
        depth = self.depth()
        if depth > 1 and self._ready:
            raise BackendError(
                "a signal handler cannot use a ready MongoDB client while the call that it "
                "interrupted does. Open the backend from a URL, or call once it has returned."
            )
        client = self._clients.get(depth)
        if client is None:
            keep = partial(self._keep, depth)
            client = keep(self._make() if self._ready else connect_in_time(self._make, keep))
        take_over_context()
        try:
            db = self._connections.get(depth)
            if db is None or db.client is not client:
                db = self._connections[depth] = self._connect(client)
            return work(db, *args)
        except (errors.PyMongoError, InvalidDocument, BackendError):
            raise
        except BaseException as exc:
            if self._clients.get(depth) is client:
                self.drop(depth)
            if isinstance(exc, InvalidBSON):
                _repeat_signal(exc)
            raise

    def _keep(self, depth: int, client: Client) -> Client:
        kept = self._clients.setdefault(depth, client)
        if kept is not client:
            _close_later(client)
        return kept

    def drop(self, depth: int = 1) -> None:
        """Close a client without waiting for it."""
        self._connections.pop(depth, None)
        if (client := self._clients.pop(depth, None)) is not None and not self._ready:
            _close_later(client)

    def close(self, timeout: float) -> None:
        with suppress(KeyError):
            while True:
                self._connections.popitem()[1].end_sessions()
        with suppress(KeyError):
            while True:
                _, client = self._clients.popitem()
                if not self._ready:
                    copy_context().run(_close, client, timeout)


def _repeat_signal(error: InvalidBSON) -> None:
    """bson's decoder puts its own error in the place of one that a signal handler raises.

    Only the traceback is left of that, so the handler is made to raise it again.
    """
    ran = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if callable(handler) and getattr(handler, "__code__", None) in ran:
            handler(number, None)


def _close_later(client: Client) -> None:
    """On another thread, since pymongo drops what a signal handler raises while it closes."""
    spawn("close", partial(_close, client, 1.0))


def _close(client: Client, timeout: float) -> None:
    # It says goodbye to the server, which may be silent.
    deadline.start(timeout)
    take_over_context()
    client.close()

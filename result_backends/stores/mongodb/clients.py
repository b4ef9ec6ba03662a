"""One process's clients, and attempts on them that survive signals."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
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
from result_backends.stores.mongodb.interruptions import raise_again

T = TypeVar("T")
Client = MongoClient[Document]


class Clients(Turnstile):
    """Keeps one process's clients, and runs attempts on them.

    pymongo's locks are not reentrant, and an interruption can leave one held. So a call from a
    signal handler gets a client of its own, and a client that was interrupted is replaced.
    Neither can be done for a ``ready`` client.
    """

    def __init__(
        self,
        make: Callable[[], Client],
        connect: Callable[[Client], Connection],
        most: int,
        ready: bool,
        pass_through: Callable[[], Sequence[type[BaseException]]],
    ) -> None:
        super().__init__(most)
        self._make = make
        self._connect = connect
        self._ready = ready
        self._pass_through = pass_through
        #: The key of both is how many calls deep their caller is.
        self._clients: dict[int, Client] = {}
        self._connections: dict[int, Connection] = {}

    def attempt(self, timeout: float, work: Callable[..., T], *args: Any) -> T:
        """Call ``work(connection, *args)`` under one deadline for all of its round trips."""
        # It has a context of its own, since take_over_context never restores what it sets.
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
            add = partial(self._add, self._clients, depth)
            client = add() if self._ready else connect_in_time(add, too_late=lambda kept: None)
        try:
            take_over_context()
            return work(self._connection(depth, client), *args)
        except (errors.PyMongoError, InvalidDocument, BackendError):
            raise
        except BaseException as exc:
            if self._clients.get(depth) is client:
                self.drop(depth)
            # The caller may keep the exception for as long as it likes. Its frames may hold a
            # socket that no pool knows of, and the client one that a heartbeat was just opening.
            del client
            traceback.clear_frames(exc.__traceback__)
            if isinstance(exc, InvalidBSON):
                raise_again(exc, self._pass_through())
            raise

    def _connection(self, depth: int, client: Client) -> Connection:
        db = self._connections.get(depth)
        if db is None or db.client is not client:
            db = self._connections[depth] = self._connect(client)
        return db

    def _add(self, clients: dict[int, Client], depth: int) -> Client:
        """Make a client and keep it, on one thread, so that no interruption comes between."""
        kept = clients.setdefault(depth, client := self._make())
        if not self._ready and (kept is not client or clients is not self._clients):  # or closed
            _close_later(client)
        return kept

    def drop(self, depth: int = 1) -> None:
        """Close a client without waiting for it."""
        self._connections.pop(depth, None)
        if (client := self._clients.pop(depth, None)) is not None and not self._ready:
            _close_later(client)

    def close(self, timeout: float) -> None:
        """End the kept sessions, and close each client that is not a ready one."""
        with suppress(KeyError):
            while True:
                self._connections.popitem()[1].end_sessions()
        clients, self._clients = self._clients, {}
        with suppress(KeyError):
            while True:
                _, client = clients.popitem()
                if not self._ready:
                    copy_context().run(_close, client, timeout)


def _close_later(client: Client) -> None:
    """Close on another thread, since pymongo drops what a signal handler raises meanwhile."""
    spawn("close", partial(_close, client, 1.0))


def _close(client: Client, timeout: float) -> None:
    # It says goodbye to the server, which may be silent.
    deadline.start(timeout)
    take_over_context()
    client.close()

"""Closes every SQLite connection before a fork.

SQLite tracks a file's locks once per process. A child that inherits an open connection believes
that it holds the parent's locks, even on new connections, so the parent can later delete the WAL
from under it, with the child's acknowledged writes.

A fork's hooks keep all that their module imports alive until the last step of an exit, which
makes that slower. So this one must not import SQLAlchemy, or a module that does.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from typing import Any


class _ForkGate:
    def __init__(self) -> None:
        self.databases: weakref.WeakSet[Any] = weakref.WeakSet()
        self.reset()

    def reset(self) -> None:
        # Reentrant, since a signal handler may call while its own thread holds it.
        self.lock = threading.RLock()
        self.users: set[object] = set()
        #: A user who has entered and then finds this False is sure to be waited for.
        self.is_forking = False

    def enter_after_fork(self, user: object) -> None:
        self.users.discard(user)
        with self.lock:
            self.users.add(user)

    def before_fork(self) -> None:
        self.lock.acquire()
        self.is_forking = True
        deadline = time.monotonic() + 10
        while self.users and time.monotonic() < deadline:
            time.sleep(0.001)
        for database in list(self.databases):
            database.close()

    def after_fork(self) -> None:
        self.is_forking = False
        self.lock.release()


gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=gate.before_fork, after_in_parent=gate.after_fork, after_in_child=gate.reset
    )

"""The thread that listens for push, so that the watcher can read an id as soon as it is written."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from time import sleep

from result_backends._engine.store import Store
from result_backends._runtime.threads import spawn
from result_backends._waiting.polling import RECOVERY
from result_backends.errors import UnsupportedOperation
from result_backends.events import logger

#: How soon the listener notices an id that it should subscribe to. Polling covers that gap. A
#: subscription for which this is too often says so with ``poll_seconds``.
_LISTEN = 0.01


class Listener:
    """Keeps one subscription in step with the watched ids. Any fault here only costs latency."""

    def __init__(self, store: Store, wake: Callable[[list[str]], None]) -> None:
        self.requests: deque[tuple[str, bool]] = deque()
        #: Set if this server turns out to have no push.
        self.unsupported = False
        self._store = store
        self._wake = wake
        self._wanted: set[str] = set()
        self._stopped = False
        self._failures = 0
        self._ended = threading.Event()
        spawn("listener", self._run)

    def stop(self, wait: bool) -> None:
        self._stopped = True
        if wait:
            self._ended.wait(0.5)

    def _run(self) -> None:
        while not self._stopped:
            try:
                self._listen()
            except UnsupportedOperation as exc:
                self.unsupported = self._stopped = True
                logger.debug("no push, polling goes on: %s", exc)
            except Exception as exc:
                self._failures += 1
                logger.debug("push failed, polling goes on: %s", self._store.describe(exc))
                sleep(RECOVERY(self._failures))
        self._ended.set()

    def _take_requests(self) -> tuple[list[str], list[str]]:
        latest = dict(self.requests.popleft() for _ in range(len(self.requests)))
        added = [task_id for task_id, on in latest.items() if on and task_id not in self._wanted]
        removed = [task_id for task_id, on in latest.items() if not on and task_id in self._wanted]
        self._wanted.update(added)
        self._wanted.difference_update(removed)
        return added, removed

    def _listen(self) -> None:
        self._take_requests()
        added, removed = list(self._wanted), list[str]()
        assert self._store.push is not None
        with closing(self._store.push()) as subscription:
            seconds = getattr(subscription, "poll_seconds", _LISTEN)
            while not self._stopped:
                if removed:
                    subscription.remove(removed)
                if added:
                    subscription.add(added)
                if task_ids := subscription.poll(seconds):
                    self._failures = 0
                    self._wake(task_ids)
                added, removed = self._take_requests()

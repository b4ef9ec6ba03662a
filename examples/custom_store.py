"""A store of your own in three methods, and the contract suite on it.

pytest examples/custom_store.py
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest

from result_backends import Backend
from result_backends.stores import Change, Record, pack, unpack
from result_backends.testing import BackendContract


class Server:
    """Stands for whatever holds your data."""

    def __init__(self) -> None:
        self.namespaces: dict[str, dict[str, tuple[bytes, float]]] = defaultdict(dict)
        self.lock = threading.Lock()  # on a real one: a transaction, a script, or compare-and-swap


class DictBackend(Backend):
    store_name = "dict"

    def __init__(self, server: Server, **settings: Any) -> None:
        super().__init__(None, **settings)
        self.values = server.namespaces[self.settings.namespace]
        self.lock = server.lock

    def live(self, task_id: str) -> Record | None:
        data, end = self.values.get(task_id, (b"", 0.0))
        return unpack(task_id, data) if end > time.time() else None

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        accepted = []
        for change in changes:
            with self.lock:
                record = change.apply(self.live(change.record.task_id))
                if record is not None:
                    self.values[record.task_id] = (
                        pack(record),
                        time.time() + (change.ttl or math.inf),
                    )
            accepted.append(record is not None)
        return accepted

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return [record for task_id in task_ids if (record := self.live(task_id))]

    def _delete(self, task_ids: Sequence[str]) -> None:
        with self.lock:
            for task_id in task_ids:
                self.values.pop(task_id, None)


class TestDictBackend(BackendContract):
    @pytest.fixture
    def another_backend(self) -> Callable[..., DictBackend]:
        return partial(DictBackend, Server())

    @pytest.fixture
    def backend(self, another_backend: Callable[..., DictBackend]) -> DictBackend:
        return another_backend()

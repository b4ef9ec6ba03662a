"""A store of your own in three methods, and the contract suite on it.

pytest examples/custom_store.py
"""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import pytest

from result_backends import Backend
from result_backends.stores import Change, Record, pack, unpack
from result_backends.testing import BackendContract


class DictBackend(Backend):
    store_name = "dict"

    def __init__(self, url: str | None = None, **settings: Any) -> None:
        super().__init__(url, **settings)
        self.values: dict[str, tuple[bytes, float]] = {}
        self.lock = threading.Lock()  # on a server: a transaction, a script, or compare-and-swap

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
    def backend(self) -> DictBackend:
        return DictBackend()

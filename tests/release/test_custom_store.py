"""A store as docs/writing-a-store.md of 0.1.0 describes one. Never adapt it to newer code."""

import math
import threading
import time
from collections import Counter

import pytest

from result_backends import Backend, BackendStoreError
from result_backends.stores import pack, unpack
from result_backends.testing import BackendContract


class Busy(Exception):
    pass


class Scanned(Backend):
    store_name = "shelf"
    connection_errors = (ConnectionError,)

    def __init__(self, url=None, **settings):
        super().__init__(url, **settings)
        self._rows, self._lock, self._faults, self._log = {}, threading.RLock(), [], []

    def _live(self, task_id):
        data, end = self._rows.get((self.settings.namespace, task_id), (b"", 0))
        return unpack(task_id, data) if end > time.time() else None

    def _all(self):
        with self._lock:
            return [record for _, task_id in self._rows if (record := self._live(task_id))]

    def _write(self, changes):
        if self._faults:
            raise self._faults.pop(0)
        accepted = []
        with self._lock:
            for change in changes:
                if record := change.apply(self._live(change.record.task_id)):
                    end = time.time() + (change.ttl or math.inf)
                    self._rows[self.settings.namespace, record.task_id] = pack(record), end
                accepted.append(record is not None)
        return accepted

    def _read(self, task_ids):
        return filter(None, map(self._live, task_ids))

    def _delete(self, task_ids):
        with self._lock:
            for task_id in task_ids:
                self._rows.pop((self.settings.namespace, task_id), None)

    def _scan(self, cursor):
        return self._all(), None

    def _purge(self, limit):
        with self._lock:
            expired = [key for key, (_, end) in self._rows.items() if end <= time.time()][:limit]
            for key in expired:
                del self._rows[key]
        return len(expired)

    def _close(self):
        self._log.append("closed")

    def _sleep(self, seconds):
        self._log.append(seconds)

    def exception_safe_to_retry(self, exc):
        return isinstance(exc, Busy | ConnectionError)

    def on_connection_error(self, exc):
        self._log.append("reconnected")

    def retry_after(self, exc):
        return 7 if isinstance(exc, Busy) else None


class Indexed(Scanned):
    def _list(self, query):
        found = filter(query.matches, self._all())
        return sorted(found, key=lambda r: (r.created_at, r.task_id), reverse=True)[: query.limit]

    def _count(self):
        return Counter(record.state for record in self._all())


class TestContract(BackendContract):
    @pytest.fixture(params=[Scanned, Indexed])
    def backend(self, request):
        return request.param()


def test_its_error_hooks_are_obeyed():
    with Scanned("shelf://user:pw@host:1/path?depth=2&expires=5", backoff=[1]) as backend:
        backend._faults += [ConnectionError(), Busy()]
        assert backend.mark_as_done("t", 1)
        backend._faults.append(KeyError("pw"))
        with pytest.raises(BackendStoreError, match=r"KeyError: '\*+'") as raised:
            backend.mark_as_done("u", 1)
    assert (raised.value.attempts, backend._log) == (1, ["reconnected", 1, 7, "closed"])
    url = backend.url
    assert (url.scheme, url.username, url.password, url.path) == ("shelf", "user", "pw", "path")
    assert (list(url.hosts), dict(url.query)) == ([("host", 1)], {"depth": "2"})
    assert (backend.settings.expires, backend.get_task_meta("t").source) == (5, "shelf")

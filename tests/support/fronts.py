"""One blocking face for ``Backend`` and ``AsyncBackend``, so that each test serves both."""

import asyncio
import inspect
import threading

from result_backends import AsyncBackend, Backend


class Awaited:
    """Runs an ``AsyncBackend``'s calls on one loop, where those of many threads are merged."""

    def __init__(self, backend):
        self.sync = backend
        self._backend = AsyncBackend(backend)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        method = getattr(self._backend, name)
        assert inspect.iscoroutinefunction(method), name
        return lambda *args, **keywords: asyncio.run_coroutine_threadsafe(
            method(*args, **keywords), self._loop
        ).result()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


FRONTS = ["sync", "async"]


#: Settings that outlast any fault here, even on a loaded machine, and notice its end soon.
PATIENT = {"attempt_timeout": 1, "call_timeout": 90, "max_sleep_between_retries_ms": 200}


def open_front(front, url, **settings):
    backend = Backend.from_url(url, **{**PATIENT, **settings})
    return backend if front == "sync" else Awaited(backend)

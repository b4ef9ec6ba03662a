"""The HTTP layer under the SDK, which holds it to one attempt.

No option turns all of the SDK's retries off. It reads the account four times, with timeouts of
up to 65 s, even for a wrong key, and it tries a region that refuses writes 120 times.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from azure.core.exceptions import AzureError
from azure.core.pipeline.transport import RequestsTransport
from requests import Session
from requests.adapters import HTTPAdapter

from result_backends._runtime.deadline import STRIDE, Deadline, start


@dataclass
class _Attempt:
    deadline: Deadline
    #: The response or error of each request that failed, by method and URL.
    failures: dict[tuple[str, str], Any] = field(default_factory=dict)


_current: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


@contextmanager
def attempt(deadline: Deadline) -> Iterator[None]:
    """End this thread's requests by ``deadline``, and send none again that has failed.

    The SDK remains free to try another region, since that is another URL.
    """
    token = _current.set(_Attempt(deadline))
    try:
        yield
    finally:
        _current.reset(token)


class Transport(RequestsTransport):  # type: ignore[misc]  # azure-core exports it untyped
    """Sends the SDK's requests, each within the current attempt.

    ``timeout`` is for the requests of the SDK's own threads, which check on the regions.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pool = Session()
        for prefix in "http://", "https://":
            self._pool.mount(prefix, HTTPAdapter(pool_maxsize=100))
        super().__init__(session=self._pool, session_owner=False)

    def close(self) -> None:
        # Unlike the base class, this lets calls that are under way finish.
        self._pool.close()

    def send(self, request: Any, **options: Any) -> Any:
        current = _current.get() or _Attempt(start(self._timeout))
        key, left = (request.method, request.url), current.deadline.left()
        outcome = current.failures.get(key)
        if outcome is None:
            if left <= 0:
                raise TimeoutError("the attempt ran out of time")
            # A region that takes no connections leaves time to try the next.
            options.update(connection_timeout=left / 2, read_timeout=left)
            try:
                outcome = super().send(request, **options)
            except AzureError as exc:
                current.failures[key] = exc
                raise
            if outcome.status_code in (401, 403, 408, 429) or outcome.status_code >= 500:
                current.failures[key] = outcome
            elif len(outcome.body()) >= STRIDE:
                current.deadline.extend()
        elif isinstance(outcome, AzureError):
            raise outcome
        elif left <= 0:
            raise TimeoutError(f"the attempt ran out of time on status {outcome.status_code}")
        return outcome

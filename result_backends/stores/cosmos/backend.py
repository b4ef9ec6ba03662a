"""The Cosmos DB store's hooks, and which of its errors are transient."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, Unpack, cast

from azure.core.exceptions import IncompleteReadError, ServiceRequestError, ServiceResponseError
from azure.cosmos import CosmosClient
from azure.cosmos.exceptions import CosmosClientTimeoutError, CosmosHttpResponseError

from result_backends._config import parsing
from result_backends._engine.describing import error_text
from result_backends._engine.store import Schema
from result_backends._model import Change, Query, Record
from result_backends.backend import Backend
from result_backends.settings import BackendOptions, CosmosOptions, Reader
from result_backends.stores.cosmos.container import Container
from result_backends.urls import URL

_TRANSIENT = frozenset({408, 410, 429, 449, 503})
# With a substatus: the write region has moved; the region is gone; this replica lags.
_TRANSIENT_PAIRS = frozenset({(403, 3), (403, 1008), (404, 1002)})
_TURNED_AWAY = frozenset({400, 401, 403, 404, 413, 429, 449})


def _status(exc: BaseException) -> tuple[int | None, int]:
    if isinstance(exc, CosmosHttpResponseError):
        return exc.status_code, exc.sub_status or 0
    return None, 0


@error_text.register(CosmosHttpResponseError)
def _with_status(error: CosmosHttpResponseError, namespace: str) -> str:
    # The SDK leaves the status out of its message when the reply has one of its own.
    status = f"status {error.status_code}, " if error.status_code else ""
    return f"{status}{type(error).__name__}: {error}"


class CosmosBackend(Backend):
    """Keeps records in Cosmos DB.

    With a ready ``client``, the URL may still name the database, as in ``cosmos:///jobs``.
    """

    store_name = "cosmos"
    connection_errors = (
        ServiceRequestError,
        ServiceResponseError,
        IncompleteReadError,
        CosmosClientTimeoutError,
        TimeoutError,
    )
    _store_settings: ClassVar[Mapping[str, Reader]] = {
        "retry_forbidden": parsing.flag,
        "tls": parsing.flag,
    }
    # These are small, so that a throttled attempt has little to repeat.
    _read_batch = 100
    _write_batch = 1
    _whole_records = _tombstones = True

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: CosmosClient | None = None,
        **settings: Unpack[CosmosOptions],
    ) -> None:
        super().__init__(url, **cast("BackendOptions", settings))
        self._shareable = client is None
        self._rb_container = Container(self, client)

    def _close(self) -> None:
        self._rb_container.close()

    def _server_risks(self, as_cache: bool) -> list[str]:
        return self._rb_container.risks()

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        status = _status(exc)
        return (
            self._is_connection_error(exc)
            or status[0] in _TRANSIENT
            or status in _TRANSIENT_PAIRS
            or (status[0] == 403 and self.settings.store.get("retry_forbidden", False))
        )

    def retry_after(self, exc: Exception) -> float | None:
        if isinstance(exc, CosmosHttpResponseError):
            with suppress(ValueError):
                return parsing.number(exc.headers.get("x-ms-retry-after-ms")) / 1000
        return None

    def _may_have_landed(self, exc: Exception) -> bool:
        # The class alone does not tell: a reply that stalls half way is a ServiceRequestError too.
        never_sent = isinstance(exc, ServiceRequestError) and "Failed to establish" in str(exc)
        return not never_sent and _status(exc)[0] not in _TURNED_AWAY

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        return list(map(self._rb_container.write, changes))

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self._rb_container.read(task_ids)

    def _delete(self, task_ids: Sequence[str]) -> None:
        self._rb_container.delete(task_ids)

    def _server_time(self, task_id: str) -> tuple[int, int] | None:
        return self._rb_container.time()

    def _list(self, query: Query) -> list[Record]:
        return self._rb_container.newest(query)

    def _workflow(self, root_id: str) -> list[str]:
        return self._rb_container.workflow(root_id)

    def _count(self) -> dict[str, int]:
        return self._rb_container.count()

    def _open_schema(self) -> Schema:
        return self._rb_container

"""Which of Cosmos DB's errors are transient, and the primitives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, ClassVar, Unpack, cast

from azure.core import MatchConditions
from azure.core.exceptions import IncompleteReadError, ServiceRequestError, ServiceResponseError
from azure.cosmos import ContainerProxy, CosmosClient
from azure.cosmos.exceptions import CosmosClientTimeoutError, CosmosHttpResponseError

from result_backends._config import parsing
from result_backends._engine.describing import error_text
from result_backends._engine.store import Extras
from result_backends._model import READY_STATES, Change, Query, Record, position
from result_backends._runtime import deadline
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ResultTooLarge, too_large
from result_backends.settings import BackendOptions, CosmosOptions, Reader
from result_backends.stores._shared.naming import escape, escape_all, table_name, unescape
from result_backends.stores._shared.options import driver_options
from result_backends.stores.cosmos import account, consistency, items, transport
from result_backends.stores.cosmos.items import Item
from result_backends.urls import URL

_TRANSIENT = frozenset({408, 410, 429, 449, 503})
# With a substatus: the write region has moved; the region is gone; this replica lags.
_TRANSIENT_PAIRS = frozenset({(403, 3), (403, 1008), (404, 1002)})
_TURNED_AWAY = frozenset({400, 401, 403, 404, 413, 429, 449})
# A 404 with a substatus is about the container or the replica, not the item.
_MISSING = (404, 0)
_LOST_RACE = frozenset({409, 412})
_NO_ETAG = '"00000000-0000-0000-0000-000000000000"'
_LIVE = "(NOT IS_DEFINED(c.evict_at) OR c.evict_at > @now)"
#: Up to this size, sending a record on the chance that its id is new is cheaper than asking.
_LARGEST_BLIND_CREATE = 4096
#: Seconds by which this machine's clock may be ahead of the server's, which sets ``_ts``.
_SKEW = 60
_COUNT_PAGE = 10_000


def _status(exc: BaseException) -> tuple[int | None, int]:
    if isinstance(exc, CosmosHttpResponseError):
        return exc.status_code, exc.sub_status or 0
    return None, 0


@error_text.register(CosmosHttpResponseError)
def _with_status(error: CosmosHttpResponseError, namespace: str) -> str:
    # The SDK leaves the status out of its message when the reply has one of its own.
    status = f"status {error.status_code}, " if error.status_code else ""
    return f"{status}{type(error).__name__}: {error}"


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except CosmosHttpResponseError as exc:
        if _status(exc) != _MISSING:
            raise


def _get(container: ContainerProxy, key: str) -> Item | None:
    with _unless_missing():
        return container.read_item(key, partition_key=key)
    return None


def _put(container: ContainerProxy, item: dict[str, Any], etag: str | None) -> bool:
    """Create the item, or replace that version of it. False if another writer came first."""
    try:
        if etag is None:
            container.create_item(item)
        else:
            unchanged = MatchConditions.IfNotModified
            container.replace_item(item["id"], item, etag=etag, match_condition=unchanged)
    except CosmosHttpResponseError as exc:
        if exc.status_code in _LOST_RACE or (etag and _status(exc) == _MISSING):
            return False
        raise
    return True


def _select(container: ContainerProxy, sql: str, page: int = 1000, **values: Any) -> Iterable[Any]:
    values["now"] = items.milliseconds()
    parameters: list[dict[str, object]] = [
        {"name": f"@{name}", "value": value} for name, value in values.items() if f"@{name}" in sql
    ]
    return container.query_items(
        sql, parameters=parameters, enable_cross_partition_query=True, max_item_count=page
    )


def _then_raising(records: Iterable[Record], error: Exception) -> Iterator[Record]:
    """The pages that came before one was throttled. The engine then asks only for the rest."""
    yield from records
    raise error


def _too_large(record: Record) -> ResultTooLarge:
    limit = "Cosmos DB accepts just under 1.5 MiB. Set compression or use another store."
    return too_large(record.task_id, len(record.payload), limit)


class CosmosBackend(Backend):
    """With a ready ``client``, the URL may still name the database: ``cosmos:///jobs``."""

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
    # Small, so that a throttled attempt has little to repeat.
    _read_batch = 100
    _write_batch = 1

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: CosmosClient | None = None,
        **settings: Unpack[CosmosOptions],
    ) -> None:
        super().__init__(url, **cast("BackendOptions", settings))
        self._shareable = client is None
        database = account.database_name(self.url)
        name = table_name(self.settings.namespace, "tasks")
        options = driver_options(self, account.OPTIONS if client is None else ())
        tls = self.settings.store.get("tls", True)
        arguments = {} if client else account.client_arguments(self.url, tls, options)
        self.__client = PerProcess(
            lambda: account.connect(arguments, self.settings.attempt_timeout)
        )

        def connected() -> CosmosClient:
            return client or self.__client.get()

        def risks() -> list[str]:
            """Ask again, since the account may have been changed after its first use."""
            with self.__attempt():
                return consistency.risks(connected())

        self.__extras__ = Extras(risks=risks)
        self.__container = PerProcess(
            lambda: account.open_container(connected(), database, name, self.settings.create_schema)
        )

    def _close(self) -> None:
        self.__container.pop()
        if client := self.__client.pop():
            client.close()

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

    @contextmanager
    def __attempt(self) -> Iterator[ContainerProxy]:
        with transport.attempt(deadline.start(self.settings.attempt_timeout)):
            yield self.__container.get()

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        accepted = []
        for change in changes:
            if len(change.record.payload) > items.LARGEST_PAYLOAD:
                raise _too_large(change.record)
            try:
                with self.__attempt() as container:
                    accepted.append(self.__swap(container, change))
            except CosmosHttpResponseError as exc:
                if exc.status_code == 413:
                    raise _too_large(change.record) from exc
                raise
        return accepted

    def __swap(self, container: ContainerProxy, change: Change) -> bool:
        task_id = change.record.task_id
        key = items.item_id(task_id)
        # A read may come from a replica that lags, and a refusal must not rest on it. So start
        # with a write, if need be one that cannot succeed: its answer brings a session token
        # that holds the next read to the present.
        if not change.create or len(change.record.payload) > _LARGEST_BLIND_CREATE:
            _put(container, {"id": key}, _NO_ETAG)
        elif _put(container, items.to_item(change.record, change.ttl), None):
            return True
        while True:
            old = _get(container, key)
            record = change.apply(
                items.to_record(old, task_id) if old and items.alive(old) else None
            )
            if record is None:
                return False
            if _put(container, items.to_item(record, change.ttl), old["_etag"] if old else None):
                return True
            if deadline.left() < 0:
                raise TimeoutError(f"lost every race to write {task_id!r}")

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        ids = {items.item_id(task_id): task_id for task_id in task_ids}
        records: list[Record] = []
        try:
            with self.__attempt() as container:
                sql = "SELECT * FROM c WHERE ARRAY_CONTAINS(@ids, c.id)"
                one = len(ids) == 1
                for item in [_get(container, *ids)] if one else _select(container, sql, ids=[*ids]):
                    if item and items.alive(item):
                        records.append(items.to_record(item, ids[item["id"]]))
        except CosmosHttpResponseError as exc:
            if not records:
                raise
            return _then_raising(records, exc)
        return records

    def _delete(self, task_ids: Sequence[str]) -> None:
        with self.__attempt() as container:
            for key in map(items.item_id, task_ids):
                with _unless_missing():
                    container.delete_item(key, partition_key=key)

    def _list(self, query: Query) -> list[Record]:
        values: dict[str, Any] = {
            "state": query.state and escape(query.state),
            "name": query.name and escape(query.name),
            "since": query.since or 0,
            "until": query.until,
            "last": query.below and query.below[0],
        }
        tests = {
            "state": "c.state =",
            "name": "c.name =",
            "since": "c.created_at >=",
            "until": "c.created_at <",
            "last": "c.created_at <=",
        }
        where = [f"{tests[name]} @{name}" for name, value in values.items() if value is not None]
        if query.states:
            values["states"] = escape_all(query.states)
            where.append("ARRAY_CONTAINS(@states, c.state)")
        sql = f"SELECT * FROM c WHERE {' AND '.join([*where, _LIVE])} ORDER BY c.created_at DESC"
        # Equal times are put in order here, which spares every write a composite index.
        records: list[Record] = []
        with self.__attempt() as container:
            for item in _select(container, sql, query.limit + 2, **values):
                if len(records) >= query.limit and item["created_at"] < records[-1].created_at:
                    break
                record = items.to_record(item, item["id"])._replace(created_at=item["created_at"])
                if query.matches(record):
                    records.append(record)
        return sorted(records, key=position, reverse=True)[: query.limit]

    def _count(self) -> dict[str, int]:
        """Have the server count the tasks that ended earlier, and count the rest in one pass.

        The SDK cannot GROUP BY across partitions, and between two queries a task can change state.
        """
        ready, before = sorted(READY_STATES), items.milliseconds() // 1000 - _SKEW
        earlier = f"c.state = @state AND c._ts < @before AND {_LIVE}"
        rest = f"(c._ts >= @before OR NOT ARRAY_CONTAINS(@ready, c.state)) AND {_LIVE}"
        counts = Counter[str]()
        for state in ready:
            with self.__attempt() as container:
                sql = f"SELECT VALUE COUNT(1) FROM c WHERE {earlier}"
                counts[state] = sum(_select(container, sql, state=state, before=before))
        with self.__attempt() as container:
            sql = f"SELECT VALUE c.state FROM c WHERE {rest}"
            states = iter(_select(container, sql, _COUNT_PAGE, ready=ready, before=before))
        while True:
            with self.__attempt():  # each page has the time of a whole attempt
                page = list(islice(states, _COUNT_PAGE))
            if not page:
                return dict(+counts)
            counts.update(map(unescape, page))

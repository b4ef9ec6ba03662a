"""``Container``: one backend's container, and each attempt at reading or writing it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from itertools import islice
from typing import Any

from azure.core import MatchConditions
from azure.cosmos import ContainerProxy, CosmosClient
from azure.cosmos.exceptions import CosmosHttpResponseError

from result_backends._model import READY_STATES, Change, Query, Record, position
from result_backends._runtime import deadline
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ResultTooLarge, too_large
from result_backends.stores._shared.naming import escape, escape_all, table_name, unescape
from result_backends.stores._shared.options import driver_options
from result_backends.stores.cosmos import account, consistency, items, transport
from result_backends.stores.cosmos.items import Item

_LOST_RACE = frozenset({409, 412})
_NO_ETAG = '"00000000-0000-0000-0000-000000000000"'
#: An emulator may not know the function, and a user who writes may have no right to query.
_NO_SUCH_QUERY = frozenset({400, 403})
_LIVE = "(NOT IS_DEFINED(c.evict_at) OR c.evict_at > @now)"
#: Up to this size, sending a record on the chance that its id is new is cheaper than asking.
_LARGEST_BLIND_CREATE = 4096
#: Seconds by which this machine's clock may be ahead of the server's, which sets ``_ts``.
_SKEW = 60
_COUNT_PAGE = 10_000
_CONVERT_BATCH = 50


class Container:
    """Opens a backend's container on first use, and implements its hooks and its ``Schema``."""

    def __init__(self, backend: Backend, ready_client: CosmosClient | None) -> None:
        self._backend = backend
        self._ready_client = ready_client
        self._database = account.database_name(backend.url)
        self._name = table_name(backend.settings.namespace, "tasks")
        options = driver_options(backend, () if ready_client else account.OPTIONS)
        tls = backend.settings.store.get("tls", True)
        arguments = {} if ready_client else account.client_arguments(backend.url, tls, options)
        self._own_client = PerProcess(
            lambda: account.connect(arguments, backend.settings.attempt_timeout)
        )
        self._proxy = PerProcess(self._open)

    def _client(self) -> CosmosClient:
        return self._ready_client or self._own_client.get()

    def _open(self) -> ContainerProxy:
        create = self._backend.settings.create_schema
        return account.open_container(self._client(), self._database, self._name, create)

    @contextmanager
    def attempt(self) -> Iterator[ContainerProxy]:
        """Give the SDK's container, for requests that together have the time of one attempt."""
        with transport.attempt(deadline.start(self._backend.settings.attempt_timeout)):
            yield self._proxy.get()

    def close(self) -> None:
        """Close this process's client, unless it is a ready one."""
        self._proxy.pop()
        if client := self._own_client.pop():
            client.close()

    def risks(self) -> list[str]:
        """Read the account again, since it may have been changed after its first use."""
        with self.attempt():
            return consistency.risks(self._client())

    def write(self, change: Change) -> bool:
        """Apply a change, and return whether it was accepted."""
        if len(change.record.payload) > items.LARGEST_PAYLOAD:
            raise _too_large(change.record)
        try:
            with self.attempt() as proxy:
                return _swap(proxy, change)
        except CosmosHttpResponseError as exc:
            if exc.status_code == 413:
                raise _too_large(change.record) from exc
            raise

    def read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """Return the live records among these ids."""
        ids = {items.item_id(task_id): task_id for task_id in task_ids}
        sql = "SELECT * FROM c WHERE ARRAY_CONTAINS(@ids, c.id)"
        records: list[Record] = []
        try:
            with self.attempt() as proxy:
                found = [_get(proxy, *ids)] if len(ids) == 1 else _select(proxy, sql, ids=[*ids])
                for item in found:
                    if item and items.is_live(item):
                        records.append(items.to_record(item, ids[item["id"]]))
        except CosmosHttpResponseError as exc:
            if not records:
                raise
            return _then_raising(records, exc)
        return records

    def delete(self, task_ids: Sequence[str]) -> None:
        """Remove these records, if there are any."""
        with self.attempt() as proxy:
            for key in map(items.item_id, task_ids):
                with _unless_missing():
                    proxy.delete_item(key, partition_key=key)

    def time(self) -> tuple[int, int] | None:
        """Return the bounds of the server's time, which a query gives in milliseconds."""
        try:
            with self.attempt() as proxy:
                now = next(iter(_select(proxy, "SELECT VALUE GetCurrentTimestamp()")), None)
        except CosmosHttpResponseError as exc:
            if exc.status_code not in _NO_SUCH_QUERY:
                raise
            return _bounds_of(exc.headers.get("Date"))
        return now and (now * 1000, (now + 1) * 1000)

    def newest(self, query: Query) -> list[Record]:
        """Return the first ``query.limit`` live records that match, newest first."""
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
        with self.attempt() as proxy:
            for item in _select(proxy, sql, query.limit + 2, **values):
                if len(records) >= query.limit and item["created_at"] < records[-1].created_at:
                    break
                record = items.to_record(item, item["id"])._replace(created_at=item["created_at"])
                if query.matches(record):
                    records.append(record)
        return sorted(records, key=position, reverse=True)[: query.limit]

    def workflow(self, root_id: str) -> list[str]:
        """Return the ids of the items with this root. Without an index for it, the server scans."""
        sql = "SELECT VALUE c.task_id FROM c WHERE c.root_id = @root"
        with self.attempt() as proxy:
            return list(map(unescape, _select(proxy, sql, may_scan=True, root=escape(root_id))))

    def count(self) -> dict[str, int]:
        """Have the server count the tasks that ended earlier, and count the rest in one pass.

        The SDK cannot GROUP BY across partitions, and between two queries a task can change state.
        """
        ready, before = sorted(READY_STATES), items.milliseconds() // 1000 - _SKEW
        earlier = f"c.state = @state AND c._ts < @before AND {_LIVE}"
        rest = f"(c._ts >= @before OR NOT ARRAY_CONTAINS(@ready, c.state)) AND {_LIVE}"
        counts = Counter[str]()
        for state in ready:
            with self.attempt() as proxy:
                sql = f"SELECT VALUE COUNT(1) FROM c WHERE {earlier}"
                counts[state] = sum(_select(proxy, sql, state=state, before=before))
        with self.attempt() as proxy:
            sql = f"SELECT VALUE c.state FROM c WHERE {rest}"
            states = iter(_select(proxy, sql, _COUNT_PAGE, ready=ready, before=before))
        while True:
            with self.attempt():  # each page has the time of a whole attempt
                page = list(islice(states, _COUNT_PAGE))
            if not page:
                return dict(+counts)
            counts.update(map(unescape, page))

    def migrate(self, apply: bool) -> list[str]:
        """Create any missing container, if ``apply``. There are no statements to return."""
        if apply:
            with self.attempt():
                pass
        return []

    def convert(self, cursor: str | None) -> tuple[int, str | None]:
        """Convert the old items in the batch after the id ``cursor``. Return their number too."""
        sql = f"SELECT * FROM c WHERE c.id > @after AND {_LIVE} ORDER BY c.id"
        with self.attempt() as proxy:
            found = _select(proxy, sql, _CONVERT_BATCH, after=cursor or "")
            batch = list(islice(found, _CONVERT_BATCH))
        count = 0
        for old in batch:
            if new := items.converted(old):
                with self.attempt() as proxy:
                    count += _put(proxy, new, old["_etag"])
        return count, batch[-1]["id"] if len(batch) == _CONVERT_BATCH else None


def _swap(proxy: ContainerProxy, change: Change) -> bool:
    """Decide here, and write only if the item is still the one that was read."""
    task_id = change.record.task_id
    key = items.item_id(task_id)
    # A read may come from a replica that lags, and a refusal must not rest on it. So start with a
    # write, if need be one that cannot succeed: its answer brings a session token that holds the
    # next read to the present.
    if not change.create or len(change.record.payload) > _LARGEST_BLIND_CREATE:
        _put(proxy, {"id": key}, _NO_ETAG)
    elif _put(proxy, items.to_item(change.record, change.ttl), None):
        return True
    while True:
        old = _get(proxy, key)
        record = change.apply(items.to_record(old, task_id) if old and items.is_live(old) else None)
        if record is None:
            return False
        if _put(proxy, items.to_item(record, change.ttl), old and old["_etag"]):
            return True
        if deadline.left() < 0:
            raise TimeoutError(f"lost every race to write {task_id!r}")


def _put(proxy: ContainerProxy, item: dict[str, Any], etag: Any) -> bool:
    """Create an item, or replace one version of it. Return False on losing a race."""
    key, unchanged = item["id"], MatchConditions.IfNotModified
    try:
        if etag is None:
            proxy.create_item(item)
        else:
            proxy.replace_item(key, item, etag=etag, match_condition=unchanged)
    except CosmosHttpResponseError as exc:
        if exc.status_code in _LOST_RACE or (etag and _is_missing(exc)):
            return False
        raise
    return True


def _is_missing(exc: CosmosHttpResponseError) -> bool:
    # A 404 with a substatus is about the container or the replica, not the item.
    return exc.status_code == 404 and not exc.sub_status


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except CosmosHttpResponseError as exc:
        if not _is_missing(exc):
            raise


def _get(proxy: ContainerProxy, key: str) -> Item | None:
    with _unless_missing():
        return proxy.read_item(key, partition_key=key)
    return None


def _select(
    proxy: ContainerProxy, sql: str, page: int = 1000, may_scan: bool | None = None, **values: Any
) -> Iterable[Any]:
    values["now"] = items.milliseconds()
    parameters: list[dict[str, object]] = [
        {"name": f"@{name}", "value": value} for name, value in values.items() if f"@{name}" in sql
    ]
    return proxy.query_items(
        sql,
        parameters=parameters,
        enable_cross_partition_query=True,
        max_item_count=page,
        enable_scan_in_query=may_scan,
    )


def _bounds_of(date: str | None) -> tuple[int, int] | None:
    """Return the bounds of the time that an answer's header gives in whole seconds."""
    if date is None:
        return None
    seconds = round(parsedate_to_datetime(date).timestamp())
    return seconds * 10**6, (seconds + 2) * 10**6  # a server may reuse a date for a second


def _then_raising(records: Iterable[Record], error: Exception) -> Iterator[Record]:
    """Yield what was read before an error, and raise that. The engine then asks for the rest."""
    yield from records
    raise error


def _too_large(record: Record) -> ResultTooLarge:
    limit = "Cosmos DB accepts just under 1.5 MiB. Set compression or use another store."
    return too_large(record.task_id, len(record.payload), limit)

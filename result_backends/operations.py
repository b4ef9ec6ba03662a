"""The path from a call to a primitive: validate, encode, batch, retry, wrap errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from result_backends import parsing
from result_backends.batches import read_batches, write_batches
from result_backends.calls import Call
from result_backends.errors import BackendError, BackendGetMetaError, BackendStoreError
from result_backends.meta import DEFAULT, Expires, TaskMeta
from result_backends.records import (
    LONGEST_ID,
    PENDING,
    Change,
    Record,
    check_id,
    check_state,
    check_text,
    new_record,
)
from result_backends.retry.loop import retry_over_time
from result_backends.store import Store
from result_backends.urls import URL

T = TypeVar("T")


def check_ids(task_ids: Iterable[str]) -> list[str]:
    """The distinct ids, in order."""
    if isinstance(task_ids, str | bytes):
        raise TypeError("expected a list of task ids, not one string; wrap it in a list")
    ids = list(task_ids)
    # The same test as check_id's, without a Python call for each id.
    if set(map(type, ids)) != {str} or not all(ids) or max(map(len, ids)) > LONGEST_ID:
        ids = list(map(check_id, ids))
    return list(dict.fromkeys(ids))


def check_states(states: str | Iterable[str]) -> frozenset[str]:
    return frozenset(map(check_state, [states] if isinstance(states, str) else states))


class Operations(Store):
    def __init__(self, url: str | URL | None = None, **settings: Any) -> None:
        super().__init__(url, **settings)
        self._codec = self.settings.codec()

    def ensure(self, fun: Callable[..., T], args: Sequence[Any] = (), **policy: Any) -> T:
        """Call ``fun(*args)`` under this backend's retry settings, and re-raise on giving up.

        ``policy`` overrides any of those settings, such as ``max_retries``, for this call.
        """
        call = policy.pop("_call", None) or Call(self, "ensure", policy)
        return retry_over_time(fun, args, call, self._sleep)

    def _run(self, operation: str | Call, fun: Callable[..., T], *args: Any) -> T:
        """One step with retries, whose driver's error becomes a ``BackendError``."""
        call = Call(self, operation) if isinstance(operation, str) else operation
        try:
            result = self.ensure(fun, args, _call=call)
        except Exception as exc:
            raise call.failure(exc)  # noqa: B904 (failure() sets the cause)
        call.finished()
        return result

    def _prepare(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
    ) -> Change:
        """Check and encode one write. Does no I/O."""
        task_id, state = check_id(task_id), check_state(state)
        name = None if name in (None, "") else check_text("a name", name, LONGEST_ID)
        if not (traceback is None or isinstance(traceback, str)):
            raise TypeError(f"a traceback is a string, not {type(traceback).__name__}")
        if extra is not None:
            if not isinstance(extra, Mapping):
                raise TypeError(f"extra is a dict, not {type(extra).__name__}")
            extra = dict(extra)
        try:
            ttl = self.settings.expires if expires is DEFAULT else parsing.lifetime(expires)
        except ValueError as exc:
            raise ValueError(f"bad value for expires: {exc}") from None
        payload = self._codec.encode(task_id, result, traceback, extra)
        record = new_record(task_id, state, payload, ttl, name)
        if if_state is None:
            return Change(
                record, ttl, self.settings.final_states, frozenset() if if_absent else None
            )
        if if_absent:
            raise ValueError("pass if_absent or if_state, not both")
        only = check_states(if_state)
        # An unknown id reads as PENDING, so it meets that condition too.
        return Change(record, ttl, self.settings.final_states, only, PENDING in only)

    def _attempt_write(self, changes: Sequence[Change], call: Call) -> Sequence[bool]:
        accepted = self._write(changes)
        if not (call.failures or call.in_doubt) or all(accepted):
            return accepted
        # An earlier attempt may have landed and lost its reply, and so be what refused this one.
        records = [change.record for change in changes]
        stored = self._read_for_certain(
            [record.task_id for record, ok in zip(records, accepted, strict=True) if not ok]
        )
        tokens = {token for r in stored for token in (r.first_token, r.token)}
        return [ok or record.token in tokens for record, ok in zip(records, accepted, strict=True)]

    def _read_for_certain(self, task_ids: Sequence[str]) -> Iterable[Record]:
        """``_read``, past any cache."""
        return self._read(task_ids)

    def _attempt_read(self, task_ids: Sequence[str]) -> dict[str, Record]:
        return {record.task_id: record for record in self._read(task_ids)}

    def _commit_one(self, change: Change, call: Call) -> bool:
        try:
            (accepted,) = self.ensure(self._attempt_write, ([change], call), _call=call)
        except Exception as exc:
            record = change.record
            raise call.failure(exc, BackendStoreError, record.task_id, record.state)  # noqa: B904
        call.finished(refused=int(not accepted))
        return accepted

    def _commit(self, changes: Sequence[Change], call: Call) -> list[bool]:
        outcomes: list[Any] = [None] * len(changes)
        for indexes in write_batches(self, changes):
            batch = [changes[index] for index in indexes]
            call.failures, call.in_doubt = 0, False
            try:
                accepted = self.ensure(self._attempt_write, (batch, call), _call=call)
            except Exception as exc:
                call.in_doubt |= len(batch) > 1  # a store may get part of the way through a batch
                record = batch[0].record
                error = call.failure(exc, BackendStoreError, record.task_id, record.state)
                if isinstance(error, BackendError):
                    error.outcomes = outcomes
                raise error  # noqa: B904
            for index, ok in zip(indexes, accepted, strict=True):
                outcomes[index] = ok
        call.finished(refused=outcomes.count(False))
        return outcomes

    def _fetch_one(self, task_id: str, call: Call) -> Record | None:
        try:
            found = self.ensure(self._attempt_read, ([task_id],), _call=call)
        except Exception as exc:
            raise call.failure(exc, BackendGetMetaError, task_id)  # noqa: B904
        self._finish_read(call, found.values())
        return found.get(task_id)

    def _fetch(self, task_ids: Sequence[str], call: Call) -> dict[str, Record]:
        found: dict[str, Record] = {}
        done: list[str] = []
        for batch in read_batches(self, task_ids):
            call.failures = 0
            try:
                found.update(self.ensure(self._attempt_read, (batch,), _call=call))
            except Exception as exc:
                error = call.failure(exc, BackendGetMetaError, batch[0])
                if isinstance(error, BackendError):
                    error.outcomes = self._metas(done, found)
                raise error  # noqa: B904
            done += batch
        self._finish_read(call, found.values())
        return found

    def _finish_read(self, call: Call, records: Iterable[Record]) -> None:
        if self.settings.on_event:
            call.finished(sources=Counter(record.source or self.store_name for record in records))

    def _meta(self, task_id: str, record: Record | None) -> TaskMeta:
        return TaskMeta(task_id, record, self._codec, self.store_name)

    def _metas(self, task_ids: Iterable[str], found: Mapping[str, Record]) -> dict[str, TaskMeta]:
        codec, source, get = self._codec, self.store_name, found.get
        return {task_id: TaskMeta(task_id, get(task_id), codec, source) for task_id in task_ids}

"""The types that callers hand to a backend and get back from it."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Final, Literal, NamedTuple, TypeVar, cast, overload

from result_backends._model import (
    FAILURE,
    FIRST_OPTIONAL,
    PENDING,
    READY_STATES,
    REVOKED,
    SUCCESS,
    Record,
    TaskId,
    root_of,
    run_start,
)
from result_backends.codec.fields import with_payload_fields
from result_backends.codec.jsonable import jsonable
from result_backends.codec.masking import Masker, masked_arguments
from result_backends.codec.payload import Codec
from result_backends.errors import DecodeError, NotReady, RemoteError, TaskRevoked

T = TypeVar("T")

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class _Default(enum.Enum):
    DEFAULT = "the backend's setting"


DEFAULT: Final = _Default.DEFAULT
Duration = float | timedelta | str
#: A time, or an age.
Moment = date | Duration
Expires = Duration | None | Literal[_Default.DEFAULT]


@dataclass(frozen=True)
class Write:
    """The arguments of one ``store_result``, for ``store_many``."""

    task_id: TaskId
    result: Any
    state: str
    traceback: str | None = None
    _: KW_ONLY
    name: str | None = None
    extra: Mapping[str, Any] | None = None
    expires: Expires = DEFAULT
    if_absent: bool = False
    if_state: str | Iterable[str] | None = None
    tags: str | Iterable[str] | None = None


class _RemoteTraceback(Exception):
    """Shows the worker's traceback above the caller's."""


def time_of(microseconds: int, epoch: datetime = EPOCH) -> datetime:
    try:
        return epoch + microseconds * _MICROSECOND
    except OverflowError:
        raise DecodeError(f"the record is damaged: {microseconds} is not a time") from None


def _moment(microseconds: int | None) -> datetime | None:
    return None if microseconds is None else time_of(microseconds)


class TaskMeta:
    """A task's state as it was read. Read-only; times are aware UTC.

    ``result``, ``traceback`` and ``extra`` are decoded on first use and may raise
    ``DecodeError``; the other fields never do.
    """

    __slots__ = ("_codec", "_details", "_record", "_result", "_source", "_task_id")

    _FIELDS = (
        *("task_id", "status", "result", "traceback", "name", "extra", "created_at"),
        *("started_at", "updated_at", "date_done", "expires_at", "exists", "ready", "source"),
        *("tags", "worker", "queue", "attempt", "error_type", "run_started_at"),
        *("root_id", "parent_id"),
    )

    def __init__(self, task_id: str, record: Record | None, codec: Codec, source: str) -> None:
        self._task_id = task_id
        self._record = record
        self._codec = codec
        self._source = source
        self._result: Any = DEFAULT
        self._details: tuple[str | None, dict[str, Any]] | None = None

    @property
    def task_id(self) -> str:
        """The id that was asked for."""
        return self._task_id

    @property
    def status(self) -> str:
        """The state. An unknown or expired id is PENDING."""
        return self._record.state if self._record else PENDING

    @property
    def exists(self) -> bool:
        """Return whether the id is stored, even as PENDING.

        It is False for an unknown or expired one.
        """
        return self._record is not None

    @property
    def ready(self) -> bool:
        """Return whether the state is SUCCESS, FAILURE or REVOKED."""
        return self.status in READY_STATES

    @property
    def result(self) -> Any:
        """The stored value or exception."""
        if self._result is DEFAULT:
            record = self._record
            self._result = record and self._codec.result(self._task_id, record.payload)
        return self._result

    @property
    def traceback(self) -> str | None:
        """The traceback that was stored with the last write, if any."""
        return self._read_details()[0]

    @property
    def extra(self) -> dict[str, Any]:
        """The ``extra`` of the last write."""
        return self._read_details()[1]

    def _read_details(self) -> tuple[str | None, dict[str, Any]]:
        if self._details is None:
            record = self._record
            self._details = (
                self._codec.details(self._task_id, record.payload) if record else (None, {})
            )
        return self._details

    @property
    def name(self) -> str | None:
        """The last name that any write gave."""
        return self._record.name if self._record else None

    @property
    def tags(self) -> list[str]:
        """The last tags that any write gave."""
        return list(record.tags or ()) if (record := self._record) else []

    def _field(self, name: str) -> Any:
        """Return one of the fields that a payload shows where a store has not kept them."""
        return self._record and getattr(with_payload_fields(self._record, self._codec), name)

    @property
    def worker(self) -> str | None:
        """Who ran the task, if its last write said."""
        return cast("str | None", self._field("worker"))

    @property
    def queue(self) -> str | None:
        """The queue that the task came from, if its last write said."""
        return cast("str | None", self._field("queue"))

    @property
    def attempt(self) -> int | None:
        """The number of the try, from 1, if its last write said."""
        return cast("int | None", self._field("attempt"))

    @property
    def error_type(self) -> str | None:
        """Return the name of a FAILURE's class of error, such as ``"KeyError"``."""
        return cast("str | None", self._field("error_type"))

    @property
    def root_id(self) -> str | None:
        """Return the id of the first task of this one's workflow, which may be its own."""
        return root_of(record) if (record := self._record) else None

    @property
    def parent_id(self) -> str | None:
        """Return the id of the task that sent this one, or that it follows, if there is one."""
        return record.parent_id if (record := self._record) else None

    @property
    def created_at(self) -> datetime | None:
        """Return when the record was first written."""
        return _moment(record.created_at) if (record := self._record) else None

    @property
    def started_at(self) -> datetime | None:
        """Return when STARTED was first stored."""
        return _moment(record.started_at) if (record := self._record) else None

    @property
    def run_started_at(self) -> datetime | None:
        """Return when the last run started, which a retry or a rerun moves on."""
        return _moment(run_start(record)) if (record := self._record) else None

    @property
    def updated_at(self) -> datetime | None:
        """Return when the record was last written."""
        return _moment(record.updated_at) if (record := self._record) else None

    @property
    def date_done(self) -> datetime | None:
        """Return when the task became ready, or None if it has not."""
        return self.updated_at if self.ready else None

    @property
    def expires_at(self) -> datetime | None:
        """Return when the record ends, or None if it is kept for ever."""
        return _moment(record.expires_at) if (record := self._record) else None

    @property
    def source(self) -> str | None:
        """The store that held the record, such as ``"redis"``."""
        return (record.source or self._source) if (record := self._record) else None

    @overload
    def unwrap(self, kind: type[T], /) -> T: ...
    @overload
    def unwrap(self, kind: Any = DEFAULT, /) -> Any: ...
    def unwrap(self, kind: Any = DEFAULT, /) -> Any:
        """Return the task's value, or raise its error, ``TaskRevoked`` or ``NotReady``.

        Given a class or any annotation, it validates the value into that, with Pydantic, and
        raises ``DecodeError`` if it does not fit, or would not be the value that was stored.
        """
        status = self.status
        if status == SUCCESS:
            if kind is DEFAULT or not self._record:
                return self.result
            return self._codec.result_as(self._task_id, self._record.payload, kind)
        if status == REVOKED:
            reason = f": {self.result}" if self.result else ""
            raise TaskRevoked(f"task {self._task_id!r} was revoked{reason}")
        if status != FAILURE:
            where = f"is {status}" if self.exists else "is unknown or has expired"
            raise NotReady(f"task {self._task_id!r} {where}")
        error = self.result
        if not isinstance(error, BaseException):
            error = RemoteError(FAILURE, "" if error is None else str(error))
        cause = _RemoteTraceback("\n" + self.traceback.rstrip()) if self.traceback else None
        raise error.with_traceback(None) from cause

    def to_dict(self) -> dict[str, Any]:
        """Return every field by its name. Raises ``DecodeError`` if one cannot be decoded."""
        return {field: getattr(self, field) for field in self._FIELDS}

    def to_json(self) -> str:
        """Return every field as the text of one JSON object. This works for any record.

        Times become ISO 8601, bytes base64, and an exception its ``type``, ``module`` and
        ``message``. What cannot be decoded is null, and ``decode_error`` says why.
        """
        return json.dumps(jsonable(decoded(self)), allow_nan=False)

    def __getitem__(self, key: str) -> Any:
        if key not in self._FIELDS:
            raise KeyError(key)
        return getattr(self, key)

    def keys(self) -> tuple[str, ...]:
        """Return the names of the fields."""
        return self._FIELDS

    def __iter__(self) -> Iterator[str]:
        return iter(self._FIELDS)

    def __contains__(self, key: object) -> bool:
        return key in self._FIELDS

    def get(self, key: str, default: Any = None) -> Any:
        """Return the field of that name, or ``default`` if there is no such field."""
        return getattr(self, key) if key in self else default

    def _identity(self) -> tuple[Any, ...]:
        return self._task_id, (record := self._record) and record[: FIRST_OPTIONAL - 1]

    def __eq__(self, other: object) -> bool:
        """Return whether both show the same write to the same id."""
        return isinstance(other, TaskMeta) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskMeta, (self._task_id, self._record, self._codec, self._source)

    def __repr__(self) -> str:
        return f"<TaskMeta {self._task_id!r} {self.status!r}{'' if self.exists else ' (absent)'}>"


def parts_of(meta: TaskMeta) -> tuple[str, Record | None, Codec, str]:
    """Return the arguments that the meta was made from."""
    return cast("tuple[str, Record | None, Codec, str]", meta.__reduce__()[1])


def decoded(meta: TaskMeta) -> dict[str, Any]:
    """Return every field for showing, with the credentials in a failure and in arguments masked.

    What this process cannot decode is None, and ``decode_error`` says why.
    """
    fields: dict[str, Any] = {}
    problem = None
    task_id, record, codec, source = parts_of(meta)
    for name in meta:
        try:
            fields[name] = meta[name]
        except DecodeError as exc:
            fields[name], problem = None, problem or str(exc)
            with suppress(DecodeError):
                shown = TaskMeta(task_id, record, codec.lenient(), source)[name]
                # A value would be mistaken for the task's own. The rest is only for people.
                if name != "result" or isinstance(shown, BaseException):
                    fields[name] = shown
    fields["extra"] = fields["extra"] and masked_arguments(fields["extra"])
    result, traceback = fields["result"], fields["traceback"]
    is_data = meta.status == FAILURE and not isinstance(result, BaseException)
    if traceback or is_data:
        masker = Masker([result, traceback], ())
        fields["traceback"] = traceback and masker.text(traceback)
        try:
            fields["result"] = masker.value(result) if is_data else result
        except RecursionError:
            fields["result"], problem = None, f"the failure of {task_id!r} is too deep to show"
    return {**fields, "decode_error": problem}


class Entry(NamedTuple):
    """One entry of a task's journal."""

    #: Its place, from 1. A gap means that ``journal_limit`` has dropped entries, or old progress.
    seq: int
    #: By its writer's clock, in UTC.
    at: datetime
    #: ``"item"`` from ``emit``, or ``"state"`` from a write under the setting ``history``.
    kind: Literal["item", "state"]
    #: The state that was written. None for an item.
    state: str | None
    #: The item, the progress or the error. None for a SUCCESS, whose result is in the record.
    #: A ``DecodeError`` stands in for a value that this process cannot read.
    value: Any
    #: The worker that the write names, as in ``TaskMeta.worker``, or else its ``host:pid``.
    worker: str
    #: The number of the try, from 1, where the writer knew it.
    attempt: int | None


@dataclass(frozen=True)
class Page:
    """One page of a listing. Pass ``next_cursor`` as ``cursor`` for the next; None at the end."""

    items: list[TaskMeta]
    next_cursor: str | None


@dataclass(frozen=True)
class Workflow:
    """Holds a task and all that descend from it, as they were read."""

    root_id: str
    #: In the order of sending. It is empty if the id is unknown or has expired.
    tasks: list[TaskMeta]
    #: FAILURE or REVOKED once a task is, SUCCESS once all are, PENDING until one has started, and
    #: otherwise STARTED.
    status: str
    #: The task that failed first, and not one that failed only because of it.
    first_failure: TaskMeta | None


@dataclass(frozen=True)
class Timing:
    """Tells how long some tasks took, in seconds."""

    median: float
    p95: float
    #: How many tasks these figures come from, and whether those are only a sample.
    tasks: int
    sampled: bool


@dataclass(frozen=True)
class Stats:
    """The tasks of one name that were created in one time step."""

    name: str | None
    #: The start of the step, or None if no steps were asked for.
    start: datetime | None
    #: By state. These are exact.
    counts: dict[str, int]
    #: From creation to the first start, where both were stored.
    queue_time: Timing | None
    #: From the last start to SUCCESS, where both were stored.
    run_time: Timing | None
    #: From the last start to FAILURE, where both were stored.
    failed_run_time: Timing | None = None


@dataclass(frozen=True)
class FailureGroup:
    """The failures that have one name and one class of error."""

    name: str | None
    error_type: str | None
    count: int
    #: When the first and the last of them failed.
    first: datetime
    last: datetime
    #: The id of the newest.
    example: str


@dataclass(frozen=True)
class Health:
    """The outcome of one round trip to a store."""

    status: Literal["healthy", "degraded", "unhealthy"]
    store: str
    #: Seconds that the check took.
    latency: float
    cause: str | None = None
    #: For a tiered backend, the hot and the durable tier's own reports.
    tiers: tuple[Health, ...] = ()
    #: How many results wait in this machine's spool, and the seconds since the oldest came.
    backlog: int = 0
    backlog_age: float | None = None
    #: The ways in which the server is set up to lose results, each with the setting to change.
    warnings: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        """Return whether reads and writes work."""
        return self.status != "unhealthy"

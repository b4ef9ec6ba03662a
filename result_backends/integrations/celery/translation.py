"""Our metas and errors, as Celery expects them."""

from __future__ import annotations

from base64 import b64decode
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from celery import exceptions, states
from kombu.exceptions import EncodeError as KombuEncodeError

from result_backends._model import LONGEST_ID, Record, check_id
from result_backends._model.order import END_SEQ, SENDERS_SEQ, START_SEQ
from result_backends._model.unsent import never_ran
from result_backends.codec.error_data import outline
from result_backends.codec.exceptions import loaded_class
from result_backends.codec.jsonable import jsonable
from result_backends.codec.masking import MASKED_ARGS, PREVIOUS, SEQUEL
from result_backends.codec.payload import Codec, Unverified
from result_backends.errors import (
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    DecodeError,
    EncodeError,
    RemoteError,
    WaitTimeout,
)
from result_backends.integrations._runs import tags_in
from result_backends.integrations.celery import deliveries, lineage
from result_backends.meta import EPOCH, TaskMeta, parts_of, time_of

Meta = dict[str, Any]

_MESSAGE = "args", "kwargs", "rerun", MASKED_ARGS
_NAIVE_EPOCH = EPOCH.replace(tzinfo=None)


def our_id(task_id: Any) -> str:
    """Return a task's id as a string. Celery takes bytes and UUIDs too."""
    if task_id is None:
        raise ValueError("there is no task id; was the task called directly, and not sent?")
    return check_id(task_id.decode() if isinstance(task_id, bytes) else str(task_id))


def name_of(request: Any) -> str | None:
    """Return the name of a request's task."""
    name = getattr(request, "task", None)
    return name[:LONGEST_ID] if isinstance(name, str) else None


def workflow_fields(task_id: str, root_id: Any, parent_id: Any) -> dict[str, Any]:
    """Return the fields for a task's root and parent, where those are other tasks."""
    return {
        name: other
        for name, other in (("root_id", root_id), ("parent_id", parent_id))
        if isinstance(other, str) and other != task_id and 0 < len(other) <= LONGEST_ID
    }


def fields_of(request: Any, task_id: str) -> dict[str, Any]:
    """Return the optional fields that a request gives to the record with this id."""
    fields, sent = dict[str, Any](), deliveries.Sent()
    if getattr(request, "id", None) == task_id:
        sent = deliveries.sent_of(request)
        root_id = sent.root_id or getattr(request, "root_id", None)
        if getattr(request, lineage.OPTION, None):
            _, root_id, tags, _ = lineage.of_request(request)
            fields["tags"] = tuple(tags) or None
        fields |= workflow_fields(task_id, root_id, getattr(request, "parent_id", None))
    if worker := getattr(request, "hostname", None):
        fields["worker"] = worker
        fields["queue"] = (getattr(request, "delivery_info", None) or {}).get("routing_key")
        fields["attempt"] = sent.attempts_before + int(getattr(request, "retries", 0) or 0) + 1
        # Where the headers are yet to be picked out, each is one of the request's attributes.
        own = getattr(request, "__dict__", {})
        fields["tags"] = tags_in(own.get("headers", own))
    return fields


def celery_error(error: BackendError) -> Exception:
    """Return the error of Celery's own that says the same."""
    translated: Exception
    if isinstance(error, EncodeError):
        translated = KombuEncodeError(str(error))
    elif isinstance(error, WaitTimeout):
        translated = exceptions.TimeoutError(f"The operation timed out: {error}")
    elif isinstance(error, BackendStoreError):
        translated = exceptions.BackendStoreError(
            str(error), task_id=error.task_id, state=error.state
        )
    elif isinstance(error, BackendGetMetaError | DecodeError):
        translated = exceptions.BackendGetMetaError(
            str(error), task_id=getattr(error, "task_id", "")
        )
    else:
        translated = exceptions.BackendError(str(error))
    return translated


class _Translating:
    """Turns our errors into Celery's as they leave a ``with`` block."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BackendError):
            raise celery_error(error) from error


translating = _Translating()


class _Undecodable(UserDict[str, Any]):
    """Stands for a meta, and fails only those who ask for its result."""

    def __init__(self, meta: Meta, error: DecodeError) -> None:
        super().__init__(meta)
        self.error = error

    def __missing__(self, key: str) -> Any:
        if key == "result":
            raise celery_error(self.error) from self.error
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == "result" else super().get(key, default)


def celery_result(state: str, value: Any) -> Any:
    """Return a stored value as the ``result`` of a task in that state."""
    if isinstance(value, BaseException) or state not in states.EXCEPTION_STATES:
        return value
    if state == states.REVOKED and not isinstance(value, Mapping):
        return exceptions.TaskRevokedError(value or "revoked")
    if isinstance(value, Mapping) and "exc_type" in value:
        # Tasks write this form themselves, with update_state.
        name, module = str(value["exc_type"]), str(value.get("exc_module") or "builtins")
        message = value.get("exc_message", "")
        args = tuple(message) if isinstance(message, list | tuple) else (message,)
        cls = loaded_class(module, name)
        try:
            return cls.__new__(cls, *args) if cls else RemoteError(name, " ".join(map(str, args)))
        except TypeError:
            return RemoteError(name, " ".join(map(str, args)))
    return value


def celery_meta(meta: TaskMeta) -> Meta:
    task_id, record, codec, _ = parts_of(meta)
    return meta_of_record(task_id, record, codec)


def is_senders(record: Record) -> bool:
    """Return whether this is the PENDING that a sender stored, and not the program's own."""
    # A plain write keeps the run, but not the queue.
    is_unchanged = record.token == record.first_token or record.queue is not None
    is_unchanged |= _waits_again(record)
    return (
        record.state == states.PENDING
        and bool(record.run and not record.run.attempt)
        and is_unchanged
    )


def _waits_again(record: Record) -> bool:
    """Return whether this is the PENDING of a step whose workflow has been resumed."""
    is_step = record.state == states.PENDING and never_ran(record)
    return bool(is_step and record.run and record.run.seq > END_SEQ)


def is_background(record: Record, codec: Codec) -> bool:
    """Return whether tracking wrote this record. Celery's own backends would have none."""
    if (run := record.run) is None or run.seq > END_SEQ:
        return _waits_again(record)
    if record.state == states.PENDING:
        return run.seq == SENDERS_SEQ and is_senders(record)
    if record.state == states.STARTED:  # a plain write keeps the run, but not the worker
        # The number is lower where another run's lease has since been put in the record.
        is_start = run.seq == START_SEQ or _has_no_progress(record, codec)
        return is_start and bool(run.attempt and record.worker)
    return bool(record.state == states.IGNORED) and run.seq == END_SEQ


def _has_no_progress(record: Record, codec: Codec) -> bool:
    with suppress(DecodeError, ValueError):  # an array cannot say whether it is equal
        return bool(codec.result(record.task_id, record.payload) == {})
    return False


def _before_background(record: Record, codec: Codec) -> Record | None:
    """Return the record as it would be without tracking."""
    with suppress(DecodeError, KeyError, TypeError, ValueError):
        state, payload = codec.details(record.task_id, record.payload)[1][PREVIOUS]
        return record._replace(state=state, payload=b64decode(payload))
    return None


def meta_of_record(task_id: str, record: Record | None, codec: Codec) -> Meta:
    """Return what Celery's own backend would, which knows nothing of tracking."""
    if record and record.state not in states.READY_STATES and is_background(record, codec):
        record = _before_background(record, codec)
    if record is None:
        return {"task_id": task_id, "status": states.PENDING, "result": None}
    status, payload = record.state, record.payload
    found: Meta = {
        "task_id": task_id,
        "status": status,
        "name": record.name,
        "date_done": None,
        "children": [],
        "traceback": None,
    }
    try:
        if status in states.READY_STATES:
            # A time with a zone takes three times as long to print, and Airflow reads thousands.
            found["date_done"] = time_of(record.updated_at, _NAIVE_EPOCH).isoformat() + "+00:00"
        traceback, extra = codec.details(task_id, payload)
        if extra:
            if "rerun" in extra and "retries" not in extra:  # a message, without result_extended
                extra = {key: item for key, item in extra.items() if key not in _MESSAGE}
            extra.pop(SEQUEL, None)
            found = {**extra, **found, "children": extra.get("children", [])}
        found["traceback"], result = traceback, codec.result(task_id, payload)
        if status in states.EXCEPTION_STATES:
            result = celery_result(status, result)
            if status in states.PROPAGATE_STATES and not isinstance(result, BaseException):
                result = _StatedFailure(status, result)
        found["result"] = result
    except Unverified:
        raise  # not even its state can be trusted
    except DecodeError as exc:
        found.pop("result", None)
        return cast("Meta", _Undecodable(found, exc))
    return found


class _StatedFailure(RemoteError):
    """Stands for a failure's result that is no exception, since Celery must raise it.

    ``update_state`` can store any value. This compares and indexes as that value, for callers who
    read it from ``info``.
    """

    def __init__(self, state: str, value: Any) -> None:
        super().__init__(state, "" if value is None else str(value))
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.value)

    __hash__ = RemoteError.__hash__

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __iter__(self) -> Any:
        return iter(self.value)

    def __contains__(self, item: object) -> bool:
        return item in self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)


def in_celerys_form(result: Any) -> Any:
    """Return an exception as the dict that Celery's own backends store, and others unchanged."""
    if not isinstance(result, BaseException):
        return result
    if isinstance(result, _StatedFailure):
        return result.value
    about = outline(result)
    args = [about["message"]] if type(result) is RemoteError else jsonable(result.args)
    return {"exc_type": about["type"], "exc_module": about["module"], "exc_message": args}


class Originals:
    """Keeps each exception while a subclass's ``_store_result`` has it in Celery's form."""

    def __init__(self) -> None:
        #: The exception and a copy of its form, by the identity of the form that was passed.
        self._kept: dict[int, tuple[BaseException, Meta]] = {}

    @contextmanager
    def keeping(self, encoded: Any, result: Any) -> Iterator[None]:
        if isinstance(result, BaseException) and isinstance(encoded, dict):
            self._kept[id(encoded)] = result, dict(encoded)
        try:
            yield
        finally:
            self._kept.pop(id(encoded), None)

    def restored(self, result: Any, state: str) -> Any:
        """Return what to store, which is the whole exception unless the subclass has changed it."""
        if (kept := self._kept.get(id(result))) is None:
            return result
        error, unchanged = kept
        return error if result == unchanged else celery_result(state, result)

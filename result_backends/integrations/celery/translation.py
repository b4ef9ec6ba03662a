"""Our metas and errors, as Celery expects them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from celery import exceptions, states
from kombu.exceptions import EncodeError as KombuEncodeError

from result_backends.codec.exceptions import loaded_class
from result_backends.errors import (
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    DecodeError,
    EncodeError,
    RemoteError,
    WaitTimeout,
)
from result_backends.meta import TaskMeta
from result_backends.records import check_id


def our_id(task_id: Any) -> str:
    """Celery takes bytes and UUIDs for ids too."""
    if task_id is None:
        raise ValueError("there is no task id; was the task called directly, and not sent?")
    return check_id(task_id.decode() if isinstance(task_id, bytes) else str(task_id))


def celery_error(error: BackendError) -> Exception:
    """The error of Celery's own that says the same."""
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
    """A block that our errors leave as Celery's."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BackendError):
            raise celery_error(error) from error


translating = _Translating()


class _Undecodable(dict[str, Any]):
    """A meta that fails only those who ask for its result."""

    error: DecodeError

    def __missing__(self, key: str) -> Any:
        if key == "result":
            raise celery_error(self.error) from self.error
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == "result" else super().get(key, default)


def celery_result(state: str, value: Any) -> Any:
    """A stored value as the ``result`` of a task in that state."""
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


def celery_meta(meta: TaskMeta) -> dict[str, Any]:
    if not meta.exists:
        return {"task_id": meta.task_id, "status": states.PENDING, "result": None}
    done = meta.date_done
    fields = {
        "task_id": meta.task_id,
        "status": meta.status,
        "name": meta.name,
        "date_done": done and done.isoformat(),
    }
    found: dict[str, Any] = {"children": [], "traceback": None, **fields}
    try:
        found |= {**meta.extra, **fields, "traceback": meta.traceback}
        found["result"] = celery_result(meta.status, meta.result)
    except DecodeError as exc:
        found.pop("result", None)
        found = _Undecodable(found)
        found.error = exc
    return found


def raise_if_failed(meta: Mapping[str, Any]) -> None:
    """Celery would try to raise a failure's result even where that is no exception."""
    if meta["status"] in states.PROPAGATE_STATES and not isinstance(meta["result"], BaseException):
        raise RemoteError(meta["status"], str(meta["result"]))

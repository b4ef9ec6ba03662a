"""Every exception that the library raises or hands out."""

from __future__ import annotations

from typing import Any


def _revive(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    return error


class _Picklable(Exception):
    """Pickles as message and attributes, whatever the constructor takes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (type(self), self.args), self.__dict__


class BackendError(_Picklable):
    """A call to the backend failed. The driver's error, if there is one, is ``__cause__``."""

    #: How many times the store was tried.
    attempts: int = 0
    #: Whether the same call may succeed later.
    transient: bool = False
    #: How far a bulk call came. ``store_many``: True, False or None (not known) for each write.
    #: ``get_many``: the metas that were read, by id.
    outcomes: Any = None


class BackendStoreError(BackendError):
    """A write failed."""

    #: Whether an attempt may have landed all the same.
    outcome_unknown: bool = False

    def __init__(self, task_id: str, state: str, reason: str = "") -> None:
        super().__init__(f"could not store {state!r} for {task_id!r}{reason and ': '}{reason}")
        self.task_id = task_id
        self.state = state


class BackendGetMetaError(BackendError):
    """A read failed."""

    def __init__(self, task_id: str, reason: str = "") -> None:
        super().__init__(f"could not read {task_id!r}{reason and ': '}{reason}")
        self.task_id = task_id


class ConfigurationError(BackendError, ValueError):
    """A URL or setting is wrong, or a driver is missing."""


class SchemaError(ConfigurationError):
    """The store's tables are missing, out of date or closed to this user."""


class EncodeError(BackendError):
    """A value cannot be stored. The old record is as it was."""


class ResultTooLarge(EncodeError):
    """A record is over ``max_result_bytes`` or the store's own limit."""


class DecodeError(BackendError):
    """A stored value cannot be read by this process."""


class UnsupportedOperation(BackendError):
    """This store lacks the operation; see ``Backend.capabilities``."""


class WaitTimeout(BackendError, TimeoutError):
    """The time ran out. ``task_ids`` holds the ids that were still not ready."""

    task_ids: tuple[str, ...] = ()


class NotReady(_Picklable):
    """``unwrap()`` was called on a task that has not finished."""


class TaskRevoked(_Picklable):
    """The task was revoked. ``step`` also raises this in a run that has lost its task."""


class KeyConflict(_Picklable):
    """A function under ``once`` was called with a key that other arguments have used."""


class TaskStuck(_Picklable):
    """The error that ``fail_stuck`` records."""


class RemoteError(_Picklable):
    """Stands in for a task's exception that cannot be rebuilt faithfully in this process."""

    def __init__(self, name: str, message: str, module: str = "") -> None:
        super().__init__(f"{name}: {message}" if message else name)
        self.name = name
        self.message = message
        self.module = module


def too_large(task_id: str, size: int, limit: str, how: str = "") -> ResultTooLarge:
    """The refusal of an oversize record; ``limit`` says whose limit it met, and the mend."""
    return ResultTooLarge(f"result of {task_id!r} is {how}{format_size(size)}; {limit}")


def lacks(store: str, ability: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"the {store} store cannot {ability}. Redis, MongoDB and SQL stores can."
    )


def lacks_journal(store: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"the {store} store keeps no journal, which history, emit, stream and step need. "
        "Redis, MongoDB and SQL stores do."
    )


def lacks_tags(store: str) -> UnsupportedOperation:
    return UnsupportedOperation(f"the {store} store keeps no tags. Every built-in store does.")


def format_size(size: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def missing_driver(package: str, extra: str) -> ConfigurationError:
    return ConfigurationError(
        f"the package {package!r} is not installed. It comes with the {extra!r} extra: "
        f'run pip install ".[{extra}]" in the result_backends checkout.'
    )

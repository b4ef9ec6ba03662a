"""Task states and results in Redis, MongoDB, SQL, Memcached or Cosmos DB, swapped by one URL."""

from importlib import import_module
from typing import TYPE_CHECKING

from result_backends._model import FAILURE, PENDING, READY_STATES, RETRY, REVOKED, STARTED, SUCCESS
from result_backends._retention import Keep
from result_backends.backend import Backend
from result_backends.codec.formats import register_serializer
from result_backends.codec.values import register_type
from result_backends.errors import (
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    DecodeError,
    EncodeError,
    KeyConflict,
    NotReady,
    RemoteError,
    ResultTooLarge,
    TaskRevoked,
    TaskStuck,
    UnsupportedOperation,
    WaitTimeout,
)
from result_backends.events import Event
from result_backends.meta import (
    Entry,
    FailureGroup,
    Health,
    Page,
    Stats,
    TaskMeta,
    Timing,
    Workflow,
    Write,
)
from result_backends.retry.backoff import Exponential, Linear, ObanBackoff, Polynomial, Schedule
from result_backends.retry.policy import RetryPolicy

# These are imported on first use, so that a short script starts sooner.
if TYPE_CHECKING:
    from result_backends.aio.backend import AsyncBackend
    from result_backends.stores.tiered import TieredBackend
    from result_backends.tracking import RunningTask, Tracker, current_task
else:
    _MODULES = {
        **dict.fromkeys(["aio", "AsyncBackend"], "aio.backend"),
        **dict.fromkeys(["stores", "TieredBackend"], "stores.tiered"),
        **dict.fromkeys(["tracking", "RunningTask", "Tracker", "current_task"], "tracking"),
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULES[name]}")
        # Importing a submodule has already bound its name here.
        return globals().get(name) or globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__version__ = "0.7.0"

__all__ = [
    "FAILURE",
    "PENDING",
    "READY_STATES",
    "RETRY",
    "REVOKED",
    "STARTED",
    "SUCCESS",
    "AsyncBackend",
    "Backend",
    "BackendError",
    "BackendGetMetaError",
    "BackendStoreError",
    "ConfigurationError",
    "DecodeError",
    "EncodeError",
    "Entry",
    "Event",
    "Exponential",
    "FailureGroup",
    "Health",
    "Keep",
    "KeyConflict",
    "Linear",
    "NotReady",
    "ObanBackoff",
    "Page",
    "Polynomial",
    "RemoteError",
    "ResultTooLarge",
    "RetryPolicy",
    "RunningTask",
    "Schedule",
    "Stats",
    "TaskMeta",
    "TaskRevoked",
    "TaskStuck",
    "TieredBackend",
    "Timing",
    "Tracker",
    "UnsupportedOperation",
    "WaitTimeout",
    "Workflow",
    "Write",
    "__version__",
    "current_task",
    "register_serializer",
    "register_type",
]

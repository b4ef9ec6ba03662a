"""Task states and results in Redis, MongoDB, SQL, Memcached or Cosmos DB, swapped by one URL."""

from result_backends.aio.backend import AsyncBackend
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
    NotReady,
    RemoteError,
    ResultTooLarge,
    TaskRevoked,
    TaskStuck,
    UnsupportedOperation,
    WaitTimeout,
)
from result_backends.events import Event
from result_backends.meta import Health, Page, TaskMeta, Write
from result_backends.records import FAILURE, PENDING, READY_STATES, RETRY, REVOKED, STARTED, SUCCESS
from result_backends.retry.backoff import Exponential, Linear, ObanBackoff, Polynomial, Schedule
from result_backends.retry.policy import RetryPolicy
from result_backends.stores.tiered import TieredBackend
from result_backends.tracking import RunningTask, Tracker, current_task

__version__ = "0.1.0"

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
    "Event",
    "Exponential",
    "Health",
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
    "TaskMeta",
    "TaskRevoked",
    "TaskStuck",
    "TieredBackend",
    "Tracker",
    "UnsupportedOperation",
    "WaitTimeout",
    "Write",
    "__version__",
    "current_task",
    "register_serializer",
    "register_type",
]

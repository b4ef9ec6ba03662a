"""Classifying pymongo's errors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pymongo import errors

from result_backends.stores._shared.unsent import unsent

_DUPLICATE_KEY, _THROTTLED = 11000, 16500
_TRANSIENT_CODES = frozenset(
    {6, 7, 50, 64, 89, 91, 112, 134, 189, 262, 9001, 10058, 10107, 11600, 11602, 13435, 13436}
    | {_THROTTLED}
)
# Not allowed, wrong password, not the primary: said of a whole command, before it runs.
_REJECTIONS = frozenset({13, 18, 10107, 13435})


def problems(exc: BaseException) -> list[Mapping[str, Any]]:
    """Return the server's own error documents, each with a code and a message."""
    if isinstance(exc, errors.BulkWriteError):
        found = exc.details.get("writeErrors", []) + exc.details.get("writeConcernErrors", [])
        return [problem for problem in found if problem.get("code") != _DUPLICATE_KEY]
    return (
        [{"code": exc.code, "errmsg": str(exc)}] if isinstance(exc, errors.OperationFailure) else []
    )


def client_is_gone(exc: Exception) -> bool:
    """Return whether the client was closed under the call, or could not look up its SRV record."""
    if isinstance(exc, errors.InvalidOperation):
        return "after close" in str(exc)
    from_dns = type(exc.__cause__ or exc.__context__).__module__.startswith("dns.")
    return isinstance(exc, errors.ConfigurationError) and from_dns


def is_transient(exc: Exception, broken_connection: bool) -> bool:
    """Return whether the same attempt may succeed later."""
    if isinstance(exc, errors.BulkWriteError):
        return all(problem.get("code") in _TRANSIENT_CODES for problem in problems(exc))
    if isinstance(exc, errors.ServerSelectionTimeoutError):
        # Only the reason counts. What follows describes every member, and one member's bad
        # certificate must not end the retries during an election.
        return "CERTIFICATE_VERIFY_FAILED" not in str(exc).partition(", Timeout: ")[0]
    return broken_connection or (
        isinstance(exc, errors.PyMongoError)
        and (
            exc.timeout
            or getattr(exc, "code", None) in _TRANSIENT_CODES
            or exc.has_error_label("RetryableWriteError")
            or exc.has_error_label("RetryableError")
        )
    )


def retry_after(exc: Exception) -> float | None:
    """Return for how many seconds Cosmos DB's MongoDB API says that it will throttle."""
    hints = [
        int(match[1]) / 1000
        for problem in problems(exc)
        if problem.get("code") == _THROTTLED
        and (match := re.search(r"RetryAfterMs=(\d+)", problem.get("errmsg", "")))
    ]
    return max(hints, default=None)


def may_have_landed(exc: Exception) -> bool:
    """Return False only if a write that failed with ``exc`` certainly changed nothing."""
    never_sent = errors.ServerSelectionTimeoutError, errors.WaitQueueTimeoutError
    if unsent(exc) or isinstance(exc, (*never_sent, errors.ConfigurationError)):
        return False
    details = getattr(exc, "details", None)
    return not (
        isinstance(details, Mapping)
        and details.get("code") in _REJECTIONS
        and details.get("ok") == 0
    )

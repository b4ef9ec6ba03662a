"""Markers and signs of life, as records. docs/storage-format.md describes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from result_backends._config import parsing
from result_backends._engine.engine import Engine
from result_backends._model import (
    PENDING,
    READY_STATES,
    RETRY,
    Change,
    Record,
    fenced,
    internal_id,
    internal_record,
    stamp_of,
    tokens_of,
)
from result_backends.errors import UnsupportedOperation

_HELD = " lease"
_SHORTEST, _LONGEST = 0.05, 30 * 86400


class Lease(NamedTuple):
    marker: Record
    seconds: float
    live: bool


def read_lease(value: Any) -> float:
    if isinstance(value, bool) or not _SHORTEST <= (seconds := parsing.duration(value)) <= _LONGEST:
        raise ValueError(f"expected a duration from 50ms to 30d, such as 30, got {value!r}")
    return seconds


def check_lease(engine: Engine, value: Any, setting: str = "lease") -> float:
    try:
        seconds = read_lease(value)
    except ValueError as exc:
        raise ValueError(f"bad value for {setting}: {exc}") from None
    require_leases(engine)
    return seconds


def require_leases(engine: Engine) -> None:
    if not engine.store.traits.leases:
        name = engine.store.traits.name
        raise UnsupportedOperation(f"the {name} store has no leases. Every built-in store does.")


def marker_id(task_id: str, stamp: int | None) -> str:
    """A claim's marker goes by its stamp, so any foreign write ends it. A heartbeat's has none."""
    return internal_id("lease", f"{'' if stamp is None else stamp} {task_id}")


def _put(record_id: str, state: str, payload: bytes, ttl: float | None) -> Change:
    return Change(internal_record(record_id, state, payload, ttl), ttl)


def sign_of_life(holder: str, seconds: float) -> Change:
    return _put(internal_id("alive", holder), " alive", b"", seconds)


def marking(record_id: str, stamp: int, holder: str, seconds: float, ttl: float | None) -> Change:
    change = _put(record_id, _HELD, f"{seconds} {holder}".encode(), ttl)
    return change._replace(record=change.record._replace(token=tokens_of(stamp)[0]))


def removal(record_id: str, stamp: int) -> Change:
    """Not a delete, which could not spare a marker that another run has written since."""
    return fenced(_put(record_id, " released", b"", 0.001), stamp)


def is_of(marker: Record | None, stamp: int) -> bool:
    return marker is not None and marker.state == _HELD and stamp_of(marker.token) == stamp


def leases_of(engine: Engine, operation: str, records: Iterable[Record]) -> dict[str, Lease]:
    """By task id, for those that have a lease. Two bulk reads at most."""
    owners = {}
    for record in records if engine.store.traits.leases else ():
        if record.state not in READY_STATES:
            owners[marker_id(record.task_id, stamp_of(record.token))] = record.task_id
            if record.state not in (PENDING, RETRY):  # which wait in a queue, and not in a worker
                owners[marker_id(record.task_id, None)] = record.task_id
    found = engine.read_many(list(owners), operation).values() if owners else ()
    held = {
        marker: marker.payload.decode().split(" ", 1) for marker in found if marker.state == _HELD
    }
    signs = {holder: internal_id("alive", holder) for _, holder in held.values()}
    alive = engine.read_many(list(signs.values()), operation) if signs else {}
    leases: dict[str, Lease] = {}
    for marker, (seconds, holder) in held.items():
        lease = Lease(marker, float(seconds), signs[holder] in alive)
        if lease.live or owners[marker.task_id] not in leases:
            leases[owners[marker.task_id]] = lease
    return leases

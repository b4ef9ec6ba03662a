"""Ways for a framework to steer the spools: pausing them all, and adding its tenants'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

#: Seconds between two looks at whether a task may be acknowledged.
HOLD = 0.5
#: While one of these is true, no spool takes or replays anything. A test framework adds its own.
suspensions: list[Callable[[], bool]] = []


class TenantSpools(Protocol):
    """Starts and closes the spools of a project's tenants."""

    def start_spools(self, labels: Sequence[str]) -> None:
        """Start the spools of any tenants among these stores, for which entries wait."""

    def close_spools(self) -> None: ...


def is_suspended() -> bool:
    return any(condition() for condition in suspensions)

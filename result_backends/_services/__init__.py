"""What is built on the engine: waiting, searching, actions, leases, journals and the like."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["journal", "listing", "statistics", "streaming", "upkeep", "waiting"]

# As attributes, these are imported on first use, so that a short script starts sooner.
if TYPE_CHECKING:
    from result_backends._services import journal, listing, statistics, streaming, upkeep, waiting
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
